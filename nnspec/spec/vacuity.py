"""Static detection of vacuous claims: those that pass by their form alone, whatever the network computes."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING

from nnspec.spec.expressions import tree
from nnspec.spec.expressions.satisfiability import Assignment, AssignmentEnumerator, get_only_atom, linearize
from nnspec.spec.expressions.scope import Scope, Symbol
from nnspec.spec.expressions.syntax import ExpressionError, quote_expression
from nnspec.spec.expressions.terms import reads_network, split_index
from nnspec.spec.expressions.tree import Expr

if TYPE_CHECKING:
    from nnspec.spec.claim_parser import ParsedClaim

MIN_PASS_FRACTION = 1e-9
"""A smaller `share` rounds to zero rows or runs."""


def validate_falsifiable(parsed: ParsedClaim, scope: Scope) -> None:
    """Raise `ExpressionError` if the claim cannot fail."""
    claim = parsed.claim
    # Unknown classes and sizes are parsed as placeholders. The claim is parsed again once they are known.
    symbols = [scope.symbols[node.name] for node in parsed.nodes if isinstance(node, tree.FieldReference)]
    if any(
        (symbol.has_classes and not symbol.classes) or symbol.size == tree.UNKNOWN_SIZE for symbol in symbols
    ):
        return
    if (fraction := getattr(claim, "share", 1)) < MIN_PASS_FRACTION:
        raise _make_error(f"`share: {fraction:g}` requires nothing to pass", "Increase `share`.")
    # For these kinds, `where` does not constrain the values at a neighbor, of another model or of a metric.
    where = None if claim.kind in ("robust", "equivalent", "measured") else parsed.where
    if parsed.output is not None:
        _validate_output_varies(parsed, parsed.output, where, scope)
        return
    if claim.kind in ("table", "impossible") and not any(
        _depends_on_network(root, scope) for root in parsed.roots
    ):
        raise _make_error("it does not depend on the network")
    conditions = [parsed.condition] if parsed.condition else [row.condition for row in parsed.rows]
    outcomes = {outcome for condition in conditions for outcome in _list_outcomes(condition, where, scope)}
    passing_outcome = (claim.expect == "refuted") == (claim.kind == "impossible")
    if outcomes == {passing_outcome}:
        qualifier = "wherever `where` is true" if where else "whatever the network computes"
        raise _make_error(f"its condition is {'true' if passing_outcome else 'false'} {qualifier}")


def _list_outcomes(condition: Expr, where: Expr | None, scope: Scope) -> set[bool]:
    """Return a superset of the values of `condition` under `where`.

    An unsatisfiable `where` is ignored here, since checking the claim reports it.
    """
    for precondition in (where, None):
        cases = _evaluate_assignments(condition, precondition)
        if outcomes := {outcome for assignment, outcome in cases if _has_valid_classes(assignment, scope)}:
            return outcomes
    return {False, True}


@lru_cache(8)  # A claim is parsed before its model is trained, and again with the fitted classes.
def _evaluate_assignments(condition: Expr, where: Expr | None) -> list[tuple[Assignment, bool]]:
    """Return each assignment that satisfies `where`, with the value of `condition`."""
    enumerator = AssignmentEnumerator(where, condition)
    assignments = enumerator.list_assignments(where)
    return [(assignment, enumerator.evaluate_condition(condition, assignment)) for assignment in assignments]


def _has_valid_classes(assignment: Assignment, scope: Scope) -> bool:
    """Return whether `assignment` is consistent with each output predicting exactly one class."""
    indicators_by_output: dict[str, list[Fraction]] = {}
    for variable, value in assignment.items():
        if isinstance(atom := get_only_atom(variable), tree.ClassEquals) and atom.name in scope.outputs:
            indicators_by_output.setdefault(atom.name, []).append(value)
    for name, indicators in indicators_by_output.items():
        covers_every_class = len(indicators) == len(scope.outputs[name].classes or ())
        if sum(indicators) > 1 or (covers_every_class and not any(indicators)):
            return False
    return True


def _validate_output_varies(parsed: ParsedClaim, output: Expr, where: Expr | None, scope: Scope) -> None:
    """Raise unless `output` can differ by more than `within` between two rows that satisfy `where`."""
    # A function of the changed input alone is falsifiable, unless it is the identity.
    names = {node.name for node in output.walk() if isinstance(node, tree.FieldReference)}
    is_function_of_input = parsed.input_name in names and not isinstance(
        split_index(output)[0], tree.FieldReference
    )
    output_text = quote_expression(output.text)
    if not (is_function_of_input or _depends_on_network(output, scope, ignores_weights=True)):
        raise _make_error(f"{output_text} does not depend on what the network computes")
    enumerator = AssignmentEnumerator(where)
    if not (assignments := enumerator.list_assignments(where)):
        return
    if isinstance(output, tree.ClassValue | tree.ClassEquals):
        is_constant = _is_class_fixed(enumerator, assignments, scope.symbols[output.name])
    else:
        lower, upper = enumerator.find_range(output, assignments)
        is_pinned = any(_equates_to_constant(conjunct, output) for conjunct in tree.get_conjuncts(where))
        is_constant = is_pinned or upper - lower <= (parsed.claim.within or 0)
    if is_constant and where is not None:
        raise _make_error(
            f"`where` holds {output_text} constant, up to `within`",
            "Both rows of a pair must satisfy `where`, so restrict the inputs and not the output.",
        )
    if is_constant:
        raise _make_error(f"{output_text} cannot change by more than `within`", "Decrease `within`.")


def _equates_to_constant(condition: Expr, output: Expr) -> bool:
    is_equality = isinstance(condition, tree.Compare) and condition.operator == "==" and not condition.within
    has_constant = any(isinstance(side, tree.Constant) for side in condition.children)
    return is_equality and has_constant and output in condition.children


def _is_class_fixed(enumerator: AssignmentEnumerator, assignments: list[Assignment], symbol: Symbol) -> bool:
    """Return whether `assignments` fix the class of `symbol`: directly, or by a probability or a logit."""
    class_indices = range(len(symbol.classes or ()))
    indicators = (tree.ClassEquals(symbol.name, index, kind="boolean") for index in class_indices)
    ranges = [enumerator.find_range(indicator, assignments) for indicator in indicators]
    if any(lower == 1 for lower, _ in ranges) or sum(upper == 1 for _, upper in ranges) == 1:
        return True
    probability = tree.Probability(symbol.name, size=symbol.unit_count)
    if symbol.type == "category":
        elements = (tree.Element(probability, index) for index in class_indices)
        return any(enumerator.find_range(element, assignments)[0] > Fraction(1, 2) for element in elements)
    logit_cutoff = math.log(symbol.cutoff / (1 - symbol.cutoff))
    for score, cutoff in ((probability, symbol.cutoff), (tree.Logit(symbol.name), logit_cutoff)):
        lower, upper = enumerator.find_range(score, assignments)
        if lower >= cutoff or upper < cutoff:
            return True
    return False


def _depends_on_network(node: Expr, scope: Scope, ignores_weights: bool = False) -> bool:
    """Return whether `node` reads the network after linear terms cancel, as they do in `y - y`.

    With `ignores_weights`, a parameter does not count, since it is the same for every row.
    """
    leaves = (leaf for atom in linearize(node)[0] for leaf in atom.walk() if not leaf.children)
    return any(
        reads_network(leaf, scope) and not (ignores_weights and isinstance(leaf, tree.Weight))
        for leaf in leaves
    )


def _make_error(reason: str, hint: str = "State a condition on an output.") -> ExpressionError:
    return ExpressionError(f"this claim cannot fail: {reason}", hint)
