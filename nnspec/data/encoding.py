"""Encode a table as the arrays that a network reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnspec.data.auxiliary import SAMPLE_WEIGHT_KEY, get_exposure_key, get_exposures, get_sample_weights
from nnspec.data.core.classes import MISSING, UNSEEN, get_class_indices
from nnspec.data.core.table import Table
from nnspec.data.preprocessing_state import CategoricalStats, PreprocessingState, get_binary_levels
from nnspec.data.token_batches import TokenBatch, TokenizedTexts
from nnspec.errors import NnspecError, suggest_name
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.spec import Spec

ALIGNMENT = 64
MIN_ALIGNED_BYTES = 65_536

IndexArray = NDArray[np.integer[Any]]


class InputBatch(NamedTuple):
    """A batch of encoded inputs for the device."""

    numbers: Any
    """`[..., numeric columns]`: raw values minus `PreprocessingState.float64_offset`, NaN if missing."""
    codes: Any
    """`[..., categorical inputs]`: class indices, `MISSING` or `UNSEEN`."""
    tokens: Mapping[str, TokenBatch]


@dataclass(frozen=True)
class EncodedTable:
    """The encoded inputs of a table, in host memory and in the layout of `InputBatch`."""

    numbers: NDArray[Any]
    codes: NDArray[np.int32]
    texts: dict[str, TokenizedTexts]

    def __len__(self) -> int:
        return len(self.numbers)

    def take_batch(self, indices: IndexArray, capacities: Mapping[str, int] | None = None) -> InputBatch:
        """Gather the rows at `indices` `[..., batch]`. Index -1 gives a valid row that the caller masks.

        `capacities` is the minimum token capacity of each text input.
        """
        tokens = {
            name: texts.take_batch(indices, (capacities or {}).get(name, 0))
            for name, texts in self.texts.items()
        }
        return InputBatch(_take_aligned(self.numbers, indices), self.codes.take(indices, axis=0), tokens)


@dataclass(frozen=True)
class Examples:
    inputs: EncodedTable
    targets: dict[str, NDArray[Any]]
    """By output, class indices `[rows]` or scaled numbers `[rows, width]`. Then any exposures `[rows, 1]`
    under `get_exposure_key`, and any weights `[rows]` under `SAMPLE_WEIGHT_KEY`."""

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: IndexArray) -> Examples:
        texts = {name: column[rows] for name, column in self.inputs.texts.items()}
        inputs = EncodedTable(self.inputs.numbers[rows], self.inputs.codes[rows], texts)
        return Examples(inputs, {name: values[rows] for name, values in self.targets.items()})


def encode_table(preprocessing: PreprocessingState, table: Table) -> EncodedTable:
    codes = np.empty((len(table), len(preprocessing.categorical_inputs)), np.int32)
    for column_index, (name, stats) in enumerate(preprocessing.categorical_inputs.items()):
        codes[:, column_index] = get_class_indices(table.get_categorical(name), stats.classes)
    texts = {
        name: vocabulary.encode_texts(table.get_categorical(name))
        for name, vocabulary in preprocessing.vocabularies.items()
    }
    return EncodedTable(_encode_numbers(preprocessing, table), codes, texts)


def encode_examples(spec: Spec, preprocessing: PreprocessingState, table: Table) -> Examples:
    """Encode inputs and targets, dropping the rows with an `UNSEEN` target, whose loss is undefined."""
    targets: dict[str, NDArray[Any]] = {}
    has_target = np.ones(len(table), bool)
    for name, stats in preprocessing.outputs.items():
        if isinstance(stats, CategoricalStats):
            targets[name] = get_target_indices(spec, name, stats, table)
            has_target &= targets[name] >= 0
        else:
            targets[name] = ((table.get_numeric(name) - stats.center) / stats.scale).astype(np.float32)
    for name, exposures in get_exposures(spec, table).items():
        targets[get_exposure_key(name)] = exposures.astype(np.float32)
    if (weights := get_sample_weights(spec, table)) is not None:
        targets[SAMPLE_WEIGHT_KEY] = (weights / preprocessing.mean_weight).astype(np.float32)
    examples = Examples(encode_table(preprocessing, table), targets)
    return examples if has_target.all() else examples[np.flatnonzero(has_target)]


def get_target_indices(spec: Spec, name: str, stats: CategoricalStats, table: Table) -> NDArray[np.int32]:
    """Return the class indices of output `name`. Only a category with inferred classes may be `UNSEEN`."""
    indices, output = get_class_indices(table.get_categorical(name), stats.classes), spec.outputs[name]
    if output.type != "category" or output.classes is not None:
        validate_class_indices(table, name, indices, stats.classes)
    return indices


def encode_binary(indices: IndexArray, classes: list[Label]) -> NDArray[np.float64]:
    """Map a binary input's class indices to numbers `[rows, 1]`, with NaN for `MISSING` and `UNSEEN`."""
    levels = np.empty(4)
    levels[[0, 1]], levels[[MISSING, UNSEEN]] = get_binary_levels(classes), np.nan
    return levels[indices, None]


def validate_class_indices(table: Table, name: str, indices: IndexArray, classes: list[Label]) -> None:
    """Raise at the first row of column `name` whose index into `classes` is `UNSEEN`."""
    if len(unseen_rows := np.flatnonzero(indices == UNSEEN)):
        column, row = table.get_categorical(name), int(unseen_rows[0])
        value = column.values[column.codes[row]]
        message = f"{name} is {value!r} in this row, which is not among its classes {classes[:20]}"
        hint = f"{suggest_name(value, classes)} Correct the value, or add it to `classes` or `missing`."
        raise NnspecError(message, hint, table.get_location(row))


def _take_aligned(array: NDArray[Any], indices: IndexArray) -> NDArray[Any]:
    """Return `array[indices]`. A large result is aligned in memory, so that XLA reads it without a copy."""
    byte_count = indices.size * array.shape[1] * array.itemsize
    if byte_count < MIN_ALIGNED_BYTES:
        return np.asarray(array.take(indices, axis=0))
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    aligned = buffer[-buffer.ctypes.data % ALIGNMENT :][:byte_count].view(array.dtype)
    return array.take(indices, axis=0, out=aligned.reshape(*indices.shape, -1), mode="wrap")


def _encode_numbers(preprocessing: PreprocessingState, table: Table) -> NDArray[Any]:
    blocks = [
        encode_binary(get_class_indices(table.get_categorical(name), stats.classes), stats.classes)
        if stats.classes
        else table.get_numeric(name)
        for name, stats in preprocessing.numeric_inputs.items()
    ]
    offset, column_slices = preprocessing.float64_offset, preprocessing.column_slices
    # uint8 needs a quarter of the memory and of the shuffling time of float32.
    if len(blocks) == 1 and blocks[0].dtype == np.uint8 and not offset.any():
        return blocks[0]
    numbers = np.empty((len(table), len(offset)), np.float32)
    with np.errstate(over="ignore"):
        for block, columns in zip(blocks, column_slices.values(), strict=True):
            block_offset, destination = offset[columns], numbers[:, columns]
            np.subtract(block, block_offset, out=destination)
    if np.isinf(numbers).any():
        row, column = np.argwhere(np.isinf(numbers))[0].tolist()
        name, columns = next(item for item in column_slices.items() if column < item[1].stop)
        message = f"{name} is {table.get_numeric(name)[row, column - columns.start]:g}, too large for float32"
        raise NnspecError(message, "Correct it, or list it under `missing`.", table.get_location(row))
    return numbers
