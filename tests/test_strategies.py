import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import nnspec
from nnspec import strategies
from tests.claims.nets import SHOP, XNOR


@settings(max_examples=30)
@given(st.booleans().flatmap(lambda written: st.tuples(st.just(written), strategies.specs(written=written))))
def test_generated_specs_are_valid(example):
    written, spec = example
    assert nnspec.load_spec(spec).needs_training != written


@settings(max_examples=30)
@given(strategies.inputs(SHOP))
def test_generated_inputs_are_in_the_domain(row):
    assert row["size"] in range(11)
    assert row["colour"] in ("red", "green", "blue")
    assert len(row["v"]) == 2
    assert max(map(abs, row["v"])) <= 1


@settings(max_examples=20)
@given(strategies.weights(XNOR | {"hidden": [XNOR["hidden"][0] | {"frozen": True}]}, -1, 1))
def test_generated_weights_are_in_range_and_frozen_layers_are_unchanged(params):
    assert params["hidden.0.bias"].tolist() == [-30, 10]
    assert params["outputs.y.weights"].shape == (2, 1)
    assert np.abs(params["outputs.y.weights"]).max() <= 1


@settings(max_examples=30)
@given(strategies.separable(least_margin=0.1))
def test_separable_data_satisfies_the_perceptron_update_bound(data):
    rows = data.y[:, None] * np.column_stack([data.x, np.ones(len(data.x))])
    weights, update_count = np.zeros(rows.shape[1]), 0
    while (rows @ weights).min() <= 0:
        weights, update_count = weights + rows[(rows @ weights).argmin()], update_count + 1
        assert update_count <= (data.radius / data.margin) ** 2
    assert data.margin >= 0.1
    assert set(data.y) == {-1, 1}
