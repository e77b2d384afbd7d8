"""Checks submitted specs against a rubric, which fixes the domain, the data and the claims."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from nnspec.claims.core.results import CheckError, Result
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.data.defaults import get_ensemble_size
from nnspec.errors import NnspecError
from nnspec.pipeline.check import CheckExecutor, execute_in_threads, iter_check_results
from nnspec.pipeline.checkers import ENFORCE_HINT
from nnspec.pipeline.discovery import find_checkable_files
from nnspec.spec.loading import load_spec
from nnspec.spec.schema.layers import DenseBase
from nnspec.spec.schema.spec import Spec

SOLUTION_KEYS = {*DenseBase.model_fields, "activation", "loss"}
"""The keys of an output that are the submission's. A reference solution in the rubric is ignored."""
MAX_HIDDEN_WEIGHTS, MAX_EPOCHS = 5_000_000, 100_000


def iter_grades(
    paths: Iterable[Path], rubric: Spec, config: SearchConfig, execute: CheckExecutor = execute_in_threads
) -> Iterator[Result | CheckError]:
    """Yield the results of each submission in turn. An invalid one yields its error, and the rest go on."""
    if not rubric.claims:
        raise rubric.make_error(
            ("claims",), "a rubric needs claims", "Add those that a submission must pass."
        )

    def grade_submission(path: Path) -> Iterator[Result | CheckError]:
        try:
            submission = apply_rubric(path, rubric)
        except NnspecError as error:
            yield CheckError(str(path), None, error)
        else:
            for outcome in iter_check_results([submission], config):
                yield replace(_remove_enforce_hint(outcome), spec=str(path))

    rubric_path = Path(rubric.source.file).resolve()
    files = [file for source in paths for file in find_checkable_files(source, includes_invalid=True)]
    yield from execute(grade_submission, [file for file in files if file.resolve() != rubric_path])


def apply_rubric(path: Path, rubric: Spec) -> Spec:
    """Return the spec at `path` with the rubric's inputs, outputs, data, seed and claims."""
    submission = load_spec(path, {"data": {}, "claims": {}})
    _validate_submission(submission, rubric)
    fixed, submitted = rubric.source.document, submission.source.document
    overrides = {
        # Declared weights follow the submission's order of inputs.
        "inputs": {name: fixed["inputs"][name] for name in submission.inputs},
        "outputs": {
            name: _merge_output(fixed["outputs"][name], submitted["outputs"][name]) for name in rubric.outputs
        },
        "data": fixed.get("data", {}),
        "claims": fixed["claims"],
    }
    if submission.needs_training:  # The seed selects the test rows.
        overrides["training.seed"] = rubric.training.seed
    return load_spec(submission, overrides, rubric.source.base_directory)


def _remove_enforce_hint(outcome: Result | CheckError) -> Result | CheckError:
    """A submission cannot follow that hint, since the claims are the rubric's."""
    if isinstance(outcome, CheckError):
        return outcome
    return replace(outcome, evidence=tuple(line for line in outcome.evidence if line != ENFORCE_HINT))


def _merge_output(fixed: str | Mapping[str, Any], submitted: str | Mapping[str, Any]) -> dict[str, Any]:
    fixed_keys, submitted_keys = (
        {"type": keys} if isinstance(keys, str) else keys for keys in (fixed, submitted)
    )
    solution = {key: value for key, value in submitted_keys.items() if key in SOLUTION_KEYS}
    return {key: value for key, value in fixed_keys.items() if key not in SOLUTION_KEYS} | solution


def _validate_submission(submission: Spec, rubric: Spec) -> None:
    for section in ("inputs", "outputs"):
        names, expected = getattr(submission, section), getattr(rubric, section)
        if names.keys() != expected.keys():
            message = f"the rubric has {', '.join(expected)}, got {', '.join(names)}"
            raise submission.make_error((section,), message, f"Use the rubric's {section}.")
    widths = [getattr(layer, "width", 0) for layer in submission.dense_layers.values()]
    member_weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise([1, *filter(None, widths)]))
    weight_count = member_weight_count * get_ensemble_size(submission)
    if weight_count > MAX_HIDDEN_WEIGHTS:
        message = (
            f"these have {weight_count:,} weights or more, and a submission may have {MAX_HIDDEN_WEIGHTS:,}"
        )
        raise submission.make_error(("hidden",), message, "Use fewer units.")
    if (submission.training.epochs or 0) > MAX_EPOCHS:
        message = f"a submission may train for at most {MAX_EPOCHS:,} epochs"
        raise submission.make_error(("training", "epochs"), message, "Use fewer epochs.")
