"""From a spec to its graph: the encoder, the hidden layers and the outputs."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from nnspec.compiler.constraint_layers import ConstraintLayerBuilder
from nnspec.compiler.features import CENTERING, EncoderBuilder
from nnspec.compiler.heads import Head
from nnspec.compiler.layers import LayerBuilder, get_activation_node
from nnspec.compiler.nonnegative import add_nonnegative_bounds
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.ir.graph import Graph, GraphBuilder
from nnspec.ir.ops.linear import Concat, Slice
from nnspec.spec.ensemble_rules import list_ensemble_conflicts
from nnspec.spec.schema.spec import Spec
from nnspec.spec.shape_rules import validate_shapes

LOGITS, PREDICTIONS = "logits", "predictions"
"""Names of the nodes that hold all outputs side by side, before and after their activations."""
UNCONSTRAINED_LOGITS = "unconstrained_logits"
MAX_UNSCALED_BINS = 3


class SpecLowering:
    """The graph of a spec, in training form.

    Attributes:
        features: What each input of the first layer holds.
        declared_order: The indices of the features, in the order in which the spec lists their inputs.
        parameters: How each array that a model stores is initialised, in the order of their random draws.
        constants: The graph's other arrays, which come from `fitted`.
        raw_logits: The node that the constraint layers read, or `LOGITS` if there are none.
    """

    def __init__(self, spec: Spec, fitted: PreprocessingState, heads: Mapping[str, Head]) -> None:
        self.spec, self._builder = spec, GraphBuilder()
        self.heads, self._constraints = heads, add_nonnegative_bounds(fitted, heads)
        self.raw_logits = UNCONSTRAINED_LOGITS if self._constraints and self._constraints.bounds else LOGITS
        encoder = EncoderBuilder(self._builder, fitted, encodes_missing=not spec.is_unscaled)
        self.features = encoder.features
        widths = {name: len(head.scale) for name, head in heads.items()}
        feature_count, logit_count = len(self.features), sum(widths.values())
        spec.raise_issues(validate_shapes(spec, feature_count, widths))
        if fitted.constraints and not fitted.constraints.has_valid_indices(feature_count, logit_count):
            raise spec.make_error((), "the stored constraints do not fit this network", "Train it again.")
        _validate_ensemble_size(spec, fitted.ensemble_size)
        self._layers = LayerBuilder(spec, self._builder, self.features, fitted.ensemble_size)
        self.declared_order, self.parameters = self._layers.declared_order, self._layers.parameters
        centered = encoder.add_centering()
        if fitted.ensemble_size > 1 and centered == CENTERING:
            self._shrink_bins()
        source = self._layers.add_hidden_layers(centered)
        self.graph: Graph
        self.graph, arrays = self._builder.build_graph(self._add_outputs(heads, source))
        self.constants = {name: array for name, array in arrays.items() if name not in self.parameters}

    def _shrink_bins(self) -> None:
        """Scale each column's bins by 1 / sqrt(their count), so that more bins do not fit more noise."""
        columns = [
            (feature.input, feature.element) if feature.kind == "bin" else None for feature in self.features
        ]
        bin_counts = Counter(filter(None, columns))
        factors = [
            min(math.sqrt(MAX_UNSCALED_BINS / bin_counts[column]), 1) if column else 1 for column in columns
        ]
        for name in self._builder.nodes[CENTERING].op.parameter_names:
            self._builder.params[name] = self._builder.params[name] * np.array(factors, np.float32)

    def _add_outputs(self, heads: Mapping[str, Head], source: str) -> str:
        builder, outputs, predictions = self._builder, self.spec.outputs, []
        logits = [
            self._layers.add_dense(("outputs", name), outputs[name], source, len(heads[name].scale))
            for name in heads
        ]
        builder.add_node(self.raw_logits, Concat(), *logits)
        if self._constraints and self._constraints.bounds:
            clamped = ConstraintLayerBuilder(builder, self._constraints).add_bounds(self.raw_logits)
            builder.add_node(LOGITS, Concat(), clamped)
        for name, head in heads.items():
            columns = builder.add_node(f"{LOGITS}.{name}", Slice(head.start, head.stop), LOGITS)
            predictions.append(builder.add_node(get_activation_node(("outputs", name)), head.op, columns))
        return builder.add_node(PREDICTIONS, Concat(), *predictions)


def _validate_ensemble_size(spec: Spec, size: int) -> None:
    """Raise if `spec` conflicts with the `size` of a trained model, which fine-tuning and checking keep."""
    declared_size = spec.training.ensemble_size
    if "ensemble_size" in spec.training.model_fields_set and declared_size not in ("auto", size):
        message = f"this is {declared_size}, and the model has {size} member(s)"
        raise spec.make_error(("training", "ensemble_size"), message, "Omit it, or train a new model.")
    for path, message in list_ensemble_conflicts(spec) if size > 1 else ():
        raise spec.make_error(path, message, "Train a new model with `training.ensemble_size: 1`.")
