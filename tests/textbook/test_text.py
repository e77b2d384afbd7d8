"""M7 and M8: reducing a text's word embeddings to a fixed-size vector."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnspec
from tests.textbook.helpers import fast_settings, load_textbook_spec

POOLING_FUNCTIONS = {"mean": np.mean, "max": np.max}
WORDS = st.lists(st.sampled_from(["man", "bites", "dog"]), min_size=1, max_size=8)


@cache
def train_model(pool):
    spec_name = "m7_pad_or_cut" if pool == "concat" else "m8_pooling"
    return nnspec.train(load_textbook_spec(spec_name, {"inputs.headline.pool": pool, "training.epochs": 1}))


def compute_features(pool, *texts):
    """Return the first dense layer's input, `[texts, features]`, for texts given as lists of words."""
    model = train_model(pool)
    inputs, _ = model.network.encode({"headline": [" ".join(words) for words in texts]})
    return np.asarray(model.inference.evaluate_nodes(model.network.build_batch(inputs))["features"])


def get_embeddings(pool, words):
    """Return the embedding table's rows for `words`, without pooling."""
    model = train_model(pool)
    inputs, _ = model.network.encode({"headline": words})
    return model.params["embeddings.headline"][inputs["headline"].ids[: len(words)]]


@fast_settings
@given(WORDS)
def test_m7_text_is_truncated_or_zero_padded_to_the_longest_training_text(words):
    expected = np.zeros((3, 16))
    expected[: len(words)] = get_embeddings("concat", words[:3])
    np.testing.assert_allclose(compute_features("concat", words)[0], expected.ravel(), atol=1e-6)


def test_m7_concatenation_depends_on_word_order():
    original, permuted = compute_features("concat", ["man", "bites", "dog"], ["dog", "bites", "man"])
    assert np.abs(original - permuted).max() > 0.01


@pytest.mark.parametrize("pool", POOLING_FUNCTIONS)
@fast_settings
@given(words=WORDS, other_words=WORDS)
def test_m8_pooling_excludes_padding_and_other_rows(pool, words, other_words):
    expected = POOLING_FUNCTIONS[pool](get_embeddings(pool, words), axis=0)
    np.testing.assert_allclose(compute_features(pool, other_words, words)[1], expected, atol=1e-5)


@pytest.mark.parametrize("pool", POOLING_FUNCTIONS)
@fast_settings
@given(words=WORDS, data=st.data())
def test_m8_pooling_is_invariant_to_word_order(pool, words, data):
    original, permuted = compute_features(pool, words, data.draw(st.permutations(words)))
    np.testing.assert_array_equal(original, permuted)
