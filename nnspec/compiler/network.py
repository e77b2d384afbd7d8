"""The compiler's entry point: from a spec and its preprocessing state to pure JAX functions."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnspec.compiler.architecture import Architecture
from nnspec.compiler.class_weights import compute_class_weights
from nnspec.compiler.features import get_graph_inputs
from nnspec.compiler.heads import build_heads
from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.lowering import SpecLowering
from nnspec.compiler.monotone import build_polarities, list_declared_directions
from nnspec.compiler.named_arrays import to_input_batch, to_loss_targets, to_named_inputs, to_named_targets
from nnspec.compiler.row_factors import apply_exposures, to_loss_factors, to_named_exposures, to_named_weights
from nnspec.compiler.xla_options import jit_once
from nnspec.data.core.table import Table
from nnspec.data.encoding import InputBatch
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.data.readers.column_names import OutputMode
from nnspec.data.readers.tables import read_table
from nnspec.data.splits import DataSources, Splits
from nnspec.errors import NnspecError
from nnspec.ir.arrays import Array, Params
from nnspec.ir.lazy_jax import jax, jnp
from nnspec.ir.ops.training import TrainingContext
from nnspec.spec.loading import SpecLike, load_spec
from nnspec.spec.schema.spec import Spec

if TYPE_CHECKING:
    from nnspec.model.model import Model

RUNNING_AVERAGE = r"hidden\.[\w.]+\.(mean|variance)"


def compile(spec: SpecLike, data: Any = None) -> Network:
    """Return a spec's pure functions, with preprocessing fitted on `data` or on its training rows."""
    from nnspec.compiler.constraints.fitting import fit_constraints  # A saved model has its constraints.

    spec = load_spec(spec)
    splits = DataSources(spec, data).load_splits(spec.training.seed)
    network = Network(spec, fit_constraints(spec, fit_preprocessing(spec, splits.train)))
    network._splits, network._user_data = splits if splits.tables else None, data
    return network


