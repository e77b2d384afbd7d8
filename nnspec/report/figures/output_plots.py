"""An output as a function of one input (a response curve) or two (a decision boundary, or contours)."""

from typing import Any

import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from nnspec.claims.core.space import Points
from nnspec.data.preprocessing_state import get_binary_levels
from nnspec.report.core.figure import (
    BLUE,
    CLASS_COLORS,
    MUTED_COLOR,
    TEXT_COLOR,
    Figure,
    format_number,
    truncate_label,
)
from nnspec.report.core.sweeper import InputDimension, ModelSweeper, sweep_dimensions
from nnspec.report.figures.chart import MAX_LARGE_MARKERS, Chart, create_chart
from nnspec.spec.auxiliary_columns import get_exposure_columns

CURVE_POINT_COUNT, GRID_SIZE = 256, 90
PLANE_HEIGHT = 270
CONFIDENCE_THRESHOLD = 0.9
MAX_CONTOUR_LEVEL = 1e300
REFERENCE_NOTE = "Other inputs are fixed at their mean or most frequent class."


def plot_response_curve(sweeper: ModelSweeper, dimension: InputDimension) -> Figure:
    """Plot the output's values, or its class probabilities, along `dimension` through the reference point."""
    name, classes, table = sweeper.output_name, sweeper.classes, sweeper.sample_rows("train")
    notes = [REFERENCE_NOTE] if sweeper.degrees_of_freedom > 1 else []
    y_label = sweeper.probability_label if classes and not sweeper.is_threshold_unit else name
    if exposure := get_exposure_columns(sweeper.model.spec).get(name):
        y_label = f"{name} per {exposure.name}"
    with create_chart(dimension.label, y_label) as chart:
        if table is not None and sweeper.head.is_scalar and not exposure:  # A target is a total, not a rate.
            column = sweeper.domain.to_points(table)[:, dimension.index]
            dimension = dimension.expand_range(column)
            markers = chart.plot_points(column, sweeper.get_targets(table))
            markers.set(color=MUTED_COLOR, alpha=0.6, markersize=6 if len(column) <= MAX_LARGE_MARKERS else 4)
            notes.append("Points are training rows.")
        dimension = dimension.expand_range(margin=0.25 if dimension.classes else 0.02)
        grid = dimension.make_grid(CURVE_POINT_COUNT)
        values = sweeper.compute_output(sweep_dimensions(sweeper.reference_point, {dimension: grid})).values
        for index, color in enumerate(CLASS_COLORS[: values.shape[1]]):
            (line,) = chart.axes.plot(grid, values[:, index], color=color)
            if not sweeper.head.is_scalar:
                chart.add_legend_entry(line, classes[index] if classes else f"{name}[{index}]")
        if classes:
            chart.axes.set_ylim(-0.05, 1.05)
        if sweeper.is_threshold_unit:
            chart.axes.set_yticks([0, 1], [truncate_label(label, 10) for label in classes])
        chart.set_input_axes(dimension)
        return chart.to_figure(f"{name} against {dimension.label}", " ".join(notes))


