"""Convolutional networks on two devices that share one CPU."""

import jax
import pytest

import nnspec
from nnspec.training import devices
from tests.compiler import convolutional
from tests.training.specs import assert_same_weights
from tests.training.test_checkpoints import train_until_interrupted

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="only a single CPU device is split"
)

CONVOLUTION = {"type": "conv2d", "filters": 16}
HIDDEN = [CONVOLUTION, "batch_norm", CONVOLUTION, "max_pool"]
TRAINING = {"optimizer": "sgd", "learning_rate": 0.01, "epochs": 2, "batch_size": 16}


def force_sharding(monkeypatch):
    monkeypatch.setattr(devices, "MIN_SHARDED_STEP_COST", 0)
    monkeypatch.setattr(devices, "MIN_SHARDED_COST_PER_PARAMETER", 0)


def test_two_devices_match_one_and_leave_the_default_devices_unchanged(monkeypatch):
    spec = convolutional.build_spec(HIDDEN, training=TRAINING)
    rows = convolutional.generate_rows(60)
    expected = nnspec.train(spec, rows)
    force_sharding(monkeypatch)
    actual = nnspec.train(spec, rows)
    assert (expected.record.device, actual.record.device) == ("CPU", "2 CPU devices")
    assert_same_weights(actual, expected, 1e-4)
    assert jax.device_count() == 1


@pytest.mark.parametrize(
    ("step_cost", "parameter_count", "expected_count"),
    [(4e8, 200_000, 2), (4e8, 2_000_000, 1), (1e6, 100, 1)],
)
def test_only_steps_that_outweigh_their_gradients_are_split(step_cost, parameter_count, expected_count):
    assert len(devices.split_cpu(jax.devices(), step_cost, parameter_count)) == expected_count


def test_a_resumed_run_on_two_devices_equals_an_uninterrupted_run(monkeypatch, tmp_path):
    spec, rows = (
        convolutional.build_spec(HIDDEN, training=TRAINING | {"epochs": 4}),
        convolutional.generate_rows(60),
    )
    force_sharding(monkeypatch)
    checkpoint = train_until_interrupted(spec, rows, tmp_path / "checkpoint")
    assert_same_weights(
        nnspec.train(spec, rows, checkpoint=checkpoint, resume=True), nnspec.train(spec, rows)
    )
