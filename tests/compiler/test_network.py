import jax
import numpy as np
import optax
import pytest
from sklearn import metrics

import nnspec
from nnspec import NnspecError

X = np.array([[-2.0, 0.5, 1.0], [0.25, 3.0, -1.0]])
SIGMOID, SOFTMAX = 1 / (1 + np.exp(-X)), np.exp(X) / np.exp(X).sum(axis=1, keepdims=True)
IDENTITY, FIRST = np.eye(3).tolist(), [[1, 0, 0]]
ABC = {"type": "category", "classes": ["a", "b", "c"], "weights": IDENTITY}


def compile_identity(output):
    network = nnspec.compile({"inputs": {"x": {"type": "vector", "size": 3}}, "outputs": {"y": output}})
    return network, network.init_numpy_params(0)


@pytest.mark.parametrize(
    ("output", "targets", "expected"),
    [
        ({"type": "number", "weights": FIRST}, [0, 0], (4 + 0.0625) / 2),
        ({"type": "number", "weights": FIRST, "loss": "mae"}, [0, 0], 2.25 / 2),
        ({"type": "number", "weights": FIRST, "loss": "huber"}, [0, 0], (1.5 + 0.0625 / 2) / 2),
        ({"type": "binary", "weights": FIRST}, [1, 0], metrics.log_loss([1, 0], SIGMOID[:, 0])),
        ({"type": "binary", "weights": [[500, 0, 0]]}, [1, 1], 1000 / 2),
        ({"type": "binary", "weights": FIRST, "activation": "sign"}, [1, -1], 2 + 0.25),
        (ABC, [2, 0], -np.log(SOFTMAX[[0, 1], [2, 0]]).mean()),
        (
            ABC | {"activation": "sigmoid"},
            [2, 0],
            -np.log(np.where(np.eye(3)[[2, 0]], SIGMOID, 1 - SIGMOID)).sum() / 2,
        ),
    ],
)
def test_each_loss_matches_its_formula(output, targets, expected):
    network, params = compile_identity(output)
    assert jax.jit(network.loss)(params, {"x": X}, {"y": np.array(targets)}) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("x_shape", [(2,), (2, 1)])
@pytest.mark.parametrize("y_shape", [(2,), (2, 1)])
def test_a_column_and_a_list_do_not_broadcast(x_shape, y_shape):
    network = nnspec.compile(
        {"inputs": {"x": "number"}, "outputs": {"y": {"type": "number", "weights": [[1]]}}}
    )
    values = np.array([0.0, 1.0])
    assert (
        network.loss(
            network.init_numpy_params(0), {"x": values.reshape(x_shape)}, {"y": values.reshape(y_shape)}
        )
        == 0
    )


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        ({}, {"y": [0, 0]}, "inputs lack"),
        ({"x": X}, {}, "targets lack"),
        ({"x": ["red"]}, {"y": [0]}, "should hold numbers"),
        ({"x": X[:, :2]}, {"y": [0, 0]}, r"\[\.\.\., 3\], got \[2, 2\]"),
        ({"x": X}, {"y": [0, 0, 0]}, r"shape \[2\], got \[3\]"),
    ],
)
def test_invalid_arguments_are_rejected(inputs, targets, message):
    network, params = compile_identity({"type": "number"})
    with pytest.raises(NnspecError, match=message):
        network.loss(params, inputs, targets)


def test_a_custom_training_loop_learns_from_a_table():
    rows = {"size": [1.0, 2.0, 8.0, 9.0] * 2, "colour": ["red"] * 4 + ["blue"] * 4}
    rows["ripe"] = ["no", "no", "yes", "yes", "yes", "yes", "no", "no"]
    spec = {
        "inputs": {"size": "number", "colour": "category"},
        "hidden": [16, {"type": "dropout", "rate": 0.05}],
        "outputs": {"ripe": "binary"},
    }
    network, optimizer = nnspec.compile(spec, rows), optax.lion(0.01)
    inputs, targets = network.encode(rows)

    def step(state, key):
        params, opt_state = state
        updates, opt_state = optimizer.update(
            jax.grad(network.loss)(params, inputs, targets, key), opt_state, params
        )
        return (optax.apply_updates(params, updates), opt_state), None

    params = jax.jit(network.init)(jax.random.key(0))
    (params, _), _ = jax.lax.scan(
        step, (params, optimizer.init(params)), jax.random.split(jax.random.key(1), 200)
    )
    assert (jax.jit(network.apply)(params, inputs)["ripe"] > 0.5).tolist() == [
        label == "yes" for label in rows["ripe"]
    ]


def test_each_weight_stays_with_its_input_through_jit_and_a_file(tmp_path):
    inputs = {
        "sugars": "number",
        "shelf": {"type": "category", "classes": ["top", "low"]},
        "fiber": "number",
        "protein": "number",
    }
    outputs = {
        "z": {"type": "number", "weights": [1, 10, 20, 100, 1000]},
        "a": {"type": "number", "weights": [0, 0, 0, 0, 1]},
    }
    spec = {"inputs": inputs, "outputs": outputs}
    network = nnspec.compile(spec)
    applied = jax.jit(network.apply)(
        network.init_numpy_params(0), {"fiber": 2.0, "protein": 3.0, "shelf": 1, "sugars": 1.0}
    )
    assert applied == {"z": 3221, "a": 3}
    nnspec.train(spec).save(tmp_path / "m.safetensors")
    predicted = nnspec.load_model(tmp_path / "m.safetensors").predict(
        {"fiber": 2, "protein": 3, "shelf": "low", "sugars": 1}
    )
    assert predicted.rows(named=True) == [{"z": 3221, "a": 3}]


def test_every_product_is_in_full_float32():
    network = nnspec.compile(
        {"inputs": {"x": "number"}, "hidden": [2, "batch_norm"], "outputs": {"y": "number"}}
    )
    program = jax.jit(network.apply).lower(network.init_numpy_params(0), {"x": np.zeros(3)}).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) == 2
    assert all("HIGHEST" in product for product in products)
