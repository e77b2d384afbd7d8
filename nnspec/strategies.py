"""Hypothesis strategies for a spec's inputs and weights, for linearly separable data and for specs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.typing import NDArray

from nnspec.claims.core.domain import Domain, Row
from nnspec.claims.core.space import Space
from nnspec.claims.core.weights import get_generated_shapes
from nnspec.compiler.network import Network, compile
from nnspec.ir.arrays import Params
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.model.model import Model
from nnspec.spec.auxiliary_columns import get_unit_exposures
from nnspec.spec.loading import SpecLike

__all__ = ["Separable", "inputs", "separable", "specs", "weights"]

ACTIVATIONS_BY_OUTPUT_TYPE = {
    "number": tuple(ACTIVATIONS),
    "binary": ("sigmoid", "step", "sign"),
    "category": ("softmax", "sigmoid"),
    "vector": ("linear", "softmax", "sigmoid", "tanh", "relu"),
}
FIELD_TYPES = tuple(ACTIVATIONS_BY_OUTPUT_TYPE)


def inputs(source: Model | Network | SpecLike) -> st.SearchStrategy[Row]:
    """Generate rows from the domain that claims cover, as `Model.predict` takes them."""
    network = _get_network(source)
    domain = Domain.from_spec(network.spec, network.fitted)
    domain.validate_bounds()
    coordinates = st.tuples(
        *(_generate_coordinates(domain.space[[index]]) for index in range(len(domain.space)))
    )
    points = coordinates.map(lambda values: np.array([values], float))
    points = points.filter(lambda point: domain.is_representable(point)[0])
    texts = {
        name: st.lists(st.sampled_from(vocabulary.words or ["a"])).map(" ".join) | st.text()
        for name, vocabulary in network.fitted.vocabularies.items()
    }
    exposures = get_unit_exposures(network.spec)
    return st.builds(
        lambda point, text_cells: domain.to_rows(point)[0] | text_cells | exposures,
        points,
        st.fixed_dictionaries(texts),
    )


def weights(
    source: Model | Network | SpecLike, low: float = -10, high: float = 10
) -> st.SearchStrategy[Params]:
    """Generate parameters for `Network.apply` or `Model.with_params`. Frozen layers are unchanged."""
    network = _get_network(source)
    base_params = (
        source.params if isinstance(source, Model) else network.init_numpy_params(network.spec.training.seed)
    )
    generated = {
        name: _generate_arrays(shape, low, high) for name, shape in get_generated_shapes(network).items()
    }
    return st.fixed_dictionaries(generated).map(
        lambda params: network.architecture.constrain_params(base_params | params)
    )


class Separable(NamedTuple):
    """Linearly separable rows. `margin` and `radius` are measured with a constant input of 1 appended."""

    x: NDArray[np.float32]
    """`[rows, size]`."""
    y: NDArray[np.int64]
    """`[rows]`, each -1 or +1, and both occur."""
    margin: float
    radius: float


@st.composite
def separable(
    draw: st.DrawFn, size: int | None = None, most_rows: int = 30, least_margin: float = 0.05
) -> Separable:
    """Generate linearly separable data with `size` inputs, or by default from 1 to 6."""
    size = size or draw(st.integers(1, 6))
    points = draw(_generate_arrays((draw(st.integers(2, most_rows)), size), -1, 1)).astype(float)
    normal = draw(_generate_arrays((size,), -1, 1)).astype(float)
    normal = normal / np.linalg.norm(normal) if abs(normal).max() > 1e-3 else np.eye(size)[0]
    offset = draw(st.floats(-0.5, 0.5))
    distances = points @ normal + offset
    signs = np.where(distances < 0, -1, 1)
    signs[1] = -signs[0]
    # Rows inside the margin are moved along the normal rather than rejected, so that no draw is discarded.
    target_distances = signs * np.maximum(signs * distances, least_margin * np.hypot(1, offset) * 1.001)
    x = (points + np.outer(target_distances - distances, normal)).astype(np.float32)
    margin = np.min(signs * (x @ normal + offset)) / np.hypot(1, offset)
    radius = np.sqrt(1 + np.square(x, dtype=float).sum(axis=1).max())
    return Separable(x, signs, float(margin), float(radius))


@st.composite
def specs(
    draw: st.DrawFn,
    input_types: Sequence[str] = FIELD_TYPES,
    output_types: Sequence[str] = FIELD_TYPES,
    activations: Sequence[str] = tuple(ACTIVATIONS),
    most_layers: int = 2,
    most_units: int = 4,
    written: bool = True,
) -> dict[str, Any]:
    """Generate valid specs, as dicts: inputs `x0`, `x1`, ... with ranges, and outputs `y0`, `y1`, ....

    With `written=True` every weight is explicit, so a spec needs no data and no training.
    """
    input_specs = draw(
        st.lists(st.sampled_from(input_types).flatmap(_generate_input_specs), min_size=1, max_size=3)
    )
    output_specs = draw(
        st.lists(st.sampled_from(output_types).flatmap(_generate_output_specs), min_size=1, max_size=2)
    )
    dense_layers = st.fixed_dictionaries(
        {"units": st.integers(1, most_units), "activation": st.sampled_from(activations)}
    )
    hidden = draw(st.lists(dense_layers, max_size=most_layers))
    fan_in = sum(map(_get_width, input_specs))
    for index, layer in enumerate([*hidden, *output_specs] if written else ()):
        layer["weights"] = draw(_generate_arrays((_get_width(layer), fan_in), -4, 4)).tolist()
        layer["bias"] = draw(_generate_arrays((_get_width(layer),), -4, 4)).tolist()
        fan_in = _get_width(layer) if index < len(hidden) else fan_in
    return {
        "inputs": {f"x{index}": input_spec for index, input_spec in enumerate(input_specs)},
        "hidden": hidden,
        "outputs": {f"y{index}": output_spec for index, output_spec in enumerate(output_specs)},
    }


def _get_network(source: Model | Network | SpecLike) -> Network:
    if isinstance(source, Model):
        return source.network
    return source if isinstance(source, Network) else compile(source)


def _generate_coordinates(space: Space) -> st.SearchStrategy[float]:
    """Generate the values of a one-dimensional `space`. Ordered discrete values shrink towards zero."""
    lower, upper, step = space.lower.item(), space.upper.item(), space.step.item()
    values = st.floats(lower, upper, allow_subnormal=False)
    if step:
        last_index = int(space.value_counts[0]) - 1
        zero_index = int(np.clip(-lower // step, 0, last_index)) if space.is_ordered[0] else 0
        offsets = st.integers(-zero_index, last_index - zero_index)
        values = offsets.map(lambda offset: lower + (offset + zero_index) * step)
    return values | st.just(np.nan) if space.allows_missing[0] else values


def _generate_arrays(
    shape: tuple[int, ...], lower: float, upper: float
) -> st.SearchStrategy[NDArray[np.float32]]:
    elements = st.floats(float(np.float32(lower)), float(np.float32(upper)), width=32, allow_subnormal=False)
    # By default Hypothesis fills most of an array with one value. Small arrays draw every element.
    return arrays(np.float32, shape, elements=elements, fill=st.nothing() if np.prod(shape) <= 256 else None)


def _generate_input_specs(field_type: str) -> st.SearchStrategy[dict[str, Any]]:
    ranges = st.builds(lambda lower, width: [lower, lower + width], st.integers(-5, 5), st.integers(1, 10))
    numeric_keys = {"range": ranges, "integer": st.booleans()} if field_type in ("number", "vector") else {}
    return st.fixed_dictionaries(_get_type_keys(field_type) | numeric_keys)


def _generate_output_specs(field_type: str) -> st.SearchStrategy[dict[str, Any]]:
    activations = st.sampled_from(ACTIVATIONS_BY_OUTPUT_TYPE[field_type])
    return st.fixed_dictionaries(_get_type_keys(field_type) | {"activation": activations})


def _get_type_keys(field_type: str) -> dict[str, st.SearchStrategy[Any]]:
    """Return a strategy for each key that an input or an output of `field_type` requires."""
    keys_by_type: dict[str, dict[str, st.SearchStrategy[Any]]] = {
        "binary": {"classes": st.sampled_from([(0, 1), (-1, 1), ("no", "yes")]).map(list)},
        "category": {"classes": st.integers(2, 4).map(lambda count: list("abcd"[:count]))},
        "vector": {"size": st.integers(2, 3)},
    }
    return {"type": st.just(field_type), **keys_by_type.get(field_type, {})}


def _get_width(layer: dict[str, Any]) -> int:
    if layer.get("type") == "category":
        return len(layer["classes"])
    return int(layer.get("units") or layer.get("size") or 1)
