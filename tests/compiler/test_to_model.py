import jax
import numpy as np
import pytest

import nnspec

RNG = np.random.default_rng(0)
ROWS = {"dose": RNG.uniform(0, 10, 40), "age": RNG.uniform(20, 80, 40), "effect": RNG.uniform(0, 5, 40)}
SPEC = {"inputs": {"dose": "number", "age": "number"}, "hidden": [6], "outputs": {"effect": "number"}}
INCREASING = {"increasing": {"output": "effect", "input": "dose"}}
MONOTONE_INPUTS = {"dose": {"type": "number", "monotone": {"effect": "increasing"}}, "age": "number"}
ENFORCED_CLAIMS = {
    "rises": INCREASING | {"enforce": True},
    "has a floor": {"always": "effect >= 2.5", "enforce": True},
}


def generate_params(network):
    rng = np.random.default_rng(1)
    return {name: rng.normal(size=array.shape) for name, array in network.init_numpy_params(0).items()}


@pytest.mark.parametrize(
    "keys",
    [
        {"inputs": MONOTONE_INPUTS, "claims": {"rises": INCREASING}},
        {
            "inputs": MONOTONE_INPUTS,
            "claims": {"rises": INCREASING},
            "hidden": [{"units": 6, "frozen": True}],
        },
        {"claims": ENFORCED_CLAIMS},
    ],
    ids=["monotone", "frozen", "enforced"],
)
def test_model_predicts_what_apply_does_and_its_claims_are_proved(keys, tmp_path):
    network = nnspec.compile(SPEC | keys, ROWS)
    params = jax.tree.map(np.float32, generate_params(network))
    expected, model = network.apply(params, network.encode(ROWS)[0])["effect"], network.to_model(params)
    model.save(tmp_path / "model.safetensors")
    for other in (model, model.with_params(params), nnspec.load_model(tmp_path / "model.safetensors")):
        np.testing.assert_allclose(other.predict(ROWS)["effect"], expected, rtol=1e-5, atol=1e-5)
    assert {result.verdict for result in nnspec.check(model)} == {"proved"}


def test_measured_claim_uses_the_rows_that_encode_split_holds_out(tmp_path):
    network = nnspec.compile(
        SPEC | {"data": {"test": 0.25}, "claims": {"fits": {"measured": "mae < 99"}}}, ROWS
    )
    params, (inputs, targets) = generate_params(network), network.encode_split("test")
    assert not np.isin(targets["effect"], network.encode_split("train")[1]["effect"]).any()
    model = network.to_model(params)
    expected = float(abs(network.apply(params, inputs)["effect"] - targets["effect"]).mean())
    assert model.score("test").outputs["effect"].metrics["mae"] == pytest.approx(expected, rel=1e-4)
    assert nnspec.check(model)
    model.save(tmp_path / "model.safetensors")
    with pytest.raises(nnspec.NnspecError, match=r"Set `data\.train`"):
        nnspec.check(tmp_path / "model.safetensors")
    with pytest.raises(nnspec.NnspecError, match=r"one of \['train', 'test'\]"):
        network.encode_split("validation")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden.0.bias": np.zeros(5)}, r"shape \[5\], expected \[6\]"),
        ({"hidden.0.bias": np.full(6, np.nan)}, "NaN"),
        ({"hidden.0.biases": np.zeros(6)}, "hidden.0.biases"),
    ],
)
def test_invalid_params_are_rejected_by_name(change, message):
    network = nnspec.compile(SPEC, ROWS)
    with pytest.raises(nnspec.NnspecError, match=message):
        network.to_model(generate_params(network) | change)
