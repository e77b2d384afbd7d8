"""HTML views of a model and of check results, for a notebook cell."""

from nnspec.claims.core.results import Results
from nnspec.errors import NnspecError, require_extra
from nnspec.model.model import Model


def render_html(value: object) -> str | None:
    """Return the HTML of a `Model` or `Results`, or `None` (plain text) without the `report` extra."""
    try:
        require_extra("report", "jinja2", "matplotlib")
    except NnspecError:
        return None
    from nnspec.report.claim_view import build_claim_view
    from nnspec.report.core.templating import render_template
    from nnspec.report.model_view import build_model_view

    if isinstance(value, Model):
        return render_template("cell.html", model=build_model_view(value))
    assert isinstance(value, Results)
    return render_template("cell.html", model=None, results=value, claims=list(map(build_claim_view, value)))
