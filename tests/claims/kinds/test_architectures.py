"""Each kind of claim gets a sound verdict or a clear error on networks that are not dense chains."""

import numpy as np
import pytest

import nnspec
from nnspec.errors import NnspecError
from nnspec.pipeline.bound import bound

SIZE = 16
CONV = {"type": "conv2d", "filters": 2, "kernel_size": 2}
SOFTMAX = {"type": "graph", "input_width": 3, "nodes": [{"op": "softmax", "inputs": [0]}]}
PRODUCT_NODES = [
    {"op": "activation", "activation": "tanh", "inputs": [0]},
    {"op": "multiply", "inputs": [0, 1]},
]
ARCHITECTURES = {
    "convolution": [CONV, "max_pool", {"type": "residual", "layers": [CONV]}, "avg_pool", 3],
    "layer_norm": [4, "layer_norm", {"type": "residual", "layers": [4]}, 3],
    "graph": [3, {"type": "graph", "input_width": 3, "nodes": PRODUCT_NODES}, 3],
    "softmax": [3, SOFTMAX, 3],
    "constraint": [3],
}
ENFORCED = {"always": "y <= 0.5", "where": "age >= 50", "enforce": True}


def generate_rows(count, seed):
    rng = np.random.default_rng(seed)
    return {
        "age": rng.uniform(0, 100, count),
        "pixels": rng.random((count, SIZE)),
        "y": rng.normal(size=count),
    }


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request):
    pixels = {"type": "vector", "shape": [4, 4, 1], "range": [0, 1]}
    columns = generate_rows(3, 1)
    spec = {
        "name": request.param,
        "inputs": {"age": {"type": "number", "range": [0, 100], "bins": 0}, "pixels": pixels},
        "hidden": ARCHITECTURES[request.param],
        "outputs": {"y": "number"},
        "data": {"test": {"rows": [{name: values[i] for name, values in columns.items()} for i in range(3)]}},
        "claims": {"capped": ENFORCED} if request.param == "constraint" else {},
    }
    network, rng = nnspec.compile(spec, generate_rows(40, 0)), np.random.default_rng(3)
    params = {
        name: rng.uniform(-0.3, 0.6, array.shape) for name, array in network.init_numpy_params(0).items()
    }
    return nnspec.Model(network.spec, network.fitted, params)


def check_claim(model, **claim):
    claims = {name: value.model_dump(exclude_unset=True) for name, value in model.spec.claims.items()}
    return nnspec.check(model, overrides={"claims": claims | {"it": claim}}, effort=0.02)["it"]


def assert_holds(model, result):
    if model.spec.name == "softmax":
        assert (result.verdict, "Softmax has no relaxation" in result.summary) == ("tested", True)
    else:
        assert result.verdict == "proved", result.summary


def test_always(model):
    values = model.predict(generate_rows(200, 2))["y"]
    assert_holds(model, check_claim(model, always="abs(y) < 1e6"))
    result = check_claim(model, always=f"y < {values.max()}")
    assert model.predict(result.counterexample)["y"][0] >= values.max()


def test_hidden_unit(model):
    unit = f"hidden[{len(model.spec.hidden) - 1}]"
    assert_holds(model, check_claim(model, always=f"all({unit} < 1e6)"))
    assert check_claim(model, always=f"all({unit} < 0.001)").verdict == "refuted"


def test_relational(model):
    result = check_claim(model, ignores={"output": "y", "input": "pixels[5]"})
    before, after = model.predict(result.counterexample)["y"]
    assert before != after
    assert_holds(model, check_claim(model, increasing={"output": "y", "input": "pixels[5]"}, within=1e6))


def test_robust(model):
    assert_holds(model, check_claim(model, robust={"output": "y", "radius": {"pixels": 1e-5}}, within=0.1))
    result = check_claim(model, robust={"output": "y", "radius": {"pixels": 0.5}}, within=1e-4)
    assert abs(np.diff(model.predict(result.counterexample)["y"])[0]) > 1e-4


def test_table(model):
    row = {"age": 30, "pixels": [0.5] * SIZE}
    value = model.predict(row)["y"][0]
    verdicts = [
        check_claim(model, table=[row | {"y": value + shift}], within=0.01).verdict for shift in (0, 1)
    ]
    assert verdicts == ["proved", "refuted"]


def test_equivalent(model, tmp_path):
    model.with_params(model.params | {"outputs.y.bias": model.params["outputs.y.bias"] + 0.1}).save(
        tmp_path / "b"
    )
    reference = {"model": str(tmp_path / "b"), "output": "y"}
    assert_holds(model, check_claim(model, equivalent=reference, within=1e6))
    assert check_claim(model, equivalent=reference, within=0.01).verdict == "refuted"


def test_bound(model):
    values, bounds = model.predict(generate_rows(200, 2))["y"], bound(model, "y", effort=0.02)
    if model.spec.name == "softmax":
        assert (bounds.upper_bound, bounds.reason) == (None, "the operator Softmax has no relaxation")
    else:
        assert (
            bounds.lower_bound
            <= min(*values, bounds.min_found)
            <= max(*values, bounds.max_found)
            <= bounds.upper_bound
        )


@pytest.mark.parametrize("claim", [{"always": "y < 0", "weights": "any"}, {"impossible": "y < 0"}])
def test_generated_weights(model, claim):
    if model.spec.name == "constraint":
        assert check_claim(model, **claim).verdict == "refuted"
    else:
        with pytest.raises(NnspecError, match="cannot generate the weights"):
            check_claim(model, **claim)


def test_weight_reference(model):
    assert check_claim(
        model, always=f"all(abs(weight(y, hidden[{len(model.spec.hidden) - 1}])) < 100)"
    ).passed
