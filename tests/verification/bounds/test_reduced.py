"""A reduced network's bounds, cuts and tightening hold at sampled points of the original network."""

import numpy as np
import pytest

from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.reduced import cuts, generators, reduction, zonotope
from nnspec.verification.bounds.reduced.ascent import maximize_bound
from nnspec.verification.bounds.reduced.cuts import derive_cut
from nnspec.verification.bounds.reduced.tightening import Effort
from nnspec.verification.branching.neuron_search import ClauseSearch
from nnspec.verification.budget import CostBudget
from tests.verification.helpers import (
    bound_boxes,
    evaluate_points,
    find_minimum,
    make_chain_query,
    make_query,
    prove_by_neuron_splitting,
    set_constants,
)
from tests.verification.spatial import NETWORKS, make_spatial_query
from tests.verification.test_dags import ENCODER_DOMAIN, make_dag_query, make_folded_network

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BUDGET = CostBudget(np.inf)


def run_to_completion(generator):
    while True:
        try:
            next(generator)
        except StopIteration as stop:
            return stop.value


def reduce_network(query, effort=None, box=None):
    """Return the reduced network, and the bounds on each activation's argument."""
    unknown = {node.name: Interval(-np.inf, np.inf) for node in query.network.activations}
    forward = reduction.Reduction(query.network, box or query.domain.root_box, unknown, BUDGET)
    constraints = run_to_completion(forward.propagate_zonotopes(query.specification, lambda *_: effort))
    return forward.build_network(constraints), list(forward.bounds.values())


def bound_rows(network):
    root = network.build_root(np.eye(len(network.constraints.center)))
    return network.compute_sound_bound(maximize_bound(network, root, None, 10, BUDGET).subdomains)


def get_arguments(query, network, points):
    """Return the true arguments `[neurons, points]` of the neurons of the reduced `network`."""
    names = [node.name for node in query.network.activations]
    layers = dict(zip(names, query.network.evaluate_points(points), strict=False))
    return np.hstack([layers[layer.name][:, layer.indices] for layer in network.layers]).T


def assert_reduction_encloses(query, points, effort=None, box=None):
    network, bounds = reduce_network(query, effort, box)
    values, minima = evaluate_points(query, points), bound_rows(network)
    assert np.isfinite(minima).all()
    assert (minima <= values.lower).all()
    for (lower, upper), layer in zip(bounds, values.layers, strict=False):
        assert ((lower <= layer.lower) & (layer.lower <= upper)).all()
    return minima


@pytest.mark.parametrize("seed", range(12))
def test_reduction_encloses_a_random_graph(seed):
    _, query, points, _ = make_dag_query(seed)
    assert_reduction_encloses(query, points, Effort(3, 2))


@pytest.mark.parametrize("seed", range(6))
def test_bound_at_a_point_is_tight_and_allows_for_float32(seed):
    evaluate_outputs, query, points, boxes = make_dag_query(seed, ["relu", "leaky_relu"])
    rows = query.specification
    for point in np.float32(points[:5, None]).astype(float):
        minima = bound_rows(reduce_network(query, box=boxes._make([point, point]))[0])
        gaps = evaluate_outputs(point, np.float32) @ rows.logits.T + point @ rows.inputs.T - minima
        assert ((gaps >= 0) & (gaps < 1e-3)).all()


@pytest.mark.parametrize("seed", range(4))
def test_reduction_encloses_encoded_inputs(seed):
    _, network, points = make_folded_network(seed)
    query, _, _ = make_query(np.random.default_rng(seed), network)
    assert_reduction_encloses(query, points, Effort(3, 1), ENCODER_DOMAIN.root_box)


@pytest.mark.parametrize("name", NETWORKS)
def test_sparse_generators_give_the_bounds_of_dense_ones(name, monkeypatch):
    _, query, points = make_spatial_query(name)
    expected = assert_reduction_encloses(query, points)
    monkeypatch.setattr(zonotope, "MIN_SPARSE_ELEMENTS", 0)
    monkeypatch.setattr(generators, "SPARSE_PRODUCT_COST", 0)
    np.testing.assert_allclose(assert_reduction_encloses(query, points), expected, rtol=0.02)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (reduction, "MAX_NEURON_COUNT", 6),
        (reduction, "MAX_RESIDUAL_COUNT", 6),
        (generators, "MAX_ELEMENTS", 6),
    ],
)
def test_memory_limits_only_loosen_the_bounds(module, limit, value, monkeypatch):
    _, query, points = make_spatial_query("residual")
    unlimited = assert_reduction_encloses(query, points)
    monkeypatch.setattr(module, limit, value)
    assert assert_reduction_encloses(query, points).sum() < unlimited.sum()


