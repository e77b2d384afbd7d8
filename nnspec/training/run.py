"""One training run: its data, network and configuration."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from nnspec.compiler.constraints.fitting import fit_constraints
from nnspec.compiler.network import Network
from nnspec.data.core.table import Table
from nnspec.data.defaults import resolve_training_config
from nnspec.data.diagnostics import InputCoverage, InputDiagnostics
from nnspec.data.encoding import encode_examples
from nnspec.data.preprocessing import compute_mean_weight, fit_preprocessing
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.data.readers.batch import READER_VERSION
from nnspec.data.splits import Splits, compute_fingerprint
from nnspec.ir.ops.spatial import Conv2d
from nnspec.spec.schema.spec import Spec
from nnspec.training.augmentation import build_augmentations
from nnspec.training.batches import (
    ACCELERATOR_LIMITS,
    CPU_CONVOLUTION_LIMITS,
    CPU_LIMITS,
    MAX_LANE_COUNT,
    BatchLoader,
    RowPartition,
    Shard,
    build_validation_batches,
    get_batch_size,
)
from nnspec.training.certified import build_robust_objectives
from nnspec.training.devices import is_accelerator, select_devices, split_cpu
from nnspec.training.loop import LoopState, init_loop_state
from nnspec.training.optimizers import get_embedding_rate_factors, get_group_lasso_strengths
from nnspec.training.options import DEFAULT_OPTIONS, TrainingOptions
from nnspec.training.overrides import override_config
from nnspec.training.padding import ParameterPadding
from nnspec.training.precision import set_precision
from nnspec.training.step import DynamicConfig, StaticConfig
from nnspec.training.update_scales import compute_update_scales

STEP_OVERHEAD_COST = 1000
MAX_SMALL_TABLE_SIZE = 5000
CERTIFIED_COST_RATIO = 3
"""A certified step propagates each row, and at least the center and the radius of its box."""


class TrainingRun:
    is_streamed = False

    def __init__(
        self,
        spec: Spec,
        splits: Splits,
        seed: int,
        preprocessing: PreprocessingState | None = None,
        options: TrainingOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.spec, self.splits, self.options = spec, splits, options
        preprocessing = preprocessing or fit_preprocessing(spec, splits.train)
        if options.init is not None:
            mean_weight = compute_mean_weight(spec, splits.train)
            preprocessing = preprocessing.model_copy(update={"mean_weight": mean_weight})
        self.preprocessing = preprocessing = fit_constraints(spec, preprocessing, options.init is not None)
        self.network = Network(spec, preprocessing)
        self.padding = ParameterPadding(self.network)
        self.has_convolutions = bool(self.network.architecture.graph.find_nodes(Conv2d))
        self.robust_objectives = build_robust_objectives(spec, preprocessing)
        self.row_counts = {split: len(table) for split, table in splits.tables.items()}
        self.row_counts["train"] = row_count = self.count_training_rows()
        validation = splits.validation and encode_examples(spec, preprocessing, splits.validation)
        self.validation_batches = build_validation_batches(validation) if validation else None
        self.validation_row_count = len(validation or ())
        config = resolve_training_config(spec, preprocessing, row_count, self.validation_row_count)
        if spec.training.early_stopping and not config.early_stopping:
            message = "early stopping needs validation rows"
            hint = "Set `data.validation` to a fraction or a file."
            raise spec.make_error(("training", "early_stopping"), message, hint)
        config = config.model_copy(update={"seed": seed})
        self.config = override_config(spec, config, options, is_certified=bool(self.robust_objectives))
        self.batch_size = get_batch_size(self.config, row_count)
        step_count = self.config.epochs * math.ceil(row_count / self.batch_size)
        step_cost = self.row_cost * self.batch_size * (CERTIFIED_COST_RATIO if self.robust_objectives else 1)
        self.devices = select_devices(spec, step_cost, step_count, options.owns_process)
        if self.has_convolutions and self.batch_size % 2 == 0:
            forward_cost = self.row_cost * self.batch_size
            self.devices = split_cpu(self.devices, forward_cost, self.network.parameter_count)
        self.uses_accelerator = is_accelerator(self.devices[0])
        lane_count = math.gcd(self.batch_size, MAX_LANE_COUNT)
        self.partition = RowPartition(lane_count, jax.process_index(), jax.process_count())
        self.diagnostics = InputDiagnostics(InputCoverage(spec, preprocessing))

    def count_training_rows(self) -> int:
        return len(self.splits.train or ())

    @cached_property
    def train_fingerprint(self) -> str:
        return compute_fingerprint(self.splits.train)

    def iter_training_tables(self) -> Iterator[Table]:
        """Yield all the training rows, in one or more tables."""
        return filter(None, [self.splits.train])

    def build_shards(self) -> Sequence[Shard]:
        """Encode the training rows. With several processes, each batches only its own."""
        assert self.splits.train is not None
        examples = encode_examples(self.spec, self.preprocessing, self.splits.train)
        self.diagnostics.add_table(self.splits.train, examples.inputs)
        row_count = len(examples)
        if self.partition.process_count > 1:
            examples = examples[np.flatnonzero(self.partition.is_local(np.arange(row_count)))]
        return [Shard(row_count, lambda: examples)]

    def init_state(self, restart_index: int = 0) -> LoopState:
        """Return the initial loop state. Each `restart_index` has different random weights."""
        params = self.network.init_numpy_params(self.config.seed + (restart_index << 32))
        if (init := self.options.init) is not None:
            params |= {name: init.params[name].copy() for name in params.keys() & init.params.keys()}
        return init_loop_state(self.static, self.dynamic, self.padding.pad_arrays(params))

    @cached_property
    def loader(self) -> BatchLoader:
        table_size = sum(math.prod(self.padding.shapes[name]) for name in self.padding.table_names)
        # The chunks that a checkpoint of format 1 counts treat all tables as large.
        is_format_1 = self.preprocessing.column_formats.keys().isdisjoint(READER_VERSION)
        has_fast_products = self.has_convolutions and not self.robust_objectives
        cpu_limits = CPU_CONVOLUTION_LIMITS if has_fast_products else CPU_LIMITS
        return BatchLoader(
            self.config,
            self.build_shards(),
            self.partition,
            self.row_cost,
            ACCELERATOR_LIMITS if self.uses_accelerator else cpu_limits,
            has_small_tables=table_size <= MAX_SMALL_TABLE_SIZE and not is_format_1,
        )

    @cached_property
    def row_cost(self) -> int:
        """The multiply-adds of one row's forward pass, by padded parameter, without embedding lookups.

        It sets the chunks that a checkpoint counts, so `count_multiply_adds`, which omits the biases and the
        padding, cannot replace it.
        """
        sizes = {name: math.prod(shape) for name, shape in self.padding.shapes.items()}
        for node in self.network.architecture.graph.find_nodes(Conv2d):
            assert isinstance(node.op, Conv2d)
            sizes[node.op.weights] *= node.type.width // self.padding.shapes[node.op.weights][-1]
        return sum(size for name, size in sizes.items() if name not in self.padding.table_names)

    @cached_property
    def static(self) -> StaticConfig:
        config, parameters = self.config, self.network.parameters
        sparse_tables = {} if config.optimizer == "lbfgs" else get_embedding_rate_factors(self.preprocessing)
        dense_params = tuple(
            name for name in parameters if parameters[name].is_learned and name not in sparse_tables
        )
        return StaticConfig(
            is_perceptron=config.rule == "perceptron",
            # The line search of L-BFGS needs at least one parameter.
            optimizer="sgd" if config.optimizer == "lbfgs" and not dense_params else config.optimizer,
            schedule=config.schedule,
            dense_params=dense_params,
            sparse_tables=tuple(sparse_tables.items()),
            augmentations=build_augmentations(self.spec, self.preprocessing),
        )

    @cached_property
    def dynamic(self) -> DynamicConfig:
        config, step_count = self.config, self.loader.steps_per_epoch
        architecture, precision = self.padding.pad_architecture(), self.spec.training.precision
        graph = set_precision(architecture.graph, precision, is_cpu=not self.uses_accelerator)
        return DynamicConfig(
            architecture=replace(architecture, graph=graph),
            class_weights=self.network.class_weights,
            learning_rate=np.float32(config.learning_rate),
            weight_decay=np.float32(config.weight_decay) if config.weight_decay else None,
            group_lasso_strengths=self.padding.pad_arrays(get_group_lasso_strengths(self.network, config)),
            reference_loss=config.reference_loss
            and np.float32(config.reference_loss * self.validation_row_count),
            row_weight=np.float32(1 if self.static.is_perceptron else step_count / self.loader.row_count),
            steps_per_epoch=np.int32(step_count),
            total_steps=np.float32(step_count * config.epochs),
            uses_early_stopping=np.bool_(config.early_stopping),
            validation_tolerance=np.float32(config.validation_tolerance),
            patience=np.int32(min(config.patience or math.inf, config.epochs + 1)),
            seed=np.uint32(config.seed),
            custom_loss=self.options.loss and jax.tree_util.Partial(self.options.loss),
            penalty=self.options.penalty,
            update_scales=compute_update_scales(self.options.init, config.optimizer, self.splits),
            robust_objectives=self.robust_objectives,
        )

    @property
    def cost(self) -> int:
        """The approximate number of multiply-adds in the forward passes of all epochs."""
        step_cost = self.row_cost * self.loader.batch_size + STEP_OVERHEAD_COST
        return self.config.epochs * self.loader.steps_per_epoch * step_cost

    @cached_property
    def compilation_key(self) -> Any:
        """Runs with equal keys can be vectorized with `vmap`. Text and convolutions get unique keys."""
        loader = self.loader
        leaves, structure = jax.tree.flatten((self.dynamic, self.validation_batches))
        shapes = (*map(np.shape, leaves), *self.padding.shapes.values())
        layout = (loader.batch_size, loader.steps_per_epoch, loader.batches_per_chunk, loader.is_shuffled)
        unique_key = id(self) if self.preprocessing.vocabularies or self.has_convolutions else None
        return (self.static, structure, shapes, layout, self.config.epochs, self.devices[0], unique_key)
