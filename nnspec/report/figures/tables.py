"""Tables of a model's outputs: the truth table, and example predictions for texts."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.space import Points
from nnspec.data.core.table import Table
from nnspec.report.core.figure import format_cell, format_number, truncate_label
from nnspec.report.core.sweeper import ModelSweeper
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.schema.layers import DenseLayer

MAX_TRUTH_ROWS, MAX_TRUTH_HIDDEN_UNITS, MAX_TRUTH_COLUMNS = 32, 4, 14
MAX_TEXT_WIDTH = 72
CHARACTER_WIDTH, CELL_PADDING = 8.2, 16


class TableView(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    input_column_count: int
    """A vertical border follows this many columns."""
    highlighted_rows: Collection[int] = ()
    """The indices of the rows that violate a claim or are misclassified."""
    wraps_first_column: bool = False

    @property
    def width(self) -> float:
        """An estimate in pixels."""
        columns = zip(self.header, *self.rows, strict=True)
        return sum(CELL_PADDING + CHARACTER_WIDTH * max(map(cell_len, column)) for column in columns)


def enumerate_truth_points(sweeper: ModelSweeper) -> Points | None:
    """Return every point of the domain, or `None` if there are too many for a truth table."""
    space = sweeper.domain.space
    is_bounded = not sweeper.domain.text_pools and np.isfinite(np.stack([space.lower, space.upper])).all()
    if not (is_bounded and 1 < space.point_count <= MAX_TRUTH_ROWS):
        return None
    return space.enumerate_points(0, int(space.point_count))


def build_truth_table(sweeper: ModelSweeper, refuted_claim: ParsedClaim | None = None) -> TableView | None:
    """Tabulate all outputs for every input, and highlight the rows that violate `refuted_claim`.

    Returns `None` if the table is too large, or if no row violates `refuted_claim`.
    """
    model, points = sweeper.model, enumerate_truth_points(sweeper)
    if points is None:
        return None
    evaluator, input_rows = sweeper.create_evaluator(points), sweeper.domain.to_rows(points)
    columns = {name: [format_cell(row[name]) for row in input_rows] for name in model.spec.inputs}
    hidden_columns = {
        name: cells for name, cells in _format_hidden_units(evaluator).items() if name not in columns
    }
    columns |= hidden_columns
    for name in model.spec.outputs:
        columns |= _format_output(ModelSweeper(model, name, include_rows=False), points)
    violating_rows = (
        np.flatnonzero(sweeper.find_violations(evaluator, refuted_claim)).tolist() if refuted_claim else []
    )
    if len(columns) > MAX_TRUTH_COLUMNS or (refuted_claim and not violating_rows):
        return None
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    caption = "The claim is false on the red rows." if refuted_claim else "The outputs for every input."
    caption += f" Hidden units: {', '.join(hidden_columns)}." if hidden_columns else ""
    return TableView("Truth table", caption, list(columns), rows, len(model.spec.inputs), violating_rows)


def tabulate_text_examples(
    sweeper: ModelSweeper, input_name: str, table: Table, split_label: str
) -> TableView:
    examples, rows = list(sweeper.select_examples(table)), []
    for example in examples:
        (row,) = sweeper.domain.to_rows(example.point[None])
        text = truncate_label(format_cell(row[input_name]), MAX_TEXT_WIDTH)
        rows.append([text, str(example.predicted_class), str(example.true_class)])
    misclassified = [index for index, example in enumerate(examples) if not example.is_correct]
    caption = f"From {len(table):,} {split_label} rows, misclassified ones first and in red."
    header = [input_name, "predicted", "true"]
    return TableView("Example predictions", caption, header, rows, 1, misclassified, wraps_first_column=True)


def _format_hidden_units(evaluator: BatchEvaluator) -> dict[str, list[str]]:
    """Return a column for each hidden unit, if there is one small hidden layer with explicit weights."""
    match evaluator.model.spec.hidden:
        case [DenseLayer() as layer] if layer.weights and layer.width <= MAX_TRUTH_HIDDEN_UNITS:
            units = enumerate(evaluator.evaluate_node(tree.Hidden(0)).T)
            return {f"h{index}": [format_number(round(value, 2)) for value in unit] for index, unit in units}
    return {}


def _format_output(sweeper: ModelSweeper, points: Points) -> dict[str, list[str]]:
    """Return the output's columns by header. A model's only classifier also gets its logit or probability."""
    name, is_scalar, output = sweeper.output_name, sweeper.head.is_scalar, sweeper.compute_output(points)
    if not sweeper.classes:
        return {
            name if is_scalar else f"{name}[{index}]": [format_number(value, 4) for value in column]
            for index, column in enumerate(output.values.T)
        }
    columns = {name: [str(sweeper.classes[index]) for index in output.class_indices[:, 0]]}
    if len(sweeper.model.spec.outputs) > 1:
        return columns
    if sweeper.is_threshold_unit:
        return columns | {f"logit({name})": [format_number(logit, 4) for logit in output.logits[:, 0]]}
    header = sweeper.probability_label if is_scalar else f"max(p({name}))"
    return columns | {header: [f"{probability:.3f}" for probability in output.values.max(axis=1)]}
