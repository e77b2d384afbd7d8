"""Proving an `always`, `increasing`, `decreasing` or `ignores` claim within a budget."""

from typing import NamedTuple

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.relational import get_allowed_change, get_changed_indices
from nnspec.claims.proof.model_adapter import VerifierModel
from nnspec.claims.proof.named_inputs import find_named_dimensions
from nnspec.claims.proof.queries import QueryBuilder, RowValidator, ValidatedQuery
from nnspec.claims.proof.signs import prove_by_sign_analysis
from nnspec.compiler.constraint_layers import PREFIX
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.verification.branching.portfolio import INITIAL_QUANTUM, PortfolioSolver, run_round_robin
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.interval_query import IntervalQuery
from nnspec.verification.errors import UnsupportedClaimError

MIN_BUDGET, SHORT_BUDGET, LONG_BUDGET, SHORT_BOX_COUNT = 3e9, 3e10, 1e12, 1000
"""In multiply-adds. With `expect: proved` a claim gets `LONG_BUDGET`. Otherwise it gets the cost of
`SHORT_BOX_COUNT` boxes, clipped to between `MIN_BUDGET` and `SHORT_BUDGET`."""

INTERVAL_EFFORT = 3
REFUTED_REASON = "it is false"

MAX_DERIVATIVE_QUERIES = 16
"""Derivatives are bounded only for a vector of at most this many changed elements."""


class ProofResult(NamedTuple):
    is_proved: bool
    proved_fraction: float
    """Of the domain's volume."""
    reason: str
    """How the claim was proved, or why it was not."""


def prove_claim(
    model: Model,
    parsed_claim: ParsedClaim,
    domain: Domain,
    is_counterexample: RowValidator,
    effort: float = 1.0,
) -> ProofResult:
    """Try to prove a claim. Stop once `is_counterexample` returns true; it must store the counterexample."""
    if method := prove_by_structure(model, parsed_claim, domain):
        return ProofResult(True, 1.0, method)
    changed = get_changed_indices(domain, parsed_claim).tolist() if parsed_claim.input_name else []
    try:
        verifier_model = VerifierModel.from_model(model, domain.space, exact_dimensions=changed)
        builder = QueryBuilder(model, parsed_claim, domain, verifier_model, is_counterexample)
        strategies = (
            _build_relational_strategies(builder, changed) if changed else [[builder.build_always_query()]]
        )
    except (UnsupportedClaimError, OverflowError) as error:
        return ProofResult(False, 0.0, str(error))
    expects_proof = parsed_claim.claim.expect == "proved"
    if not changed and (expects_proof or parsed_claim.claim.enforce):
        # Fine-tuning optimizes interval bounds. They get a short attempt, since they succeed early or never.
        query, validator = strategies[0][0]
        interval_query = IntervalQuery.from_query(query, find_named_dimensions(domain, parsed_claim))
        by_intervals: list[ValidatedQuery] = [(interval_query, validator)]
        result = solve_strategies([*strategies, by_intervals], False, INTERVAL_EFFORT)
        if result.is_proved or result.reason == REFUTED_REASON or not expects_proof:
            return result
    return solve_strategies(strategies, expects_proof, effort)


def prove_by_structure(model: Model, parsed_claim: ParsedClaim, domain: Domain) -> str:
    """Return how the weights' signs or the constraint layers prove a claim, or an empty string."""
    if parsed_claim.input_name:
        changed = get_changed_indices(domain, parsed_claim).tolist()
        return "by the signs of its weights" if prove_by_sign_analysis(model, parsed_claim, changed) else ""
    if not any(node.name.startswith(PREFIX) for node in model.inference.graph.nodes):
        return ""
    from nnspec.claims.proof.constraint_layers import prove_by_constraint_layers

    return "by its constraint layers" if prove_by_constraint_layers(model, parsed_claim, domain) else ""


def solve_strategies(
    strategies: list[list[ValidatedQuery]], expects_proof: bool, effort: float = 1.0
) -> ProofResult:
    """Solve alternative lists of queries in turn. `effort` multiplies the short budget, up to the long."""
    box_costs = [sum(query.box_cost for query, _ in queries) for queries in strategies]
    short_budget = float(np.clip(SHORT_BOX_COUNT * box_costs[0], MIN_BUDGET, SHORT_BUDGET))
    budget = CostBudget(LONG_BUDGET if expects_proof else min(effort * short_budget, LONG_BUDGET))
    groups = [
        [PortfolioSolver(query, query.domain.root_box, validator, budget) for query, validator in queries]
        for queries, box_cost in zip(strategies, box_costs, strict=True)
        if box_cost <= budget.limit
    ]
    for finished in run_round_robin(
        [solver for group in groups for solver in group], budget, INITIAL_QUANTUM
    ):
        if finished.status == "refuted":
            return ProofResult(False, 0.0, REFUTED_REASON)
        if any(all(solver.status == "proved" for solver in group) for group in groups):
            return ProofResult(True, 1.0, "by bounds")
    if groups and any(solver.status == "unknown" for solver in groups[0]):
        reason = "somewhere it holds by less than rounding could change"
    elif expects_proof:
        reason = "the budget for a proof ran out"
    else:
        reason = "a short attempt at a proof ran out; `expect: proved` works longer"
    fractions = (1 - sum(1 - solver.proved_fraction for solver in group) for group in groups)
    return ProofResult(False, max([0.0, *fractions]), reason)


def _build_relational_strategies(builder: QueryBuilder, changed: list[int]) -> list[list[ValidatedQuery]]:
    """Return alternative lists of queries. The claim is proved if no query of one list has a violation.

    Derivative bounds cover arbitrarily close rows. A product network needs a tolerance or integer inputs.
    """
    tolerance, strategies = get_allowed_change(builder.parsed_claim), []
    # For `ignores`, the path passes between classes and missing values, where the input itself has no value.
    reads_input = builder.parsed_claim.claim.kind == "ignores" and builder.reads_input(builder.output)
    if len(changed) <= MAX_DERIVATIVE_QUERIES and not reads_input:
        strategies.append(
            [builder.build_derivative_query(index, tolerance / len(changed)) for index in changed]
        )
    if tolerance or not strategies or builder.verifier_model.domain.is_integer[changed].all():
        strategies.append([builder.build_pair_query(changed, tolerance)])
    return strategies
