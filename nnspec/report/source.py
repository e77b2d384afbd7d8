"""A spec as syntax-highlighted YAML."""

from pathlib import Path

from markupsafe import Markup
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.data import YamlLexer

from nnspec.data.redaction import remove_unused_columns
from nnspec.spec.schema.spec import Spec
from nnspec.spec.writing import dump_yaml

MAX_CHARACTERS = 30_000


def highlight_spec(spec: Spec) -> Markup:
    """Return `spec` as HTML, with its comments and overrides, and without unused inline columns."""
    text = dump_yaml(remove_unused_columns(spec), Path(spec.source.file))
    if len(text) > MAX_CHARACTERS:
        text = f"{text[:MAX_CHARACTERS]}\n# ... and {len(text) - MAX_CHARACTERS:,} more characters"
    return Markup(highlight(text, YamlLexer(), HtmlFormatter(nowrap=True)))
