"""Choose the augmentation that `init` writes for classified images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data import defaults
from nnspec.data.readers.tables import read_table
from nnspec.errors import NnspecError
from nnspec.spec.loading import load_spec
from nnspec.spec.schema.read_options import ReadOptions

THUMBNAIL_SIDE = 8
PIXELS_PER_SHIFT = 8
MIN_CLASS_SIZE = 20
"""In a smaller class, an asymmetry cannot be told from noise."""
MAX_ASYMMETRY = 4.0
"""The limit on a class's mean squared t statistic, which is about 1 if mirroring keeps its distribution."""


def infer_augmentation(document: dict[str, Any], data: Any, options: ReadOptions) -> dict[str, Any] | None:
    """Return a shift, and a horizontal flip if no class has a left and a right, as a digit has."""
    ((target, output),) = document["outputs"].items()
    side = defaults.get_convolved_side(document["inputs"])
    if side is None or output["type"] not in ("binary", "category"):
        return None
    augmentation = {"shift": side // PIXELS_PER_SHIFT}
    thumbnails = {
        name: input_ | {"size": [THUMBNAIL_SIDE] * 2, "color": False}
        for name, input_ in document["inputs"].items()
        if input_["type"] == "image"
    }
    spec = load_spec({"inputs": thumbnails, "outputs": document["outputs"]})
    data_spec = spec.data.model_copy(update={key: getattr(options, key) for key in ReadOptions.model_fields})
    try:
        table = read_table(data, spec.model_copy(update={"data": data_spec}))
    except NnspecError:  # Training reports an unreadable image, at its line in the spec's data.
        return augmentation
    pixels = np.hstack([table.get_numeric(name) for name in thumbnails])
    images = pixels.reshape(len(table), -1, THUMBNAIL_SIDE)
    codes = table.get_categorical(target).codes
    is_symmetric = all(_is_mirror_symmetric(images[codes == code]) for code in np.unique(codes[codes >= 0]))
    return augmentation | {"flip": "horizontal"} if is_symmetric else augmentation


def _is_mirror_symmetric(images: NDArray[Any]) -> bool:
    """Test whether the mean of `images` `[count, height, width]` equals its mirror image, up to noise."""
    differences = images.astype(float) - images[..., ::-1]
    differences = differences[~np.isnan(differences).any(axis=(1, 2))]
    if len(differences) < MIN_CLASS_SIZE:
        return False
    squared_standard_errors = (differences.var(axis=0) + 1) / len(differences)  # At least one grey level.
    return bool((differences.mean(axis=0) ** 2 / squared_standard_errors).mean() < MAX_ASYMMETRY)
