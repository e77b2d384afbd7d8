"""Printing check results to a terminal as they arrive."""

import os
from typing import Any

import typer

from nnspec.claims.core.results import Result, Results
from nnspec.errors import escape_controls

VERDICT_WIDTH = 8

type Style = dict[str, Any]
"""Arguments of `typer.style`."""
PLAIN: Style = {}
BOLD: Style = {"bold": True}
DIM: Style = {"dim": True}
GREEN: Style = {"fg": "green"}
BOLD_RED: Style = BOLD | {"fg": "red"}


class TerminalReport:
    """Prints a heading whenever the spec or the domain changes."""

    def __init__(self) -> None:
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self.uses_color = False if is_plain else bool(os.environ.get("FORCE_COLOR")) or None
        """With `None`, color is used only on a terminal."""
        self.current_spec, self.current_domain = "", ""

    def print_result(self, result: Result) -> None:
        if result.spec != self.current_spec:
            self._print_heading(result.spec, BOLD)
            self.current_spec, self.current_domain = result.spec, ""
        if result.parsed_claim.claim.kind != "measured" and result.domain not in ("", self.current_domain):
            self._print_line((f"  domain: {result.domain}", DIM))
            self.current_domain = result.domain
        status, style = ("ok  ", GREEN) if result.passed else ("FAIL", BOLD_RED)
        verdict = f"  {status} {result.verdict:<{VERDICT_WIDTH}} "
        self._print_line((verdict, style), (result.name, PLAIN), (f"  ({result.description})", DIM))
        for line in result.evidence:
            self._print_line((" " * (VERDICT_WIDTH + 10) + line, DIM if result.passed else PLAIN))

    def print_summary(self, results: Results) -> None:
        self._print_heading(results.summary, BOLD | GREEN if results.passed else BOLD_RED)

    def _print_heading(self, text: str, style: Style) -> None:
        if self.current_spec:
            self._print_line()
        self._print_line((text, style))

    def _print_line(self, *spans: tuple[str, Style]) -> None:
        """Print `(text, style)` spans. Control characters in the text are escaped."""
        line = "".join(typer.style(escape_controls(text), **style) for text, style in spans)
        typer.echo(line, color=self.uses_color)
