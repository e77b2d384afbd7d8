"""Fit a `PreprocessingState` on the training rows alone."""

import logging

import numpy as np

from nnspec.data import defaults, scaling
from nnspec.data.auxiliary import get_sample_weights
from nnspec.data.baselines import fit_baseline
from nnspec.data.core.classes import MISSING, UNSEEN, describe_case_variants, get_class_indices, infer_classes
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.date_encoding import fit_date_encoding
from nnspec.data.encoding import encode_binary, validate_class_indices
from nnspec.data.knots import FloatArray
from nnspec.data.nonnegative import fit_nonnegative
from nnspec.data.preprocessing_state import (
    CategoricalStats,
    NumericStats,
    PreprocessingState,
    TextStats,
    get_binary_levels,
)
from nnspec.data.readers.batch import READER_VERSION
from nnspec.data.vocabulary import fit_vocabulary, weight_by_relevance
from nnspec.spec.schema.base import KeyPath, Label
from nnspec.spec.schema.inputs import BinaryInput, CategoryInput, DateInput, InputSpec, TextInput
from nnspec.spec.schema.outputs import BinaryOutput, CategoryOutput, NumberOutput, OutputSpec, VectorOutput
from nnspec.spec.schema.spec import Spec

MAX_TARGET_COLUMNS = 32
MAX_ONE_HOT_CLASSES = 64
MAX_CLASSES = 100_000
EMBEDDING_SIZE = 16

OutputStats = NumericStats | CategoricalStats
CategoricalField = BinaryInput | CategoryInput | BinaryOutput | CategoryOutput


def fit_preprocessing(
    spec: Spec, train: Table | None = None, is_format_1: bool = False
) -> PreprocessingState:
    """Fit every input and output. Without `train`, nothing is scaled, and `spec` gives classes and sizes.

    `is_format_1` reproduces the state that a checkpoint of that format was trained with.
    """
    outputs = {
        name: _fit_output(spec, name, output, train, is_format_1) for name, output in spec.outputs.items()
    }
    targets = (
        _sample_targets(outputs, train) if train and defaults.uses_supervised_binning(spec, train) else None
    )
    return PreprocessingState(
        inputs={
            name: _fit_input(spec, name, input_, train, outputs, targets, is_format_1)
            for name, input_ in spec.inputs.items()
        },
        outputs=outputs,
        vector_columns=train.vector_columns if train else {},
        column_formats=({} if is_format_1 else READER_VERSION) | (train.column_formats if train else {}),
        row_count=len(train or ()),
        mean_weight=compute_mean_weight(spec, train),
        ensemble_size=defaults.get_ensemble_size(spec),
    )


def compute_mean_weight(spec: Spec, train: Table | None) -> float:
    weights = get_sample_weights(spec, train) if train else None
    return 1.0 if weights is None else float(weights.mean())


def _fit_input(
    spec: Spec,
    name: str,
    input_: InputSpec,
    train: Table | None,
    outputs: dict[str, OutputStats],
    targets: FloatArray | None,
    is_format_1: bool,
) -> NumericStats | CategoricalStats | TextStats:
    if isinstance(input_, TextInput):
        return _fit_text_input(spec, name, input_, train, outputs, is_format_1)
    if isinstance(input_, CategoryInput):
        return _fit_category_input(spec, name, input_, train)
    if isinstance(input_, BinaryInput):
        return _fit_binary_input(spec, name, input_, train)
    stats = scaling.fit_numeric_input(spec, name, input_, train, targets)
    if isinstance(input_, DateInput) and not is_format_1:
        return fit_date_encoding(spec, name, input_, stats, train.get_numeric(name) if train else None)
    return stats


def _fit_output(
    spec: Spec, name: str, output: OutputSpec, train: Table | None, is_format_1: bool
) -> OutputStats:
    if isinstance(output, NumberOutput | VectorOutput):
        stats = scaling.fit_numeric_output(spec, name, output, train)
        stats = fit_baseline(spec, name, output, stats, train) if train else stats
        return stats if is_format_1 else fit_nonnegative(spec, name, output, stats)
    classes = _resolve_classes(spec, ("outputs", name), output, train)
    if not train:
        return _compute_class_stats(classes, None)
    return _compute_class_stats(classes, train.get_categorical(name), get_sample_weights(spec, train))


def _fit_text_input(
    spec: Spec,
    name: str,
    input_: TextInput,
    train: Table | None,
    outputs: dict[str, OutputStats],
    is_format_1: bool,
) -> TextStats:
    """Fit a vocabulary. TF-IDF favors the tokens that predict the output, if there is one of two classes."""
    if train is None:
        message = "a text input needs training rows to fit its vocabulary"
        raise spec.make_error(("inputs", name), message, "Add `data: {train: ...}`.")
    column = train.get_categorical(name)
    vocabulary = fit_vocabulary(input_, column, is_format_1)
    (output_name, stats), *other_outputs = outputs.items()
    classes = stats.classes if isinstance(stats, CategoricalStats) and not other_outputs else []
    if len(classes) == 2 and input_.pool == "tfidf" and not is_format_1:
        is_positive = get_class_indices(train.get_categorical(output_name), classes) == 1
        vocabulary = weight_by_relevance(vocabulary, column, is_positive)
    return TextStats(vocabulary=vocabulary)


