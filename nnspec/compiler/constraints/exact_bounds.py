"""Unconditional constant bounds on outputs in exact units. They need no margin, and are applied last.

Any other bound keeps its margin, and may cross an exact one by that much. The output is then the constant.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nnspec.compiler.constraints.exact_units import is_exact_column
from nnspec.compiler.constraints.rules import Rule
from nnspec.compiler.constraints.variables import Variable
from nnspec.compiler.heads import Head
from nnspec.verification.arithmetic.formulas import Affine


def is_exact_bound(rule: Rule, heads: Mapping[str, Head]) -> bool:
    if not _is_unconditional(rule) or rule.is_equality or len(rule.logits) > 1:
        return False
    (logit,) = rule.logits
    return is_exact_column(heads[logit.name], logit.position)


def round_exact_bound(rule: Rule) -> Rule:
    """Return `rule` with the margin that moves its constant inwards to a float32, which is often 0."""
    ((_, gain),) = rule.forms[0].terms
    limit = -rule.forms[0].constant / gain
    rounded = np.float32(limit)
    if gain * (float(rounded) - limit) < 0:
        rounded = np.nextafter(rounded, np.float32(gain * np.inf))
    return replace(rule, margin=Affine((), gain * (float(rounded) - limit)), is_exact=True)


def get_bound_value(rule: Rule) -> float | None:
    """Return the logit at which a rule holds with equality, or `None` if that depends on another variable."""
    match rule.forms:
        case (Affine(((_, gain),), constant),):
            return float(-constant / gain)
    return None


def derive_exact_bounds(rules: list[Rule], heads: Mapping[str, Head]) -> list[Rule]:
    """Return the exact bounds that relations imply, such as `high >= 0` from `0 <= low <= high`."""
    bounds: dict[tuple[Variable, int], Rule] = {}
    relations = [rule for rule in rules if _is_unconditional(rule) and len(rule.logits) > 1]
    pending, derived = [rule for rule in rules if is_exact_bound(rule, heads)], []
    while pending:
        for rule in sorted(pending, key=lambda rule: rule.forms[0].constant / abs(rule.forms[0].terms[0][1])):
            bounds.setdefault((rule.logits[0], rule.get_sign(rule.logits[0])), rule)
        candidates = (
            _eliminate_others(rule, target, bounds)
            for rule in relations
            for target in rule.logits
            if (target, rule.get_sign(target)) not in bounds
        )
        pending = [rule for rule in candidates if rule and is_exact_bound(rule, heads)]
        derived += pending
    return derived


def _eliminate_others(rule: Rule, target: Variable, bounds: dict[tuple[Variable, int], Rule]) -> Rule | None:
    """Put each logit of `rule` except `target` at its most favourable bound, if all have one."""
    (form,), claims = rule.forms, rule.claims
    constant = form.constant
    for logit, coefficient in form.terms:
        if logit != target:
            if (bound := bounds.get((logit, -rule.get_sign(logit)))) is None:
                return None
            constant, claims = constant + coefficient * (get_bound_value(bound) or 0), claims | bound.claims
    forms = (Affine(((target, form.get_coefficient(target)),), constant),)
    return replace(rule, forms=forms, claims=claims, is_equality=False)


def _is_unconditional(rule: Rule) -> bool:
    """Return whether `rule` is one non-strict inequality that reads only logits, and has no margin yet."""
    is_single = len(rule.forms) == 1 and len(rule.forms[0].terms) == len(rule.logits)
    return is_single and rule.allows_tie and not rule.guards and rule.margin == Affine()
