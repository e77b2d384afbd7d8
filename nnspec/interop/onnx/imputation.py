"""Imports the constants with which a file replaces NaN, as the model's fill values for missing inputs."""

import numpy as np

from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.reader import OnnxNetwork
from nnspec.verification.bounds.boxes import FloatArray, IndexArray


def set_fill_values(
    state: PreprocessingState, network: OnnxNetwork, features: IndexArray, written: bool, location: Location
) -> PreprocessingState:
    """Return `state` with the file's fill values. A model without training rows rejects missing values.

    Args:
        state: The preprocessing that was fitted on the training rows.
        network: The file.
        features: The model's feature for each of the file's inputs. Numeric features come first.
        written: Whether the result is a spec, which stores no fill value.
        location: The file, for errors.
    """
    reads_nan = any(node.op_type in ("IsNaN", "Imputer") for node in network.model.graph.node)
    if not (reads_nan and state.row_count):
        return state
    if written:
        message = "it replaces missing values, and a spec would impute others from its training rows"
        raise NnspecError(message, "Import it as a .safetensors model.", location)
    fill_values, inputs = np.zeros(len(features)), dict(state.inputs)
    for name, columns in state.column_slices.items():
        fill_values[columns] = state.numeric_inputs[name].mean
    fill_values[features[list(network.trace.fill_values)]] = list(network.trace.fill_values.values())
    # The other inputs may be imputed further inside the file, where no fill value is recorded.
    for missing_indices in list(network.trace.fill_values), slice(None):
        _validate_fill_values(network, fill_values[features], missing_indices, location)
    for name, columns in state.column_slices.items():
        inputs[name] = inputs[name].replace_fields(mean=fill_values[columns].tolist())
    return state.replace_fields(inputs=inputs)


def _validate_fill_values(
    network: OnnxNetwork, fill_values: FloatArray, missing_indices: list[int] | slice, location: Location
) -> None:
    """Reject a file whose result for NaN at `missing_indices` is not its result for `fill_values`."""
    missing = fill_values.copy()
    missing[missing_indices] = np.nan
    try:
        expected = network.run_onnxruntime(missing)
    except Exception:  # The file rejects NaN. onnxruntime's errors have no narrower base class.
        return
    actual = network.run_onnxruntime(fill_values)
    if np.isfinite(expected).all() and not np.allclose(actual, expected, rtol=1e-4, atol=1e-5):
        message = "its handling of NaN is not the replacement of each input by a constant"
        hint = "Import it without `data.train`. The model then rejects a missing value."
        raise NnspecError(message, hint, location)
