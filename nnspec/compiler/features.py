"""The encoder: the nodes from a batch of rows to the first layer's features, built from fitted statistics."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from nnspec.data.core.classes import MISSING, UNSEEN
from nnspec.data.encoding import InputBatch
from nnspec.data.preprocessing_state import Cycle, PreprocessingState
from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops import encoding
from nnspec.ir.ops.linear import Concat, Rescale

NUMBERS, CODES, BINS, FEATURES = "numbers", "codes", "bins", "features"
"""Names of nodes: two graph inputs, the piecewise-linear encoding, and the encoder's result."""
CENTERING = "centering"
STEP_FORMATS = {"year": "near %d %b", "week": "on %A", "day": "near %H:%M"}


class Feature(NamedTuple):
    """One input of the first layer."""

    input: str
    kind: Literal["value", "bin", "cycle", "missing", "class", "embedding"]
    label: str
    element: int = -1
    """The index of the input's element or class that it encodes, or -1 if there is none."""


def get_graph_inputs(batch: InputBatch) -> dict[str, Array]:
    """Return `batch` by the names of the graph's input nodes."""
    tokens = {get_tokens_node(name): tokens for name, tokens in batch.tokens.items()}
    return {NUMBERS: batch.numbers, CODES: batch.codes, **tokens}


def get_tokens_node(name: str) -> str:
    return f"tokens.{name}"


def get_embedding_node(name: str) -> str:
    """Return the name of an input's embedding node, which is also the name of its table."""
    return f"embeddings.{name}"


