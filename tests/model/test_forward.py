from dataclasses import replace

import jax
import numpy as np
import pytest

import nnspec
from nnspec.compiler.lowering import LOGITS
from nnspec.data.encoding import EncodedTable
from nnspec.model import forward
from nnspec.model.model import Model


def build_model(inputs, hidden, output="number"):
    network = nnspec.compile({"inputs": {"x": inputs}, "hidden": hidden, "outputs": {"y": output}})
    return Model(network.spec, network.fitted, network.init_numpy_params(0))


def build_dense_model(size, hidden, output="number"):
    return build_model({"type": "vector", "size": size, "range": [-3, 3]}, hidden, output)


def encode_rows(numbers):
    return EncodedTable(np.asarray(numbers, np.float32), np.zeros((len(numbers), 0), np.int32), {})


def sample_rows(row_count, size):
    return encode_rows(np.random.default_rng(0).uniform(-3, 3, (row_count, size)))


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "gelu"])
def test_numpy_and_xla_agree(activation, monkeypatch):
    output = {"type": "category", "classes": ["a", "b", "c"]}
    model, rows = build_dense_model(5, [{"units": 9, "activation": activation}], output), sample_rows(300, 5)
    numpy_result = model.run_forward_pass(rows)
    monkeypatch.setattr(forward, "MAX_NUMPY_COST", 0)
    assert numpy_result.dtype == np.float32
    np.testing.assert_allclose(numpy_result, model.run_forward_pass(rows), atol=3e-6)


def test_backend_depends_on_the_job_size():
    forward_pass = build_dense_model(784, [256]).run_forward_pass
    assert forward_pass.uses_numpy(sample_rows(100, 784))
    assert not forward_pass.uses_numpy(sample_rows(10_000, 784))


@pytest.mark.parametrize(("size", "hidden"), [(3, []), (7, [5]), (37, [64, 33]), (300, [129])])
def test_numpy_result_is_independent_of_the_other_rows(size, hidden):
    model, rows = build_dense_model(size, hidden), sample_rows(1003, size)
    expected = model.run_forward_pass(rows)
    for selection in (slice(5, 6), slice(3, 24), slice(None, None, -1)):
        actual = model.run_forward_pass(encode_rows(rows.numbers[selection]))
        np.testing.assert_array_equal(actual, expected[:, selection])


def test_xla_compiles_at_most_three_times_for_any_row_count(monkeypatch):
    model, rows = build_dense_model(2, [4]), sample_rows(4097, 2)
    expected, compiled = model.run_forward_pass(rows), forward.get_forward_function("large")
    initial_count = compiled._cache_size()
    monkeypatch.setattr(forward, "MAX_NUMPY_COST", 0)
    for count in [*range(40), 127, 128, 300, 2047, 2048, 4097]:
        actual = model.run_forward_pass(encode_rows(rows.numbers[:count]))
        np.testing.assert_allclose(actual, expected[:, :count], atol=1e-5)
    assert 0 < compiled._cache_size() - initial_count <= 3


def test_direct_convolutions_call_no_convolution_kernel():
    model = build_model({"type": "image", "size": [6, 6]}, [{"type": "conv2d", "filters": 2}])
    direct = replace(model.inference, graph=forward.use_direct_convolutions(model.inference.graph))
    batch = sample_rows(4, 6 * 6 * 3).take_batch(np.arange(4))

    def compute_logits(inference):
        return inference.evaluate_nodes(batch)[LOGITS]

    assert "conv_general_dilated" in str(jax.make_jaxpr(compute_logits)(model.inference))
    assert "conv_general_dilated" not in str(jax.make_jaxpr(compute_logits)(direct))
    np.testing.assert_allclose(jax.jit(compute_logits)(direct), compute_logits(model.inference), atol=1e-5)


@pytest.mark.parametrize("middle", [[], [{"type": "batch_norm"}, {"type": "dropout", "rate": 0.1}]])
def test_xla_multiplies_only_the_blocks_of_an_ensemble(middle, monkeypatch):
    inputs, training = {"x": {"type": "vector", "size": 5, "range": [-3, 3]}}, {"ensemble_size": 3}
    spec = {"inputs": inputs, "hidden": [6, *middle, 4, 1], "outputs": {"y": "number"}, "training": training}
    network, rng = nnspec.compile(spec), np.random.default_rng(0)
    params = {
        name: array + rng.uniform(0, 0.5, array.shape) for name, array in network.init_numpy_params(0).items()
    }
    model, rows = Model(network.spec, network.fitted, params), sample_rows(300, 5)
    expected = model.run_forward_pass(rows)
    monkeypatch.setattr(forward, "MAX_NUMPY_COST", 0)
    np.testing.assert_allclose(model.run_forward_pass(rows), expected, rtol=1e-5, atol=1e-5)
    assert expected[0].std() > 0.1
    assert model.inference.dense_shapes == [(5, 18), (18, 12), (12, 3), (3, 1)]
    assert model.run_forward_pass._device_inference.dense_shapes == [(5, 18), (3, 1)]