def _fit_binary_input(spec: Spec, name: str, input_: BinaryInput, train: Table | None) -> NumericStats:
    """Treat a binary input as a number, scaled to -1 and 1 if the spec allows centering."""
    classes = _resolve_classes(spec, ("inputs", name), input_, train)
    values = (
        encode_binary(get_class_indices(train.get_categorical(name), classes), classes) if train else None
    )
    stats = scaling.compute_unscaled_stats(spec, ("inputs", name), 1, values)
    if train is not None and not spec.is_unscaled and scaling.can_center_inputs(spec):
        negative, positive = get_binary_levels(classes)
        center, scale = (negative + positive) / 2, abs(positive - negative) / 2
        stats = stats.model_copy(update={"center": [center], "scale": [scale]})
    return stats.model_copy(update={"classes": classes})


def _fit_category_input(
    spec: Spec, name: str, input_: CategoryInput, train: Table | None
) -> CategoricalStats:
    column = train.get_categorical(name) if train else None
    stats = _compute_class_stats(_resolve_classes(spec, ("inputs", name), input_, train), column)
    if spec.is_unscaled or len(stats.classes) <= MAX_ONE_HOT_CLASSES:
        return stats
    if column is not None and input_.classes is None:
        # A class with a single row can only be memorized. Dropped, its row trains the `UNSEEN` embedding.
        frequencies = np.array(stats.class_frequencies)
        most_frequent = np.sort(np.argsort(-frequencies, kind="stable")[:MAX_CLASSES])
        classes = [stats.classes[index] for index in most_frequent if frequencies[index] * len(column) > 1.5]
        stats = _compute_class_stats(classes or stats.classes[:1], column)
    return stats.model_copy(update={"embedding_size": EMBEDDING_SIZE})


def _sample_targets(outputs: dict[str, OutputStats], train: Table) -> FloatArray:
    """Return sampled targets `[rows, columns]` for binning: z-scores, and indicators of common classes."""
    rows, blocks = scaling.get_evenly_spaced_rows(len(train), scaling.MAX_BINNING_ROWS), []
    for name, stats in outputs.items():
        if isinstance(stats, NumericStats):
            values = train.get_numeric(name)[rows, :MAX_TARGET_COLUMNS].astype(float)
            blocks.append((values - values.mean(axis=0)) / np.maximum(values.std(axis=0), scaling.MIN_SCALE))
        else:
            indicator_count = 1 if len(stats.classes) == 2 else MAX_TARGET_COLUMNS
            most_frequent = np.argsort(stats.class_frequencies)[::-1][:indicator_count]
            indices = get_class_indices(train.get_categorical(name)[rows], stats.classes)
            blocks.append(indices[:, None] == most_frequent)
    return np.hstack(blocks, dtype=float)


def _compute_class_stats(
    classes: list[Label], column: CategoricalColumn | None, weights: FloatArray | None = None
) -> CategoricalStats:
    if column is None:
        return CategoricalStats(classes=classes, class_frequencies=[1 / len(classes)] * len(classes))
    indices = get_class_indices(column, classes)
    weights = np.ones(len(column)) if weights is None else weights
    totals = np.bincount(indices[indices >= 0], weights[indices >= 0], len(classes))
    frequencies = np.minimum(totals / weights.sum(), 1)
    return CategoricalStats(
        classes=classes, class_frequencies=frequencies.tolist(), has_missing=MISSING in indices
    )


def _resolve_classes(spec: Spec, path: KeyPath, field: CategoricalField, train: Table | None) -> list[Label]:
    """Return the declared classes of `field`, validated against `train`, or else infer them from `train`."""
    name, is_binary = str(path[1]), field.type == "binary"
    if train is None:
        if field.classes is None and not is_binary:
            raise spec.make_error(
                path, "a category needs `classes` or training rows", "Add `classes: [a, b, c]`."
            )
        return field.classes or [0, 1]
    column = train.get_categorical(name)
    if field.classes is not None:
        validate_class_indices(train, name, get_class_indices(column, field.classes), field.classes)
        return field.classes
    classes = infer_classes(column)
    if case_variants := describe_case_variants(column.values):
        logging.getLogger("nnspec").warning("%s: %s", name, case_variants)
    if is_binary and len(classes) < 2 and UNSEEN not in get_class_indices(column, [0, 1]):
        return [0, 1]
    if is_binary and len(classes) != 2:
        message = f"a binary has two classes, and the training rows have {classes[:10]}"
        extra_class_hint = "Make it a category, or list the invalid values under `missing`."
        raise spec.make_error(path, message, extra_class_hint if len(classes) > 2 else "Declare `classes`.")
    if len(classes) < (2 if path[0] == "outputs" else 1):
        raise spec.make_error(
            path, f"the training rows have too few classes: {classes}", "Add rows, or declare `classes`."
        )
    return classes
