"""Generate the synthetic data sets that `data.<split>.generate` names."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.table import CategoricalColumn, ColumnData, Table
from nnspec.data.knots import FloatArray
from nnspec.spec.expressions.evaluator import evaluate_function
from nnspec.spec.schema.base import KeyPath
from nnspec.spec.schema.data import GeneratedSource
from nnspec.spec.schema.inputs import NumberInput, VectorInput
from nnspec.spec.schema.outputs import BinaryOutput, CategoryOutput
from nnspec.spec.schema.spec import Spec

if TYPE_CHECKING:
    from numpy.random import Generator

MAX_CELLS = 200_000_000
DEFAULT_MARGIN = 0.1
DEFAULT_CLASS_COUNT = 3
MAX_INTEGER = 1e18


def generate_table(spec: Spec, split: str, source: GeneratedSource, seed: int) -> Table:
    """Generate one split. The splits of a seed share a hyperplane or class centers, but not their points."""
    path = ("data", split, "generate")
    inputs = {
        name: input_ for name, input_ in spec.inputs.items() if isinstance(input_, NumberInput | VectorInput)
    }
    widths = {name: input_.width for name, input_ in inputs.items() if input_.width}
    if len(widths) < len(spec.inputs) or len(spec.outputs) > 1:
        raise spec.make_error(
            path,
            "generated data needs numeric inputs and one output",
            "Use numbers, or vectors with a `size`.",
        )
    input_size = sum(widths.values())
    if source.rows * input_size > MAX_CELLS:
        message = f"generated data is limited to {MAX_CELLS:,} values, got {source.rows * input_size:,}"
        raise spec.make_error(path, message, "Lower `rows`.")
    ((output_name, output),) = spec.outputs.items()
    rng, table_name = np.random.default_rng([seed, *split.encode()]), f"generated {split} rows"
    if source.function is not None:
        points = {
            name: _sample_uniform(spec, name, inputs[name], (source.rows, width), rng)
            for name, width in widths.items()
        }
        values = _evaluate_targets(spec, ("data", split, "function"), source.function, points)
        values = values + rng.normal(0, source.noise or 0, values.shape)
        targets: ColumnData = values
        if isinstance(output, BinaryOutput):
            targets = CategoricalColumn(list(output.classes or [0, 1]), (values[:, 0] > 0.5).astype(np.int32))
        return Table({**points, output_name: targets}, table_name)

    if not isinstance(output, BinaryOutput | CategoryOutput):
        message = f"{source.generate} data has classes, and {output_name} is a {output.type}"
        raise spec.make_error(path, message, f"Make {output_name} binary, or use `function`.")
    classes = output.classes or list(range(2 if output.type == "binary" else DEFAULT_CLASS_COUNT))
    labels = rng.permutation(np.arange(source.rows, dtype=np.int32) % len(classes))
    request = SampleRequest(labels, len(classes), input_size, np.random.default_rng(seed), rng)
    all_points, statistics = _sample_classes(spec, path, source, request)
    blocks = np.split(all_points, np.cumsum(list(widths.values()))[:-1], axis=1)
    column_data: dict[str, ColumnData] = {
        **dict(zip(widths, blocks, strict=True)),
        output_name: CategoricalColumn(list(classes), labels),
    }
    return Table(column_data, table_name, dataset_statistics=statistics)


def _sample_classes(
    spec: Spec, path: KeyPath, source: GeneratedSource, request: SampleRequest
) -> tuple[FloatArray, dict[str, float]]:
    """Return the points `[rows, input_size]` of a classification data set, and its statistics."""

    def validate_count(noun: str, expected: int | None, actual: int) -> None:
        if expected not in (None, actual):
            message = f"{source.generate} data has {expected} {noun}, and the spec has {actual}"
            raise spec.make_error(path, message, "Use `generate: blobs`.")

    if source.generate == "separable":
        validate_count("classes", 2, request.class_count)
        return _sample_separable(request, source.margin or DEFAULT_MARGIN)
    shape = SHAPES[source.generate]
    validate_count("input numbers", shape.input_size, request.input_size)
    validate_count("classes", shape.class_count, request.class_count)
    points = shape.sample_points(request)
    noise = shape.default_noise if source.noise is None else source.noise
    return points + request.split_rng.normal(0, noise, points.shape), {}


def _sample_uniform(
    spec: Spec, name: str, input_: NumberInput | VectorInput, shape: tuple[int, int], rng: np.random.Generator
) -> FloatArray:
    if input_.range is None:
        raise spec.make_error(
            ("inputs", name), "`generate: function` needs the `range` of each input", "Add `range: [0, 1]`."
        )
    if not input_.integer:
        return rng.uniform(input_.range[0], input_.range[1], shape)
    lower, upper = math.ceil(input_.range[0]), math.floor(input_.range[1])
    if not -MAX_INTEGER <= lower <= upper <= MAX_INTEGER:
        message = f"range must contain an integer and lie within ±{MAX_INTEGER:g}, got {input_.range}"
        raise spec.make_error(("inputs", name, "range"), message, "Change the range, or remove `integer`.")
    return rng.integers(lower, upper + 1, shape).astype(float)


def _evaluate_targets(spec: Spec, path: KeyPath, function: str, inputs: dict[str, FloatArray]) -> FloatArray:
    """Evaluate the expression `function` on `inputs`, and return `[rows, output width]`."""
    variables = {
        name: block[:, 0] if spec.inputs[name].type == "number" else block for name, block in inputs.items()
    }
    row_count = len(next(iter(inputs.values())))
    values = np.asarray(evaluate_function(function, variables), float)
    values = np.broadcast_to(values, (row_count, *values.shape[1:])).reshape(row_count, -1)
    ((name, output),) = spec.outputs.items()
    if not np.isfinite(values).all() or values.shape[1] != output.width or output.type == "category":
        message = f"the function must give {name} {output.width or 1} finite number(s) over the input ranges"
        raise spec.make_error(path, message, "Narrow the ranges, or change the output's type.")
    return values


class SampleRequest(NamedTuple):
    labels: NDArray[np.int32]
    """The class index of each row."""
    class_count: int
    input_size: int
    shared_rng: Generator
    """Draws the parameters that all splits of a seed share."""
    split_rng: Generator
    """Draws the points of one split."""


def _sample_separable(request: SampleRequest, margin: float) -> tuple[FloatArray, dict[str, float]]:
    """Sample points near [-1, 1] on both sides of a random hyperplane, at least `margin` away from it.

    Also return the achieved margin and radius. As in the perceptron convergence theorem, both are measured
    with a constant input of 1 appended.
    """
    signs = 2.0 * request.labels - 1
    normal = request.shared_rng.normal(size=request.input_size)
    normal /= np.linalg.norm(normal)
    bias = request.shared_rng.uniform(-0.3, 0.3)
    points = request.split_rng.uniform(-1, 1, (len(signs), request.input_size))
    distances = points @ normal + bias
    augmented_norm = np.hypot(1, bias)
    # The margin is inflated slightly, so that it still holds after rounding to float32.
    target_distances = signs * (margin * augmented_norm * 1.0001 + 1e-6 + np.abs(distances) * (1 - margin))
    points = (points + np.outer(target_distances - distances, normal)).astype(np.float32).astype(float)
    achieved_margin = np.min(signs * (points @ normal + bias)) / augmented_norm
    radius = np.sqrt(1 + np.max(np.sum(points**2, axis=1)))
    return points, {"margin": float(achieved_margin), "radius": float(radius)}


def _sample_blobs(request: SampleRequest) -> FloatArray:
    """Return class centers that are evenly spaced on a circle in a random plane."""
    if request.input_size == 1:
        return np.linspace(-1, 1, request.class_count)[request.labels, None]
    basis = np.linalg.qr(request.shared_rng.normal(size=(request.input_size, 2)))[0].T
    return np.asarray(_to_unit_circle(2 * np.pi * request.labels / request.class_count) @ basis)


def _sample_xor(request: SampleRequest) -> FloatArray:
    """Return four clusters at (±1, ±1). The class is positive where the signs differ."""
    signs = request.split_rng.choice([-1.0, 1.0], len(request.labels))
    return np.column_stack([signs, signs * (1 - 2 * request.labels)])


def _sample_moons(request: SampleRequest) -> FloatArray:
    upper_arc = _to_unit_circle(request.split_rng.uniform(0, np.pi, len(request.labels)))
    return np.where(request.labels[:, None], np.array([1.0, 0.5]) - upper_arc, upper_arc)


def _sample_spirals(request: SampleRequest) -> FloatArray:
    radii = np.sqrt(request.split_rng.uniform(0.02, 1, len(request.labels)))
    return radii[:, None] * _to_unit_circle(2 * np.pi * (1.25 * radii + request.labels / request.class_count))


def _to_unit_circle(angles: FloatArray) -> FloatArray:
    return np.column_stack([np.cos(angles), np.sin(angles)])


class DatasetShape(NamedTuple):
    """A sampler of noise-free points `[rows, input_size]`. A size of `None` means that any is supported."""

    sample_points: Callable[[SampleRequest], FloatArray]
    default_noise: float
    input_size: int | None = None
    class_count: int | None = None


SHAPES = {
    "blobs": DatasetShape(_sample_blobs, default_noise=0.2),
    "xor": DatasetShape(_sample_xor, default_noise=0.25, input_size=2, class_count=2),
    "moons": DatasetShape(_sample_moons, default_noise=0.1, input_size=2, class_count=2),
    "spirals": DatasetShape(_sample_spirals, default_noise=0.02, input_size=2),
}
