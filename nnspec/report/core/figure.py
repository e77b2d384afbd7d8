"""The figure type, and the colors and label formats that all figures share."""

from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size

from nnspec.errors import replace_unprintable

# Figures use the light theme. On a dark page, the style sheet replaces these four colors.
THEME_COLORS = {"background": "#ffffff", "text": "#1c2330", "muted": "#5d6878", "border": "#d9dee6"}
BACKGROUND_COLOR, TEXT_COLOR, MUTED_COLOR, BORDER_COLOR = THEME_COLORS.values()
# The other colors are legible in both themes.
CLASS_COLORS = (
    "#3d86e0",
    "#e8890c",
    "#1fa57a",
    "#a56be0",
    "#22a9c4",
    "#a8783f",
    "#e06fb4",
    "#8aa31f",
    "#7f8ba0",
    "#c9a800",
)
BLUE, ORANGE = CLASS_COLORS[:2]
RED = "#ee3b4b"
FONTS = ["Segoe UI", "Helvetica Neue", "Arial", "DejaVu Sans"]


class Figure(NamedTuple):
    """An SVG image, with its size in pixels."""

    title: str
    caption: str
    svg: str
    width: float
    height: float


def truncate_label(label: object, max_width: int = 24) -> str:
    """Return `label` as one line of at most `max_width` cells, without characters that XML forbids."""
    text = replace_unprintable(str(label))
    if cell_len(text) <= max_width:
        return text
    return set_cell_size(text, max_width - 1).rstrip() + "\N{HORIZONTAL ELLIPSIS}"


def format_cell(value: object) -> str:
    return "(missing)" if value is None else str(value)


def estimate_text_width(text: str, font_size: float = 11) -> float:
    """Return an upper estimate in pixels, since the reader's font is unknown."""
    return font_size * (0.56 * cell_len(text) + 0.16 * sum(map(str.isupper, text)))


def format_number(value: Any, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits, or in full if that takes at most three more."""
    is_written_in_full = digits <= np.log10(abs(value) or 1) < digits + 3
    text = f"{value:,.0f}" if is_written_in_full else f"{value + 0.0:.{digits}g}"
    return text.replace("-", "\N{MINUS SIGN}")
