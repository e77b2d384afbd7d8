"""The training defaults that only an ensemble has: its decays, and the tolerance of early stopping."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import bernoulli

from nnspec.data.defaults import REFERENCE_LOG_LOSS, resolve_training_config
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.splits import DataSources
from nnspec.spec.loading import load_spec
from nnspec.training.adaptive_decay import adapt_decay, compute_entropy, update_overconfidence
from nnspec.training.batches import Batch
from nnspec.training.optimizers import apply_group_lasso
from nnspec.training.options import TrainingOptions
from nnspec.training.run import TrainingRun
from nnspec.training.train import train_from_sources

rng = np.random.default_rng(0)
NOISE = {"x": rng.normal(size=(200, 8)), "y": rng.integers(0, 2, 200)}
SPEC = {
    "inputs": {"x": {"type": "vector", "size": 8}},
    "hidden": [32],
    "outputs": {"y": "binary"},
    "training": {"ensemble_size": 2, "epochs": 40},
}


def train_on_noise(**overrides):
    sources = DataSources(load_spec(SPEC), NOISE)
    return train_from_sources(sources, options=TrainingOptions(config_overrides=overrides))


def test_decay_grows_with_the_validation_loss_over_the_reference():
    adaptive = train_on_noise(early_stopping=False)
    weak = train_on_noise(early_stopping=False, reference_loss=100.0)
    adaptive_norm, weak_norm = (
        np.linalg.norm(model.params["hidden.0.weights"]) for model in (adaptive, weak)
    )
    assert adaptive_norm < weak_norm / 2


def build_dynamic_config(spec, rows):
    spec = load_spec(spec)
    return TrainingRun(spec, DataSources(spec, rows).load_splits(0), 0).dynamic


@pytest.mark.parametrize(("logit", "is_overconfident"), [(3.0, True), (0.5, False)])
def test_decay_grows_under_overconfidence_and_shrinks_otherwise(logit, is_overconfident):
    """Three of the four targets are positive, so the calibrated logit is log(3)."""
    dynamic = build_dynamic_config(SPEC, NOISE)
    batch = Batch(None, {"y": np.array([1, 1, 1, 0])}, np.ones(4, bool))
    entropy = compute_entropy(dynamic, {"y": np.full((4, 1), logit, np.float32)}, batch)
    distribution = bernoulli(expit(logit))
    assert entropy == pytest.approx(4 * distribution.entropy(), rel=1e-4)
    loss = -distribution.logpmf(batch.targets["y"]).sum()
    overconfidence = update_overconfidence(dynamic, 0.0, loss, entropy)
    adapted, neutral = (adapt_decay(dynamic, loss, value).weight_decay for value in (overconfidence, 0.0))
    assert adapted > neutral if is_overconfident else adapted < neutral


def test_the_halves_of_an_ensemble_prefer_a_value_and_its_bins():
    spec = SPEC | {"inputs": {"x": {"type": "number", "bins": 2}}}
    dynamic = build_dynamic_config(spec, NOISE | {"x": NOISE["x"][:, 0]})
    strengths = dynamic.group_lasso_strengths["hidden.0.weights"][:3]
    shrunk = apply_group_lasso(np.ones((3, 64)), strengths)
    assert (shrunk[:, :32] > shrunk[:, 32:]).all(axis=1).tolist() == [True, False, False]
    assert (shrunk[1:, :32] < shrunk[1:, 32:]).all()


def test_the_latest_epoch_within_the_tolerance_of_the_lowest_loss_is_kept():
    record = train_on_noise(reference_loss=100.0, validation_tolerance=0.02).record
    losses = np.array(record.history.validation_loss)
    (tolerated_indices,) = np.nonzero(losses < 1.02 * losses.min())
    assert record.best_epoch == tolerated_indices[-1] + 1
    assert losses.argmin() + 1 < record.best_epoch < record.epochs


def test_a_training_loss_that_an_output_does_not_use_does_not_adapt_the_decay():
    def get_reference_loss(outputs):
        training = SPEC["training"] | {"loss": "binary_cross_entropy"}
        spec = load_spec(SPEC | {"outputs": outputs, "training": training})
        rows = DataSources(spec, NOISE | {"z": NOISE["x"][:, 0]}).load_splits(0).train
        return resolve_training_config(spec, fit_preprocessing(spec, rows), len(rows), 20).reference_loss

    assert get_reference_loss({"y": "binary"}) == REFERENCE_LOG_LOSS
    assert get_reference_loss({"y": "binary", "z": "number"}) is None
