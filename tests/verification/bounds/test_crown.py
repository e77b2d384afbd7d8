"""Bounds on random chains enclose their values and derivatives at random points."""

from unittest.mock import patch

import numpy as np
import pytest

from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification import budget
from nnspec.verification.bounds.jacobian import bound_derivatives
from tests.verification.helpers import (
    assert_bounds_enclose,
    bound_boxes,
    evaluate_points,
    make_chain_query,
    set_constants,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(3, 2), (2, 8, 3), (4, 30, 30, 30, 2)])
def test_hyperplanes_lie_below_the_network(activation, sizes):
    query, points, boxes = make_chain_query(activation, sizes)
    bounds = bound_boxes(query, boxes)
    assert_bounds_enclose(query, points, bounds)
    inner = boxes._replace(lower=(boxes.lower + points) / 2)
    parent_bounds = [layer[:2] for layer in bounds.layers[:-1]]
    assert_bounds_enclose(query, points, bound_boxes(query, inner, parent_bounds, sparse=True))


@pytest.mark.parametrize("activation", ["relu", "elu"])
def test_compiled_bounds_match_numpy_bounds(activation, monkeypatch):
    query, points, boxes = make_chain_query(activation, (3, 6, 6, 2))
    expected = bound_boxes(query, boxes)
    monkeypatch.setattr(budget, "COMPILE_THRESHOLD", 0)
    parent_bounds = [(layer.lower - 1, layer.upper + 1) for layer in expected.layers[:-1]]
    with patch.object(budget, "compile_kernel", wraps=budget.compile_kernel) as compile_kernel:
        actual = bound_boxes(query, boxes, parent_bounds)
    assert compile_kernel.called
    assert_bounds_enclose(query, points, actual)
    assert np.median(abs(actual.lower - expected.lower)) < 1e-12


def test_bounds_fall_back_to_numpy_without_a_jax_cpu_device(monkeypatch):
    query, points, boxes = make_chain_query("relu", (3, 6, 6, 2))
    parent_bounds = [layer[:2] for layer in bound_boxes(query, boxes).layers[:-1]]
    monkeypatch.setattr(budget, "COMPILE_THRESHOLD", 0)
    with patch("jax.local_devices", side_effect=RuntimeError("Unknown backend cpu")) as local_devices:
        assert_bounds_enclose(query, points, bound_boxes(query, boxes, parent_bounds))
    assert local_devices.called


@pytest.mark.parametrize("seed", range(5))
def test_domain_clipping_keeps_every_violation(seed):
    query, points, boxes = make_chain_query("relu", (3, 10, 10, 3), seed=seed)
    remaining_volume = 0
    for index, point in enumerate(points[:40]):
        box, tight_query = (
            boxes.take([index]),
            set_constants(query, -evaluate_points(query, point[None]).lower[0]),
        )
        clipped = query.violation.clip_boxes(bound_boxes(tight_query, box), box)
        assert ((clipped.lower <= point) & (point <= clipped.upper)).all()
        remaining_volume += np.prod(clipped.widths / box.widths)
    assert remaining_volume < 39, "clipping removed almost nothing"


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(2, 2), (2, 8, 3), (3, 12, 12, 12, 2)])
def test_derivative_bounds_lie_below_finite_differences(activation, sizes):
    query, points, boxes = make_chain_query(activation, sizes)
    network, objectives = query.network, query.specification.logits
    minima = bound_derivatives(network, 1, bound_boxes(query, boxes), objectives)
    before, after = points.copy(), points.copy()
    before[:, 1], after[:, 1] = boxes.lower[:, 1], (points[:, 1] + boxes.upper[:, 1]) / 2
    differences = (network.evaluate_points(after)[-1] - network.evaluate_points(before)[-1]) @ objectives.T
    assert not (minima * (after - before)[:, 1:2] > differences + 1e-12).any()
    assert np.isfinite(minima).mean() > 0.5
