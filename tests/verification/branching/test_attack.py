"""Targeted PGD reaches a clause that is never the nearest one."""

from itertools import islice

import numpy as np
import pytest

from nnspec.verification.bounds.boxes import InputDomain
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.branching.attack import UNTARGETED_ROUND_COUNT, Attack, CounterexampleFound
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import RowConstraint, build_disjunction
from nnspec.verification.constraints.query import VerificationQuery
from tests.verification.helpers import build_chain


def test_targeted_round_ignores_a_nearer_clause():
    """The first row is the constant 0.01. The second is negative only near one corner."""
    ones = np.ones(40)
    network = build_chain([(np.column_stack([0 * ones, ones]), [0.01, 39.9], "linear")], 0)
    rows = LinearSpecification(np.eye(2), np.zeros((2, 40)), np.zeros(2))
    domain = InputDomain.from_bounds(-ones, ones)
    query = VerificationQuery(network, domain, rows, build_disjunction(map(RowConstraint, range(2))))
    steps = Attack(query, lambda point: point.sum() <= -39.9, CostBudget(np.inf)).iterate_steps(
        domain.root_box
    )
    assert len(list(islice(steps, UNTARGETED_ROUND_COUNT))) == UNTARGETED_ROUND_COUNT
    with pytest.raises(CounterexampleFound):
        next(steps)
