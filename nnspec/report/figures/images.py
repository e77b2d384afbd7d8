"""Figures of image inputs: example predictions, counterexamples and filters, as grids of tiles."""

import base64
import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from nnspec.claims.core.space import Points
from nnspec.data.core.table import Table
from nnspec.ir.ops.spatial import Conv2d
from nnspec.model.model import Model
from nnspec.report.core.figure import Figure, format_number, truncate_label
from nnspec.report.core.sweeper import ModelSweeper
from nnspec.report.core.templating import render_template
from nnspec.spec.shapes import get_image_shapes

MIN_IMAGE_SIDE = 7
GRID_WIDTH, TILE_SPACING, LINE_HEIGHT = 372, 8, 16
EXAMPLE_COLUMN_COUNT = 4
MAX_FILTERS, FILTER_COLUMN_COUNT = 32, 8


class Tile(NamedTuple):
    png_base64: str
    labels: tuple[str, str]


class ImageLayout(NamedTuple):
    """Where an image lies in a point, and the pixel values of black (`lower`) and white (`upper`)."""

    input_name: str
    columns: slice
    shape: tuple[int, ...]
    lower: float
    upper: float

    def render_point(self, point: Points, labels: tuple[str, str]) -> Tile:
        return self.render_tile((point[self.columns] - self.lower) / (self.upper - self.lower), labels)

    def render_tile(self, intensities: Points, labels: tuple[str, str]) -> Tile:
        """Encode flat `intensities`, from 0 to 1, as a PNG."""
        return _render_tile(intensities.reshape(self.shape), labels)


def find_image_layout(sweeper: ModelSweeper) -> ImageLayout | None:
    """Find the first input that is an image, or a non-negative vector whose size is a square."""
    image_shapes = get_image_shapes(sweeper.model.spec)
    for name, stats in sweeper.model.fitted.numeric_inputs.items():
        columns = sweeper.domain.input_slices[name]
        lower, upper = sweeper.domain.space.lower[columns].min(), sweeper.domain.space.upper[columns].max()
        if (shape := image_shapes.get(name)) and shape.channels in (1, 3) and lower < upper:
            return ImageLayout(name, columns, shape if shape.channels == 3 else shape[:2], lower, upper)
        side = math.isqrt(stats.width)
        if not shape and side**2 == stats.width and side >= MIN_IMAGE_SIDE and 0 <= lower < upper < np.inf:
            return ImageLayout(name, columns, (side, side), lower, upper)
    return None


def plot_image_examples(sweeper: ModelSweeper, layout: ImageLayout, table: Table, split_label: str) -> Figure:
    tiles = []
    for point, predicted_class, true_class, is_correct in sweeper.select_examples(table):
        outcome = "correct" if is_correct else f"true {truncate_label(true_class, 10)}"
        tiles.append(layout.render_point(point, (f"pred. {truncate_label(predicted_class, 9)}", outcome)))
    caption = f"From {len(table):,} {split_label} rows, misclassified ones first."
    return _render_grid(tiles, EXAMPLE_COLUMN_COUNT, "Example predictions", caption)


def plot_image_counterexample(sweeper: ModelSweeper, layout: ImageLayout, points: Points) -> Figure:
    """Show the one or two images of a counterexample and, for two, their difference."""
    tiles, caption = [], ""
    for point, role in zip(points, ["input"] if len(points) == 1 else ["before", "after"], strict=True):
        output, classes = sweeper.compute_output(point[None]), sweeper.classes
        prediction = classes[output.class_indices[0, 0]] if classes else format_number(output.values[0, 0])
        tiles.append(layout.render_point(point, (role, f"pred. {truncate_label(prediction, 11)}")))
    if len(points) == 2:
        difference = np.nan_to_num(points[1] - points[0])[layout.columns]
        max_change = abs(difference).max()
        labels = ("difference", f"at most {format_number(max_change)}")
        tiles.append(layout.render_tile(0.5 + difference / (2 * max_change or 1), labels))
        caption = "The difference is magnified: white is an increase and black a decrease."
    return _render_grid(tiles, len(tiles), "The counterexample", caption)


def plot_filters(model: Model) -> Figure | None:
    """Show the filters of the first convolution, if there is one."""
    ops = (node.op for node in model.inference.graph.nodes if isinstance(node.op, Conv2d))
    if (op := next(ops, None)) is None:
        return None
    filters = np.moveaxis(np.asarray(model.inference.params[op.weights]), -1, 0)
    if filters.shape[-1] != 3:
        filters = filters.mean(axis=-1)
    tiles = [
        _render_tile(0.5 + weights / (2 * abs(weights).max() or 1), (str(index), ""))
        for index, weights in enumerate(filters[:MAX_FILTERS])
    ]
    caption = f"{len(tiles)} of {len(filters)}, each on its own scale. Grey is 0, and white is positive."
    return _render_grid(tiles, FILTER_COLUMN_COUNT, "Filters of the first convolution", caption)


def _render_tile(intensities: Points, labels: tuple[str, str]) -> Tile:
    """Encode `intensities` `[height, width]` or `[height, width, 3]`, from 0 to 1, as a PNG."""
    pixels = np.rint(255 * np.nan_to_num(intensities).clip(0, 1)).astype(np.uint8)
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    zoom = max(128 // max(image.size), 1)  # Presentation software would blur a smaller image.
    image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST).save(buffer, "png")
    return Tile(base64.b64encode(buffer.getvalue()).decode(), labels)


def _render_grid(tiles: list[Tile], column_count: int, title: str, caption: str) -> Figure:
    side = (GRID_WIDTH - TILE_SPACING) // max(column_count, 3) - TILE_SPACING
    x_step, y_step = side + TILE_SPACING, side + TILE_SPACING + 2 * LINE_HEIGHT
    width = TILE_SPACING + x_step * column_count
    height = TILE_SPACING + y_step * math.ceil(len(tiles) / column_count)
    positioned_tiles = [
        (tile, TILE_SPACING + index % column_count * x_step, TILE_SPACING + index // column_count * y_step)
        for index, tile in enumerate(tiles)
    ]
    sizes = {"width": width, "height": height, "side": side, "line_height": LINE_HEIGHT}
    svg = render_template("image_grid.svg", title=title, tiles=positioned_tiles, **sizes)
    return Figure(title, caption, svg, width, height)