class InputPlane:
    """The output on a `GRID_SIZE` by `GRID_SIZE` grid over two input dimensions, through `base_point`."""

    def __init__(self, sweeper: ModelSweeper, dimensions: list[InputDimension], base_point: Points) -> None:
        self.sweeper, self.dimensions, self.base_point = sweeper, dimensions, base_point
        self.indices = [dimension.index for dimension in dimensions]
        self.mesh = np.meshgrid(*(dimension.make_grid(GRID_SIZE) for dimension in dimensions))
        self.points = sweep_dimensions(base_point, dict(zip(dimensions, self.mesh, strict=True)))

    def draw_output(self, chart: Chart) -> None:
        if self.sweeper.classes:
            self._draw_class_regions(chart)
        else:
            self._draw_contours(chart)
        chart.set_input_axes(*self.dimensions)

    def draw_rows(self, chart: Chart, points: Points, class_indices: Any) -> None:
        for class_index in np.unique(class_indices[class_indices >= 0]):
            x, y = points[class_indices == class_index][:, self.indices].T
            markers = chart.plot_points(x, y, class_index, len(points))
            chart.add_legend_entry(markers, self._format_class(class_index))

    def draw_binary_inputs(self, chart: Chart) -> bool:
        """If both dimensions are binary, draw the four possible inputs and return true."""
        levels = [get_binary_levels(dimension.classes) for dimension in self.dimensions if dimension.classes]
        if len(levels) == 2:
            points = sweep_dimensions(
                self.base_point, dict(zip(self.dimensions, np.meshgrid(*levels), strict=True))
            )
            self.draw_rows(chart, points, self.sweeper.compute_output(points).class_indices[:, 0])
        return len(levels) == 2

    def _draw_class_regions(self, chart: Chart) -> None:
        """Shade where each class is predicted, and again where its probability is high."""
        logits, probabilities, predictions = self.sweeper.compute_output(self.points)
        if self.sweeper.head.is_scalar:
            logits = np.hstack([np.full_like(logits, self.sweeper.head.cutoff), logits])
            probabilities = np.hstack([1 - probabilities, probabilities])
        predicted_classes = np.unique(predictions)
        for index in predicted_classes:
            margin = logits[:, index].astype(float) - np.delete(logits, index, axis=1).max(axis=1)
            # A region of tied logits belongs only to the class that `predict` returns.
            margin = np.where(margin == 0, np.where(predictions[:, 0] == index, 1e-30, -1e-30), margin)
            confident_margin = np.minimum(margin, probabilities[:, index] - CONFIDENCE_THRESHOLD)
            for field in (margin, margin if self.sweeper.is_threshold_unit else confident_margin):
                levels, colors = [0, MAX_CONTOUR_LEVEL], [CLASS_COLORS[index]]
                chart.axes.contourf(
                    *self.mesh, field.reshape(GRID_SIZE, -1), levels, colors=colors, alpha=0.15
                )
            if index != predicted_classes[-1]:
                chart.axes.contour(
                    *self.mesh, margin.reshape(GRID_SIZE, -1), [0], colors=TEXT_COLOR, linewidths=1.3
                )
        for index, color in enumerate(CLASS_COLORS[: logits.shape[1]]):
            chart.add_legend_entry(Patch(color=color, alpha=0.45, linewidth=0), self._format_class(index))

    def _draw_contours(self, chart: Chart) -> None:
        values = np.ma.masked_invalid(self.sweeper.compute_output(self.points).values.reshape(GRID_SIZE, -1))
        if not values.count() or values.min() == values.max():
            state = "constant" if values.count() else "not finite"
            chart.add_legend_entry(Patch(color=BLUE, alpha=0), f"{self.sweeper.output_name} is {state}")
            return
        levels = np.asarray(MaxNLocator(6).tick_values(values.min(), values.max()))
        colors = [(BLUE, opacity) for opacity in np.linspace(0.04, 0.6, len(levels) - 1)]
        chart.axes.contourf(*self.mesh, values, levels, colors=colors)
        lines = chart.axes.contour(
            *self.mesh, values, levels[1:-1], colors=MUTED_COLOR, linewidths=0.6, linestyles="-"
        )
        chart.axes.clabel(lines, fmt=format_number, colors=TEXT_COLOR, fontsize=10, inline_spacing=12)

    def _format_class(self, class_index: int) -> str:
        label = self.sweeper.classes[class_index]
        if len(self.sweeper.classes) <= 3 and not isinstance(label, str):
            return f"{truncate_label(self.sweeper.output_name, 16)} = {label}"
        return truncate_label(label, 20)


def pad_dimensions(dimensions: list[InputDimension], points: Points) -> list[InputDimension]:
    """Extend the range of each of a plane's `dimensions` to include `points`, with a margin."""
    return [
        dimension.expand_range(points[:, dimension.index], margin=0.3 if dimension.classes else 0.05)
        for dimension in dimensions
    ]


def plot_output_plane(sweeper: ModelSweeper, dimensions: list[InputDimension]) -> Figure:
    """Plot the decision boundary, or a numeric output's contours, through the reference point."""
    table, base_point = sweeper.sample_rows("train"), sweeper.reference_point
    points = np.zeros((0, len(base_point))) if table is None else sweeper.domain.to_points(table)
    plane = InputPlane(sweeper, pad_dimensions(dimensions, points), base_point)
    notes = [REFERENCE_NOTE] if sweeper.degrees_of_freedom > 2 else []
    with create_chart(dimensions[0].label, dimensions[1].label, PLANE_HEIGHT, grid=False) as chart:
        plane.draw_output(chart)
        if not sweeper.classes:
            notes.append("More saturated blue is higher.")
        elif table is not None:
            plane.draw_rows(chart, points, sweeper.get_targets(table))
            notes.append("Points are training rows, with their true classes.")
        elif plane.draw_binary_inputs(chart):
            notes.append("Points are the possible inputs.")
        if sweeper.classes and not sweeper.is_threshold_unit:
            notes.append(
                f"In faint regions the predicted class has a probability under {CONFIDENCE_THRESHOLD:.0%}."
            )
        kind = "Decision boundary" if sweeper.classes else "Contours"
        return chart.to_figure(f"{kind} of {sweeper.output_name}", " ".join(notes))
