"""Evaluates a claim's expressions at a batch of points. The network runs only if an expression reads it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from nnspec.claims.core import rounding
from nnspec.claims.core.domain import Domain
from nnspec.claims.core.rounding import Approximation, ErrorKind
from nnspec.claims.core.weights import get_weight_values
from nnspec.compiler.architecture import Architecture
from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.layers import get_activation_node
from nnspec.compiler.lowering import LOGITS, PREDICTIONS
from nnspec.compiler.xla_options import jit_once
from nnspec.data.core.table import CategoricalColumn
from nnspec.data.encoding import InputBatch
from nnspec.data.preprocessing_state import NumericStats
from nnspec.ir.arrays import Params
from nnspec.ir.cost import count_multiply_adds
from nnspec.ir.lazy_jax import jax, jnp
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.nonlinear import Activation
from nnspec.ir.ops.training import TrainingOp
from nnspec.model.forward import BLOCK_SIZES
from nnspec.model.model import Model
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.error_bounds import ErrorBounds, may_change_argmax
from nnspec.spec.expressions.evaluator import ExpressionEvaluator, ValueCache
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF, cast_to_float64

MAX_BLOCK_COST = 2**19
"""Padding a block up to this many multiply-adds is cheaper than compiling a smaller block size."""
WEIGHT_ROUNDING_COUNT = 4
"""A weight is rounded when it is stored, and by the update or the scaling that produced it."""

type BatchFunction = Callable[[InferenceModel, InputBatch], Any]


class OutputValues(NamedTuple):
    """One output at a batch of points. Each field is `[cases, width]`."""

    logits: Any
    values: Any
    """Numbers in raw units, or probabilities."""
    class_indices: Any
    """`None` for an output without classes."""


def _select_rows(arrays: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], arrays)


def _compute_layers(inference: InferenceModel, batch: InputBatch) -> dict[str, Any]:
    values, activations = inference.evaluate_nodes(batch), inference.graph.find_nodes(Activation)
    return {name: values[name] for name in (LOGITS, PREDICTIONS, *(node.name for node in activations))}


def _compute_features_and_params(inference: InferenceModel, batch: InputBatch) -> Any:
    """Return `compute_features`, and the parameters of the later layers with a batch axis of size 1."""
    nodes = rounding.extract_layers(inference.graph).nodes
    params = {name: inference.params[name][None] for node in nodes for name in node.op.parameter_names}
    return rounding.compute_features(inference, batch), params


def _map_over_params(
    function: BatchFunction, architecture: Architecture, fixed: Params, generated: Params, batches: InputBatch
) -> Any:
    """Apply `function` to each case, with its own `generated` parameters and its own batch of one row."""

    def run_case(params: Params, batch: InputBatch) -> Any:
        return _select_rows(function(architecture.to_inference(fixed | params), batch), 0)

    return jax.vmap(run_case)(generated, batches)


class BatchEvaluator:
    """Evaluates expressions in float64, on the float32 results that `predict` gives.

    Args:
        points: `[cases, dimensions]` of `domain`.
        generated_params: Parameters with a leading axis of cases, which replace those of `model`.
        metrics: The values of the names that a `measured` claim reads: numbers, or lists over groups.
    """

    xp: Any = np
    float_type: Any = np.float64
    uses_model_forward_pass = True
    """Whether outputs come from the forward pass of `predict`, instead of `layers`."""
    derives_tolerances = True
    """Whether a default tolerance covers rounding error, or is 0. A gradient needs none."""
    has_fixed_inputs = False
    """Whether the search changes only the weights, so that a condition on inputs has no useful margin."""

    def __init__(
        self,
        model: Model,
        domain: Domain,
        points: Any,
        generated_params: Params | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.domain, self.points, self.generated_params = model, domain, points, generated_params
        self.metrics = metrics or {}
        self._values: ValueCache = {}
        self._approximations: dict[ErrorKind, dict[str, Approximation]] = {}

    @property
    def expression_evaluator(self) -> ExpressionEvaluator:
        bound_leaf_error = partial(self._bound_leaf_error, "tolerance") if self.derives_tolerances else None
        return ExpressionEvaluator(self._evaluate_leaf, self.xp, self._values, bound_leaf_error)

    def bound_errors(self, kind: ErrorKind) -> ErrorBounds:
        """Return a function from an expression to a bound `[cases, size]` on its rounding error."""
        bound_leaf_error = partial(self._bound_leaf_error, kind)
        return ErrorBounds(self.expression_evaluator, bound_leaf_error, kind != "batch_size")

    def is_stable(self, node: tree.Expr | None) -> Any:
        """Return whether `node` has the same value at every batch size, `[cases]`."""
        is_stable = np.ones(len(self.points), bool)
        return is_stable if node is None else is_stable & ~self.bound_errors("batch_size")(node).any(axis=1)

    def select_cases(self, index: Any) -> BatchEvaluator:
        generated = self.generated_params
        params = generated and {name: array[index] for name, array in generated.items()}
        return BatchEvaluator(self.model, self.domain, self.points[index], params, self.metrics)

    def evaluate_node(self, node: tree.Expr) -> Any:
        """Return the value `[cases, size]` of `node`."""
        value = self.expression_evaluator(node)
        shape = len(self.points), value.shape[-1]
        return value if value.shape == shape else self.xp.broadcast_to(value, shape)

    def is_true(self, node: tree.Expr | None) -> Any:
        """Return `[cases]`, which is false where `node` is NaN, and all true for `None`."""
        return np.ones(len(self.points), bool) if node is None else self.evaluate_node(node)[:, 0] == 1

    def get_class_indices(self, name: str) -> Any:
        """Return the class index `[cases, 1]` of an input or output, which is negative where it has none."""
        if name in self.domain.input_slices:
            return self.domain.get_class_indices(name, self.points, self.xp)
        _, values, class_indices = self.outputs[name]
        return self.xp.where(self.xp.isnan(values).any(axis=1, keepdims=True), -1, class_indices)

    @cached_property
    def outputs(self) -> dict[str, OutputValues]:
        output_layer = self._compute_output_layer()
        if self.xp is np:  # A reduction over a few classes is many times faster in column-major order.
            output_layer = map(np.asfortranarray, output_layer)
        logits, predictions = map(self.model.inference.split_outputs, output_layer)
        outputs = {}
        for name, head in self.model.inference.heads.items():
            values = head.to_raw_units(predictions[name]).reshape(logits[name].shape)
            class_indices = head.predict_class(logits[name])[:, None] if head.has_classes else None
            values = self._cast_output(name, values).astype(self.float_type)
            outputs[name] = OutputValues(logits[name].astype(self.float_type), values, class_indices)
        return outputs

    @cached_property
    def layers(self) -> Any:
        """The values of the activation nodes, of `LOGITS` and of `PREDICTIONS`, by node name."""
        if self._numpy_inference is None:
            return self._map_cases(_compute_layers)
        with np.errstate(all="ignore"):
            return _compute_layers(self._numpy_inference, self._encode_batch())

    def approximate_layers(self, kind: ErrorKind) -> dict[str, Approximation]:
        """Return each node's values in float64, with a bound on the error of its float32 values."""
        if kind not in self._approximations:
            features, pooling_error, params = self.encoder_outputs
            inference = self._numpy_inference or self.model.inference
            offset = self.model.fitted.float64_offset
            with np.errstate(all="ignore"):
                error = rounding.bound_encoder_error(inference, self.points[:, : len(offset)] - offset, kind)
                inputs = Approximation(features, error + pooling_error)
                self._approximations[kind] = rounding.propagate_errors(inference.graph, params, inputs, kind)
        return self._approximations[kind]

    @cached_property
    def encoder_outputs(self) -> tuple[Any, Any, Any]:
        """The features, their pooling error, and the parameters of the layers that read them."""
        if (inference := self._numpy_inference) is None:
            (features, error), params = self._map_cases(_compute_features_and_params)
        else:
            with np.errstate(all="ignore"):
                features, error = rounding.compute_features(inference, self._encode_batch())
            params = inference.params
        return features.astype(float), error.astype(float), params

    @cached_property
    def _numpy_inference(self) -> InferenceModel | None:
        """The model with any generated parameters in place, or `None` if they need `jax.vmap`.

        A dense layer takes a leading axis of cases, so the graph is used before any layers are merged.
        """
        if (generated := self.generated_params) is None:
            return self.model.inference
        architecture = self.model.network.architecture
        graph, params = architecture.graph, architecture.constants | self.model.params | generated
        dense_names = {name for node in graph.find_nodes(Dense) for name in node.op.parameter_names}
        if graph.find_nodes(TrainingOp) or not generated.keys() <= dense_names:
            return None
        return InferenceModel(graph, params, architecture.heads)

    def _encode_batch(self) -> InputBatch:
        if self.domain.text_pools:
            return self.domain.encode_points(self.points).take_batch(np.arange(len(self.points)))
        return InputBatch(*self.domain.encode_arrays(self.points), {})

    def _map_cases(self, function: BatchFunction) -> Any:
        """Apply `function` to each case with its generated parameters, in compiled blocks of equal size."""
        model, generated, count = self.model, self.generated_params, len(self.points)
        assert generated is not None
        row_cost = max(
            model.network.parameter_count, count_multiply_adds(model.inference.graph, model.inference.params)
        )
        size = next((size for size in BLOCK_SIZES if size * row_cost <= MAX_BLOCK_COST), BLOCK_SIZES[-1])
        encoded = self.domain.encode_points(self.points)
        fixed = {name: array for name, array in model.params.items() if name not in generated}
        run_block = partial(jit_once(_map_over_params, 0), function, model.network.architecture, fixed)
        results = [
            run_block(_select_rows(generated, rows), encoded.take_batch(rows[:, None]))
            for rows in np.resize(np.arange(count), (-(-count // size), size))
        ]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *results)

    def _compute_output_layer(self) -> Any:
        """Return the logits and the predictions of all outputs, each `[cases, units]`."""
        if self.generated_params is not None or not self.uses_model_forward_pass:
            return self.layers[LOGITS], self.layers[PREDICTIONS]
        return self.model.run_forward_pass(self.domain.encode_points(self.points))

    def _has_float64_output(self, name: str) -> bool:
        """Return whether `predict` gives this output in float64, as it does for a target far from zero."""
        stats = self.model.fitted.outputs[name]
        return isinstance(stats, NumericStats) and bool(stats.float64_offset.any())

    def _cast_output(self, name: str, values: Any) -> Any:
        return values if self._has_float64_output(name) else values.astype(np.float32)

    def _evaluate_leaf(self, node: tree.Expr) -> Any:
        xp, input_slices = self.xp, self.domain.input_slices
        match node:
            case tree.Value(name) if name in input_slices:
                return self.points[:, input_slices[name]]
            case tree.Value(name) | tree.Probability(name):
                return self.outputs[name].values
            case tree.Logit(name):
                return self.outputs[name].logits
            case tree.ClassEquals(name, index):
                indices = self.get_class_indices(name)
                return xp.where(indices < 0, 0.0 if name in input_slices else xp.nan, indices == index)
            case tree.ClassValue(name, class_values):
                return xp.asarray([*class_values, np.nan, np.nan])[self.get_class_indices(name)]
            case tree.Missing(name) if name not in self.domain.text_pools:
                return xp.isnan(self.points[:, input_slices[name]]) * 1.0
            case tree.Missing(name):
                return self._match_texts(name, lambda text: not text)
            case tree.TextMatch(name, pattern, is_substring):
                return self._match_texts(
                    name, lambda text: pattern in text if is_substring else pattern == text
                )
            case tree.Hidden() | tree.Weight() if self._reads_ensemble_unit(node):
                raise ExpressionError(
                    f"`{node.text}` is ambiguous in an ensemble of {self.model.fitted.ensemble_size} members",
                    "Use only inputs and outputs, or train with `training.ensemble_size: 1`.",
                )
            case tree.Hidden(layer):
                return self.layers[get_activation_node(("hidden", layer))].astype(self.float_type)
            case tree.Weight():
                weights = get_weight_values(self.model, node, self.generated_params or {})
                return weights.astype(self.float_type)
            case tree.Metric(name):
                metrics = {"parameters": self.model.network.parameter_count, **self.metrics}
                return xp.asarray(np.array(metrics[name], float, ndmin=2))
        raise AssertionError(node)

    def _reads_ensemble_unit(self, node: tree.Expr) -> bool:
        """Return whether each member has its own `node`. Expressions are typed with one member's widths."""
        outputs = self.model.spec.outputs
        is_output_bias = isinstance(node, tree.Weight) and node.source is None and node.layer in outputs
        return self.model.fitted.ensemble_size > 1 and not is_output_bias

    def _match_texts(self, name: str, predicate: Callable[[str], bool]) -> Any:
        texts, dimension = self.domain.text_pools[name].texts, self.domain.input_slices[name].start
        indices, inverse = np.unique(self.points[:, dimension], return_inverse=True)
        return np.array([predicate(texts[int(index)]) for index in indices], float)[inverse, None]

    def _bound_leaf_error(self, kind: ErrorKind, node: tree.Expr) -> Any:
        factor = 2 if kind == "batch_size" else 1  # Each of two runs can be that far from the float64 value.
        match node:
            case tree.Weight() if kind != "batch_size":
                return WEIGHT_ROUNDING_COUNT * FLOAT32_UNIT_ROUNDOFF * abs(self.expression_evaluator(node))
            case tree.Hidden(layer):
                return factor * self.approximate_layers(kind)[get_activation_node(("hidden", layer))].error
            case tree.FieldReference(name) if name in self.model.spec.outputs:
                return factor * self._bound_output_error(kind, node)
        return 0.0

    def _bound_output_error(self, kind: ErrorKind, node: tree.FieldReference) -> Any:
        head, output_layer = self.model.inference.heads[node.name], self.approximate_layers(kind)[LOGITS]
        logits = Approximation(
            *(np.asfortranarray(array[:, head.start : head.stop]) for array in output_layer)
        )
        if isinstance(node, tree.Logit):
            return logits.error
        if isinstance(node, tree.ClassEquals | tree.ClassValue):
            may_flip = (logits.error != 0) & ~(abs(logits.value - head.cutoff) > logits.error)
            may_change = may_flip if head.is_scalar else may_change_argmax(*logits)
            return np.where(may_change & (kind == "batch_size"), np.inf, 0)
        error = rounding.bound_activation(head.op, logits, kind).error * abs(head.scale)
        is_rescaled = (head.scale != 1).any() or head.center.any()
        if is_rescaled and not self._has_float64_output(node.name):
            is_rounded = (error != 0) | (kind != "batch_size")
            error = error + is_rounded * FLOAT32_UNIT_ROUNDOFF * abs(self.expression_evaluator(node))
        return error


class PredictEvaluator(BatchEvaluator):
    """Computes outputs through the code of `predict`, from the rows that a counterexample reports."""

    @cached_property
    def outputs(self) -> dict[str, OutputValues]:
        table = self.domain.to_table(self.domain.to_rows(self.points))
        # `predict_tables` logs its input diagnostics only when it is exhausted, which `next` avoids.
        columns = iter(next(self.model.predict_tables([table])).values())
        logits, outputs = self.model.compute_logits(table), {}
        for name in self.model.spec.outputs:
            classes = next(columns) if self.model.inference.heads[name].has_classes else None
            values = np.column_stack([np.asarray(next(columns), float) for _ in logits[name].T])
            class_indices = classes.codes[:, None] if isinstance(classes, CategoricalColumn) else None
            outputs[name] = OutputValues(logits[name].astype(float), values, class_indices)
        return outputs

    def select_row(self, index: int) -> PredictEvaluator:
        """Return the evaluator of one case, which reuses this batch's predictions."""
        row = PredictEvaluator(self.model, self.domain, self.points[[index]])
        row.outputs = {
            name: OutputValues(*(None if array is None else array[[index]] for array in output))
            for name, output in self.outputs.items()
        }
        features, pooling_error, params = self.encoder_outputs
        row.encoder_outputs = features[[index]], pooling_error[[index]], params
        return row


class Float64Evaluator(BatchEvaluator):
    """Runs the same weights and inputs in float64, to distinguish a real change from float32 rounding."""

    uses_model_forward_pass = False

    @cached_property
    def layers(self) -> Any:
        inference, batch = self.model.inference, self._encode_batch()
        inference = replace(inference, params=cast_to_float64(inference.params))
        with np.errstate(all="ignore"):
            return _compute_layers(inference, batch._replace(numbers=batch.numbers.astype(float)))

    def _cast_output(self, name: str, values: Any) -> Any:
        return values


class ProbeEvaluator(BatchEvaluator):
    """Evaluates the probes of a finite difference, without the error analysis that a verdict needs."""

    derives_tolerances = False


class JaxEvaluator(ProbeEvaluator):
    """Evaluates traced points, for gradients. It does not support text inputs."""

    xp, float_type, uses_model_forward_pass = jnp, np.float32, False

    @cached_property
    def layers(self) -> Any:
        model, batch = self.model, InputBatch(*self.domain.encode_arrays(self.points, self.xp), {})
        if self.generated_params is None:
            return jit_once(_compute_layers)(model.inference, batch)
        batches = jax.tree.map(lambda array: array[:, None], batch)
        return jit_once(_map_over_params, 0)(
            _compute_layers, model.network.architecture, model.params, self.generated_params, batches
        )
