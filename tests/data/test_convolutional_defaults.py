"""The default layers and weight decay for images."""

import pytest

import nnspec
from nnspec.data.defaults import get_default_hidden_layers, resolve_training_config
from tests.compiler import convolutional


@pytest.mark.parametrize(("side", "expected_indices"), [(8, [4]), (32, [4, 8, 12])])
def test_pooling_starts_after_the_second_convolution(side, expected_indices):
    hidden = get_default_hidden_layers({"picture": {"type": "image", "size": [side, side]}}, 1000)
    assert [index for index, layer in enumerate(hidden) if layer == "max_pool"] == expected_indices


@pytest.mark.parametrize(("layers", "expected_decay"), [([], 0.05), (["batch_norm"], 0.3)])
def test_batch_norm_raises_the_weight_decay_of_convolutions(layers, expected_decay):
    spec = convolutional.build_spec([{"type": "conv2d", "filters": 4}, *layers])
    network = nnspec.compile(spec, convolutional.generate_rows(40))
    assert resolve_training_config(network.spec, network.fitted, 1000, 0).weight_decay == expected_decay
