"""One Matplotlib chart, serialized as a small SVG that can be embedded in a page."""

import io
import math
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nnspec.claims.core.domain import format_date
from nnspec.data.preprocessing_state import get_binary_levels
from nnspec.report.core.figure import (
    BACKGROUND_COLOR,
    BORDER_COLOR,
    CLASS_COLORS,
    FONTS,
    MUTED_COLOR,
    RED,
    TEXT_COLOR,
    Figure,
    estimate_text_width,
    format_number,
    truncate_label,
)
from nnspec.report.core.sweeper import InputDimension

# Lengths are in pixels. Margins are estimated, because measuring the text would double the rendering time.
CHART_WIDTH, CHART_HEIGHT = 330, 250
RIGHT_MARGIN, BOTTOM_MARGIN, TOP_MARGIN, AXIS_LABEL_WIDTH = 16, 40, 10, 30
MAX_TICK_WIDTH, TICK_DIGITS = 40, 9
LEGEND_ROW_HEIGHT, LEGEND_HANDLE_WIDTH = 17, 28
MARKER_SHAPES, MAX_LARGE_MARKERS = "os^DvP<X>h", 40
MAX_CLOCK_RANGE_SECONDS = 3 * 24 * 3600
"""A date axis with a shorter range shows times of day."""

STYLE: dict[str, Any] = {
    "axes.edgecolor": BORDER_COLOR,
    "axes.facecolor": "none",
    "axes.formatter.useoffset": False,
    "axes.labelcolor": TEXT_COLOR,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.facecolor": BACKGROUND_COLOR,
    "font.sans-serif": FONTS,
    "font.size": 12,
    "legend.fontsize": 11,
    "hatch.linewidth": 0.6,
    "lines.linewidth": 2,
    "svg.fonttype": "none",
    "svg.hashsalt": "nnspec",
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # Dollar signs in a user's labels are literal.
    "xtick.color": BORDER_COLOR,
    "xtick.labelcolor": MUTED_COLOR,
    "xtick.labelsize": 11,
    "ytick.color": BORDER_COLOR,
    "ytick.labelcolor": MUTED_COLOR,
    "ytick.labelsize": 11,
}
ARROW_STYLE = {
    "arrowstyle": "-|>",
    "color": RED,
    "connectionstyle": "arc3,rad=-0.2",  # A straight arrow would hide a linear segment of the curve.
    "linewidth": 1.6,
    "shrinkA": 0,
    "shrinkB": 7,
}
NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
SVG, XLINK = "http://www.w3.org/2000/svg", "http://www.w3.org/1999/xlink"
ID_REFERENCE = re.compile(r"^#|(?<=url\()#")
EXCESS_DECIMALS = re.compile(r"(?<=\.\d\d)\d+")

ElementTree.register_namespace("", SVG)
ElementTree.register_namespace("xlink", XLINK)


