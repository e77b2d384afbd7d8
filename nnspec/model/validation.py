"""Consistency checks on the contents of a model file, which may have been edited or corrupted."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nnspec.data.preprocessing_state import CategoricalStats, NumericStats, PreprocessingState, TextStats
from nnspec.data.vocabulary import Vocabulary
from nnspec.model.record import TrainingRecord
from nnspec.spec.schema.inputs import InputSpec, TextInput
from nnspec.spec.schema.outputs import OutputSpec
from nnspec.spec.schema.spec import Spec

STATS_CLASSES: dict[str, dict[str, type]] = {
    "inputs": {"category": CategoricalStats, "text": TextStats},
    "outputs": {"category": CategoricalStats, "binary": CategoricalStats},
}
"""By spec section and field type. Every other type has `NumericStats`."""
BYTES_PER_TOKEN_KEY = 4
MAX_EMBEDDING_SIZE = 4096


def find_preprocessing_errors(spec: Spec, preprocessing: PreprocessingState) -> Iterator[str]:
    """Yield each way in which `preprocessing` contradicts itself or `spec`."""
    for section, stats_classes in STATS_CLASSES.items():
        field_specs, field_stats = getattr(spec, section), getattr(preprocessing, section)
        if list(field_specs) != list(field_stats):
            yield f"fitted.{section} has {list(field_stats)}, expected {list(field_specs)} from the spec"
            return
        for name, field_spec in field_specs.items():
            errors = _find_field_errors(field_spec, field_stats[name], stats_classes)
            yield from (f"fitted.{section}.{name}: {error}" for error in errors)


def find_parameter_errors(params: Mapping[str, Any]) -> Iterator[str]:
    """Yield an error for each array that is not usable as finite float32 weights."""
    for name, array in params.items():
        if array.dtype.kind != "f":
            yield f"parameter {name!r} has dtype {array.dtype}, expected a floating-point dtype"
        elif not (np.abs(array) <= np.finfo(np.float32).max).all():
            yield f"parameter {name!r} has NaN or infinite values"
        elif name.startswith("hidden.") and name.endswith(".variance") and (array < 0).any():
            yield f"parameter {name!r} has a negative variance"


def find_record_errors(spec: Spec, record: TrainingRecord) -> Iterator[str]:
    """Yield each way in which the training record contradicts itself or `spec`."""
    history = record.history
    optional_curves = [curve for curve in (history.validation_loss, history.mistakes) if curve]
    if not history.epochs or any(
        len(curve) != len(history.epochs) for curve in (history.loss, *optional_curves)
    ):
        yield "record.history has curves that are empty or differ in length"
    if missing_splits := {"train", *record.scores} - record.row_counts.keys():
        yield f"record.row_counts has no count for {sorted(missing_splits)}"
    if record.config.seed < 0:
        yield f"record.config.seed is {record.config.seed}, expected at least 0"
    for split, evaluation in record.scores.items():
        if evaluation.outputs.keys() != spec.outputs.keys():
            yield f"record.scores.{split} has {list(evaluation.outputs)}, expected {list(spec.outputs)}"


def _find_field_errors(
    field_spec: InputSpec | OutputSpec,
    stats: NumericStats | CategoricalStats | TextStats,
    stats_classes: Mapping[str, type],
) -> Iterator[str]:
    if type(stats) is not stats_classes.get(field_spec.type, NumericStats):
        yield f"kind {stats.kind!r} does not match the type {field_spec.type!r}"
    elif isinstance(stats, TextStats):
        yield from _find_vocabulary_errors(field_spec, stats.vocabulary)
    elif len(set(classes := stats.classes or [])) < len(classes) or (
        field_spec.type == "binary" and len(classes) != 2
    ):
        yield f"classes {classes[:10]} are invalid for the type {field_spec.type!r}"
    elif getattr(field_spec, "classes", None) not in (None, classes):
        yield f"classes {classes[:10]} differ from those in the spec"
    elif isinstance(stats, NumericStats):
        declared_width = getattr(field_spec, "width", None) if field_spec.type in ("vector", "image") else 1
        yield from _find_numeric_errors(stats, declared_width or stats.width)
    elif not classes or [0 <= value <= 1 for value in stats.class_frequencies] != [True] * len(classes):
        yield "class_frequencies must have one value from 0 to 1 for each class"
    elif not 0 <= stats.embedding_size <= MAX_EMBEDDING_SIZE:
        yield f"embedding_size is {stats.embedding_size}, expected 0 to {MAX_EMBEDDING_SIZE}"


def _find_numeric_errors(stats: NumericStats, width: int) -> Iterator[str]:
    for field in ("center", "scale", "mean", "lower", "upper"):
        values = getattr(stats, field)
        if values is not None and (len(values) != width or not np.isfinite(values).all()):
            yield f"{field} must have {width} finite value(s)"
            return
    if min(stats.scale, default=0) <= 0:
        yield "scale must be positive"
    if len({values is None for values in (stats.mean, stats.lower, stats.upper)}) > 1:
        yield "mean, lower and upper must be all present or all absent"
    elif stats.lower and stats.upper and np.greater(stats.lower, stats.upper).any():
        yield "lower exceeds upper"
    if not all(0 <= column < width for column in (*stats.missing_columns, *stats.knots)):
        yield f"missing_columns and knots must have column indices from 0 to {width - 1}"
    for column, knots in stats.knots.items():
        means = stats.bin_means.get(column, [])
        if (
            not np.isfinite([*knots, *means]).all()
            or (np.diff(knots) <= 0).any()
            or len(means) != len(knots) - 1
        ):
            yield f"the knots of column {column} must be increasing, with one finite mean for each bin"


def _find_vocabulary_errors(field_spec: InputSpec | OutputSpec, vocabulary: Vocabulary) -> Iterator[str]:
    if len(vocabulary.keys) != BYTES_PER_TOKEN_KEY * len(vocabulary.idf):
        yield "the vocabulary's keys and idf differ in length"
        return
    keys = np.frombuffer(vocabulary.keys, "<u4")
    if (keys[1:] <= keys[:-1]).any() or 0 in vocabulary.idf:
        yield "the vocabulary's keys must be increasing, and its idf must be positive"
    options = vocabulary.model_dump(include={"word_ngrams", "char_ngrams", "pool", "length"})
    options["embedding"] = vocabulary.embedding_size
    if any(getattr(field_spec, key) not in (None, value) for key, value in options.items()):
        yield f"the vocabulary's options {options} differ from those in the spec"
    try:
        TextInput(type="text", **options)
    except ValueError:
        yield f"the vocabulary's options {options} are out of range"
