"""A spec's layers as graph nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from nnspec.compiler.features import FEATURES, Feature
from nnspec.compiler.graph_layer import add_graph_layer
from nnspec.compiler.initialization import (
    EMBEDDING_LIMIT,
    Parameter,
    initialize_batch_norm,
    initialize_conv2d,
    initialize_dense,
    initialize_layer_norm,
)
from nnspec.ir.graph import GraphBuilder, Op
from nnspec.ir.ops.encoding import Embedding
from nnspec.ir.ops.ensemble import AveragedDense, GroupedDense
from nnspec.ir.ops.linear import Add, Concat, Dense, Gather, Slice
from nnspec.ir.ops.nonlinear import ACTIVATIONS, Activation, LayerNorm
from nnspec.ir.ops.spatial import AveragePool, Conv2d, MaxPool
from nnspec.ir.ops.training import BatchNorm, Dropout
from nnspec.ir.windows import ImageShape
from nnspec.spec.schema import layers
from nnspec.spec.schema.base import KeyPath
from nnspec.spec.schema.graph_layer import GraphLayer
from nnspec.spec.schema.spatial_layers import MaxPoolLayer, SpatialLayer
from nnspec.spec.schema.spec import MAX_LAYERS, Spec
from nnspec.spec.shapes import NetworkShapes, get_image_shapes, get_projection_window

IMAGE, OTHER_FEATURES = "image", "other_features"
"""Names of the nodes into which a network with spatial layers splits its features."""


def get_layer_node(path: KeyPath) -> str:
    """Return the name of the node of the layer at `path`, which also prefixes its parameters' names."""
    return ".".join(map(str, path))


def get_activation_node(path: KeyPath) -> str:
    """Return the name of the node that applies the activation of the dense layer or output at `path`."""
    return f"activations.{get_layer_node(path)}"


