"""A network with its weights."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.network import Network
from nnspec.data.auxiliary import get_exposures, get_sample_weights
from nnspec.data.core.classes import UNSEEN
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.diagnostics import InputCoverage, InputDiagnostics
from nnspec.data.encoding import encode_table, get_target_indices
from nnspec.data.overlap import count_overlapping_rows
from nnspec.data.preprocessing_state import CategoricalStats, PreprocessingState
from nnspec.data.splits import DataSources, Splits, drop_unlabeled_rows
from nnspec.display import render_html
from nnspec.ir.arrays import Params
from nnspec.model.forward import ForwardPass
from nnspec.model.metrics import Evaluation
from nnspec.model.record import TrainingRecord, compute_weights_fingerprint, remove_stale_scores
from nnspec.model.serialization import FilePath, override_model_spec, read_model, write_model
from nnspec.spec.auxiliary_columns import list_selection_columns
from nnspec.spec.schema.outputs import NumberOutput, VectorOutput
from nnspec.spec.schema.spec import Spec

if TYPE_CHECKING:
    from nnspec.model.scoring import ScoredRows

log = logging.getLogger("nnspec")

PredictionColumns = dict[str, CategoricalColumn | NDArray[Any]]


class Model:
    """A spec, the preprocessing that was fitted on its training rows, and its weights."""

    def __init__(
        self,
        spec: Spec,
        fitted: PreprocessingState,
        params: Params,
        record: TrainingRecord | None = None,
        splits: Splits | None = None,
        network: Network | None = None,
    ) -> None:
        self.spec, self.fitted = spec, fitted
        self.network = network or Network(spec, fitted)
        self.params: Params = {name: np.asarray(array, np.float32) for name, array in params.items()}
        """The effective weights, by name: `hidden.0.weights` is `[inputs, units]`."""
        self.record = record
        """The training metadata, or `None` if the spec declares all weights."""
        self.user_data: Any = None
        """The `data` argument of `train`, which replaces `data.train`. It is not saved."""
        self._in_memory_splits = splits
        self._evaluations: dict[str, Evaluation] = {}
        self._overlap_counts: dict[str, int] = {}

    def __repr__(self) -> str:
        return f"<nnspec.Model {self.spec.name!r}: {self.network.parameter_count:,} parameters>"

    def _repr_html_(self) -> Any:
        return render_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.spec, self.fitted, self.params, self.record)

    def predict(self, data: Any) -> Any:
        """Return a frame with one row per row of `data`: pandas for a pandas frame, and otherwise Polars.

        `data` is a path, a frame, a dict of columns, one row as a dict, a list of rows, or an array.
        """
        from nnspec.data.core.writers import to_dataframe

        (columns,) = self.predict_tables([self.network.read_table(data, outputs="none")])
        return to_dataframe(columns, like=data)

    def evaluate(self, data: Any) -> Evaluation:
        """Return each output's metrics on the labeled rows of `data`, with those of a constant baseline."""
        diagnostics = self.create_diagnostics()
        evaluation = self.evaluate_table(
            drop_unlabeled_rows(self.spec, self.network.read_table(data)), diagnostics
        )
        diagnostics.log_warnings()
        return evaluation

    def score(self, split: str) -> Evaluation | None:
        """Return the metrics on the `train`, `validation` or `test` rows, or else the stored metrics."""
        if split not in self._evaluations and self.splits and (table := self.splits.tables.get(split)):
            self._evaluations[split] = self.evaluate_table(table)
        stored = self.record.scores.get(split) if self.record else None
        if split in self._evaluations or stored is None or self.has_stale_record():
            return self._evaluations.get(split)
        return stored.model_copy(update={"recorded": True})

    def save(self, path: FilePath) -> None:
        """Write one safetensors file atomically, with the metrics of the splits that are in memory."""
        record = self.record
        if record is not None and self._in_memory_splits is not None and not self.has_stale_record():
            claimed_splits = {getattr(claim, "split", None) for claim in self.spec.claims.values()}
            splits = [
                split
                for split in self._in_memory_splits.tables
                if split in claimed_splits or split != "train"
            ]
            scores = record.scores | {split: self.score(split) for split in splits}
            counts = {split: self.count_overlap(split) for split in splits if getattr(self.spec.data, split)}
            known_counts = {split: count for split, count in counts.items() if count is not None}
            record = record.model_copy(update={"scores": scores, "overlap_counts": known_counts})
        write_model(path, self.spec, self.fitted, self.params, record)

    def with_params(self, params: Params) -> Model:
        """Return the same network with other weights, read as `Network.apply` reads them, and no record."""
        effective_params = self.network.architecture.constrain_params(params)
        return Model(self.spec, self.fitted, effective_params, None, self._in_memory_splits, self.network)

    def with_overrides(self, overrides: Mapping[str, Any], data_dir: FilePath | None) -> Model:
        """Return the model that `load_model` would give with these arguments."""
        spec = override_model_spec(self.spec, overrides, data_dir)
        if spec is self.spec:
            return self
        has_columns = set(list_selection_columns(spec)) <= set(list_selection_columns(self.spec))
        has_same_rows = data_dir is None and spec.data == self.spec.data
        splits = self._in_memory_splits if has_same_rows and has_columns else None
        model = Model(
            spec, self.fitted, self.params, remove_stale_scores(self.record, self.spec, spec), splits
        )
        model.user_data = self.user_data
        return model

    @cached_property
    def inference(self) -> InferenceModel:
        return self.network.architecture.to_inference(self.params)

    @cached_property
    def splits(self) -> Splits | None:
        """The spec's splits whose rows are still available, or `None` if there are none."""
        if self._in_memory_splits is not None:
            return self._in_memory_splits
        sources = DataSources(
            self.spec, self.user_data, self.fitted.vector_columns, self.fitted.column_formats
        )
        if (record := self.record) is None:
            splits = sources.load_splits(self.spec.training.seed)
        else:
            splits = sources.restore_splits(record.config.seed, record.data_fingerprint, record.streamed)
        return splits if splits.tables else None

    def has_stale_record(self) -> bool:
        """Return whether the weights or the file's header are known to have changed since training."""
        fingerprint = self.record.weights_fingerprint if self.record else None
        return fingerprint is not None and fingerprint != compute_weights_fingerprint(self.params)

    def count_overlap(self, split: str, rows: Table | None = None) -> int | None:
        """Count the rows of a held-out `split`, or of its subset `rows`, that are also training rows.

        Returns 0 if nothing was trained, and `None` if the rows are unavailable and no count is stored.
        """
        if split == "train" or not self.spec.needs_training:
            return 0
        tables = self.splits.tables if self.splits else {}
        if split not in tables:
            return self.record.overlap_counts.get(split) if self.record else None
        if "train" not in tables:
            return None
        if rows is not None:
            return count_overlapping_rows(self.spec, rows, tables["train"])
        if split not in self._overlap_counts:
            self._overlap_counts[split] = count_overlapping_rows(self.spec, tables[split], tables["train"])
        return self._overlap_counts[split]

    def evaluate_table(self, table: Table, diagnostics: InputDiagnostics | None = None) -> Evaluation:
        """Return the metrics on a labeled `table`. Imputed and out-of-domain values go to `diagnostics`."""
        outputs = {name: rows.build_report() for name, rows in self.score_rows(table, diagnostics).items()}
        return Evaluation(rows=len(table), outputs=outputs)

    def score_rows(self, table: Table, diagnostics: InputDiagnostics | None = None) -> dict[str, ScoredRows]:
        """Return each output's predictions on a labeled `table`, with its targets and weights."""
        from nnspec.model.scoring import ClassificationRows, RegressionRows

        weights, exposures = get_sample_weights(self.spec, table), get_exposures(self.spec, table)
        weights = np.ones(len(table)) if weights is None else weights
        outputs: dict[str, ScoredRows] = {}
        for name, (logits, values) in self._compute_outputs(table, diagnostics).items():
            output, stats = self.spec.outputs[name], self.fitted.outputs[name]
            head = self.inference.heads[name]
            if not isinstance(stats, CategoricalStats):
                assert isinstance(output, NumberOutput | VectorOutput)
                arrays = values.reshape(logits.shape), table.get_numeric(name).astype(float)
                outputs[name] = RegressionRows(weights, output, stats, *arrays, exposures.get(name))
                continue
            targets = get_target_indices(self.spec, name, stats, table)
            if len(unseen_rows := np.flatnonzero(targets == UNSEEN)):
                message = "%s: %d row(s) have a %s that training did not see, and count as mistakes"
                log.warning(message, table.get_location(int(unseen_rows[0])), len(unseen_rows), name)
            outputs[name] = ClassificationRows.from_logits(stats, head, logits, targets, weights)
        return outputs

    def compute_logits(self, table: Table) -> dict[str, NDArray[np.float32]]:
        """Return each output's logits `[rows, width]`, exactly as `predict` computes them."""
        return self.inference.split_outputs(self.run_forward_pass(encode_table(self.fitted, table))[0])

    def predict_tables(self, tables: Iterable[Table]) -> Iterator[PredictionColumns]:
        """Yield the columns of `predict` for each table, and then log the input diagnostics of all."""
        diagnostics = self.create_diagnostics()
        for table in tables:
            columns: PredictionColumns = {}
            for name, (logits, values) in self._compute_outputs(table, diagnostics).items():
                output_columns = self._build_output_columns(name, logits, values)
                if duplicates := output_columns.keys() & columns.keys():
                    message = f"it and an earlier output would both fill the column {min(duplicates)!r}"
                    raise self.spec.make_error(("outputs", name), message, "Rename one of them.")
                columns |= output_columns
            yield columns
        diagnostics.log_warnings()

    @cached_property
    def run_forward_pass(self) -> ForwardPass:
        block_counts = self.network.architecture.count_blocks(self.params)
        return ForwardPass(self.inference, block_counts)

    def create_diagnostics(self) -> InputDiagnostics:
        """Return an empty counter of imputed and out-of-domain input values."""
        return InputDiagnostics(self._input_coverage, can_impute=self.fitted.row_count > 0)

    @cached_property
    def _input_coverage(self) -> InputCoverage:
        return InputCoverage(self.spec, self.fitted)

    def _compute_outputs(
        self, table: Table, diagnostics: InputDiagnostics | None
    ) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
        """Return each output's logits, and its probabilities or its raw values times any exposure."""
        encoded = encode_table(self.fitted, table)
        # Counting also raises for a missing value that cannot be imputed, so it is never skipped.
        (diagnostics or self.create_diagnostics()).add_table(table, encoded)
        logits, activated = map(self.inference.split_outputs, self.run_forward_pass(encoded))
        for name, exposures in get_exposures(self.spec, table).items():
            activated[name] = activated[name] * exposures  # An output with a log link has a center of 0.
        return {
            name: (logits[name], head.to_raw_units(activated[name]))
            for name, head in self.inference.heads.items()
        }

    def _build_output_columns(
        self, name: str, logits: NDArray[Any], values: NDArray[Any]
    ) -> PredictionColumns:
        head, stats = self.inference.heads[name], self.fitted.outputs[name]
        if isinstance(stats, CategoricalStats):
            predicted = CategoricalColumn(stats.classes, head.predict_class(logits).astype(np.int32))
            if head.is_scalar:
                return {name: predicted, f"{name}_probability": values}
            names = [f"{name}_probability_{label}" for label in stats.classes]
            return {name: predicted, **dict(zip(names, values.T, strict=True))}
        # Only a target with a float64 offset has more significant digits than float32 holds.
        values = values if stats.float64_offset.any() else values.astype(np.float32)
        if head.is_scalar:
            return {name: values}
        names = self.fitted.vector_columns.get(name, [])
        if len(names) != stats.width:
            names = [f"{name}{index}" for index in range(stats.width)]
        return dict(zip(names, values.T, strict=True))


def load_model(
    path: FilePath, overrides: dict[str, Any] | None = None, data_dir: FilePath | None = None
) -> Model:
    """Open a saved model. `overrides` and `data_dir` work as in `load_spec`, but cannot alter the network."""
    network, params, record = read_model(path, overrides or {}, data_dir)
    return Model(network.spec, network.fitted, params, record, network=network)