class Network:
    """`init`, `apply` and `loss`, which compose with `jit`, `grad`, `vmap` and any optax optimiser.

    Inputs and targets are dicts of arrays by name, in raw units, with any leading shape: `[...]` for a
    number or a binary, `[..., size]` for a vector, and a class's index `[...]` for a category. An exposure
    is among the inputs, and a sample weight among the targets, under the name that the spec gives it.
    """

    def __init__(self, spec: Spec, fitted: PreprocessingState) -> None:
        self.spec, self.fitted = spec, fitted
        self._splits: Splits | None = None
        self._user_data: Any = None
        heads = build_heads(spec, fitted)
        lowering = SpecLowering(spec, fitted, heads)
        self.features, self.declared_order = lowering.features, lowering.declared_order
        self.parameters = lowering.parameters
        enforced_directions = fitted.constraints.directions if fitted.constraints else []
        self.architecture = Architecture(
            constants=lowering.constants,
            heads=heads,
            polarities=build_polarities(
                lowering, [*list_declared_directions(spec, heads), *enforced_directions]
            ),
            graph=lowering.graph,
            frozen=tuple(name for name, parameter in self.parameters.items() if not parameter.is_learned),
            losses=tuple((name, spec.get_loss(name)) for name in spec.outputs),
        )

    def __repr__(self) -> str:
        return f"<nnspec.Network {self.spec.name!r}: {self.parameter_count:,} parameters>"

    @cached_property
    def parameter_count(self) -> int:
        return self.count_parameters()

    @cached_property
    def class_weights(self) -> dict[str, NDArray[np.float32]]:
        return compute_class_weights(self.spec, self.fitted)

    def count_parameters(self, layer: str = "") -> int:
        """Count the parameters of the network, or of a `layer` such as `hidden.0`, but no running average."""
        return sum(
            parameter.initial_value.size
            for name, parameter in self.parameters.items()
            if (not layer or f"{name}.".startswith(f"{layer}.")) and not re.fullmatch(RUNNING_AVERAGE, name)
        )

    def init(self, key: Array) -> Params:
        """Return initial parameters: those that the spec gives, and random values for the rest."""
        keys = jax.random.split(key, len(self.parameters))
        return {
            name: value + limit * jax.random.uniform(key, value.shape, jnp.float32, -1, 1)
            for key, (name, (value, limit, _)) in zip(keys, self.parameters.items(), strict=True)
        }

    def init_numpy_params(self, seed: int) -> Params:
        """As `init`, but in NumPy, which needs no compilation and is the same on every device."""
        rng = np.random.default_rng(seed)
        return {
            name: value + np.float32(limit) * (2 * rng.random(value.shape, np.float32) - 1)
            for name, (value, limit, _) in self.parameters.items()
        }

    def to_inference(self, params: Params) -> InferenceModel:
        return self.architecture.to_inference(self.architecture.constrain_params(params))

    def apply(self, params: Params, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Return each output's number or vector, positive probability, or class probabilities."""
        # A caller who leaves out `jit` would otherwise hold a copy of all rows for each step of the encoder.
        values = jit_once(InferenceModel.compute_outputs)(self.to_inference(params), self.build_batch(inputs))
        return apply_exposures(self.spec, inputs, values)

    def loss(
        self,
        params: Params,
        inputs: Mapping[str, Any],
        targets: Mapping[str, Array],
        key: Array | None = None,
    ) -> Array:
        """Return the mean loss, or under the perceptron criterion the sum. A `key` enables dropout.

        A binary target is 0 or 1, or -1 or +1. Numbers are compared in standardised units.
        """
        batch, architecture = self.build_batch(inputs), self.architecture
        if key is None:
            logits = jit_once(InferenceModel.compute_logits)(self.to_inference(params), batch)
        else:
            params = architecture.constrain_params(params)
            logits, _ = architecture.apply_training(params, get_graph_inputs(batch), TrainingContext(key))
        scaled = to_loss_targets(architecture.heads, targets, logits)
        scaled |= to_loss_factors(self.spec, inputs, targets, logits)
        losses: Array = architecture.compute_row_losses(logits, scaled, self.class_weights)
        return losses.sum() if all(loss == "perceptron" for _, loss in architecture.losses) else losses.mean()

    def encode(self, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a table's `inputs` and any `targets`, as `apply` and `loss` take them."""
        return self._encode_table(self.read_table(data, outputs="optional"))

    def encode_split(self, split: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """As `encode`, for the `train`, `validation` or `test` rows of the data that `compile` read."""
        tables = self._splits.tables if self._splits else {}
        if split not in tables:
            message = f"split must be one of {list(tables)}, which `compile` has read, got {split!r}"
            raise NnspecError(message, "Pass `data` to `compile`, or set the spec's `data`.")
        return self._encode_table(tables[split])

    def to_model(self, params: Mapping[str, Array]) -> Model:
        """Return a `Model` that predicts what `apply` does with `params`, to check, save or export."""
        from nnspec.model.model import Model

        arrays = {name: np.array(array, np.float32) for name, array in params.items()}
        hint = "Pass a dict with the names and shapes that `init` returns."
        if arrays.keys() != self.parameters.keys():
            raise NnspecError(f"params has the keys {list(arrays)}, expected {list(self.parameters)}", hint)
        for name, parameter in self.parameters.items():
            shape, expected = list(arrays[name].shape), list(parameter.initial_value.shape)
            if shape != expected:
                raise NnspecError(f"params[{name!r}] has the shape {shape}, expected {expected}", hint)
            if not np.isfinite(arrays[name]).all():
                raise NnspecError(f"params[{name!r}] has NaN or infinite values", "Lower the learning rate.")
        effective_params = self.architecture.constrain_params(
            {name: arrays[name] for name in self.parameters}
        )
        model = Model(self.spec, self.fitted, effective_params, splits=self._splits, network=self)
        model.user_data = self._user_data
        return model

    def _encode_table(self, table: Table) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs = _flatten_scalars(to_named_inputs(self.fitted, table), self.spec.inputs)
        targets = _flatten_scalars(to_named_targets(self.fitted, table), self.spec.outputs)
        return inputs | to_named_exposures(self.spec, table), targets | to_named_weights(self.spec, table)

    def read_table(self, data: Any, outputs: OutputMode = "required") -> Table:
        """Read `data`, resolving ambiguous formats as the training rows did."""
        fitted = self.fitted
        return read_table(
            data,
            self.spec,
            outputs=outputs,
            columns=fitted.vector_columns,
            column_formats=fitted.column_formats,
            training_classes=fitted.classes_by_field,
        )

    def build_batch(self, inputs: Mapping[str, Any]) -> InputBatch:
        return to_input_batch(self.spec, self.fitted, inputs)


def _flatten_scalars(arrays: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return each scalar field as `[rows]`, since `[rows, 1]` would broadcast against `apply`'s result."""
    return {
        name: array if fields[name].type in ("vector", "image", "text") else array.ravel()
        for name, array in arrays.items()
    }
