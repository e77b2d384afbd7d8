from dataclasses import replace

import jax
import numpy as np
import pytest

from nnspec.verification.branching import device_split, portfolio
from nnspec.verification.branching.attack import Attack, CounterexampleFound
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import (
    RangeConstraint,
    RowConstraint,
    build_conjunction,
    build_disjunction,
)
from nnspec.verification.numpy_context import configure_numpy
from tests.verification.helpers import evaluate_points, find_minimum, make_chain_query, set_constants


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(device_split, "MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(device_split, "BATCHES_PER_CALL", 2)


def build_query(margin):
    """Return a query whose only row has about `margin` as its minimum."""
    query, *_ = make_chain_query("tanh", [2, 16, 2], row_count=1)
    return set_constants(query, margin - find_minimum(query, seed=0))


def solve_query(query, is_counterexample):
    """Return the status that the device reaches alone, and the number of calls."""
    attack, call_count = Attack(query, is_counterexample, CostBudget(np.inf)), 0
    steps = device_split.prove_on_device(attack, query.domain.root_box, jax.devices()[0])
    with configure_numpy(), jax.transfer_guard("disallow"):
        try:
            while True:
                next(steps)
                call_count += 1
        except StopIteration as stop:
            return "proved" if stop.value else "unknown", call_count
        except CounterexampleFound:
            return "refuted", call_count


@pytest.mark.parametrize(
    ("margin", "expected"),
    [(1e-3, "proved"), (-1e-3, "refuted")],
)
def test_search_spans_several_calls_without_an_implicit_transfer(margin, expected):
    query = build_query(margin)
    status, call_count = solve_query(
        query, lambda point: evaluate_points(query, point[None]).lower.item() <= 0
    )
    assert status == expected
    assert call_count > 1


def test_violation_that_is_never_confirmed_is_not_proved():
    query, *_ = make_chain_query("relu", [2, 6, 2], row_count=2)
    point = np.array([[0.3, -0.7]])
    query = set_constants(query, -evaluate_points(query, point).lower[0])
    sides = [RangeConstraint(index, value, value + 1e-9) for index, value in enumerate(point[0])]
    clause = build_conjunction([RowConstraint(0), RowConstraint(1), *sides])
    query = replace(query, violation=build_disjunction([clause, RangeConstraint(0, lower=5)]))
    assert solve_query(query, lambda point: False)[0] == "unknown"


def test_full_stack_is_not_a_proof(monkeypatch):
    monkeypatch.setattr(device_split, "STACK_BATCH_COUNT", 1)
    assert solve_query(build_query(1e-3), lambda point: False)[0] == "unknown"


def test_portfolio_takes_the_proof_of_the_accelerator(monkeypatch):
    monkeypatch.setattr(portfolio, "DEVICE_DELAY", 0)
    monkeypatch.setattr(portfolio.InputSplitSolver, "iterate_steps", lambda self: iter(()))
    query, statuses = build_query(1e-2), []
    for accelerator in (None, jax.devices()[0]):
        budget = CostBudget(np.inf, accelerator=accelerator)
        solver = portfolio.PortfolioSolver(query, query.domain.root_box, lambda point: False, budget)
        statuses.append(solver.solve_query())
    assert statuses == ["unknown", "proved"]
