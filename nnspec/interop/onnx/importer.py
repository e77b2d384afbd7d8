"""Converts an ONNX network to a spec and a model, so that claims about it can be checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnspec.errors import require_extra
from nnspec.model.model import Model
from nnspec.spec.loading import SpecLike


def import_onnx(
    path: str | Path,
    spec: SpecLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_dir: Path | None = None,
    written: bool = False,
) -> Model:
    """Return the ONNX network at `path` as a model.

    Args:
        path: The ONNX file.
        spec: Names the network's inputs and outputs, in order, and may have data and claims. By default, the
            input is a vector `x` and the output is `y`.
        overrides: Values that replace those of `spec`, by dotted key.
        data_dir: The directory in which to look for the data files of `spec`.
        written: Whether the model's spec declares the weights.
    """
    require_extra("onnx", "onnx", "onnxruntime")
    from nnspec.interop.onnx.conversion import convert_to_model
    from nnspec.interop.onnx.reader import read_onnx

    path = Path(path)
    return convert_to_model(read_onnx(path), path, spec, overrides, data_dir, written)
