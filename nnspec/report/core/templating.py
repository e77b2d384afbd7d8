"""The Jinja templates of pages and diagrams. Every value is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nnspec.report.core.figure import FONTS, THEME_COLORS

TEMPLATES = Environment(
    loader=PackageLoader("nnspec.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals |= {"theme": THEME_COLORS, "fonts": ", ".join([*FONTS, "sans-serif"])}


def render_template(template: str, **values: Any) -> str:
    return TEMPLATES.get_template(template).render(values)