def test_splitting_tightens_neurons_beyond_slope_optimization():
    query, points, _ = make_chain_query("relu", (30, 12, 12, 12, 1), radius=0.3)
    minima = [assert_reduction_encloses(query, points, x).sum() for x in (None, Effort(10), Effort(10, 6))]
    assert minima == sorted(set(minima))


@pytest.mark.parametrize("seed", range(12))
def test_bound_on_a_split_subdomain_lies_below_its_points(seed):
    """Each point's subdomain confines half of the neurons to within 0.1 of their values at that point."""
    _, query, points, _ = make_dag_query(seed, row_count=1)
    network, _ = reduce_network(query)
    unsplit, arguments = network.build_root(np.ones((1, len(points)))), get_arguments(query, network, points)
    radii = np.random.default_rng(seed).choice([0.1, np.inf], arguments.shape)
    split = unsplit._replace(
        lower=np.maximum(unsplit.lower, arguments - radii), upper=np.minimum(unsplit.upper, arguments + radii)
    )
    before, after = (
        network.compute_sound_bound(maximize_bound(network, subdomains, None, 8, BUDGET).subdomains)
        for subdomains in (unsplit, split)
    )
    assert (after <= evaluate_points(query, points).lower[:, 0]).all()
    assert after.mean() > before.mean(), "splitting gained nothing"


@pytest.mark.parametrize("seed", range(4))
def test_cut_raises_the_bound_but_not_above_the_minimum(seed):
    query, _, _ = make_chain_query("relu", (60, 10, 10, 1), row_count=1, seed=seed, radius=0.1)
    minimum = find_minimum(query, seed)
    network, _ = reduce_network(set_constants(query, -minimum))
    result = maximize_bound(network, network.build_root(np.ones((1, 1))), None, 30, BUDGET)
    cut = run_to_completion(derive_cut(network, result, BUDGET))
    bound = cut.compute_sound_bound(network)
    assert 0.6 * result.estimate[0] < bound <= 0
    assert bound == pytest.approx(cut.estimate, abs=1e-3)


def test_cut_on_a_split_subdomain_lies_below_its_points(monkeypatch):
    """Each subdomain fixes every neuron's sign but three, and the ascent never stops early."""
    monkeypatch.setattr(cuts, "TRIAL_STEP_COUNT", None)
    monkeypatch.setattr(cuts, "FLOAT32_MARGIN", np.inf)
    query, points, _ = make_chain_query("relu", (4, 8, 8, 1), row_count=1, radius=0.5)
    network, _ = reduce_network(query)
    root, signs = network.build_root(np.ones((1, 1))), np.sign(get_arguments(query, network, points))
    signs[:: len(signs) // 3] = 0
    values, gaps = evaluate_points(query, points).lower[:, 0], []
    for pattern in np.unique(signs, axis=1).T[:12, :, None]:
        split = root._replace(lower=root.lower * (pattern <= 0), upper=root.upper * (pattern >= 0))
        cut = run_to_completion(derive_cut(network, maximize_bound(network, split, None, 20, BUDGET), BUDGET))
        gaps.append(values[(signs == pattern).all(0)].min() - cut.compute_sound_bound(network))
    assert 0 <= min(gaps) < 0.3


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "tanh"])
def test_tightening_under_a_clause_keeps_every_violation(activation):
    query, points, _ = make_chain_query(activation, (6, 10, 10, 1), row_count=1, radius=0.5)
    points = np.vstack([points, np.sign(points) / 2])
    values = evaluate_points(query, points).lower[:, 0]
    threshold = np.sort(values)[20]
    network, _ = reduce_network(set_constants(query, -threshold))
    bounds, width = (
        Interval(network.lower.copy(), network.upper.copy()),
        (network.upper - network.lower).sum(),
    )
    search = ClauseSearch(network, bounds, lambda variables: None, BUDGET)
    assert not run_to_completion(search.tighten_root(np.inf))
    arguments = get_arguments(query, network, points[values <= threshold])
    assert ((search.root.lower <= arguments) & (arguments <= search.root.upper)).all()
    assert (search.root.upper - search.root.lower).sum() < 0.95 * width


@pytest.mark.parametrize("name", ["strided", "residual", "max_pool"])
def test_neuron_splitting_proves_only_a_positive_margin_on_images(name):
    _, query, _ = make_spatial_query(name, row_count=1)
    minimum, root = find_minimum(query, seed=0), query.domain.root_box
    deficit = minimum - bound_boxes(query, root).lower[0, 0]
    for margin, limit in ((deficit / 4, 2e10), (-1e-6, 1e9)):
        assert prove_by_neuron_splitting(set_constants(query, margin - minimum), root, limit) == (margin > 0)


def test_overflow_proves_nothing():
    query, _, _ = make_chain_query("relu", (30, 8, 8, 1), row_count=1, radius=1e300)
    assert not prove_by_neuron_splitting(set_constants(query, 1e305), query.domain.root_box, 3e9)
