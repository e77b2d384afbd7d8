"""Branch and bound on linear programs is exact, and trusts nothing that the LP solver returns."""

from itertools import product

import numpy as np
import pytest
from scipy import sparse

from nnspec.verification.bounds.boxes import InputDomain
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.branching import lp_split
from nnspec.verification.branching.attack import Attack, CounterexampleFound
from nnspec.verification.branching.lp_split import Inequalities, is_infeasible, prove_by_lp
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import RowConstraint, build_conjunction
from nnspec.verification.constraints.query import VerificationQuery
from tests.verification.helpers import build_chain, find_minimum, make_chain_query, set_constants

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def solve_by_lp(query, accepts_candidates):
    steps = prove_by_lp(
        Attack(query, lambda point: accepts_candidates, CostBudget(np.inf)), query.domain.root_box
    )
    try:
        while True:
            next(steps)
    except CounterexampleFound:
        return "refuted"
    except StopIteration as stop:
        return "proved" if stop.value else "unknown"


def encode_cnf(literals):
    """Return a query that is feasible if the clauses `[clauses, variables]` of signs are satisfiable."""
    clause_count, variable_count = literals.shape
    identity, ones = np.eye(variable_count), np.ones(variable_count)
    weights = np.hstack([-literals.T, identity, 2 * identity])
    bias = np.concatenate([1 - (literals < 0).sum(1), 0 * ones, -ones])
    violated_count = np.concatenate([np.ones(clause_count), 0 * ones, 0 * ones])
    distance_from_integers = np.concatenate([np.zeros(clause_count), ones, -ones])
    layers = [
        (weights, bias, "relu"),
        (np.column_stack([violated_count, distance_from_integers]), [0, 0], "linear"),
    ]
    rows = LinearSpecification(np.eye(2), np.zeros((2, variable_count)), np.zeros(2))
    violation = build_conjunction(map(RowConstraint, range(2)))
    return VerificationQuery(
        build_chain(layers, FLOAT32_UNIT_ROUNDOFF), InputDomain.from_bounds(0 * ones, ones), rows, violation
    )


def test_encoded_formulas_agree_with_enumeration():
    rng, results = np.random.default_rng(0), set()
    assignments = np.array(list(product((-1, 1), repeat=6)))
    for _ in range(10):
        literals = rng.permuted(np.pad(rng.choice((-1, 1), (30, 3)), ((0, 0), (0, 3))), axis=1)
        is_satisfiable = (assignments[:, None] * literals > 0).any(-1).all(-1).any()
        results.add(result := solve_by_lp(encode_cnf(literals), accepts_candidates=is_satisfiable))
        assert result == ("refuted" if is_satisfiable else "proved")
    assert results == {"proved", "refuted"}


@pytest.mark.parametrize("seed", range(3))
def test_deep_network_is_proved_only_with_a_positive_margin(seed):
    query, _, _ = make_chain_query("relu", (3, 5, 5, 1), row_count=1, seed=seed, radius=1)
    minimum = find_minimum(query, seed)
    assert solve_by_lp(set_constants(query, 0.01 - minimum), accepts_candidates=False) == "proved"
    assert solve_by_lp(set_constants(query, -1e-7 - minimum), accepts_candidates=False) == "unknown"


def test_wrong_duals_prove_nothing(monkeypatch):
    solve_lp, rng = lp_split._solve_lp, np.random.default_rng(0)

    def corrupt_duals(*arguments):
        variables, duals = solve_lp(*arguments)
        return variables, duals + rng.normal(size=len(duals))

    monkeypatch.setattr(lp_split, "_solve_lp", corrupt_duals)
    query, _, _ = make_chain_query("relu", (3, 5, 1), row_count=1, radius=1)
    assert (
        solve_by_lp(set_constants(query, -1e-7 - find_minimum(query, 0)), accepts_candidates=False)
        == "unknown"
    )


def test_certificate_needs_more_than_rounding_error():
    """In float64 the left side of `x + y - x <= -0.5` is 0 at `x = 1e17, y = -1`, where it is really -1."""
    bounds = Interval(*np.tile([1e17, -1, 1e17], (2, 1)))
    matrix = sparse.csr_array([[1.0, 1, -1]])
    assert not is_infeasible(Inequalities(matrix, np.array([-0.5])), bounds, np.ones(1))
    assert is_infeasible(Inequalities(matrix, np.array([-1e4])), bounds, np.ones(1))
