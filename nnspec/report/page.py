"""The report: a section for each spec or saved model, rendered as a self-contained HTML page or one SVG."""

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from nnspec.claims.core.results import CheckError, Result, Results
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.errors import Location, NnspecError
from nnspec.model.model import Model
from nnspec.model.provenance import get_nnspec_version
from nnspec.model.serialization import is_model_file
from nnspec.pipeline.check import iter_check_results
from nnspec.pipeline.context import CheckContext
from nnspec.pipeline.discovery import find_checkable_files
from nnspec.report.claim_view import STATUS_STYLES, ClaimView, build_claim_view
from nnspec.report.core.figure import Figure
from nnspec.report.core.templating import render_template
from nnspec.report.model_view import ModelView, build_architecture_view, build_model_view
from nnspec.report.teaching.explorer import Explorer, build_explorer, trace_small_model
from nnspec.spec.schema.spec import Spec
from nnspec.spec.training_rules import validate_differentiability

SUMMARY_HEIGHT = 360
EXPLORER_SCRIPTS = ("interpreter.js", "plot.js", "explorer.js")


class Section(NamedTuple):
    file: str
    results: Results
    claims: list[ClaimView]
    model: ModelView | None
    """`None` if an error prevented building the model."""
    explorer: Explorer | None = None

    @property
    def name(self) -> str:
        stem = Path(self.file).stem
        return self.model.spec.name if self.model and self.model.spec.name != stem else _format_heading(stem)

    @property
    def failures(self) -> list[str]:
        failed_names = [result.name for result in self.results if not result.passed]
        return failed_names + [
            f"{error.name or 'the spec'} cannot be checked" for error in self.results.errors
        ]


def build_sections(
    paths: Sequence[Path],
    config: SearchConfig,
    overrides: Mapping[str, Any] | None = None,
    data_dir: Path | None = None,
) -> Iterator[Section]:
    """Check and plot each file. Later files are checked on other threads while earlier ones are plotted."""
    display_names = _find_display_names(paths)
    all_outcomes = iter_check_results(list(display_names), config, overrides, data_dir, expects_claims=False)
    groups = groupby(all_outcomes, lambda outcome: outcome.spec)
    group_file, group = next(groups, ("", iter(())))
    for file, display_name in display_names.items():
        outcomes, view, explorer = [], None, None
        if group_file == str(file):  # A file without claims has no group.
            outcomes = list(group)
            group_file, group = next(groups, ("", iter(())))
        try:
            model = _find_checked_model(Results.from_outcomes(outcomes))
            if model is None and all(isinstance(outcome, Result) for outcome in outcomes):
                context = CheckContext(file, config, overrides, data_dir)
                if is_model_file(file) or _can_obtain_weights(context.spec):
                    model = context.model
                else:
                    view = build_architecture_view(context.untrained_model)
            if model is not None:
                trace = None if is_model_file(file) else trace_small_model(model)
                view, explorer = build_model_view(model, trace), build_explorer(model, trace)
        except NnspecError as error:
            outcomes.append(CheckError(str(file), None, error))
        results = Results.from_outcomes(outcomes)
        yield Section(display_name, results, list(map(build_claim_view, results)), view, explorer)


def merge_results(sections: Sequence[Section]) -> Results:
    outcomes = [outcome for section in sections for outcome in (*section.results, *section.results.errors)]
    return Results.from_outcomes(outcomes)


def render_page(sections: Sequence[Section], title: str) -> str:
    """Render the HTML page. Each directory is a chapter. A single section overrides `title`."""
    used_styles = {claim.style for section in sections for claim in section.claims}
    chapters = groupby(sections, lambda section: _format_heading(Path(section.file).parent.name))
    has_explorer = any(section.explorer for section in sections)
    script = "".join(map(render_template, ("save_svg.js", *(EXPLORER_SCRIPTS if has_explorer else ()))))
    return render_template(
        "page.html",
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=get_nnspec_version(),
        title=sections[0].name if len(sections) == 1 else _format_heading(title),
        sections=sections,
        chapters=[(name, list(chapter_sections)) for name, chapter_sections in chapters],
        results=merge_results(sections),
        styles=[style for style in STATUS_STYLES.values() if style in used_styles],
    )


def render_summary_svg(sections: Sequence[Section]) -> str:
    """Render the network diagram beside the model's first chart."""
    if len(sections) > 1 or sections[0].model is None:
        message = f"an SVG shows one model, and {len(sections)} were given"
        raise NnspecError(message, "Name one spec, or write an .html page.", Location(sections[0].file))
    figures = [panel for panel in sections[0].model.panels if isinstance(panel, Figure)][:2]
    widths = [round(figure.width * SUMMARY_HEIGHT / figure.height) for figure in figures]
    return render_template("summary.svg", figures=figures, widths=widths, height=SUMMARY_HEIGHT)


def _format_heading(name: str) -> str:
    """Format a file or directory name: `2_linear_units` becomes `2 Linear units`."""
    return re.sub(r"^[\d ]*[a-z]", lambda match: match[0].upper(), name.replace("_", " "))


def _find_display_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Map each file under `paths` to its name on the page, which is relative if there is only one path."""
    files = [file for path in paths for file in find_checkable_files(path) or [path]]
    base_directory = paths[0].parent if files == list(paths) else paths[0]
    return {file: str(file if len(paths) > 1 else file.relative_to(base_directory)) for file in files}


def _find_checked_model(results: Results) -> Model | None:
    """Return the model that the claims used, so that it is not trained again. A single run is preferred."""
    for result in sorted(results, key=lambda result: getattr(result.parsed_claim.claim, "runs", 1)):
        model = None if result.parsed_claim.claim.generates_weights else result.model
        if model is not None and (model.record or not model.spec.needs_training):
            return model
    return None


def _can_obtain_weights(spec: Spec) -> bool:
    """Return whether `spec` declares its weights or can be trained."""
    supports_training = spec.training.rule != "gradient" or not any(validate_differentiability(spec))
    return not spec.needs_training or (spec.data.train is not None and supports_training)
