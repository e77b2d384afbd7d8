"""L3 and L4: a linear unit with default training on the 80 Cereals table, and a comparison with Keras."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given

import nnspec
from nnspec.compiler.raw_weights import compute_raw_layers
from tests.textbook.helpers import apply_spec, dyadic_arrays, fast_settings, make_spec


@pytest.fixture
def cereals(shared_data):
    return pl.read_csv(shared_data / "cereal" / "cereal.csv", infer_schema_length=None)


def assert_matches_least_squares(table, input_names, expected):
    """Assert that least squares gives the `expected` weights and bias, and that training agrees to 0.5%."""
    design_matrix = np.column_stack([table[input_names].to_numpy(), np.ones(len(table))])
    np.testing.assert_allclose(np.linalg.lstsq(design_matrix, table["calories"])[0], expected, rtol=3e-4)
    spec = {"inputs": dict.fromkeys(input_names, "number"), "outputs": {"calories": "number"}}
    model = nnspec.train(spec, table)
    (layer,) = compute_raw_layers(model.network, model.inference)
    np.testing.assert_allclose(np.append(layer.weights, layer.bias), expected, rtol=0.005)


def test_l3_training_on_one_input_matches_least_squares(cereals):
    assert len(cereals) == 77
    assert_matches_least_squares(cereals, ["sugars"], [2.465, 89.82])
    assert_matches_least_squares(cereals.filter(pl.col("sugars") != -1), ["sugars"], [2.536, 89.16])


def test_l4_training_on_three_inputs_matches_least_squares(cereals):
    assert_matches_least_squares(cereals, ["sugars", "fiber", "protein"], [2.844, -3.470, 7.920, 74.50])


@pytest.fixture(scope="module")
def keras_model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        keras = pytest.importorskip("keras", reason="Keras is installed by the `peers` extra")
    return keras.Sequential([keras.Input([3]), keras.layers.Dense(units=1)])


@fast_settings
@given(params=dyadic_arrays(4, max_magnitude=100), x=dyadic_arrays(8, 3, max_magnitude=15))
def test_l4_linear_unit_matches_keras_dense_layer(keras_model, params, x):
    weights, bias = params[:3], params[3:]
    keras_model.set_weights([weights[:, None], bias])
    actual = apply_spec(make_spec(3, {"type": "number", "weights": weights, "bias": bias}), x)
    np.testing.assert_allclose(actual, keras_model(x)[:, 0], rtol=1e-5)
