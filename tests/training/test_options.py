import jax.numpy as jnp
import numpy as np
import pytest

import nnspec
from tests.training.specs import assert_same_weights, make_ring_data, make_ring_spec

CONSTANT_SPEC = {"inputs": {"x": "number"}, "outputs": {"y": "number"}}
CONSTANT_ROWS = {"x": [0.0, 1.0] * 20, "y": [100.0, 100.0, 200.0, 200.0] * 10}


def test_custom_loss_sees_raw_units():
    def compute_asymmetric_loss(outputs, targets):
        errors = outputs["y"] - targets["y"]
        return jnp.where(errors < 0, 4, 1) * errors**2 + (outputs["y"] - 180) ** 2

    model = nnspec.train(CONSTANT_SPEC, CONSTANT_ROWS, loss=compute_asymmetric_loss)
    assert model.predict({"x": [0, 1]})["y"].to_list() == pytest.approx([180, 180], abs=0.1)
    assert model.record.config.custom_loss.endswith("compute_asymmetric_loss")


def test_custom_cross_entropy_matches_the_built_in_loss():
    def compute_cross_entropy(outputs, targets):
        return -jnp.log(jnp.where(targets["inside"] == 1, outputs["inside"], 1 - outputs["inside"]))

    spec, rows = make_ring_spec(epochs=2), make_ring_data()
    assert_same_weights(nnspec.train(spec, rows, loss=compute_cross_entropy), nnspec.train(spec, rows), 1e-3)


def test_loss_that_averages_the_rows_is_rejected():
    with pytest.raises(nnspec.NnspecError, match="one value for each row"):
        nnspec.train(CONSTANT_SPEC, CONSTANT_ROWS, loss=lambda outputs, targets: outputs["y"].mean())


def test_loss_that_is_a_name_or_takes_arrays_gets_a_hint():
    with pytest.raises(nnspec.NnspecError, match="must be a function"):
        nnspec.train(CONSTANT_SPEC, CONSTANT_ROWS, loss="mae")
    with pytest.raises(TypeError, match=r"dicts of JAX arrays, with the keys \['y'\]"):
        nnspec.train(CONSTANT_SPEC, CONSTANT_ROWS, loss=lambda outputs, targets: outputs - targets)


def test_callbacks_see_every_epoch_and_do_not_change_the_training():
    spec, rows, results = make_ring_spec(epochs=7), make_ring_data(), []
    model = nnspec.train(spec, rows, callbacks=[results.append])
    assert_same_weights(model, nnspec.train(spec, rows))
    history = model.record.history
    assert [result.epoch for result in results] == history.epochs == [1, 2, 3, 4, 5, 6, 7]
    assert [result.loss for result in results] == pytest.approx(history.loss)
    assert [result.validation_loss for result in results] == pytest.approx(history.validation_loss)
    assert_same_weights(results[model.record.best_epoch - 1].model, model)
    assert not np.array_equal(*(result.model.params["hidden.0.weights"] for result in results[:2]))


def test_callback_stops_the_training():
    model = nnspec.train(
        make_ring_spec(epochs=7), make_ring_data(), callbacks=[lambda result: result.epoch == 3]
    )
    assert model.record.epochs == 3
