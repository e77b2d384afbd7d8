"""The commands that check claims or find their thresholds: `check`, `report` and `bound`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from nnspec.cli.core.options import (
    EXIT_BAD_INPUT,
    EXIT_CLAIM_FAILED,
    AsJson,
    DataDir,
    ModelPath,
    Settings,
    create_output_option,
    parse_overrides,
)
from nnspec.cli.core.output_paths import validate_file_signature, validate_suffix, validate_suffix_not_in
from nnspec.errors import NnspecError, escape_controls, require_extra
from nnspec.files import write_atomically

JUNIT_SIGNATURE = rb"[^<]{0,8}(<[?!][^>]*>\s*)*<testsuite"

CheckedPaths = Annotated[
    list[Path], typer.Argument(metavar="PATH...", help="Specs, saved models and directories.")
]
SearchSeed = Annotated[int, typer.Option(help="Seeds the counterexample search, and the training of `runs`.")]
SearchEffort = Annotated[float, typer.Option(help="Multiplies the search budget.")]


def check_claims(
    paths: CheckedPaths,
    as_json: AsJson = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    rubric_path: Annotated[
        Path | None,
        typer.Option(
            "--claims",
            metavar="RUBRIC",
            help="Grade specs by this spec. For saved models, a file of `claims` that replace theirs.",
        ),
    ] = None,
    csv_path: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="With --claims, also write the grades.")
    ] = None,
    seed: SearchSeed = 0,
    effort: SearchEffort = 1.0,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Prove, test or refute each claim. A spec is trained first if a claim needs it."""
    from nnspec.claims.core.results import CheckError, Results
    from nnspec.claims.falsification.falsifier import SearchConfig
    from nnspec.cli.core.workers import execute_in_processes
    from nnspec.model.serialization import MODEL_SUFFIX, is_model_file
    from nnspec.pipeline.check import iter_check_results
    from nnspec.pipeline.grading import iter_grades
    from nnspec.report.grades import build_grade_rows, describe_grades, write_grades
    from nnspec.report.terminal import TerminalReport
    from nnspec.spec.loading import SPEC_SUFFIXES, load_claims_file, load_spec

    if junit:  # In `--junit specs/*.yaml`, the first spec becomes the option's value.
        validate_suffix_not_in(
            junit, (*SPEC_SUFFIXES, MODEL_SUFFIX), "--junit must not overwrite a spec or a model"
        )
        validate_file_signature(
            junit, JUNIT_SIGNATURE, "--junit must not overwrite a file that is not JUnit XML"
        )
    if csv_path:
        if rubric_path is None:
            raise NnspecError("--csv writes grades, which need a rubric", "Add --claims RUBRIC.")
        validate_suffix(csv_path, (".csv",))
        validate_file_signature(
            csv_path, rb"submission,grade,", "--csv must not overwrite a file that is not grades"
        )
    config, overrides = SearchConfig(seed, effort), parse_overrides(settings)
    # A submitted spec could change its domain and its data, so only saved models take claims alone.
    has_only_models = not csv_path and all(map(is_model_file, paths))
    if rubric_path and has_only_models and (claims := load_claims_file(rubric_path)) is not None:
        rubric_path, overrides = None, {"claims": claims} | overrides
    rubric = load_spec(rubric_path, overrides, data_dir) if rubric_path else None
    report, outcomes = TerminalReport(), []
    for outcome in (
        iter_grades(paths, rubric, config, execute_in_processes)
        if rubric
        else iter_check_results(paths, config, overrides, data_dir, execute_in_processes)
    ):
        outcomes.append(outcome)
        if isinstance(outcome, CheckError):
            print(outcome.error, file=sys.stderr)
        elif not as_json:
            report.print_result(outcome)
    grades = build_grade_rows(outcomes, list(rubric.claims)) if rubric and outcomes else None
    if not outcomes:
        error = NnspecError(
            "no claim was checked", "Add `claims`, or name a spec or a model that has claims."
        )
        outcomes.append(CheckError(" ".join(map(str, paths)), None, error))
        print(error, file=sys.stderr)
    results = Results.from_outcomes(outcomes)
    if as_json:
        print(json.dumps(results.to_json(), allow_nan=False))
    elif grades:
        print(f"\n{describe_grades(grades)}")
    elif results.claims or not results.errors:
        report.print_summary(results)
    if junit:
        from nnspec.report.junit import write_junit

        write_junit(results, junit)
    if csv_path and grades:
        write_grades(grades, csv_path)
    if not results.passed:  # An invalid submission is a failed one.
        raise typer.Exit(EXIT_BAD_INPUT if results.errors and not grades else EXIT_CLAIM_FAILED)


def write_report(
    paths: CheckedPaths,
    output: Annotated[Path, create_output_option("F.html", "The page, or F.svg for one image.")],
    seed: SearchSeed = 0,
    effort: SearchEffort = 1.0,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Check the claims, and write one page that shows the verdicts, counterexamples and network."""
    require_extra("report", "jinja2", "matplotlib")
    validate_suffix(output, (".html", ".htm", ".svg"))
    from nnspec.claims.falsification.falsifier import SearchConfig
    from nnspec.report.page import build_sections, merge_results, render_page, render_summary_svg

    sections = list(build_sections(paths, SearchConfig(seed, effort), parse_overrides(settings), data_dir))
    results = merge_results(sections)
    for check_error in results.errors:
        print(check_error.error, file=sys.stderr)
    if any(section.model or section.claims for section in sections):
        title = paths[0].resolve().name if len(paths) == 1 else output.stem
        text = (
            render_summary_svg(sections) if output.suffix.lower() == ".svg" else render_page(sections, title)
        )
        with write_atomically(output) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", errors="replace")
        print(f"{results.summary}\nwrote {escape_controls(output)}")
    # A page without claims only shows the network, which is not a failure.
    if results.errors or not all(result.passed for result in results):
        raise typer.Exit(EXIT_BAD_INPUT if results.errors else EXIT_CLAIM_FAILED)


def bound_expression(
    model_path: ModelPath,
    expression: Annotated[
        str, typer.Argument(metavar="EXPR", help="A number, such as price or p(approved).")
    ],
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Only the inputs that meet this.")] = None,
    as_json: AsJson = False,
    seed: Annotated[int, typer.Option(help="Seeds the search for extreme values.")] = 0,
    effort: Annotated[float, typer.Option(help="Multiplies the budgets, which tightens the bounds.")] = 1.0,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Prove a lower and an upper bound on an expression, and find inputs that come close to them."""
    from nnspec.pipeline.bound import bound

    overrides = parse_overrides(settings)
    bounds = bound(
        model_path, expression, where, seed=seed, effort=effort, overrides=overrides, data_dir=data_dir
    )
    print(json.dumps(bounds.to_json(), allow_nan=False) if as_json else bounds)
    if not bounds:
        raise typer.Exit(EXIT_CLAIM_FAILED)
