"""The tolerance that a verdict reports, and derived tolerances fixed for a proof or for weight synthesis."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.error_bounds import PROOF_TOLERANCE_FACTOR, ErrorBounds
from nnspec.spec.expressions.functions import build_apply
from nnspec.spec.expressions.scope import Scope
from nnspec.spec.expressions.terms import build_constant, reads_network
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF

EQUALITY_OPERATORS = ("==", "!=")
NEGLIGIBLE_ERROR = 2.0**-40
"""An error below this fraction of a value is ordinary rounding, and does not absorb the value."""
MAX_UNIFORM_SCALE_RATIO = 16
"""Weight synthesis gives all rows one tolerance if the target's magnitudes are within this ratio."""


def list_equalities(parsed: ParsedClaim, scope: Scope) -> list[tree.Compare]:
    """Return the comparisons that have a tolerance, except those in `where` that read only inputs."""
    where_nodes = parsed.where.walk() if parsed.where else ()
    selectors = {id(node) for node in where_nodes if not reads_network(node, scope)}
    return [
        node
        for node in parsed.nodes
        if isinstance(node, tree.Compare)
        and node.operator in EQUALITY_OPERATORS
        and (node.within or node.derives_tolerance)
        and id(node) not in selectors
    ]


def measure_tolerance(evaluator: BatchEvaluator, equalities: Iterable[tree.Compare]) -> float:
    """Return the largest tolerance of `equalities` over the evaluator's cases."""
    tolerances = map(evaluator.expression_evaluator.get_tolerance, equalities)
    return float(max((np.max(tolerance, initial=0) for tolerance in tolerances), default=0))


def fix_proof_tolerances(parsed: ParsedClaim, evaluators: list[BatchEvaluator]) -> ParsedClaim:
    """Replace each derived tolerance by a constant, as bound propagation requires.

    The constant comes from the largest error over the cases of `evaluators`, for each element of a vector.
    """

    def fix_comparison(node: tree.Compare, result: tree.Compare) -> tree.Expr:
        if node.operator not in EQUALITY_OPERATORS:
            return replace(result, within=max(_compute_arithmetic_slack(e, node) for e in evaluators))
        if not node.derives_tolerance:
            return result
        errors = (evaluator.bound_errors("worst_case").derive_tolerance(node) for evaluator in evaluators)
        max_errors = np.max([np.max(error, axis=0, initial=0) for error in errors], axis=0)
        tolerances = (PROOF_TOLERANCE_FACTOR * max_errors).tolist()
        if len(tolerances) > 1:
            return _split_comparison(result, tolerances)
        return replace(result, within=tolerances[0])

    return _map_comparisons(parsed, fix_comparison)


def fix_synthesis_tolerances(parsed: ParsedClaim, evaluator: BatchEvaluator) -> tuple[ParsedClaim, float]:
    """Replace each derived tolerance by one that does not depend on the weights, and return the largest.

    A tolerance derived from candidate weights would favour huge weights, whose rounding error exceeds any
    residual. Instead it is the architecture's relative rounding error times the magnitude of the target
    (the side that does not read the network) in each row. A row where that magnitude vanishes gets the
    smallest nonzero magnitude over inputs of unit size, because no search makes a residual exactly zero.
    """
    model, domain = evaluator.model, evaluator.domain
    rounding_count = sum(input_size + 2 for input_size, _ in model.inference.dense_shapes)
    relative_error = PROOF_TOLERANCE_FACTOR * rounding_count * FLOAT32_UNIT_ROUNDOFF
    unit_points = np.where(domain.space.is_ordered, np.sign(evaluator.points), evaluator.points)
    unit_evaluator = BatchEvaluator(model, domain, domain.space.project_points(unit_points))
    tolerances = {}

    def fix_comparison(node: tree.Compare, result: tree.Compare) -> tree.Expr:
        targets = [side for side in node.children if not domain.reads_network(side)]
        if len(targets) == 2 or not node.derives_tolerance:
            tolerances[id(node)] = measure_tolerance(evaluator, [node])
            return replace(result, within=tolerances[id(node)])
        values = (
            np.nan_to_num(abs(evaluator.evaluate_node(side)), posinf=0) for side in targets or node.children
        )
        max_scale = float(max(value.max() for value in values))
        tolerances[id(node)] = relative_error * max_scale
        magnitude = _build_magnitude(targets[0]) if targets else build_constant(max_scale)
        unit_magnitudes = unit_evaluator.evaluate_node(magnitude)
        min_scale = unit_magnitudes.min(initial=max_scale, where=unit_magnitudes > 0)
        if max_scale <= MAX_UNIFORM_SCALE_RATIO * min_scale:
            return replace(result, within=tolerances[id(node)])
        scale = build_apply("max", magnitude, build_constant(min_scale))
        scale = build_apply("min", scale, build_constant(max_scale))
        residual = build_apply("/", build_apply("-", result.left, result.right), scale)
        return replace(result, left=residual, right=build_constant(0), within=relative_error)

    fixed = _map_comparisons(parsed, fix_comparison)
    return fixed, max((tolerances[id(node)] for node in list_equalities(parsed, domain.scope)), default=0.0)


