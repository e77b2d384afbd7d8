"""Count and log the imputed values, unseen classes and out-of-domain rows among a model's inputs."""

import logging
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import MISSING, UNSEEN, get_class_indices
from nnspec.data.core.table import Table
from nnspec.data.encoding import EncodedTable, validate_class_indices
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.errors import NnspecError
from nnspec.ir.arrays import prepare_row_reduction
from nnspec.spec.schema.inputs import get_declared_range
from nnspec.spec.schema.spec import Spec

log = logging.getLogger("nnspec")

WARNINGS = {
    "missing": "missing values were imputed from the training rows",
    "unseen": "classes that training did not see were treated as unknown",
}
MAX_LISTED_INPUTS = 8


class InputCoverage:
    """The input domain that claims cover, as arrays aligned with the columns of `EncodedTable`.

    A numeric column's bounds are its declared `range`, or else its range in the training rows.
    A missing value is in the domain only if its column had one in training.
    """

    def __init__(self, spec: Spec, preprocessing: PreprocessingState) -> None:
        self.preprocessing = preprocessing
        bounds = np.empty((2, len(preprocessing.float64_offset)))
        self.allows_missing_number = np.zeros(bounds.shape[1], bool)
        for name, stats in preprocessing.numeric_inputs.items():
            columns, declared = preprocessing.column_slices[name], get_declared_range(spec.inputs[name])
            if declared is None and stats.lower and stats.upper and not stats.classes:
                bounds[:, columns] = stats.lower, stats.upper
            else:
                bounds[0, columns], bounds[1, columns] = declared or (-np.inf, np.inf)
            self.allows_missing_number[columns][stats.missing_columns] = True
        self.lower, self.upper = (bounds - preprocessing.float64_offset).astype(np.float32)
        categories = preprocessing.categorical_inputs.values()
        self.allows_missing_class = np.array([stats.has_missing for stats in categories], bool)


class InputDiagnostics:
    """Accumulates counts over tables. If `can_impute` is false, a missing or unseen value raises instead."""

    def __init__(self, coverage: InputCoverage, can_impute: bool = True) -> None:
        self.coverage, self.can_impute = coverage, can_impute
        self.row_count = self.out_of_domain_count = 0
        self.cell_counts: dict[str, Counter[str]] = {kind: Counter() for kind in WARNINGS}

    def add_table(self, table: Table, encoded: EncodedTable) -> None:
        coverage = self.coverage
        numbers, codes = prepare_row_reduction(encoded.numbers), prepare_row_reduction(encoded.codes)
        self.row_count += len(encoded)
        if not len(encoded) or (
            (numbers.min(axis=0) >= coverage.lower).all()
            and (numbers.max(axis=0) <= coverage.upper).all()
            and codes.min(initial=0) >= 0
        ):
            return
        is_missing = np.isnan(numbers)
        is_in_range = (numbers >= coverage.lower) & (numbers <= coverage.upper)
        numbers_covered = (is_in_range | (is_missing & coverage.allows_missing_number)).all(axis=1)
        classes_covered = ((codes != MISSING) | coverage.allows_missing_class).all(axis=1)
        self.out_of_domain_count += int((~numbers_covered | ~classes_covered).sum())
        for name, columns in coverage.preprocessing.column_slices.items() if is_missing.any() else ():
            if classes := coverage.preprocessing.numeric_inputs[name].classes:
                self._count_classes(
                    table, name, get_class_indices(table.get_categorical(name), classes), classes
                )
            else:
                self._count_missing(table, name, is_missing[:, columns])
        for column_index, (name, stats) in enumerate(coverage.preprocessing.categorical_inputs.items()):
            if codes[:, column_index].min() < 0:
                self._count_classes(table, name, codes[:, column_index], stats.classes, stats.has_missing)

    def _count_classes(
        self,
        table: Table,
        name: str,
        indices: NDArray[np.int32],
        classes: list[Any],
        missing_is_class: bool = False,
    ) -> None:
        if not self.can_impute:
            validate_class_indices(table, name, indices, classes)
        self.cell_counts["unseen"][name] += int((indices == UNSEEN).sum())
        if not missing_is_class:
            self._count_missing(table, name, indices == MISSING)

    def _count_missing(self, table: Table, name: str, is_missing: NDArray[np.bool_]) -> None:
        if is_missing.any() and not self.can_impute:
            message = f"{name} is missing, and this model has no training rows to impute it from"
            location = table.get_location(int(np.argwhere(is_missing)[0, 0]))
            raise NnspecError(message, "Provide a value.", location)
        self.cell_counts["missing"][name] += int(is_missing.sum())

    def log_warnings(self) -> None:
        for kind, warning in WARNINGS.items():
            if counts := +self.cell_counts[kind]:
                entries = [
                    f"{name} in {count} cell(s)" for name, count in counts.most_common(MAX_LISTED_INPUTS)
                ]
                if len(counts) > MAX_LISTED_INPUTS:
                    entries.append(f"and {len(counts) - MAX_LISTED_INPUTS} more inputs")
                log.warning("%s: %s", warning, ", ".join(entries))
        if count := self.out_of_domain_count:
            log.warning("%d of %d row(s) lie outside the domain that claims cover", count, self.row_count)
