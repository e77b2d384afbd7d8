import jax
import numpy as np
import pytest

import nnspec
from nnspec.data.encoding import InputBatch
from nnspec.training.certified import _bound_class_logits, build_robust_objectives
from nnspec.training.optimizers import build_optimizer
from nnspec.training.reparameterization import center_layer_inputs, reparameterize_weights


def generate_rows(row_count, seed, class_count=2):
    """`fragile` determines the class within a tiny range, and `sturdy` does so with noise."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(class_count, size=row_count)
    return {
        "fragile": 0.1 * classes + rng.uniform(0, 0.05, row_count),
        "sturdy": 10 * classes + rng.normal(0, 2, row_count),
        "y": classes,
    }


def build_spec(output, enforce, **claim):
    rows = generate_rows(100, 1, len(output.get("classes", [0, 1])))
    test_rows = [dict(zip(rows, map(float, row), strict=True)) for row in zip(*rows.values(), strict=True)]
    robust = {"output": "y", "radius": {"fragile": 0.2, "sturdy": 0.1}}
    return {
        "inputs": {"fragile": "number", "sturdy": "number"},
        "hidden": [16],
        "outputs": {"y": output},
        "data": {"test": {"rows": test_rows}},
        "training": {"epochs": 60},
        "claims": {"stable": {"robust": robust, "share": 0.9, "enforce": enforce, **claim}},
    }


@pytest.mark.parametrize(
    ("output", "claim"),
    [
        ({"type": "binary"}, {}),
        ({"type": "category", "classes": [0, 1, 2]}, {}),
        ({"type": "number"}, {"within": 0.05}),
    ],
)
def test_enforcing_turns_a_refuted_claim_into_a_proved_one(output, claim):
    rows = generate_rows(400, 0, len(output.get("classes", [0, 1])))
    free, enforced = (nnspec.train(build_spec(output, enforce, **claim), rows) for enforce in (False, True))
    assert [nnspec.check(model)[0].verdict for model in (free, enforced)] == ["refuted", "proved"]
    predictions = enforced.predict(rows)["y"].to_numpy().astype(float)
    assert np.mean(predictions.round() == rows["y"]) > 0.9


def test_worst_logits_bound_the_margins_of_sampled_neighbours():
    spec = build_spec({"type": "category", "classes": [0, 1, 2]}, True)
    network, rng = nnspec.compile(spec, generate_rows(50, 0, 3)), np.random.default_rng(0)
    inference = network.to_inference(network.init(jax.random.key(0)))
    (objective,) = build_robust_objectives(network.spec, network.fitted)
    centers, classes = np.float32([[0.1, 5], [0.15, 12]]), np.array([0, 2])
    batch = InputBatch(jax.numpy.asarray(centers), np.zeros((2, 0), np.int32), {})
    bounds = objective.propagate_boxes(inference, batch, np.float32(0.25))
    worst = np.asarray(_bound_class_logits(inference, inference.heads["y"], bounds, classes))
    neighbours = np.float32(centers + rng.uniform(-1, 1, (500, 2, 2)) * [0.05, 0.025])
    logits = np.asarray(inference.compute_logits(batch._replace(numbers=neighbours))["y"])
    margins = logits[:, [0, 1], classes, None] - logits
    lower_bounds = worst[[0, 1], classes, None] - worst
    assert (margins >= lower_bounds - 1e-5).all()
    lower, upper = map(np.asarray, bounds["logits"])
    assert (lower_bounds > lower[[0, 1], classes, None] - upper).all()


def test_reparameterized_steps_grow_with_the_weight():
    optimizer = reparameterize_weights(build_optimizer("adam", 0.01, None))
    params = {"layer.weights": jax.numpy.array([0.0, 0.01, 1.0]), "layer.bias": jax.numpy.zeros(1)}
    updates, _ = optimizer.update(jax.tree.map(jax.numpy.ones_like, params), optimizer.init(params), params)
    assert np.asarray(updates["layer.weights"]) == pytest.approx([-0.0002, -0.0019, -0.0199], abs=1e-5)
    assert np.asarray(updates["layer.bias"]) == pytest.approx([-0.01], rel=1e-3)


def test_centered_step_moves_the_mean_of_each_unit_only_by_its_bias_step():
    rng, means = np.random.default_rng(0), np.float32([3, -5, 7])
    params = {"layer.weights": np.zeros((3, 2), np.float32), "layer.bias": np.zeros(2, np.float32)}
    gradients = {"layer.weights": np.float32(rng.normal(size=(3, 2))), "layer.bias": np.float32([1, -1])}
    optimizer = center_layer_inputs(build_optimizer("adam", 0.01, None), {tuple(params): means})
    updates, _ = optimizer.update(gradients, optimizer.init(params), params)
    mean_changes = means @ updates["layer.weights"] + updates["layer.bias"]
    assert np.asarray(mean_changes) == pytest.approx([-0.01, 0.01], rel=1e-3)