class EncoderBuilder:
    """Adds the node `FEATURES`: numbers, bins, cycles, missing indicators, one-hot classes, then embeddings.

    Args:
        builder: Receives the nodes, and the fitted arrays that they read.
        fitted: The statistics of the training rows.
        encodes_missing: Whether missing values get features. Explicit weights leave no room for them.
    """

    def __init__(self, builder: GraphBuilder, fitted: PreprocessingState, encodes_missing: bool) -> None:
        self.builder, self.fitted, self.encodes_missing = builder, fitted, encodes_missing
        self.features: list[Feature] = []
        builder.add_node(NUMBERS, Input(TensorType(len(fitted.float64_offset))))
        builder.add_node(CODES, Input(TensorType(len(fitted.categorical_inputs), "code")))
        blocks = [*self._add_numbers(), *self._add_one_hot(), *self._add_embeddings()]
        builder.add_node(FEATURES, Concat(), *blocks)

    def add_centering(self) -> str:
        """Subtract each bin's training mean, which makes the first layer learn faster. Return the node.

        It also zeroes the value of each input that saturates. Constraint layers still read it in `FEATURES`.
        """
        inputs = self.fitted.numeric_inputs
        means = [mean for stats in inputs.values() for column in stats.bin_means.values() for mean in column]
        is_read = [
            feature.kind != "value" or not inputs[feature.input].saturates for feature in self.features
        ]
        if not means and all(is_read):
            return FEATURES
        offset = np.zeros(len(self.features), np.float32)
        offset[len(self.fitted.float64_offset) :][: len(means)] = np.negative(means)
        return self.builder.add_layer(
            CENTERING, Rescale, FEATURES, scale=np.array(is_read, np.float32), offset=offset
        )

    def _add_numbers(self) -> Iterator[str]:
        fitted, add_layer = self.fitted, self.builder.add_layer
        values, bins, indicators = _Block(), _Block(), _Block()
        for name, stats in fitted.numeric_inputs.items():
            for index, origin in enumerate(stats.float64_offset):
                column, label = fitted.column_slices[name].start + index, self._format_label(name, index)
                center, fill = stats.center[index], stats.get_fill_value(index)
                gain = 1 / stats.scale[index]
                values.add_row(
                    Feature(name, "value", label, index), fill=fill - origin, shift=center - origin, gain=gain
                )
                for start, stop in pairwise(stats.knots.get(index, ())):
                    feature = Feature(name, "bin", f"{label} from {start:.4g} to {stop:.4g}", index)
                    bins.add_row(feature, columns=column, starts=start - origin, slopes=1 / (stop - start))
                if self.encodes_missing and index in stats.missing_columns:
                    indicators.add_row(Feature(name, "missing", f"{label} is missing", index), columns=column)
        self.features += [*values.features, *bins.features]
        if values.features:
            arrays = values.to_arrays()
            imputed = add_layer("imputed", encoding.Impute, NUMBERS, fill=arrays.pop("fill"))
            yield add_layer("scaled", encoding.Standardize, imputed, **arrays)
        if bins.features:
            yield add_layer(BINS, encoding.PiecewiseLinear, imputed, **bins.to_arrays())
        for name, stats in fitted.numeric_inputs.items():
            yield from (self._add_cycle(name, cycle, imputed) for cycle in stats.cycles)
        self.features += indicators.features
        if indicators.features:
            yield add_layer("missing", encoding.MissingIndicator, NUMBERS, **indicators.to_arrays())

    def _add_cycle(self, name: str, cycle: Cycle, numbers: str) -> str:
        node, column = f"cycles.{name}.{cycle.name}", self.fitted.column_slices[name].start
        self.features += [
            Feature(name, "cycle", f"{name} {_format_step(cycle, step)}", 0)
            for step in range(cycle.step_count)
        ]
        shift = self.fitted.float64_offset[column] % cycle.period + cycle.period
        self.builder.params[f"{node}.shift"] = np.array([shift], np.float32)
        op = encoding.Periodic(
            column, cycle.period, cycle.step_count, cycle.transition_fraction, f"{node}.shift"
        )
        return self.builder.add_node(node, op, numbers)

    def _add_one_hot(self) -> Iterator[str]:
        block = _Block()
        for column, (name, stats) in enumerate(self.fitted.categorical_inputs.items()):
            if stats.embedding_size:
                continue
            is_missing_a_class, present_fraction = (
                stats.has_missing and self.encodes_missing,
                sum(stats.class_frequencies),
            )
            unknown_code, total = (UNSEEN, 1.0) if is_missing_a_class else (MISSING, present_fraction)
            shared = {"columns": column, "unknown_codes": unknown_code}
            for code, (label, frequency) in enumerate(
                zip(stats.classes, stats.class_frequencies, strict=True)
            ):
                feature = Feature(name, "class", f"{name} = {label}", code)
                block.add_row(feature, codes=code, priors=frequency / total, **shared)
            if is_missing_a_class:
                feature = Feature(name, "class", f"{name} is missing")
                block.add_row(feature, codes=MISSING, priors=1.0 - present_fraction, **shared)
        self.features += block.features
        if block.features:
            yield self.builder.add_layer("one_hot", encoding.OneHot, CODES, **block.to_arrays())

    def _add_embeddings(self) -> Iterator[str]:
        builder = self.builder
        for column, (name, stats) in enumerate(self.fitted.categorical_inputs.items()):
            if stats.embedding_size:
                table = self._declare_table(name, len(stats.classes) - UNSEEN, stats.embedding_size)
                yield builder.add_node(table, encoding.CategoryEmbedding(table, column, UNSEEN), CODES)
        for name, text in self.fitted.vocabularies.items():
            table = self._declare_table(name, text.size, text.embedding_size, text.slots_per_row)
            tokens = builder.add_node(get_tokens_node(name), Input(TensorType(1, "tokens")))
            vectors = builder.add_node(table, encoding.Embedding(table), tokens)
            pooling = encoding.TextPooling(text.pool == "max", text.slots_per_row)
            yield builder.add_node(f"pooled.{name}", pooling, vectors, tokens)

    def _declare_table(self, name: str, entry_count: int, width: int, slot_count: int = 1) -> str:
        """Add an embedding's features and a table of zeros that takes no memory. Return the table's name."""
        self.features += [
            Feature(name, "embedding", f"{name}[{index}]") for index in range(width * slot_count)
        ]
        self.builder.params[get_embedding_node(name)] = np.broadcast_to(np.float32(0), (entry_count, width))
        return get_embedding_node(name)

    def _format_label(self, name: str, index: int) -> str:
        if self.fitted.numeric_inputs[name].width == 1:
            return name
        columns = self.fitted.vector_columns.get(name)
        return columns[index] if columns else f"{name}[{index}]"


def _format_step(cycle: Cycle, step: int) -> str:
    start = datetime.fromtimestamp(step * cycle.period / cycle.step_count, UTC)
    return start.strftime(STEP_FORMATS[cycle.name])


class _Block:
    """The features of one operator, each with its entry in each of the operator's arrays."""

    def __init__(self) -> None:
        self.features: list[Feature] = []
        self.rows: list[dict[str, float]] = []

    def add_row(self, feature: Feature, **entries: float) -> None:
        self.features.append(feature)
        self.rows.append(entries)

    def to_arrays(self) -> Params:
        """Return Python integers as int32, and floats as float32."""
        return {
            key: np.array([row[key] for row in self.rows], np.int32 if isinstance(first, int) else np.float32)
            for key, first in self.rows[0].items()
        }
