"""The verdict on one claim of a given model."""

import time
from collections.abc import Callable
from dataclasses import replace

from nnspec.claims.core.results import CheckOutcome, Result
from nnspec.claims.kinds.context import ClaimContext
from nnspec.data.fitted_scope import parse_claim
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.claim_rules import ENFORCEABLE_KINDS
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.schema.spec import Spec

type Checker = Callable[[ClaimContext, Model, ParsedClaim], CheckOutcome]

ENFORCE_HINT = "To train the model so that this holds, add `enforce: true` to the claim."


def run_checker(context: ClaimContext, model: Model, name: str, label: str, is_brief: bool = False) -> Result:
    """Return the verdict on the claim `name` of `model`.

    `label` names the spec in the result. With `is_brief`, a proof gets the short budget whatever `expect` is.
    """
    start, spec = time.perf_counter(), model.spec
    parsed = parse_claim(spec, name, model.fitted)
    checked = (
        replace(parsed, claim=parsed.claim.model_copy(update={"expect": "holds"})) if is_brief else parsed
    )
    try:
        outcome = _import_checker(parsed.claim.kind)(context, model, checked)
    except ExpressionError as error:
        raise spec.make_error(("claims", name, parsed.claim.kind), error.message, error.hint) from None
    if outcome.verdict == "refuted" and _should_suggest_enforce(spec, parsed):
        outcome = replace(outcome, evidence=(*outcome.evidence, ENFORCE_HINT))
    seconds = round(time.perf_counter() - start, 4)
    return Result(**vars(outcome), spec=label, name=name, parsed_claim=parsed, seconds=seconds)


def find_enforcement_obstacle(spec: Spec, parsed: ParsedClaim) -> str | None:
    """Return why gradient descent cannot make the claim hold, or `None` if it may."""
    field_names = {node.name for node in parsed.nodes if isinstance(node, tree.FieldReference)}
    reads_hidden = any(isinstance(node, tree.Hidden) for node in parsed.nodes)
    if not spec.needs_training:
        return "the spec declares every weight, so nothing is trained"
    if spec.training.rule == "perceptron":
        return "the perceptron rule learns only from the training rows"
    if any(isinstance(node, tree.Weight) for node in parsed.nodes):
        return "fine-tuning has no loss for a condition on weights"
    if field_names.isdisjoint(spec.outputs) and not reads_hidden:
        return "it reads no output, so no weight can change its verdict"
    if spec.has_text and parsed.claim.kind != "table":
        return "bounds cannot cover every text"
    return None


def _import_checker(kind: str) -> Checker:
    """Import only the kinds that a spec uses, since that takes longer than most of their checks."""
    match kind:
        case "table":
            from nnspec.claims.kinds.table import check_table as checker
        case "robust":
            from nnspec.claims.kinds.robust import check_robust as checker
        case "equivalent":
            from nnspec.claims.kinds.equivalent import check_equivalent as checker
        case "impossible":
            from nnspec.claims.kinds.impossible import check_impossible as checker
        case "measured":
            from nnspec.claims.kinds.measured import check_measured as checker
        case _:
            from nnspec.claims.kinds.universal import check_universal as checker
    return checker


def _should_suggest_enforce(spec: Spec, parsed: ParsedClaim) -> bool:
    claim = parsed.claim
    if claim.kind not in ENFORCEABLE_KINDS or claim.enforce or claim.expect == "refuted":
        return False
    has_declared_weights = any(layer.weights for layer in spec.dense_layers.values())
    return not (claim.generates_weights or has_declared_weights or find_enforcement_obstacle(spec, parsed))
