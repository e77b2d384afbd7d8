"""Notebook display for objects whose packages may not import `nnspec.report`, which is built on them."""

from collections.abc import Callable

type Renderer = Callable[[object], str | None]

_renderer: Renderer


def set_renderer(renderer: Renderer) -> None:
    """Install the function behind `render_html`. Importing `nnspec` does this."""
    global _renderer
    _renderer = renderer


def render_html(value: object) -> str | None:
    """Return the HTML of a model or of a check's results, or `None` for a plain-text display."""
    return _renderer(value)