class Chart:
    def __init__(self, height: float) -> None:
        self.height = height
        self.bottom_margin: float = BOTTOM_MARGIN
        self._figure = matplotlib.figure.Figure()
        self.axes = self._figure.add_axes((0, 0, 1, 1))
        self._legend: dict[str, Any] = {}
        for axis in (self.axes.xaxis, self.axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value)))

    def add_legend_entry(self, artist: Any, label: object) -> None:
        self._legend[truncate_label(label, 40)] = artist

    def set_input_axes(self, *dimensions: InputDimension) -> None:
        """Set the limits and ticks of the x axis, and of the y axis if there are two `dimensions`."""
        for name, dimension in zip("xy", dimensions, strict=False):
            axis = self.axes.xaxis if name == "x" else self.axes.yaxis
            self.axes.set(**{f"{name}lim": (dimension.lower, dimension.upper)})
            if dimension.classes:
                labels = [truncate_label(label, 6) for label in dimension.classes]
                axis.set_ticks(get_binary_levels(dimension.classes), labels)
            elif dimension.is_date:
                shows_time = dimension.upper - dimension.lower < MAX_CLOCK_RANGE_SECONDS
                characters = slice(11, 16) if shows_time else slice(10)
                ticks = dimension.make_grid(7)[1::2]
                axis.set_ticks(ticks, [f"{format_date(tick)}T00:00"[characters] for tick in ticks])

    def plot_points(self, x: Any, y: Any, class_index: int = 0, total_count: int = 0) -> Any:
        """Plot points in a class's color and shape, smaller if the chart's `total_count` is large."""
        size, edge_width = (8.5, 1) if (total_count or len(x)) <= MAX_LARGE_MARKERS else (4.2, 0.4)
        (markers,) = self.axes.plot(x, y, MARKER_SHAPES[class_index], color=CLASS_COLORS[class_index])
        markers.set(markersize=size, markeredgecolor=BACKGROUND_COLOR, markeredgewidth=edge_width)
        return markers

    def mark_counterexample(self, x: Any, y: Any) -> None:
        """Circle the last of one or two points, and draw an arrow from the first to the second."""
        self.axes.plot(x, y, "o", color=RED, markersize=3, clip_on=False, zorder=5)
        (circle,) = self.axes.plot(x[-1:], y[-1:], "o", markersize=15, clip_on=False, zorder=5)
        circle.set(markerfacecolor="none", markeredgecolor=RED, markeredgewidth=2)
        self.add_legend_entry(circle, "counterexample")
        if len(x) == 2 and np.isfinite([x, y]).all():
            self.axes.annotate("", (x[1], y[1]), (x[0], y[0]), arrowprops=ARROW_STYLE, zorder=5)

    def to_figure(self, title: str, caption: str) -> Figure:
        """Lay out the legend and the margins, and serialize the chart."""
        legend_height = LEGEND_ROW_HEIGHT * self._add_legend() if self._legend else 0
        height, bottom = self.height + legend_height, self.bottom_margin
        self._figure.set_size_inches(CHART_WIDTH / 72, height / 72)
        locator = self.axes.xaxis.get_major_locator()
        if isinstance(locator, MaxNLocator) and _estimate_tick_width(self.axes.xaxis) > MAX_TICK_WIDTH:
            locator.set_params(nbins=3)
        left = AXIS_LABEL_WIDTH + _estimate_tick_width(self.axes.yaxis)
        plot_width, plot_height = CHART_WIDTH - left - RIGHT_MARGIN, self.height - bottom - TOP_MARGIN
        self.axes.set_position(
            (left / CHART_WIDTH, bottom / height, plot_width / CHART_WIDTH, plot_height / height)
        )
        self.axes.xaxis.set_label_coords(0.5, (16 - bottom) / plot_height)
        self.axes.yaxis.set_label_coords((15 - left) / plot_width, 0.5)
        buffer = io.BytesIO()
        self._figure.savefig(buffer, format="svg", metadata=NO_METADATA)
        return Figure(title, caption, _minify_svg(buffer.getvalue(), title), CHART_WIDTH, height)

    def _add_legend(self) -> int:
        """Add the legend above the axes, and return its row count."""
        widths = [estimate_text_width(label) + LEGEND_HANDLE_WIDTH for label in self._legend]
        column_count = len(widths) if sum(widths) <= CHART_WIDTH else max(int(CHART_WIDTH / max(widths)), 1)
        self._figure.legend(
            list(self._legend.values()),
            list(self._legend),
            loc="upper center",
            ncols=column_count,
            frameon=False,
            borderaxespad=0,
            columnspacing=1.2,
            handlelength=1.3,
            handletextpad=0.4,
            labelspacing=0.35,
        )
        return math.ceil(len(widths) / column_count)


@contextmanager
def create_chart(
    x_label: str, y_label: str, height: float = CHART_HEIGHT, grid: bool = True
) -> Iterator[Chart]:
    """Yield an empty chart. The host program's Matplotlib settings neither apply to it nor change."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings(), np.errstate(all="ignore"):
        # The SVG stores text as text, so the browser's fonts supply the glyphs that Matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        chart = Chart(height)
        chart.axes.set(xlabel=truncate_label(x_label, 44), ylabel=truncate_label(y_label, 32))
        if grid:
            chart.axes.set_axisbelow(True)
            chart.axes.grid(color=BORDER_COLOR, linewidth=0.5)
        yield chart


def _estimate_tick_width(axis: Axis) -> float:
    labels = axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))
    return max(map(estimate_text_width, labels), default=0)


def _format_tick(value: float) -> str:
    for threshold, unit, suffix in ((1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if threshold <= abs(value) < 1e12:
            return format_number(value / unit, TICK_DIGITS) + suffix
    return format_number(0.0 if abs(value) < 1e-14 else value, TICK_DIGITS)


def _minify_svg(svg: bytes, title: str) -> str:
    """Truncate coordinates, and remove the style sheet and prefix ids so that figures can share a page."""
    root, id_prefix = ElementTree.fromstring(svg), f"f{zlib.crc32(svg):x}"
    root.remove(root[0])  # The style sheet.
    root.attrib |= {key: root.attrib[key].removesuffix("pt") for key in ("width", "height")}
    root.attrib |= {"role": "img", "aria-label": truncate_label(title, 200), "stroke-linejoin": "round"}
    for element in root.iter():
        if element.tag == f"{{{SVG}}}g":
            element.attrib.pop("id", None)
        elif "id" in element.attrib:
            # A marker then inherits its colors from each <use> element, which the page's CSS can select.
            element.attrib.pop("style", None)
        for key, value in element.items():
            if key == "id":
                element.set(key, id_prefix + value)
            elif key in ("clip-path", "style", f"{{{XLINK}}}href"):
                element.set(key, ID_REFERENCE.sub(f"#{id_prefix}", value))
            elif key in ("d", "x", "y"):
                element.set(key, " ".join(EXCESS_DECIMALS.sub("", value).split()))
        element.tail = None
        element.text = element.text if element.tag == f"{{{SVG}}}text" else None
    return ElementTree.tostring(root, "unicode")
