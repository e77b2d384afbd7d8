"""Plots of a counterexample on the curve or the decision boundary that passes through it.

`points` is the counterexample, `[1, dimensions]`, or `[2, dimensions]` for a claim that compares two rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.patches import Patch, Rectangle

from nnspec.claims.core.relational import DIRECTIONS
from nnspec.claims.core.space import Points
from nnspec.report.core.figure import BLUE, ORANGE, RED, Figure, format_cell, format_number, truncate_label
from nnspec.report.core.sweeper import InputDimension, ModelSweeper, sweep_dimensions
from nnspec.report.figures.chart import create_chart
from nnspec.report.figures.output_plots import (
    CURVE_POINT_COUNT,
    GRID_SIZE,
    PLANE_HEIGHT,
    InputPlane,
    pad_dimensions,
)
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.schema.claims import Robust

TITLE, VIOLATION_LABEL = "The counterexample", "the claim is false"
ZOOM_MARGIN = 4
"""The plotted distance on each side of a pair, as a multiple of its radius or its separation."""
MAX_PLOTTED_CLASSES = 16


def plot_on_decision_boundary(
    sweeper: ModelSweeper, parsed_claim: ParsedClaim, dimensions: list[InputDimension], points: Points
) -> Figure:
    """Plot the decision boundary over two `dimensions`, through the last of `points`."""
    indices = [dimension.index for dimension in dimensions]
    claim = parsed_claim.claim
    radii = sweeper.domain.get_radii(claim.robust)[indices] if isinstance(claim, Robust) else np.zeros(2)
    padded = pad_dimensions(dimensions, points)
    dimensions = [
        dimension.with_range(center - ZOOM_MARGIN * radius, center + ZOOM_MARGIN * radius)
        if radius
        else dimension
        for dimension, center, radius in zip(padded, points[0, indices], radii, strict=True)
    ]
    plane = InputPlane(sweeper, dimensions, points[-1])
    note = f"Colours show the class of {sweeper.output_name}."
    with create_chart(dimensions[0].label, dimensions[1].label, PLANE_HEIGHT, grid=False) as chart:
        plane.draw_output(chart)
        plane.draw_binary_inputs(chart)
        if radii.any():
            (left, bottom), (width, height) = points[0, indices] - radii, 2 * radii
            chart.axes.add_patch(Rectangle((left, bottom), width, height, fill=False, color=RED, ls="--"))
            note = "The box is the neighbourhood of the row."
        elif parsed_claim.condition and not any(dimension.classes for dimension in dimensions):
            is_violated = sweeper.find_violations(sweeper.create_evaluator(plane.points), parsed_claim)
            if is_violated.sum() > 1:
                field = is_violated.reshape(GRID_SIZE, GRID_SIZE).astype(float)
                chart.axes.contourf(
                    *plane.mesh, field, [0.5, 2], colors="none", hatches=["///"]
                ).set_hatchcolor(RED)
                chart.add_legend_entry(
                    Patch(fill=False, hatch="/////", color=RED, linewidth=0), VIOLATION_LABEL
                )
        chart.mark_counterexample(*points[:, indices].T)
        return chart.to_figure(TITLE, f"{note} {_describe_fixed_inputs(sweeper, 2)}")


def plot_comparison(
    sweeper: ModelSweeper,
    claim: ParsedClaim,
    operands: Sequence[tree.Expr],
    dimension: InputDimension,
    point: Points,
) -> Figure:
    """Plot the one or two `operands` of a comparison along `dimension`, and mark `point` on the first."""
    dimension = dimension.expand_range(point[dimension.index])
    grid = np.unique([*dimension.make_grid(CURVE_POINT_COUNT - 1), point[dimension.index]])
    point_index = grid.searchsorted(point[dimension.index])
    evaluator = sweeper.create_evaluator(sweep_dimensions(point, {dimension: grid}))
    curves = np.broadcast_arrays(*map(evaluator.evaluate_node, operands))
    # Of vector operands, plot the element that differs most at `point`.
    element = np.nan_to_num(abs(curves[0] - curves[-1])[point_index]).argmax()
    with create_chart(dimension.label, operands[0].text) as chart:
        for operand, curve, color, style in zip(operands, curves, (BLUE, ORANGE), ("-", "--"), strict=False):
            (line,) = chart.axes.plot(grid, curve[:, element], color=color, linestyle=style)
            chart.add_legend_entry(line, operand.text or format_number(curve[0, element]))
        if not dimension.classes and (is_violated := sweeper.find_violations(evaluator, claim)).sum() > 1:
            band = chart.axes.fill_between(
                grid, 0, 1, is_violated, transform=chart.axes.get_xaxis_transform()
            )
            band.set(color=RED, alpha=0.13, linewidth=0)
            chart.add_legend_entry(band, VIOLATION_LABEL)
        chart.mark_counterexample([grid[point_index]], [curves[0][point_index, element]])
        chart.set_input_axes(dimension.expand_range(margin=0.02))
        chart.axes.margins(y=0.1)
        caption = (
            f"Both sides of the comparison, along {dimension.label}. {_describe_fixed_inputs(sweeper, 1)}"
        )
        return chart.to_figure(TITLE, caption)


def plot_pair_interpolation(
    sweeper: ModelSweeper, parsed_claim: ParsedClaim, changed: Sequence[InputDimension], points: Points
) -> Figure:
    """Plot the compared value on the line through a pair, in red where it violates monotonicity."""
    if len(changed) == 1:
        endpoints = points[:, changed[0].index]
        full, margin = changed[0].expand_range(endpoints), ZOOM_MARGIN * np.ptp(endpoints)
        dimension = full.with_range(
            max(full.lower, endpoints.min() - margin), min(full.upper, endpoints.max() + margin)
        )
        is_zoomed = dimension.upper - dimension.lower < full.upper - full.lower
        caption = ("Zoomed in. " if is_zoomed else "") + _describe_fixed_inputs(sweeper, 1)
    else:
        dimension, endpoints = InputDimension(0, "", "from the first row to the second", 0, 1), np.arange(2.0)
        caption = f"{len(changed):,} input values change together."
    grid = np.sort([*dimension.make_grid(CURVE_POINT_COUNT - 2), *endpoints])
    fractions = (grid[:, None] - endpoints[0]) / (endpoints[1] - endpoints[0])
    line_points, pair_indices = points[0] + fractions * (points[1] - points[0]), grid.searchsorted(endpoints)
    values, label = _evaluate_compared_value(sweeper, parsed_claim, line_points, pair_indices)
    with create_chart(dimension.label, label) as chart:
        chart.axes.plot(grid, values, color=BLUE)
        if direction := DIRECTIONS.get(parsed_claim.claim.kind):
            segment_violates = direction * np.diff(values) < 0
            is_segment_end = np.append(segment_violates, False) | np.append(False, segment_violates)
            (line,) = chart.axes.plot(grid, np.where(is_segment_end, values, np.nan), color=RED)
            chart.add_legend_entry(line, "decreasing" if direction > 0 else "increasing")
        chart.mark_counterexample(endpoints, values[pair_indices])
        chart.set_input_axes(dimension.expand_range(margin=0.02))
        chart.axes.margins(y=0.1)
        return chart.to_figure(TITLE, caption)


def plot_pair_by_class(sweeper: ModelSweeper, claim: ParsedClaim, points: Points) -> Figure:
    """Plot the compared value for each class of the input in which a pair differs."""
    column = sweeper.domain.input_slices[claim.input_name].start
    space = sweeper.domain.space[[column]]
    first_codes = space.enumerate_points(0, min(int(space.point_count), MAX_PLOTTED_CLASSES))[:, 0]
    codes = np.unique([*first_codes, *points[:, column]])
    class_points, pair_indices = np.tile(points[0], (len(codes), 1)), codes.searchsorted(points[:, column])
    class_points[:, column] = codes
    values, label = _evaluate_compared_value(sweeper, claim, class_points, pair_indices)
    classes = [format_cell(row[claim.input_name]) for row in sweeper.domain.to_rows(class_points)]
    with create_chart(label, claim.input_name, max(190, 60 + 15 * len(codes))) as chart:
        chart.plot_points(values, np.arange(len(codes)))
        chart.mark_counterexample(values[pair_indices], pair_indices)
        chart.axes.set_yticks(range(len(codes)), [truncate_label(name, 14) for name in classes])
        chart.axes.set(ylim=(len(codes) - 0.5, -0.5), xmargin=0.1)
        return chart.to_figure(TITLE, _describe_fixed_inputs(sweeper, 1))


def _evaluate_compared_value(
    sweeper: ModelSweeper, claim: ParsedClaim, points: Points, pair_indices: Any
) -> tuple[Points, str]:
    """Return the value `[points]` that a relational claim compares, and its label.

    Of a vector, it is the element that differs most between `points[pair_indices]`.
    """
    expression, classes = claim.output, []
    assert expression is not None
    if (
        isinstance(expression, tree.ClassValue | tree.Probability)
        and expression.name in sweeper.model.spec.outputs
    ):
        # The predicted class is piecewise constant, so plot its probability.
        compared = ModelSweeper(sweeper.model, expression.name, include_rows=False)
        expression, classes = (
            tree.Probability(expression.name, text=compared.probability_label),
            compared.classes,
        )
    values = sweeper.create_evaluator(points).evaluate_node(expression)
    element = np.nan_to_num(np.ptp(values[pair_indices], axis=0)).argmax()
    subscript = f"[{classes[element] if classes else element}]" if values.shape[1] > 1 else ""
    return values[:, element], expression.text + subscript


def _describe_fixed_inputs(sweeper: ModelSweeper, plotted_count: int) -> str:
    has_other_inputs = sweeper.degrees_of_freedom > plotted_count
    return "Other inputs are fixed at the counterexample's values." if has_other_inputs else ""
