"""Cross-field validation of a spec's claims and data-generating expressions."""

from collections.abc import Iterator

from nnspec.errors import suggest_name
from nnspec.spec.auxiliary_columns import list_where_columns, validate_exposures
from nnspec.spec.claim_parser import ClaimParser
from nnspec.spec.expressions.parser import parse_expression
from nnspec.spec.expressions.scope import (
    DATA_STATISTICS,
    LOSS_METRICS,
    METRICS,
    TRAINING_STATISTICS,
    Scope,
    build_scope,
    list_metrics,
)
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.expressions.terms import reads_network, to_number
from nnspec.spec.expressions.tree import Metric
from nnspec.spec.schema.base import KeyPath, ValidationIssue
from nnspec.spec.schema.claims import Measured, Robust
from nnspec.spec.schema.data import GeneratedSource, HeldOutFraction
from nnspec.spec.schema.spec import Spec

ENFORCEABLE_KINDS = ("always", "table", "increasing", "decreasing", "ignores", "robust")


def validate_claims(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield the errors in the spec's expressions, and the claim keys that conflict with the spec."""
    scope = build_scope(spec)
    for split, source in spec.data:
        if isinstance(source, GeneratedSource) and source.function is not None:
            try:
                to_number(parse_expression(source.function, Scope(scope.inputs, metrics=())))
            except ExpressionError as error:
                yield ValidationIssue(("data", split, "function"), error.message, error.hint)
    for name, claim in spec.claims.items():
        parser = ClaimParser(name, claim, scope, allows_vacuous=True)
        yield from parser.issues
        if claim.weights and isinstance(claim, Measured | Robust):
            yield ValidationIssue(
                (*parser.path, "weights"),
                f"a `{claim.kind}` claim applies only to the model's actual weights",
                "Remove `weights: any`.",
            )
        if "weight_range" in claim.model_fields_set and not claim.generates_weights:
            yield ValidationIssue(
                (*parser.path, "weight_range"), "this claim generates no weights", "Add `weights: any`."
            )
        if claim.enforce and not parser.issues:
            yield from _validate_enforcement(parser)
        if isinstance(claim, Robust):
            yield from _validate_split(spec, (*parser.path, "robust"), claim.split)
        if isinstance(claim, Measured):
            names = dict.fromkeys(node.name for node in parser.parsed.nodes if isinstance(node, Metric))
            yield from _validate_measured(spec, parser.path, claim, list(names))
        else:
            yield from _validate_exposures(spec, parser)


def find_vacuous_claims(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield an issue for each claim that cannot fail. `load_spec` skips this, so saved models still load."""
    scope = build_scope(spec)
    for name, claim in spec.claims.items():
        yield from ClaimParser(name, claim, scope).issues


def _validate_enforcement(parser: ClaimParser) -> Iterator[ValidationIssue]:
    claim, path = parser.parsed.claim, (*parser.path, "enforce")
    if claim.kind not in ENFORCEABLE_KINDS:
        message = f"`{claim.kind}` claims cannot be enforced"
        yield ValidationIssue(path, message, f"Remove `enforce`. It suits {', '.join(ENFORCEABLE_KINDS)}.")
    elif claim.expect == "refuted":
        message = "an enforced claim must be proved, and this one has `expect: refuted`"
        yield ValidationIssue(path, message, "Remove one of the two keys.")
    elif claim.weights:
        message = "training chooses one set of weights, and `weights: any` is about all of them"
        yield ValidationIssue(path, message, "Remove one of the two keys.")
    elif not any(reads_network(root, parser.scope) for root in parser.parsed.roots):
        message = "this claim reads no output, hidden unit or weight, so training cannot change its verdict"
        yield ValidationIssue(path, message, "Remove `enforce`.")


def _validate_exposures(spec: Spec, parser: ClaimParser) -> Iterator[ValidationIssue]:
    try:
        validate_exposures(spec, parser.parsed.nodes)
    except ExpressionError as error:
        yield ValidationIssue(parser.path, error.message, error.hint)


def _validate_split(spec: Spec, path: KeyPath, split: str) -> Iterator[ValidationIssue]:
    source = getattr(spec.data, split)
    if (source is None and split == "test") or (isinstance(source, HeldOutFraction) and not source.share):
        yield ValidationIssue(
            path,
            f"this claim needs {split} rows, and the spec has none",
            f"Add `{split}: 0.2` under `data`, or set `split: train` to use the training rows.",
        )


def _validate_measured(
    spec: Spec, path: KeyPath, claim: Measured, names: list[str]
) -> Iterator[ValidationIssue]:
    """Check that each metric or statistic in `names`, which `claim` reads, is defined for `spec`."""
    condition_path, first_output = (*path, "measured"), next(iter(spec.outputs))
    metrics = [name for name in names if name in METRICS]
    if claim.output is not None and claim.output not in spec.outputs:
        yield ValidationIssue(
            (*path, "output"),
            f"no output is named {claim.output!r}",
            suggest_name(claim.output, spec.outputs),
        )
    elif metrics and claim.output is None and len(spec.outputs) > 1:
        yield ValidationIssue(
            condition_path,
            f"{metrics[0]} is ambiguous with several outputs",
            f"Add `output: {first_output}`.",
        )
    else:
        output = spec.outputs[claim.output or first_output]
        output_type, valid_metrics = output.type, list_metrics(output)
        for name in metrics:
            if name not in valid_metrics:
                needs_loss = output_type in ("number", "vector") and name in LOSS_METRICS
                message = f"a {output_type} output {'with this loss ' * needs_loss}has no {name}"
                yield ValidationIssue(condition_path, message, suggest_name("", valid_metrics))
    if metrics:
        yield from _validate_split(spec, condition_path, claim.split)
    for key in ("where", "group_by"):
        if not metrics and getattr(claim, key, None) is not None:
            message = f"`{key}` selects the rows of a metric, and this claim has no metric"
            yield ValidationIssue((*path, key), message, "Remove it.")
    if isinstance(getattr(spec.data, claim.split), GeneratedSource):  # These rows have no other columns.
        for column in list_where_columns(claim, set(fields := spec.inputs | spec.outputs)):
            message = f"unknown name {column.name!r}"
            yield ValidationIssue((*path, "where"), message, suggest_name(column.name, fields))
    for name in names:
        if name in TRAINING_STATISTICS and not spec.needs_training:
            yield ValidationIssue(
                condition_path, f"{name} needs training, and every weight is explicit", "Add `training`."
            )
        if name in DATA_STATISTICS and getattr(spec.data.train, "generate", None) != "separable":
            yield ValidationIssue(
                condition_path, f"only separable data has a known {name}", "Use `generate: separable`."
            )
    if claim.runs > 1 and not spec.needs_training:
        yield ValidationIssue(
            (*path, "runs"), f"{claim.runs} runs need training, and every weight is explicit", "Remove it."
        )
