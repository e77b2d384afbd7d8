"""Checks the claims of models, specs and directories of them."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnspec.claims.core.results import CheckError, Result, Results
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.errors import Location, NnspecError
from nnspec.model.model import Model
from nnspec.pipeline.checkers import run_checker
from nnspec.pipeline.context import CheckContext
from nnspec.pipeline.discovery import find_checkable_files
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.loading import SpecLike

log = logging.getLogger("nnspec")

MAX_WORKERS = 4
"""Each worker may hold a data set and train on it."""

type SourceCheck = Callable[[Any], Iterator[Result | CheckError]]
type CheckExecutor = Callable[[SourceCheck, Sequence[Any]], Iterator[Result | CheckError]]
"""Applies a check to each source, and yields all outcomes in the order of the sources."""


def check(
    source: Model | SpecLike,
    *,
    seed: int = 0,
    effort: float = 1.0,
    overrides: Mapping[str, Any] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
) -> Results:
    """Return the verdict on each claim of a model, a spec or a directory. `assert check(model)` is a test.

    `seed` seeds the search, and `effort` multiplies its budget. Invalid input raises `NnspecError`, except
    in a directory, where it is listed under `errors` and the other files are still checked. The results are
    false if no claim was evaluated.
    """
    outcomes = iter_check_results([source], SearchConfig(seed, effort), overrides, data_dir)
    results = Results.from_outcomes(list(outcomes))
    if results.errors and not (isinstance(source, str | os.PathLike) and Path(source).is_dir()):
        raise NnspecError.from_problems(
            problem for failure in results.errors for problem in failure.error.problems
        )
    return results


def execute_in_threads(check_source: SourceCheck, sources: Sequence[Any]) -> Iterator[Result | CheckError]:
    """A `CheckExecutor` for any host process. XLA releases the GIL while it compiles and trains."""
    if len(sources) == 1:
        yield from check_source(sources[0])
        return
    from multiprocessing.pool import ThreadPool

    with ThreadPool(min(MAX_WORKERS, os.cpu_count() or 1)) as pool:
        for outcomes in pool.imap(lambda source: list(check_source(source)), sources):
            yield from outcomes


def iter_check_results(
    sources: Iterable[Model | SpecLike],
    config: SearchConfig,
    overrides: Mapping[str, Any] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    execute: CheckExecutor = execute_in_threads,
    *,
    expects_claims: bool = True,
) -> Iterator[Result | CheckError]:
    """Yield each claim's result or error in order, as soon as it is available.

    With `expects_claims`, a source that has none is named in a warning.
    """

    def check_source(source: Model | SpecLike) -> Iterator[Result | CheckError]:
        try:
            if isinstance(source, Path) and source.is_dir():
                message = "this directory holds no spec or model, or cannot be listed"
                raise NnspecError(message, "Check the path.", Location(str(source)))
            context = CheckContext(source, config, overrides, data_dir)
            if expects_claims and not context.spec.claims:
                log.warning("%s is skipped: it has no claims", context.label)
            yield from _check_claims(context)
        except NnspecError as error:
            yield CheckError(str(source) if isinstance(source, Path) else "spec", None, error)

    expanded = [item for source in sources for item in _expand_source(source)]
    yield from execute(check_source, expanded)


def check_claim(context: CheckContext, name: str) -> Result:
    model = _select_model(context, context.parse_claim(name))
    return context.get_enforced_result(name) or run_checker(context, model, name, context.label)


def _expand_source(source: Model | SpecLike) -> Iterable[Model | SpecLike]:
    """Replace a directory by its files. A directory with none is kept, so that it is reported as an error."""
    if isinstance(source, str | os.PathLike):
        return find_checkable_files(Path(source)) or [Path(source)]
    return [source]


def _check_claims(context: CheckContext) -> Iterator[Result | CheckError]:
    reported_errors = set()
    for name in context.spec.claims:
        try:
            yield check_claim(context, name)
        except NnspecError as error:
            if error.problems not in reported_errors:
                reported_errors.add(error.problems)
                yield CheckError(context.label, name, error)


def _select_model(context: CheckContext, parsed: ParsedClaim) -> Model:
    """Return the model to check, which is untrained if the claim does not depend on training."""
    if parsed.claim.generates_weights:
        return context.untrained_model
    if (run_count := getattr(parsed.claim, "runs", 1)) > 1:
        return context.train_runs(run_count)[0]
    leaves = [node for node in parsed.nodes if not node.children and not isinstance(node, tree.Constant)]
    only_counts = leaves and all(
        isinstance(node, tree.Metric) and node.name == "parameters" for node in leaves
    )
    return context.untrained_model if only_counts and context.spec.needs_training else context.model
