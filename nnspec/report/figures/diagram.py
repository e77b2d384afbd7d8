"""The network diagram: a column of nodes for each layer, and edges that show the weights of small layers."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nnspec.compiler.raw_weights import compute_raw_layers
from nnspec.ir.windows import ImageShape
from nnspec.model.model import Model
from nnspec.report.core.figure import (
    BLUE,
    MUTED_COLOR,
    ORANGE,
    Figure,
    estimate_text_width,
    format_number,
    truncate_label,
)
from nnspec.report.core.templating import render_template
from nnspec.spec.schema.graph_layer import GraphLayer
from nnspec.spec.schema.layers import Conv2dLayer, DenseLayer, ResidualLayer, starts_with_dense
from nnspec.spec.shapes import NetworkShapes, format_shape

MAX_NODES, MAX_HIDDEN_LAYERS, MAX_LABELED_EDGES, MAX_LABELED_TARGETS = 8, 4, 12, 3
ELLIPSIS = "\N{VERTICAL ELLIPSIS}"
HEADER_HEIGHT, FOOTER_HEIGHT, SIDE_MARGIN = 46, 10, 6


@dataclass
class DiagramNode:
    label: str = ""
    bias: str = ""
    x: float = 0
    y: float = 0


@dataclass
class DiagramColumn:
    heading: str
    subheading: str
    nodes: list[DiagramNode]
    weights: Any = None
    """The incoming weights `[units, inputs]`, or `None` if they are not shown."""
    following_layers: list[str] = field(default_factory=list)
    """The names of the layers without weights that follow this one, such as dropout and pooling."""
    is_ellipsis: bool = False
    is_dense: bool = True
    """Whether it is fully connected to the column before it, and to nothing else."""


class DiagramEdge(NamedTuple):
    source: DiagramNode
    target: DiagramNode
    color: str = MUTED_COLOR
    width: float = 0.7
    opacity: float = 0.45
    label: str = ""
    label_position: float = 0.5
    """From 0 at the source to 1 at the target."""


def draw_network(model: Model, show_weights: bool = True) -> Figure:
    columns = _build_columns(model)
    has_only_dense_layers = all(column.is_dense for column in columns)
    _elide_columns(columns, show_weights and has_only_dense_layers and starts_with_dense(model.spec.hidden))
    show_values = all(_can_label_edges(column.weights) for column in columns[1:])
    edges_cross = any(len(source.nodes) > 1 < len(target.nodes) for source, target in pairwise(columns))
    radius, x_step, y_step = (19, 124, 88 if edges_cross else 56) if show_values else (10, 88, 29)
    left, right = (
        SIDE_MARGIN
        + round(max(36, *(radius + 8 + estimate_text_width(node.label, 13) for node in column.nodes)))
        for column in (columns[0], columns[-1])
    )
    x_step = max(x_step, (300 - left - right) // (len(columns) - 1))
    body_height = max(y_step * max(len(column.nodes) for column in columns), 110)
    for column_index, column in enumerate(columns):
        for node_index, node in enumerate(column.nodes):
            node.x = left + column_index * x_step
            node.y = HEADER_HEIGHT + body_height / 2 + (node_index - (len(column.nodes) - 1) / 2) * y_step
    edges = [edge for source, target in pairwise(columns) for edge in _build_edges(source, target)]
    width, footer_y = left + x_step * (len(columns) - 1) + right, HEADER_HEIGHT + body_height
    height = footer_y + FOOTER_HEIGHT + 15 * max(len(column.following_layers) for column in columns)
    sizes = {"width": width, "height": height, "radius": radius, "footer_y": footer_y}
    svg = render_template(
        "diagram.svg", columns=columns, edges=edges, show_values=show_values, ellipsis=ELLIPSIS, **sizes
    )
    if show_values:
        caption = "Weights are on the edges and biases in the nodes, in raw units."
    elif any(column.weights is not None for column in columns):
        caption = "Blue weights are positive and orange ones negative. Width shows magnitude."
    elif has_only_dense_layers:
        caption = "Consecutive layers are fully connected."
    else:
        caption = "A node of an image is a channel. A residual block or an imported graph is one column."
    return Figure("The network", caption, svg, width, height)


def _build_columns(model: Model) -> list[DiagramColumn]:
    spec, raw_layers = model.spec, compute_raw_layers(model.network, model.inference)
    features, subheading = model.network.features, ""
    input_labels = [features[index].label for index in model.network.declared_order]
    shapes = NetworkShapes(spec, len(features))
    if len(input_labels) > MAX_NODES:
        subheading = f"{len(input_labels):,} features"
        if len(spec.inputs) > 1 or not model.fitted.numeric_inputs:  # One node for each input, not feature.
            input_labels = list(spec.inputs)
    columns = [
        DiagramColumn("input", subheading, [DiagramNode(truncate_label(label, 18)) for label in input_labels])
    ]
    remaining_layers = iter(raw_layers)
    for index, layer_spec in enumerate(spec.hidden):
        if isinstance(layer_spec, DenseLayer):
            layer = next(remaining_layers)
            nodes = [DiagramNode(bias=_format_bias(layer_spec, bias)) for bias in layer.bias]
            columns.append(
                DiagramColumn(layer.name, f"{len(nodes):,} {layer.activation}", nodes, layer.weights)
            )
        elif isinstance(layer_spec, Conv2dLayer | ResidualLayer | GraphLayer):
            shape = shapes.layers["hidden", index].output
            nodes = [
                DiagramNode() for _ in range(shape.channels if isinstance(shape, ImageShape) else shape or 1)
            ]
            columns.append(DiagramColumn(layer_spec.type, format_shape(shape), nodes, is_dense=False))
        else:
            columns[-1].following_layers.append(layer_spec.type.replace("_", " "))
    outputs = list(remaining_layers)
    is_single_category = [output.type for output in spec.outputs.values()] == ["category"]
    classes = model.fitted.outputs[outputs[0].name].classes if is_single_category else None
    nodes = [
        DiagramNode(truncate_label(label, 18), _format_bias(spec.outputs[layer.name], bias))
        for layer in outputs
        for label, bias in zip(classes or layer.unit_labels, layer.bias, strict=True)
    ]
    heading = truncate_label(outputs[0].name, 12) if classes else "output"
    activations = truncate_label(", ".join(dict.fromkeys(layer.activation for layer in outputs)), 18)
    return [
        *columns,
        DiagramColumn(heading, activations, nodes, np.vstack([layer.weights for layer in outputs])),
    ]


def _elide_columns(columns: list[DiagramColumn], show_weights: bool) -> None:
    """Replace the layers and units that do not fit with ellipses, and drop the weights that touch them."""
    if (hidden_count := len(columns) - 2) > MAX_HIDDEN_LAYERS:
        columns[2:-2] = [
            DiagramColumn(f"{hidden_count - 2} more", "layers", [DiagramNode()], is_ellipsis=True)
        ]
    for source, target in pairwise(columns):
        if not show_weights or source.is_ellipsis or max(np.shape(target.weights), default=0) > MAX_NODES:
            target.weights = None
    for column in columns:
        if len(column.nodes) > MAX_NODES:
            column.nodes[MAX_NODES - 3 : -2] = [DiagramNode(ELLIPSIS)]


def _format_bias(layer_spec: Any, bias: float) -> str:
    return "" if layer_spec.bias is False and not bias else format_number(bias)


def _can_label_edges(weights: Any) -> bool:
    if weights is None or weights.size > MAX_LABELED_EDGES:
        return False
    return len(weights) <= MAX_LABELED_TARGETS or weights.shape[1] == 1


def _build_edges(source_column: DiagramColumn, target_column: DiagramColumn) -> list[DiagramEdge]:
    sources = [node for node in source_column.nodes if node.label != ELLIPSIS]
    targets = [node for node in target_column.nodes if node.label != ELLIPSIS]
    if (weights := target_column.weights) is None:
        return [DiagramEdge(source, target) for source in sources for target in targets]
    # Labels go where the edges of one source have diverged, but have not yet crossed those of the next.
    label_position = 0.5 if 1 in weights.shape else 0.31 if len(targets) == 2 else 0.26
    max_magnitude, edges = np.abs(weights).max() or 1.0, []
    for (target_index, source_index), weight in np.ndenumerate(weights):
        magnitude = abs(weight) / max_magnitude
        color = BLUE if weight > 0 else ORANGE if weight < 0 else MUTED_COLOR
        width, opacity = 0.8 + 2 * magnitude, 0.45 + 0.5 * magnitude
        source, target = sources[source_index], targets[target_index]
        edges.append(
            DiagramEdge(source, target, color, width, opacity, format_number(weight), label_position)
        )
    return edges
