"""Branch and bound proves a threshold just below a chain's minimum, and never one just above it."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import linprog

from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification.branching.portfolio import PortfolioSolver
from nnspec.verification.budget import CostBudget
from tests.verification.helpers import (
    bound_boxes,
    find_minimum,
    make_chain_query,
    prove_by_neuron_splitting,
    set_constants,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name not in ("step", "sign")])
def test_input_splitting_proves_only_a_positive_margin(activation):
    query, _, _ = make_chain_query(activation, (2, 8, 8, 1), row_count=1, seed=3)
    minimum = find_minimum(query, seed=3)
    for margin, limit in ((2e-3, 3e9), (-1e-6, 1e9)):
        shifted = set_constants(query, margin - minimum)
        solver = PortfolioSolver(shifted, query.domain.root_box, lambda point: False, CostBudget(limit))
        assert (solver.solve_query() == "proved") == (margin > 0)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "sigmoid"])
def test_neuron_splitting_proves_only_a_positive_margin(activation):
    query, _, _ = make_chain_query(activation, (30, 12, 12, 1), row_count=1, seed=1, radius=0.2)
    minimum, root = find_minimum(query, seed=1), query.domain.root_box
    for margin, limit in ((0.02 if activation == "sigmoid" else 0.1, 6e9), (-1e-6, 1e9)):
        shifted = set_constants(query, margin - minimum)
        assert bound_boxes(shifted, root).lower[0, 0] < 0, "CROWN alone proves it"
        assert prove_by_neuron_splitting(shifted, root, limit) == (margin > 0)


def test_neuron_splitting_is_complete_on_a_small_relu_network():
    """The true minimum is the smallest of one linear program for each activation pattern."""
    query, _, _ = make_chain_query("relu", (25, 6, 1), row_count=1, seed=2, radius=0.5)
    (weights, bias, output_weights, output_bias), rows = query.network.params.values(), query.specification
    coefficients, minimum = output_weights @ rows.logits[0], np.inf
    for pattern in map(np.array, product((0, 1), repeat=6)):
        signs, objective = 1 - 2 * pattern, weights @ (pattern * coefficients) + rows.inputs[0]
        result = linprog(objective, (weights * signs).T, -signs * bias, bounds=(-0.5, 0.5))
        if result.success:
            minimum = min(minimum, result.fun + bias @ (pattern * coefficients))
    for margin, expected in ((1e-4, "proved"), (-1e-4, "refuted")):
        shifted = set_constants(query, margin - minimum - rows.logits @ output_bias)
        solver = PortfolioSolver(shifted, query.domain.root_box, lambda point: True, CostBudget(1e10))
        assert solver.solve_query() == expected
