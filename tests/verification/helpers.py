"""Networks, queries and boxes for the verifier's tests.

`layers` is a list of `(weights [inputs, units], bias [units], activation)`. `unit_roundoff` is the relative
error of one operation when the network runs: 0 asks for bounds on exact real arithmetic.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes, InputDomain
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.branching.activation_split import ActivationSplitSolver
from nnspec.verification.branching.attack import Attack
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import RowConstraint, build_conjunction
from nnspec.verification.constraints.query import VerificationQuery


def build_chain(layers, unit_roundoff):
    builder = GraphBuilder()
    source = builder.add_node(INPUT, Input(TensorType(len(layers[0][0]))))
    for index, (weights, bias, activation) in enumerate(layers):
        arrays = {"weights": np.array(weights, float), "bias": np.array(bias, float)}
        source = builder.add_layer(f"dense{index}", Dense, source, **arrays)
        if activation != "linear" or index < len(layers) - 1:
            source = builder.add_node(f"activation{index}", ACTIVATIONS[activation], source)
    return BoundedNetwork.from_graph(*builder.build_graph(source), unit_roundoff)


def sample_weights(rng, scale, shape):
    """Return normal samples that float32 represents exactly, as float64."""
    return np.float32(rng.normal(0, scale, shape)).astype(float)


def sample_boxes(rng, points, domain):
    """Return a box around each point, with widths from a millionth of the domain to all of it."""
    radii = (domain.upper - domain.missing_sentinel) * 10.0 ** rng.uniform(-6, 0.5, (len(points), 1))
    lower, upper = (points + sign * radii * rng.random(points.shape) for sign in (-1, 1))
    boxes = Boxes(np.maximum(lower, domain.missing_sentinel), np.minimum(upper, domain.upper))
    return domain.tighten_boxes(boxes)


def make_query(rng, network, row_count=3, radius=2.0):
    """Return a query for a conjunction of random rows on a cube, with 400 points and a box around each."""
    input_size, output_size = len(network.origin), network.graph.output.type.width
    domain = InputDomain.from_bounds(*np.outer([-radius, radius], np.ones(input_size)))
    rows = LinearSpecification(
        rng.normal(size=(row_count, output_size)),
        rng.normal(0, 0.1, (row_count, input_size)),
        np.zeros(row_count),
    )
    points = rng.uniform(-radius, radius, (400, input_size))
    query = VerificationQuery(network, domain, rows, build_conjunction(map(RowConstraint, range(row_count))))
    return query, points, sample_boxes(rng, points, domain)


def make_chain_query(activation, sizes, row_count=3, seed=0, radius=2.0):
    """As `make_query`, on a random chain with these layer `sizes`."""
    rng = np.random.default_rng(seed)
    layers = [
        (sample_weights(rng, 2 / np.sqrt(shape[0]), shape), sample_weights(rng, 0.5, shape[1]), activation)
        for shape in pairwise(sizes)
    ]
    layers[-1] = (*layers[-1][:2], "linear")
    return make_query(rng, build_chain(layers, FLOAT32_UNIT_ROUNDOFF), row_count, radius)


def set_constants(query, constants):
    return replace(query, specification=query.specification._replace(constant=np.atleast_1d(constants)))


def bound_boxes(query, boxes, parent_bounds=None, sparse=False):
    return query.bound_boxes(boxes, CostBudget(np.inf), parent_bounds, sparse)


def evaluate_points(query, points):
    return query.evaluate_points(points, CostBudget(np.inf))


def assert_bounds_enclose(query, points, bounds):
    """Assert that the hyperplanes and the layers' bounds hold at one point of each box."""
    actual = evaluate_points(query, points)
    corners = np.where(bounds.slopes > 0, bounds.boxes.lower[:, None], bounds.boxes.upper[:, None])
    assert (bounds.lower + (bounds.slopes * (points[:, None] - corners)).sum(-1) <= actual.lower).all()
    for layer, values in zip(bounds.layers, actual.layers, strict=True):
        assert ((layer.lower <= values.lower) & (values.lower <= layer.upper)).all()


def find_minimum(query, seed):
    """Return the smallest value of a query's only row that PGD reaches from 300 starting points."""
    radius, rows = query.domain.upper[0], query.specification
    points, minimum = np.random.default_rng(seed).uniform(-radius, radius, (300, rows.inputs.size)), np.inf
    for step_size in np.geomspace(radius / 3, radius / 1e5, 200):
        values = evaluate_points(query, points)
        gradient = query.network.compute_input_gradient([layer.lower for layer in values.layers], rows.logits)
        points = np.clip(points - step_size * np.sign(gradient + rows.inputs), -radius, radius)
        minimum = min(minimum, values.lower.min())
    return minimum


def prove_by_neuron_splitting(query, box, limit):
    """Return whether neuron splitting alone proves `query` within the cost `limit`."""
    budget = CostBudget(limit)
    solver = ActivationSplitSolver(Attack(query, lambda point: False, budget), box)
    for _ in solver.iterate_steps():
        if budget.is_exhausted:
            break
    return solver.is_proved
