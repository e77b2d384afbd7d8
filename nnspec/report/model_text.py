"""Plain-text descriptions of a model, its training and its metrics."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from nnspec.compiler.constraints.formatting import format_constraints
from nnspec.compiler.layers import get_layer_node
from nnspec.compiler.network import Network
from nnspec.compiler.raw_weights import RawLayer, compute_raw_layers
from nnspec.data.preprocessing_state import CategoricalStats, NumericStats
from nnspec.errors import escape_controls
from nnspec.ir.windows import ImageShape
from nnspec.model.metrics import Evaluation, OutputMetrics
from nnspec.model.model import Model
from nnspec.model.provenance import compute_model_hash
from nnspec.model.record import TrainingRecord
from nnspec.report.text_table import format_table
from nnspec.spec.schema.graph_layer import GraphLayer
from nnspec.spec.schema.layers import Conv2dLayer, DropoutLayer, walk_layers
from nnspec.spec.schema.spatial_layers import PoolLayer
from nnspec.spec.schema.training import TrainingSpec
from nnspec.spec.shapes import LayerShape, NetworkShapes, format_shape

MAX_PRINTED_WEIGHTS, MAX_TABULATED_CLASSES, MAX_LISTED_CLASSES = 200, 30, 5
HEADLINE_METRICS = ("accuracy", "log_loss", "deviance", "pinball_loss", "coverage", "rmse", "r2")


def describe_model(model: Model) -> str:
    blocks = [describe_network(model.network)]
    if model.record is not None:
        blocks += [_describe_settings(model.record, model.network), describe_training(model)]
    if model.network.parameter_count <= MAX_PRINTED_WEIGHTS:
        blocks += map(_describe_weights, compute_raw_layers(model.network, model.inference))
    return "\n\n".join([*blocks, f"model hash {compute_model_hash(model)}"])


def describe_network(network: Network) -> str:
    spec = network.spec
    layer_types = [
        kind
        for _, layer in walk_layers(spec.hidden)
        for kind in ([node.op for node in layer.nodes] if isinstance(layer, GraphLayer) else [layer.type])
    ]
    depth = 1 + layer_types.count("dense") + layer_types.count("conv2d")
    size = f"{network.parameter_count:,} parameters"
    title = f"{spec.name}: a {depth}-layer network (inputs are not a layer) with {size}"
    if (member_count := network.fitted.ensemble_size) > 1:
        title += f", an ensemble of {member_count} members whose logits are averaged"
    table = format_table(
        [("", "kind", "width", "parameters", ""), *_list_layers(network)], right_aligned=(2, 3)
    )
    lines = [*map(escape_controls, (title, *spec.description.strip().splitlines())), "", table]
    if constraints := format_constraints(spec, network.fitted):
        lines += ["", *map(escape_controls, constraints)]
    return "\n".join(lines)


def describe_training(model: Model) -> str:
    """Return how training ended, and the headline metrics on the validation and test rows."""
    if (record := model.record) is None:
        return "every weight is explicit in the spec, so there was nothing to train"
    if record.config.rule == "perceptron":
        outcome = (
            f"{'converged' if record.converged else 'did not converge'} after {record.updates:,} updates"
        )
    elif record.config.early_stopping:
        outcome = f"restored the best epoch, {record.best_epoch:,}"
    else:
        outcome = f"training loss {record.history.loss[-1]:.4g}"
    lines = [
        f"trained for {record.epochs:,} epoch(s) on {record.row_counts['train']:,} rows, "
        f"on {record.device}; {outcome}"
    ]
    stored_evaluations = {} if model.has_stale_record() else record.scores
    for split in ("validation", "test"):
        evaluation = stored_evaluations.get(split) or (
            model.score(split) if split in record.row_counts else None
        )
        if evaluation is None:
            continue
        for name, output in evaluation.outputs.items():
            scores = [
                f"{key} {format_score(output.metrics[key])}"
                for key in HEADLINE_METRICS
                if key in output.metrics
            ]
            lines.append(f"{name} on {evaluation.rows:,} {split} rows: {', '.join(scores)}")
        uses_record = split in stored_evaluations or not getattr(model.spec.data, split)
        if overlap_count := record.overlap_counts.get(split) if uses_record else model.count_overlap(split):
            lines.append(f"{overlap_count:,} of the {split} rows are also training rows")
    return "\n".join(lines)


def describe_evaluation(evaluation: Evaluation) -> str:
    blocks = []
    for name, output in evaluation.outputs.items():
        table = format_table([("", "model", "baseline"), *format_metric_rows(output)], right_aligned=(1, 2))
        blocks.append(
            f"{name} on {evaluation.rows:,} rows; the baseline {describe_baseline(output)}\n{table}"
        )
        blocks += _describe_classes(output) if output.classes else ()
    return "\n\n".join(blocks)


def format_metric_rows(output: OutputMetrics) -> list[tuple[str, str, str]]:
    """Return the name, value and baseline of each metric."""
    return [
        (key, format_score(value), format_score(output.baseline[key]))
        for key, value in output.metrics.items()
    ]


def describe_baseline(output: OutputMetrics) -> str:
    if output.classes:
        return "always predicts the most frequent class"
    return f"always predicts the {'quantile' if 'coverage' in output.metrics else 'mean'}"


def format_score(value: float) -> str:
    if not math.isfinite(value):
        return "-"
    if abs(value) < 1e-3:
        return f"{value + 0.0:.2g}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:#.4g}"


def _list_layers(network: Network) -> Iterator[Sequence[object]]:
    """Yield the name, kind, width, parameter count and details of each input, hidden layer and output."""

    def format_parameter_count(prefix: str) -> str:
        return f"{count:,}" if (count := network.count_parameters(prefix)) else ""

    for name, input_spec in network.spec.inputs.items():
        width = sum(feature.input == name for feature in network.features)
        details = _describe_values(network.fitted.inputs[name])
        yield f"input {name}", input_spec.type, width, format_parameter_count(f"embeddings.{name}"), details
    spec, member_count = network.spec, network.fitted.ensemble_size
    for path, shapes in NetworkShapes(spec, len(network.features)).layers.items():
        name = "hidden" + "".join(f"[{key}]" for key in path if isinstance(key, int))
        # A residual block's own parameters are those of its projection.
        prefix = get_layer_node((*path, "projection") if shapes.layer.type == "residual" else path)
        width_text, details = format_shape(shapes.output), _describe_layer(shapes)
        if member_count > 1 and any(layer.type == "dense" for layer in spec.hidden[: int(path[1]) + 1]):
            width_text = f"{member_count} x {width_text}"
        yield name, shapes.layer.type, width_text, format_parameter_count(prefix), details
    for name, head in network.architecture.heads.items():
        details = ", ".join(filter(None, (head.activation, _describe_values(network.fitted.outputs[name]))))
        yield (
            f"output {name}",
            head.type,
            head.stop - head.start,
            format_parameter_count(f"outputs.{name}"),
            details,
        )


def _describe_layer(shapes: LayerShape) -> str:
    layer = shapes.layer
    details: list[str] = []
    if isinstance(layer, GraphLayer):
        details += (f"{count} {kind}" for kind, count in Counter(node.op for node in layer.nodes).items())
    if isinstance(layer, DropoutLayer):
        details.append(f"rate {layer.rate:g}")
    if isinstance(layer, Conv2dLayer | PoolLayer) and isinstance(shapes.input, ImageShape):
        window = layer.get_window(shapes.input)
        details.append(format_shape(window.size))
        details += [f"stride {format_shape(window.strides)}"] if window.strides != (1, 1) else []
    details += [layer.activation] if hasattr(layer, "activation") else []
    details += ["frozen"] if getattr(layer, "frozen", False) else []
    return ", ".join(details)


def _describe_values(stats: object) -> str:
    """Return the classes or the range in the preprocessing statistics of an input or an output."""
    if isinstance(stats, CategoricalStats | NumericStats) and stats.classes:
        names = list(map(str, stats.classes))
        if len(names) > MAX_LISTED_CLASSES + 1:
            names[MAX_LISTED_CLASSES:] = [f"and {len(names) - MAX_LISTED_CLASSES:,} more"]
        return f"classes {', '.join(names)}"
    if isinstance(stats, NumericStats) and stats.lower and stats.upper:
        notes = [f"from {min(stats.lower):g} to {max(stats.upper):g}"]
        notes += ["in bins"] * bool(stats.knots) + [f"by time of {cycle.name}" for cycle in stats.cycles]
        return ", ".join(notes + ["never negative"] * stats.is_nonnegative)
    return ""


def _describe_settings(record: TrainingRecord, network: Network) -> str:
    config = record.config
    unused_keys = {"patience"} if config.patience is None else set()
    unused_keys |= {"learning_rate", "schedule", "shuffle"} if config.optimizer == "lbfgs" else set()
    settings = config.model_dump(include={*TrainingSpec.model_fields, "patience"}, exclude=unused_keys)
    settings |= {"input decay": config.input_decay} if config.input_decay else {}
    settings |= {"starts": f"up to {config.restart_count}"} if config.restart_count > 1 else {}
    settings["loss"] = ", ".join(dict.fromkeys(loss for _, loss in network.architecture.losses))
    rows = [
        (key, f"{value:g}" if isinstance(value, float) else str(value).lower())
        for key, value in settings.items()
    ]
    return f"effective settings\n{format_table(rows)}"


def _describe_weights(layer: RawLayer) -> str:
    columns = zip([*layer.input_labels, "bias"], [*layer.weights.T, layer.bias], strict=True)
    rows = [(label, *(f"{value:.4g}" for value in column)) for label, column in columns]
    table = format_table(
        [("", *layer.unit_labels), *rows], right_aligned=range(1, len(layer.unit_labels) + 1)
    )
    return f"weights of {layer.name} ({layer.activation}), in raw units\n{table}"


def _describe_classes(output: OutputMetrics) -> Iterator[str]:
    """Yield the per-class metrics and, unless there are too many classes, the confusion matrix."""
    classes, title = output.classes, "by class"
    if len(classes) > MAX_TABULATED_CLASSES:
        classes = sorted(classes, key=lambda metrics: -metrics.rows)[:MAX_TABULATED_CLASSES]
        title = f"the {len(classes)} most frequent classes; --json has all"
    rows = [
        (
            metrics.label,
            f"{metrics.rows:,}",
            f"{metrics.precision:.3f}",
            f"{metrics.recall:.3f}",
            f"{metrics.f1:.3f}",
        )
        for metrics in classes
    ]
    yield f"{title}\n{format_table([('', 'rows', 'precision', 'recall', 'f1'), *rows], range(1, 5))}"
    if len(classes) == len(output.classes):
        labels = [metrics.label for metrics in classes]
        counts = [(label, *row) for label, row in zip(labels, output.confusion, strict=True)]
        table = format_table([("", *labels), *counts], right_aligned=range(1, len(labels) + 1))
        yield f"confusion matrix: rows are true classes, columns are predicted classes\n{table}"
