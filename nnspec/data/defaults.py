"""Default values for the keys that a spec omits. `docs/defaults.md` documents these rules."""

import math
from collections.abc import Mapping
from typing import Any

from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.preprocessing_state import CategoricalStats, PreprocessingState
from nnspec.data.training_config import BatchSize, TrainingConfig
from nnspec.spec.ensemble_rules import list_ensemble_conflicts
from nnspec.spec.schema.data import GeneratedSource
from nnspec.spec.schema.layers import (
    BatchNormLayer,
    DenseLayer,
    DropoutLayer,
    has_spatial_layers,
    starts_with_dense,
    walk_layers,
)
from nnspec.spec.schema.spec import Spec
from nnspec.spec.schema.training import EarlyStoppingSpec

MAX_ROWS_WITHOUT_VALIDATION = 50
MAX_LBFGS_CELLS = 20_000_000
MAX_QUANTILE_BINNED_COLUMNS = 32
MAX_TABULAR_COLUMNS = 200
MIN_SUPERVISED_BINNING_ROWS = 300
# A narrower network is already regularized by its low capacity.
MIN_REGULARIZED_WIDTH = 32
ENSEMBLE_WIDTH = 256
"""The units of all members in the widest layer, under `ensemble_size: auto`."""
MAX_AUTO_ENSEMBLE_SIZE = 8
MAX_NARROW_MEMBER_ROWS = 10_000
REFERENCE_LOG_LOSS = 0.04
"""The validation loss at which an ensemble of classifiers has the decay rates of a single network."""
LOG_LOSS_NOISE_RATIO = 8
DEFAULT_STEP_COUNT = 4000
ADAPTIVE_STEP_COUNT = 3000
TEXT_STEP_COUNT = 1000
MIN_EPOCHS = 10
RESTART_COUNT = 5
MAX_RESTART_ROWS = 1000
MIN_CONVOLVED_SIDE = 8
FILTER_COUNTS = (32, 32, 64, 128, 128)
MAX_CONVOLUTIONAL_BATCH_SIZE = 64
CONVOLUTIONAL_ROW_COUNT = 100_000
"""The number of rows that a convolutional network trains on, over all epochs."""
MAX_CONVOLUTIONAL_EPOCHS = 200
NORMALIZED_DECAY_FACTOR = 6
"""Of the weight decay of convolutions with batch norm, whose outputs do not shrink with their weights."""


def get_default_hidden_layers(inputs: Mapping[str, Mapping[str, Any]], row_count: int) -> list[Any]:
    """Return the `hidden` key that `init` writes."""
    if all(input_["type"] == "text" for input_ in inputs.values()):
        return []
    if side := get_convolved_side(inputs):
        has_other_inputs = any(input_["type"] != "image" for input_ in inputs.values())
        return _build_convolutional_layers(side) + [128] * has_other_inputs
    if _is_high_dimensional(inputs):
        return [{"type": "dropout", "rate": 0.2}, 256, 128] if len(inputs) == 1 else [256, 128]
    max_narrow_rows = MAX_NARROW_MEMBER_ROWS if get_default_training(inputs) else 500
    return [128, 128] if row_count > max_narrow_rows else [64, 64]