def _build_magnitude(node: tree.Expr) -> tree.Expr:
    """Return an expression for the magnitude that `node` would have if none of its terms cancelled."""
    match node:
        case tree.Apply("+" | "-" | "neg" | "abs" | "min" | "max", operands):
            return reduce(partial(build_apply, "+"), map(_build_magnitude, operands))
        case tree.Apply("*") | tree.Reduce("sum") | tree.Vector():
            return node.map_children(_build_magnitude)
        case tree.Apply("/", (dividend, divisor)):
            return build_apply("/", _build_magnitude(dividend), build_apply("abs", divisor))
    return build_apply("abs", node)


def _compute_arithmetic_slack(evaluator: BatchEvaluator, node: tree.Compare) -> float:
    """Return the slack that a proof in exact arithmetic needs where float64 absorbs `x` in `x + 1e17`."""
    if not any(isinstance(child, tree.Apply | tree.Reduce) for child in node.walk()):
        return 0.0
    errors = ErrorBounds(evaluator.expression_evaluator, lambda _: 0.0, is_tolerance=True)
    max_error = float(np.max(errors.derive_tolerance(node), initial=0))
    variables = [child for child in node.walk() if isinstance(child, tree.FieldReference | tree.Hidden)]
    magnitudes = [np.nan_to_num(abs(evaluator.evaluate_node(child))).max(initial=0) for child in variables]
    is_lossy = any(0 < NEGLIGIBLE_ERROR * magnitude < max_error for magnitude in magnitudes)
    return max_error if is_lossy else 0.0


def _map_comparisons(
    parsed: ParsedClaim, transform: Callable[[tree.Compare, tree.Compare], tree.Expr]
) -> ParsedClaim:
    """Replace each comparison by `transform(original, copy)`, bottom up. The copy derives no tolerance."""

    def visit_node(node: tree.Expr) -> tree.Expr:
        result = node.map_children(visit_node)
        if isinstance(node, tree.Compare) and isinstance(result, tree.Compare):
            return transform(node, replace(result, derives_tolerance=False))
        return result

    where, condition, output = (
        root and visit_node(root) for root in (parsed.where, parsed.condition, parsed.output)
    )
    return replace(parsed, where=where, condition=condition, output=output)


def _split_comparison(node: tree.Compare, tolerances: list[float]) -> tree.Expr:
    """Return a comparison of vectors as a vector of comparisons, each with its own tolerance."""
    comparisons = []
    for index, tolerance in enumerate(tolerances):
        left, right = (
            side if side.size is None else tree.Element(side, index, kind=side.kind) for side in node.children
        )
        comparisons.append(replace(node, left=left, right=right, within=tolerance, size=None))
    return tree.Vector(tuple(comparisons), kind=node.kind, size=node.size, text=node.text)
