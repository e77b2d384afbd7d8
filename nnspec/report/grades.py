"""The results of grading, with one row for each submission."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nnspec.claims.core.results import CheckError, Result, pluralize
from nnspec.report.text_table import format_table


def build_grade_rows(outcomes: Sequence[Result | CheckError], claim_names: Sequence[str]) -> list[list[str]]:
    """Return a header, then each submission's path, grade and verdicts. A claim with none has `error`."""
    results: defaultdict[str, dict[str | None, Result | CheckError]] = defaultdict(dict)
    for outcome in outcomes:
        results[outcome.spec][outcome.name] = outcome
    rows = [["submission", "grade", *claim_names]]
    for path, by_name in results.items():
        claims = [by_name.get(name) for name in claim_names]
        has_passed = all(isinstance(claim, Result) and claim.passed for claim in claims)
        verdicts = [claim.verdict if isinstance(claim, Result) else "error" for claim in claims]
        rows.append([path, "pass" if has_passed else "fail", *verdicts])
    return rows


def describe_grades(rows: list[list[str]]) -> str:
    pass_count = sum(grade == "pass" for _, grade, *_ in rows[1:])
    return f"{format_table(rows)}\n\n{pass_count:,} of {pluralize(len(rows) - 1, 'submission')} passed."


def write_grades(rows: list[list[str]], path: Path) -> None:
    import polars as pl

    from nnspec.data.core.writers import write_frames

    header, *records = rows
    columns = [*header[:2], *(f"claim: {name}" for name in header[2:])]
    write_frames([pl.DataFrame(records, schema=columns, orient="row")], path)
