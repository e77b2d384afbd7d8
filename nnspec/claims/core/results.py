"""The results of a check, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

from nnspec.display import render_html
from nnspec.errors import NnspecError, escape_lines, suggest_name
from nnspec.spec.claim_parser import ParsedClaim

if TYPE_CHECKING:
    from nnspec.model.model import Model

Verdict = Literal["proved", "tested", "refuted", "inconclusive"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
PASSING_VERDICTS = {"holds": ("proved", "tested"), "proved": ("proved",), "refuted": ("refuted",)}


@dataclass(frozen=True)
class CheckOutcome:
    """A verdict and its evidence."""

    verdict: Verdict
    cases: int
    """The number of distinct rows, pairs, weight sets or training runs that satisfied `where`."""
    summary: str
    """A phrase that says how the verdict was reached."""
    counterexample: list[dict[str, Any]] | None = None
    """Rows of raw values by input: two for a relational claim, and none for a `measured` claim."""
    evidence: tuple[str, ...] = ()
    """Lines with the counterexample, the values on both sides of each failed comparison, and any hint."""
    domain: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    """JSON fields specific to the kind of claim, such as generated `weights` or measured `values`."""
    model: Model | None = field(default=None, repr=False, compare=False)
    """The checked model or, if weights were generated, the model that refutes the claim."""
    tolerance: float = 0.0
    """The largest difference that was treated as zero: `within`, or else a bound on the rounding error."""


@dataclass(frozen=True, kw_only=True)
class Result(CheckOutcome):
    """The outcome of one claim, with the claim that it belongs to."""

    spec: str
    """The path of the spec or model, or the name of a spec that has no file."""
    name: str
    parsed_claim: ParsedClaim = field(repr=False)
    seconds: float = field(compare=False)

    @property
    def expect(self) -> str:
        return self.parsed_claim.claim.expect

    @property
    def passed(self) -> bool:
        return self.verdict in PASSING_VERDICTS[self.expect]

    @property
    def description(self) -> str:
        """The summary and the tolerance, with the expected verdict where it is not the default."""
        summary = f"{self.summary}; tolerance {self.tolerance:.3g}" if self.tolerance else self.summary
        if self.expect == "refuted" and self.passed:
            return f"as expected; {summary}"
        if self.expect == "holds" or self.passed:
            return summary
        return f"expected to be {self.expect}; {summary}"

    def __str__(self) -> str:
        return "\n    ".join([f"{self.verdict}: {self.name} ({self.description})", *self.evidence])

    def _repr_html_(self) -> Any:
        return Results((self,))._repr_html_()

    def to_json(self) -> dict[str, Any]:
        return {
            "spec": self.spec,
            "name": self.name,
            "verdict": self.verdict,
            "passed": self.passed,
            "cases": self.cases,
            "counterexample": self.counterexample,
            "seconds": self.seconds,
            "expect": self.expect,
            "kind": self.parsed_claim.claim.kind,
            "where": self.parsed_claim.claim.where,
            "tolerance": self.tolerance,
            "domain": self.domain,
            "summary": self.summary,
            "evidence": list(self.evidence),
            **self.details,
        }


@dataclass(frozen=True)
class CheckError:
    """An error that prevented checking a spec, or its claim `name`."""

    spec: str
    name: str | None
    error: NnspecError

    def to_json(self) -> dict[str, Any]:
        return {"spec": self.spec, "name": self.name, "error": str(self.error)}


@dataclass(frozen=True)
class Results(Sequence[Result]):
    """Results in order, also indexed by claim name. It is true if it is not empty and all claims passed."""

    claims: tuple[Result, ...]
    errors: tuple[CheckError, ...] = ()

    @classmethod
    def from_outcomes(cls, outcomes: Sequence[Result | CheckError]) -> Results:
        return cls(
            tuple(outcome for outcome in outcomes if isinstance(outcome, Result)),
            tuple(outcome for outcome in outcomes if isinstance(outcome, CheckError)),
        )

    @property
    def passed(self) -> bool:
        return bool(self.claims) and not self.errors and all(result.passed for result in self.claims)

    @property
    def summary(self) -> str:
        failures = []
        if failed_count := sum(not result.passed for result in self.claims):
            failures.append(f"{failed_count} failed")
        if self.errors:
            failures.append(pluralize(len(self.errors), "error"))
        status = ", ".join(failures)
        if not self.claims:
            return f"No claim was checked: {status}." if status else "No claim was checked."
        counts = ", ".join(filter(None, map(self._format_verdict_count, VERDICTS)))
        return f"{pluralize(len(self), 'claim')}: {counts}. {status or 'All passed'}."

    def _format_verdict_count(self, verdict: Verdict) -> str:
        matching = [result for result in self.claims if result.verdict == verdict]
        if not matching:
            return ""
        text, expected_count = f"{len(matching)} {verdict}", sum(result.passed for result in matching)
        if verdict != "refuted" or not expected_count:
            return text
        return (
            f"{text} as expected"
            if expected_count == len(matching)
            else f"{text} ({expected_count} as expected)"
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "claims": [result.to_json() for result in self.claims],
            "errors": [error.to_json() for error in self.errors],
        }

    @overload
    def __getitem__(self, key: int | str) -> Result: ...
    @overload
    def __getitem__(self, key: slice) -> Sequence[Result]: ...
    def __getitem__(self, key: int | str | slice) -> Result | Sequence[Result]:
        if not isinstance(key, str):
            return self.claims[key]
        by_name = {result.name: result for result in reversed(self.claims)}
        if key not in by_name:
            raise KeyError(f"no claim is named {key!r}. {suggest_name(key, by_name)}")
        return by_name[key]

    def __len__(self) -> int:
        return len(self.claims)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [*map(str, self.claims), *(str(failure.error) for failure in self.errors), self.summary]
        return escape_lines("\n".join(lines))

    def _repr_html_(self) -> Any:
        return render_html(self)


def pluralize(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_exhaustive_count(count: int, noun: str) -> str:
    return f"the only {noun}" if count == 1 else f"all {pluralize(count, noun)}"
