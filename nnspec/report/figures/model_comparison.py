"""The plot of a refuted `equivalent` claim: both models along one input, through the counterexample."""

import numpy as np

from nnspec.claims.core.domain import Row
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.reference import ReferenceModel, translate_expression
from nnspec.claims.kinds.equivalent import load_reference
from nnspec.report.core.figure import BLUE, ORANGE, Figure, format_cell, truncate_label
from nnspec.report.core.sweeper import InputDimension, ModelSweeper, sweep_dimensions
from nnspec.report.figures.chart import create_chart
from nnspec.report.figures.counterexample_plots import MAX_PLOTTED_CLASSES, TITLE
from nnspec.report.figures.output_plots import CURVE_POINT_COUNT
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.schema.claims import Equivalent

MAX_LABEL_LENGTH = 30


def plot_both_models(
    sweeper: ModelSweeper, parsed: ParsedClaim, dimension: InputDimension, row: Row
) -> Figure:
    """Plot the compared value of each model along `dimension`, with the other inputs as in `row`."""
    claim, output, model = parsed.claim, parsed.output, sweeper.model
    assert isinstance(claim, Equivalent)
    assert output is not None
    reference = ReferenceModel(load_reference(model, claim.equivalent), sweeper.domain)
    (point,) = sweeper.encode_rows([row])
    levels = (
        [dimension.lower, dimension.upper]
        if dimension.classes
        else dimension.make_grid(CURVE_POINT_COUNT - 1)
    )
    grid = np.unique([*levels, point[dimension.index]])
    points, name = sweep_dimensions(point, {dimension: grid}), dimension.input_name
    # The reference reads raw rows, since it may know a class of `row` that is unseen here.
    reference_points = reference.read_rows(
        [row | {name: swept[name]} for swept in sweeper.domain.to_rows(points)]
    )
    evaluator = BatchEvaluator(reference.model, reference.domain, reference_points)
    model_values = sweeper.create_evaluator(points).evaluate_node(output)
    reference_values = evaluator.evaluate_node(translate_expression(output, model, reference.model))
    index = grid.searchsorted(point[dimension.index])
    element = np.nan_to_num(abs(model_values - reference_values)[index]).argmax()
    labels = "this model", truncate_label(claim.equivalent.model, MAX_LABEL_LENGTH)
    with create_chart(dimension.label, output.text + (f"[{element}]" if output.size else "")) as chart:
        for label, values, color, style in zip(
            labels, (model_values, reference_values), (BLUE, ORANGE), ("-", "--"), strict=True
        ):
            (line,) = chart.axes.plot(grid, values[:, element], color=color, linestyle=style)
            chart.add_legend_entry(line, label)
        chart.mark_counterexample(
            grid[[index, index]], [model_values[index, element], reference_values[index, element]]
        )
        if isinstance(output, tree.ClassValue) and len(output.class_values) <= MAX_PLOTTED_CLASSES:
            chart.axes.set_yticks(
                output.class_values, list(map(format_cell, model.fitted.get_classes(output.name)))
            )
        chart.set_input_axes(dimension.expand_range(grid, margin=0.02))
        chart.axes.margins(y=0.1)
        return chart.to_figure(TITLE, f"Both models along {dimension.label}, through the counterexample.")