class LayerBuilder:
    """Appends a spec's layers to a graph that holds its encoder.

    Attributes:
        declared_order: The indices of the features, in the order in which the spec lists their inputs.
        parameters: How each array that a model stores is initialised, in the order of their random draws.
    """

    def __init__(self, spec: Spec, builder: GraphBuilder, features: list[Feature], member_count: int) -> None:
        self._spec, self._builder, self._features = spec, builder, features
        self._member_count = member_count
        self._shapes = NetworkShapes(spec, len(features))
        positions = {name: index for index, name in enumerate(spec.inputs)}
        self.declared_order = np.argsort([positions[feature.input] for feature in features], kind="stable")
        self.parameters = {
            node.name: Parameter(builder.params[node.name], EMBEDDING_LIMIT)
            for node in builder.nodes.values()
            if isinstance(node.op, Embedding)
        }
        self._has_embeddings = bool(self.parameters)

    def add_hidden_layers(self, source: str) -> str:
        """Append all hidden layers after the node `source`, and return the node that the outputs read."""
        if isinstance(self._shapes.input, ImageShape):
            source = self._split_features(source)
        source = self._add_sequence(("hidden",), self._spec.hidden, source)
        last_layer = self._shapes.layers.get(("hidden", len(self._spec.hidden) - 1))
        is_image = last_layer is not None and isinstance(last_layer.output, ImageShape)
        return self._join_features(("outputs",), source) if is_image else source

    def add_dense(self, path: KeyPath, layer: layers.DenseBase, source: str, unit_count: int) -> str:
        """Append a dense layer that has `unit_count` units in each member of the ensemble."""
        if self._member_count > 1:
            return self._add_ensemble_layer(path, layer, source, unit_count)
        shape = (self._builder.get_width(source), unit_count)
        parameters = initialize_dense(self._spec, path, layer, shape, self._has_embeddings)
        if layer.weights and path in self._spec.first_layers:
            by_feature = parameters["weights"].initial_value[np.argsort(self.declared_order)]
            parameters["weights"] = parameters["weights"]._replace(initial_value=by_feature)
        return self._add_layer(path, Dense, source, parameters, has_bias=layer.bias is not False)

    def _add_ensemble_layer(
        self, path: KeyPath, layer: layers.DenseBase, source: str, unit_count: int
    ) -> str:
        count, is_first = self._member_count, path in self._spec.first_layers
        fan_in = self._builder.get_width(source) // (1 if is_first else count)
        op_type: Callable[..., Op]
        shapes: list[tuple[int, ...]]
        if is_first:
            op_type, shapes = Dense, [(fan_in, count * unit_count), (count * unit_count,)]
        elif isinstance(layer, layers.DenseLayer):
            op_type, shapes = GroupedDense, [(count, fan_in, unit_count), (count * unit_count,)]
        else:
            op_type, shapes = partial(AveragedDense, count), [(count * fan_in, unit_count), (unit_count,)]
        member = initialize_dense(self._spec, path, layer, (fan_in, unit_count), self._has_embeddings)
        parameters = {
            key: member[key]._replace(initial_value=np.broadcast_to(np.float32(0), shape))
            for key, shape in zip(("weights", "bias"), shapes, strict=True)
        }
        return self._add_layer(path, op_type, source, parameters, has_bias=layer.bias is not False)

    def _add_sequence(self, path: KeyPath, sequence: Sequence[layers.LayerSpec], source: str) -> str:
        for index, layer in enumerate(sequence):
            source = self._add_hidden_layer((*path, index), layer, source)
        return source

    def _add_hidden_layer(self, path: KeyPath, layer: layers.LayerSpec, source: str) -> str:
        builder, shape = self._builder, self._shapes.layers[path].input
        channel_count = shape.channels if isinstance(shape, ImageShape) else self._builder.get_width(source)
        match layer:
            case layers.DropoutLayer():
                stream = path[1] if len(path) == 2 else MAX_LAYERS + len(builder.nodes)
                return builder.add_node(get_layer_node(path), Dropout(layer.rate, int(stream)), source)
            case layers.BatchNormLayer():
                return self._add_layer(path, BatchNorm, source, initialize_batch_norm(channel_count))
            case layers.LayerNormLayer():
                return self._add_layer(path, LayerNorm, source, initialize_layer_norm(channel_count))
            case layers.ActivationLayer():
                return self._add_activation(path, layer.activation, source)
            case layers.ResidualLayer():
                return self._add_activation(path, layer.activation, self._add_residual(path, layer, source))
            case GraphLayer():
                return add_graph_layer(builder, get_layer_node(path), layer, source, self.parameters)
            case SpatialLayer():
                assert isinstance(shape, ImageShape)
                return self._add_spatial_layer(path, layer, shape, source)
        source = self._join_features(path, source) if isinstance(shape, ImageShape) else source
        pre_activation = self.add_dense(path, layer, source, layer.width)
        return builder.add_node(get_activation_node(path), ACTIVATIONS[layer.activation], pre_activation)

    def _add_spatial_layer(self, path: KeyPath, layer: SpatialLayer, shape: ImageShape, source: str) -> str:
        builder, name, window = self._builder, get_layer_node(path), layer.get_window(shape)
        if isinstance(layer, layers.Conv2dLayer):
            op_type = partial(Conv2d, shape, window, groups=layer.groups)
            parameters = initialize_conv2d(layer, window.size, shape.channels)
            convolution = self._add_layer(path, op_type, source, parameters, layer.bias)
            return self._add_activation(path, layer.activation, convolution)
        if not isinstance(layer, MaxPoolLayer):
            return builder.add_node(name, AveragePool(shape, window), source)
        previous = builder.nodes[source]
        if not (isinstance(previous.op, Activation) and previous.op.is_monotone):
            return builder.add_node(name, MaxPool(shape, window), source)
        # A monotone activation commutes with the maximum, and has fewer elements after it.
        pooled = builder.add_node(name, MaxPool(shape, window), *previous.inputs)
        return builder.add_node(get_activation_node(path), previous.op, pooled)

    def _add_residual(self, path: KeyPath, layer: layers.ResidualLayer, source: str) -> str:
        branch = self._add_sequence((*path, "layers"), layer.layers, source)
        _, shape, output_shape, _ = self._shapes.layers[path]
        shortcut, projection_path = source, (*path, "projection")
        if isinstance(output_shape, ImageShape) and output_shape != shape:
            assert isinstance(shape, ImageShape)
            window = get_projection_window(shape, output_shape)
            conv = layers.Conv2dLayer(type="conv2d", filters=output_shape.channels, initializer="lecun")
            parameters = initialize_conv2d(conv, window.size, shape.channels)
            op_type = partial(Conv2d, shape, window)
            shortcut = self._add_layer(projection_path, op_type, source, parameters, has_bias=False)
        elif output_shape != shape:
            source = self._join_features(path, source) if isinstance(shape, ImageShape) else source
            dense = layers.DenseLayer(units=self._builder.get_width(branch), bias=False, initializer="lecun")
            shortcut = self.add_dense(projection_path, dense, source, dense.width)
        return self._builder.add_node(get_layer_node(path), Add(), branch, shortcut)

    def _add_activation(self, path: KeyPath, activation: str, source: str) -> str:
        if activation == "linear":
            return source
        return self._builder.add_node(get_activation_node(path), ACTIVATIONS[activation], source)

    def _split_features(self, centered: str) -> str:
        """Add `IMAGE`, the images stacked as channels, and any `OTHER_FEATURES`. Return the first.

        The channels follow the order of the features, which fine-tuning keeps if its spec reorders `inputs`.
        """
        shapes = get_image_shapes(self._spec)
        sources = np.array([feature.input if feature.kind == "value" else "" for feature in self._features])
        images = [
            np.flatnonzero(sources == name).reshape(-1, shapes[name].channels)
            for name in dict.fromkeys(feature.input for feature in self._features)
            if name in shapes
        ]
        image_indices = np.hstack(images).ravel()
        if len(other_indices := np.setdiff1d(np.arange(len(sources)), image_indices)):
            self._select_elements(OTHER_FEATURES, centered, other_indices)
        return self._select_elements(IMAGE, FEATURES, image_indices)

    def _select_elements(self, name: str, source: str, indices: np.ndarray) -> str:
        if (np.diff(indices) != 1).any():
            return self._builder.add_layer(name, Gather, source, indices=indices.astype(np.int32))
        if len(indices) == self._builder.get_width(source):
            return source
        return self._builder.add_node(name, Slice(int(indices[0]), int(indices[-1]) + 1), source)

    def _join_features(self, path: KeyPath, image: str) -> str:
        """Return the flat value that the dense layer at `path` reads: `image`, then the other features."""
        if OTHER_FEATURES not in self._builder.nodes:
            return image
        return self._builder.add_node(f"joined.{get_layer_node(path)}", Concat(), image, OTHER_FEATURES)

    def _add_layer(
        self,
        path: KeyPath,
        op_type: Callable[..., Op],
        source: str,
        parameters: Mapping[str, Parameter],
        has_bias: bool = True,
    ) -> str:
        """Add an operator with `parameters`. Without `has_bias`, its bias remains a constant of zeros."""
        name = get_layer_node(path)
        stored = {key: parameter for key, parameter in parameters.items() if has_bias or key != "bias"}
        self.parameters |= {f"{name}.{key}": parameter for key, parameter in stored.items()}
        arrays = {key: parameter.initial_value for key, parameter in parameters.items()}
        return self._builder.add_layer(name, op_type, source, **arrays)