def get_default_training(inputs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the keys of `training` that `init` writes."""
    has_text = any(input_["type"] == "text" for input_ in inputs.values())
    return {} if has_text or _is_high_dimensional(inputs) else {"ensemble_size": "auto"}


def _is_high_dimensional(inputs: Mapping[str, Mapping[str, Any]]) -> bool:
    sizes = [input_.get("size", 1) for input_ in inputs.values() if input_["type"] != "image"]
    return len(sizes) < len(inputs) or sum(sizes) > MAX_TABULAR_COLUMNS


def get_ensemble_size(spec: Spec) -> int:
    """Resolve `training.ensemble_size`. The cost of a proof grows exponentially with the number of units."""
    if (size := spec.training.ensemble_size) != "auto":
        return size
    needs_proofs = spec.monotone or any(
        claim.enforce or claim.kind != "measured" for claim in spec.claims.values()
    )
    if needs_proofs or not is_regularized(spec) or any(list_ensemble_conflicts(spec)):
        return 1
    return min(max(ENSEMBLE_WIDTH // _get_max_width(spec), 1), MAX_AUTO_ENSEMBLE_SIZE)


def get_convolved_side(inputs: Mapping[str, Mapping[str, Any]]) -> int | None:
    """Return the images' shorter side, or `None` if there are none, or they are tiny or differ in size."""
    sizes = {tuple(input_["size"]) for input_ in inputs.values() if input_["type"] == "image"}
    side = min(sizes.pop()) if len(sizes) == 1 else 0
    return side if side >= MIN_CONVOLVED_SIDE else None


def _build_convolutional_layers(side: int) -> list[Any]:
    """Return convolutions that halve the image to about 4x4. Pooling first makes batch norm cheaper."""
    hidden: list[Any] = []
    for index, filter_count in enumerate(FILTER_COUNTS):
        convolution = {"type": "conv2d", "filters": filter_count, "activation": "linear", "bias": False}
        is_pooled = 0 < index < len(FILTER_COUNTS) - 1 and side >= 6
        pooling, side = (["max_pool"], side // 2) if is_pooled else ([], side)
        hidden += [convolution, *pooling, "batch_norm", "activation"]
    return [*hidden, "global_avg_pool"]


def get_validation_fraction(spec: Spec, row_count: int) -> float:
    early_stopping = spec.training.early_stopping
    if not spec.needs_training or spec.training.rule == "perceptron" or early_stopping is False:
        return 0.0
    by_default = (spec.has_hidden_units or spec.has_text) and row_count > MAX_ROWS_WITHOUT_VALIDATION
    return min(0.1, 8 / math.sqrt(row_count)) if early_stopping or by_default else 0.0


def uses_supervised_binning(spec: Spec, train: Table) -> bool:
    """Return whether knots are selected from the target's change points. A linear network stays linear."""
    is_eligible = len(train) >= MIN_SUPERVISED_BINNING_ROWS and _is_nonlinear(spec) and is_regularized(spec)
    return is_eligible and _count_columns(spec, train) <= MAX_TABULAR_COLUMNS


def get_quantile_bin_count(spec: Spec, train: Table) -> int:
    """Return how many quantile bins join the supervised knots. A single classifier would overfit them."""
    outputs, column_count = spec.outputs.values(), _count_columns(spec, train)
    if _has_sparse_targets(spec):
        return 0
    if all(output.type in ("number", "vector") for output in outputs):
        return 16 if column_count <= MAX_QUANTILE_BINNED_COLUMNS else 0
    return 16 if column_count <= MAX_QUANTILE_BINNED_COLUMNS and get_ensemble_size(spec) > 1 else 0


def saturates_outliers(spec: Spec) -> bool:
    """Return whether the layers read only the bins of a number with outliers, and not its value."""
    return get_ensemble_size(spec) > 1 and _get_reference_loss(spec) is not None


def get_outer_layer_gain(spec: Spec) -> float:
    """Return the multiplier of the first and last layers' initial weights. A small one starts smooth."""
    return 0.4 if spec.has_hidden_units and is_regularized(spec) else 1.0


def resolve_training_config(
    spec: Spec, preprocessing: PreprocessingState, row_count: int, validation_row_count: int
) -> TrainingConfig:
    """Return `spec.training` with a default for each omitted hyperparameter."""
    training = spec.training
    if training.rule == "perceptron":
        return TrainingConfig(
            rule=training.rule,
            optimizer="sgd",
            learning_rate=training.learning_rate or 1.0,
            schedule=training.schedule or "constant",
            epochs=training.epochs or 1000,
            batch_size=training.batch_size or 1,
            shuffle=bool(training.shuffle),
            weight_decay=0.0,
            early_stopping=False,
            patience=None,
            unseen_rate=0.0,
            seed=training.seed,
        )
    optimizer = training.optimizer or ("lbfgs" if _prefers_lbfgs(spec, preprocessing, row_count) else "adamw")
    is_lbfgs, is_adam = optimizer == "lbfgs", optimizer in ("adam", "adamw")
    batch_size: BatchSize = "all" if is_lbfgs else training.batch_size or _get_batch_size(spec, row_count)
    uses_decay = optimizer == "adamw" and is_regularized(spec)
    weight_decay, input_decay = _get_decay_rates(spec, preprocessing, row_count) if uses_decay else (0.0, 0.0)
    uses_input_decay = spec.has_hidden_units and not training.optimizer and training.weight_decay is None
    uses_input_decay &= starts_with_dense(spec.hidden)
    adapts_decay = (
        uses_decay and uses_input_decay and preprocessing.ensemble_size > 1 and validation_row_count > 0
    )
    reference_loss = _get_reference_loss(spec) if adapts_decay else None
    unseen_rate = 0.05 if preprocessing.ensemble_size > 1 and uses_decay else 0.01  # It also regularizes.
    is_short = reference_loss is not None and row_count <= MAX_NARROW_MEMBER_ROWS
    max_step_count = ADAPTIVE_STEP_COUNT if is_short else DEFAULT_STEP_COUNT
    stopping = training.early_stopping
    return TrainingConfig(
        rule=training.rule,
        optimizer=optimizer,
        learning_rate=training.learning_rate or (_get_adam_rate(spec, preprocessing) if is_adam else 0.05),
        schedule=training.schedule or ("one_cycle" if is_adam else "constant"),
        epochs=training.epochs
        or (500 if is_lbfgs else _count_epochs(spec, row_count, batch_size, uses_decay, max_step_count)),
        batch_size=batch_size,
        shuffle=training.shuffle is not False,
        weight_decay=weight_decay if training.weight_decay is None else training.weight_decay,
        input_decay=input_decay if uses_input_decay else 0.0,
        reference_loss=reference_loss,
        early_stopping=validation_row_count > 0 and stopping is not False,
        validation_tolerance=_get_validation_tolerance(
            spec, preprocessing, validation_row_count, reference_loss is not None
        ),
        patience=stopping.patience if isinstance(stopping, EarlyStoppingSpec) else None,
        unseen_rate=unseen_rate if spec.has_hidden_units and not spec.is_unscaled and is_adam else 0.0,
        ensemble_size=preprocessing.ensemble_size,
        restart_count=RESTART_COUNT if _uses_restarts(spec, row_count) else 1,
        seed=training.seed,
    )


def _get_validation_tolerance(
    spec: Spec, preprocessing: PreprocessingState, row_count: int, adapts_decay: bool
) -> float:
    """Return the relative standard error of a mean of `row_count` squared errors, for an ensemble.

    An ensemble rarely overfits, so a smaller advantage of an earlier epoch is probably noise. A log loss is
    far noisier, and adaptive decay already counters overfitting. Sparse targets do overfit, by small margins.
    """
    is_default = preprocessing.ensemble_size > 1 and spec.training.early_stopping is None
    if not is_default or not row_count or _has_sparse_targets(spec):
        return 0.0
    return _round_to_two_digits((LOG_LOSS_NOISE_RATIO if adapts_decay else 1) * math.sqrt(2 / row_count))


def _has_sparse_targets(spec: Spec) -> bool:
    """Return whether an output's loss implies targets that are mostly 0, which carry little signal."""
    return any(output.loss in ("poisson", "tweedie") for output in spec.outputs.values())


def _get_batch_size(spec: Spec, row_count: int) -> int:
    """Return the power of two nearest to the square root of `row_count`, clipped to [32, 512]."""
    max_size = MAX_CONVOLUTIONAL_BATCH_SIZE if has_spatial_layers(spec.hidden) else 512
    return min(max(1 << round(math.log2(row_count) / 2), 32), max_size)


def _count_epochs(
    spec: Spec, row_count: int, batch_size: BatchSize, uses_decay: bool, max_step_count: int
) -> int:
    if has_spatial_layers(spec.hidden):
        return min(max(math.ceil(CONVOLUTIONAL_ROW_COUNT / row_count), MIN_EPOCHS), MAX_CONVOLUTIONAL_EPOCHS)
    step_count = DEFAULT_STEP_COUNT
    if spec.has_text:
        step_count = TEXT_STEP_COUNT
    elif uses_decay and batch_size != "all":
        step_count = min(2 * row_count + 1000, max_step_count)
    steps_per_epoch = 1 if batch_size == "all" else math.ceil(row_count / batch_size)
    return max(MIN_EPOCHS, math.ceil(step_count / steps_per_epoch))


def _get_adam_rate(spec: Spec, preprocessing: PreprocessingState) -> float:
    """Scale the learning rate by 1 / sqrt(fan-in), because Adam moves each weight by about that rate."""
    if has_spatial_layers(spec.hidden):  # Batch norm makes the scale of the weights irrelevant.
        return 0.01 if _has_batch_norm(spec) else 0.004
    fan_in = max(_count_features(preprocessing), _get_max_width(spec), 1)
    return 0.003 if spec.has_text else _round_to_two_digits(min(0.2 / math.sqrt(fan_in), 0.05))


def _get_decay_rates(spec: Spec, preprocessing: PreprocessingState, row_count: int) -> tuple[float, float]:
    """Return the weight decay and the input decay. Classifiers need more weight decay to bound logits."""
    is_classifier = any(isinstance(stats, CategoricalStats) for stats in preprocessing.outputs.values())
    regression_decay = 125 if preprocessing.ensemble_size > 1 else 50
    total_decay = 250 if is_classifier else regression_decay
    if has_spatial_layers(spec.hidden) and _has_batch_norm(spec) and not spec.enforced_claims:
        total_decay *= NORMALIZED_DECAY_FACTOR
    weight_decay = min(total_decay / row_count, 1.0)
    input_decay = min(2 / math.sqrt(row_count), 0.04)
    # A network with few features overfits less.
    multiplier = 1.0 if spec.has_text else min(_count_features(preprocessing) / 8, 1.0)
    return _round_to_two_digits(multiplier * weight_decay), _round_to_two_digits(multiplier * input_decay)


def _has_batch_norm(spec: Spec) -> bool:
    return any(layer.type == "batch_norm" for _, layer in walk_layers(spec.hidden))


def _get_reference_loss(spec: Spec) -> float | None:
    """Return the reference loss, summed over the outputs, or `None` unless each has a cross-entropy loss."""
    has_only_cross_entropy = all(spec.get_loss(name).endswith("cross_entropy") for name in spec.outputs)
    return REFERENCE_LOG_LOSS * len(spec.outputs) if has_only_cross_entropy else None


def is_regularized(spec: Spec) -> bool:
    """Return whether the accuracy defaults apply. Narrow networks and generated data are for teaching."""
    is_wide = (
        _get_max_width(spec) >= MIN_REGULARIZED_WIDTH or spec.has_text or has_spatial_layers(spec.hidden)
    )
    return is_wide and not spec.is_unscaled and not isinstance(spec.data.train, GeneratedSource)


def _uses_restarts(spec: Spec, row_count: int) -> bool:
    """Return whether this is a small nonlinear network with default settings, cheap to train repeatedly."""
    training = spec.training
    has_settings = any(
        (training.optimizer, training.learning_rate, training.schedule, training.epochs, training.batch_size)
    )
    is_small = _get_max_width(spec) < MIN_REGULARIZED_WIDTH and row_count <= MAX_RESTART_ROWS
    is_small &= not has_spatial_layers(spec.hidden)
    return is_small and _is_nonlinear(spec) and not (has_settings or spec.is_unscaled or spec.has_text)


def _prefers_lbfgs(spec: Spec, preprocessing: PreprocessingState, row_count: int) -> bool:
    """Return whether this is a small convex problem with no setting that implies gradient descent."""
    training = spec.training
    implies_steps = training.learning_rate or training.schedule or training.batch_size not in (None, "all")
    is_stochastic = any(isinstance(layer, DropoutLayer | BatchNormLayer) for layer in spec.hidden)
    is_stochastic |= training.augmentation is not None
    categories = preprocessing.categorical_inputs.values()
    has_embeddings = spec.has_text or any(stats.embedding_size for stats in categories)
    is_small = row_count * _count_features(preprocessing) <= MAX_LBFGS_CELLS and not spec.data.stream
    is_constrained = spec.monotone or preprocessing.constraints
    return is_small and not (
        spec.has_hidden_units or implies_steps or is_stochastic or is_constrained or has_embeddings
    )


def _count_features(preprocessing: PreprocessingState) -> int:
    categories = preprocessing.categorical_inputs.values()
    categorical_width = sum(stats.embedding_size or len(stats.classes) for stats in categories)
    cycles = (cycle for stats in preprocessing.numeric_inputs.values() for cycle in stats.cycles)
    return len(preprocessing.float64_offset) + categorical_width + sum(cycle.step_count for cycle in cycles)


def _count_columns(spec: Spec, train: Table) -> int:
    columns = (train.column_data[name] for name in spec.inputs)
    return sum(1 if isinstance(column, CategoricalColumn) else column.shape[1] for column in columns)


def _get_max_width(spec: Spec) -> int:
    dense_layers = (layer for _, layer in walk_layers(spec.hidden) if isinstance(layer, DenseLayer))
    return max((layer.width for layer in dense_layers), default=0)


def _is_nonlinear(spec: Spec) -> bool:
    return any(getattr(layer, "activation", "linear") != "linear" for _, layer in walk_layers(spec.hidden))


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")
