"""An ensemble with checkpoints, vectorized runs and certified training."""

import numpy as np

import nnspec
from nnspec.training.train import train_runs
from tests.training import test_certified
from tests.training.specs import assert_same_weights, make_ring_data, make_ring_spec
from tests.training.test_checkpoints import train_until_interrupted

# Without a declared optimizer or weight decay, the decay adapts to a loss that the checkpoint must hold.
SPEC = make_ring_spec([32, 32]) | {"training": {"ensemble_size": 2, "epochs": 150}}


def test_resumed_run_equals_an_uninterrupted_run(tmp_path, caplog):
    caplog.set_level("INFO", "nnspec")
    checkpoint = train_until_interrupted(SPEC, make_ring_data(), tmp_path / "checkpoint")
    resumed = nnspec.train(SPEC, make_ring_data(), checkpoint=checkpoint, resume=True)
    uninterrupted = nnspec.train(SPEC, make_ring_data())
    assert "resuming after epoch 128" in caplog.text
    assert resumed.record.config.reference_loss is not None
    assert_same_weights(resumed, uninterrupted)
    assert resumed.record == uninterrupted.record


def test_vectorized_runs_match_single_runs():
    spec = nnspec.load_spec(SPEC, {"training.epochs": 3})
    for seed, model in enumerate(train_runs(spec, 2, make_ring_data())):
        expected = nnspec.train(nnspec.load_spec(spec, {"training.seed": seed}), make_ring_data())
        assert_same_weights(model, expected, tolerance=1e-4)


def test_certified_training_proves_robustness():
    spec = test_certified.build_spec({"type": "binary"}, enforce=True)
    spec |= {"hidden": [8, 8], "training": {"epochs": 60, "ensemble_size": 2}}
    rows = test_certified.generate_rows(400, seed=0)
    model = nnspec.train(spec, rows)
    assert model.network.architecture.is_ensemble
    assert nnspec.check(model)[0].verdict == "proved"
    assert np.mean(model.predict(rows)["y"].to_numpy() == rows["y"]) > 0.9
