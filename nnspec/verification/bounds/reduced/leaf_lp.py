"""The linear program of a subdomain in which every neuron is stable.

The LP solver is not trusted. It only proposes dual variables, from which `compute_sound_bound` gives a bound,
and a candidate counterexample.
"""

import numpy as np

from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.bounds.reduced.generators import to_dense
from nnspec.verification.bounds.reduced.network import ReducedNetwork, Subdomains

INFEASIBILITY_PENALTY = 1e6
"""The weight of the slack on the split constraints, which keeps the LP feasible for an empty subdomain."""


def solve_leaf_lp(network: ReducedNetwork, leaf: Subdomains) -> tuple[Subdomains, FloatArray] | None:
    """Minimise the largest constraint over the single subdomain `leaf`.

    Returns:
        `leaf` with the optimal dual variables, and the minimiser `[free variables, 1]`. `None` if the solver
        fails.
    """
    from scipy.optimize import linprog

    rows, alpha = _linearize_network(network, leaf)
    if not np.isfinite(rows).all():
        return None
    (lower,), (upper,), (neurons, constraints) = leaf.lower.T, leaf.upper.T, np.split(rows, [len(alpha)])
    has_upper, has_lower = upper < network.upper[:, 0], lower > network.lower[:, 0]
    inequalities = np.vstack([constraints, neurons[has_upper], -neurons[has_lower]])
    limits = np.concatenate([np.zeros(len(constraints)), upper[has_upper], -lower[has_lower]])
    is_constraint = np.arange(len(inequalities)) < len(constraints)
    # The unknowns are the free variables, the largest constraint, and the slack.
    (simplex_count, vertex_count), free_count = network.inputs.simplex_shape, rows.shape[1] - 1
    weight_count = simplex_count * vertex_count
    result = linprog(
        np.concatenate([np.zeros(free_count), [1, INFEASIBILITY_PENALTY]]),
        np.column_stack([inequalities[:, :-1], -1.0 * is_constraint, -1.0 * ~is_constraint]),
        limits - inequalities[:, -1],
        1.0 * (np.arange(free_count + 2) // vertex_count == np.arange(simplex_count)[:, None]),
        np.ones(simplex_count),
        bounds=[(0, 1)] * weight_count + [(-1, 1)] * (free_count - weight_count) + [(None, None), (0, None)],
    )
    if not result.success:
        return None
    duals = np.split(abs(result.ineqlin.marginals), np.cumsum([len(constraints), has_upper.sum()]))
    beta = np.zeros_like(lower)
    beta[has_upper] = duals[1]
    beta[has_lower] -= duals[2]
    return leaf._replace(alpha=alpha, beta=beta[:, None], weights=duals[0][:, None]), result.x[:-2, None]


def _linearize_network(network: ReducedNetwork, leaf: Subdomains) -> tuple[FloatArray, FloatArray]:
    """Return the affine map `[rows, free variables + 1]`, constant last, and the neurons' slopes."""
    weights, midpoints = network.weights, (leaf.lower + leaf.upper) / 2
    rows = np.hstack([np.vstack([to_dense(block) for _, block in weights.free]), weights.constant])
    slopes = np.empty_like(midpoints)
    for layer, neurons in zip(network.layers, network.slices, strict=True):
        op, midpoint = layer.relaxation.op, midpoints[neurons]
        slopes[neurons] = op.compute_derivative(midpoint)
        residuals = (slopes - network.slope)[neurons] * rows[neurons]
        residuals[:, -1:] += (
            op.compute_value(midpoint) - slopes[neurons] * midpoint - network.intercept[neurons]
        )
        rows += weights.residuals[:, neurons] @ residuals
    return rows, slopes
