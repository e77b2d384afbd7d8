"""The import of the `ai.onnx.ml` operators that skl2onnx writes for linear models and their preprocessing."""

import numpy as np

from nnspec.interop.onnx.affine_tensor import AffineTensor
from nnspec.interop.onnx.folding import NO_EQUIVALENT, UnsupportedNodeError
from nnspec.interop.onnx.nodes import Attributes
from nnspec.ir.ops.nonlinear import Softmax


def import_ml_operator(operator: str, x: AffineTensor, attributes: Attributes) -> list[AffineTensor | None]:
    """Return the operator's results. A classifier's first, the label, is `None`."""
    match operator, attributes.get("post_transform", b"NONE").decode():
        case "Scaler", _:
            centered = x.add_constant(-np.array(attributes["offset"]))
            return [centered.multiply_constant(np.array(attributes["scale"]))]
        case "Imputer", _:
            if not np.isnan(replaced := attributes["replaced_value_float"]):
                raise UnsupportedNodeError(f"it replaces {replaced}, and only NaN can be imported")
            x.record_fill_values(np.array(attributes["imputed_value_floats"]))
            return [x]
        case "Normalizer", _ if attributes.get("norm") == b"L1" and _is_distribution(x):
            return [x]
        case "LinearRegressor", "NONE":
            return [_compute_scores(x, attributes)]
        case "LinearClassifier", transform:
            return [None, _classify_linearly(x, attributes, transform)]
    raise UnsupportedNodeError(NO_EQUIVALENT)


def _compute_scores(x: AffineTensor, attributes: Attributes) -> AffineTensor:
    weights = np.reshape(attributes["coefficients"], (-1, x.shape[-1]))
    return x.multiply_matrix(weights.T).add_constant(np.array(attributes.get("intercepts", 0.0)))


def _classify_linearly(x: AffineTensor, attributes: Attributes, transform: str) -> AffineTensor:
    scores = _compute_scores(x, attributes)
    if scores.size < 2 or scores.size != scores.shape[-1]:
        raise UnsupportedNodeError(f"expected one score for each class, got the shape {list(scores.shape)}")
    if transform == "NONE":
        return scores
    weights = np.reshape(attributes["coefficients"], (scores.size, -1))
    first, *others = np.column_stack([weights, scores.flat_selection.offset])
    if transform == "LOGISTIC" and np.array_equal(others, [-first]):
        scores = scores.multiply_constant(0.5)  # `sigmoid([-z, z])` equals `softmax([-z, z] / 2)`.
    elif transform != "SOFTMAX":
        raise UnsupportedNodeError(f"its probabilities, by {transform}, are not a softmax of its scores")
    name = x.builder.add_op(Softmax(), scores.materialize_node())
    return AffineTensor.from_node(x.builder, name, scores.shape)


def _is_distribution(x: AffineTensor) -> bool:
    """Return whether `x` is one whole row of a softmax, whose elements sum to 1."""
    elements = np.arange(x.builder.get_width(x.selection.source))
    is_whole_row = x.size == x.shape[-1] and np.array_equal(x.flat_selection.indices, elements)
    return x.source_op == Softmax() and x.is_unscaled and is_whole_row
