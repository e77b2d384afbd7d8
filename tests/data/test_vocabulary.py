import numpy as np
import pytest

import nnspec
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.data import vocabulary
from nnspec.data.core.table import CategoricalColumn
from nnspec.data.vocabulary import fit_vocabulary, weight_by_relevance
from nnspec.errors import NnspecError
from nnspec.pipeline.context import CheckContext
from nnspec.spec.schema.inputs import TextInput

POOLS = ["tfidf", "mean", "max", "concat"]
# The stems of two classes, and filler characters to surround them.
LANGUAGES = {
    "Korean": (["지루", "실망"], ["훌륭", "유쾌"], "하고다네요지만했던어서"),
    "Chinese": (["不好", "失望"], ["很好", "喜欢"], "这部电影我们都觉得的是"),
    "Thai": (["น่าเบื่อ", "แย่"], ["สนุก", "ชอบ"], "กขคงจฉชซญด"),
}


def make_column(*texts):
    return CategoricalColumn(list(texts), np.arange(len(texts), dtype=np.int32))


def make_spec(**text):
    return {"inputs": {"review": {"type": "text", **text}}, "outputs": {"liked": "binary"}}


def make_reviews(language, row_count, seed):
    """Return reviews that contain no space and are mostly unique."""
    *stems, filler = LANGUAGES[language]
    rng = np.random.default_rng(seed)
    liked = np.arange(row_count) % 2
    contexts = ["".join(rng.choice(list(filler), 4)) for _ in liked]
    return {
        "review": [f"{a[:2]}{rng.choice(stems[y])}{a[2:]}" for a, y in zip(contexts, liked, strict=True)],
        "liked": liked,
    }


@pytest.mark.parametrize("language", LANGUAGES)
def test_character_ngrams_generalize_to_unseen_words(language):
    model = nnspec.train(make_spec(), make_reviews(language, 200, 0))
    assert model.evaluate(make_reviews(language, 200, 1)).outputs["liked"].metrics["accuracy"] >= 0.97


def test_word_tokens_alone_do_not_generalize_to_unseen_words():
    model = nnspec.train(make_spec(char_ngrams=0), make_reviews("Korean", 200, 0))
    assert model.evaluate(make_reviews("Korean", 200, 1)).outputs["liked"].metrics["accuracy"] < 0.65


@pytest.mark.parametrize("pool", POOLS)
def test_saved_model_predictions_are_finite_and_independent_of_batch(pool, tmp_path):
    model = nnspec.train(
        make_spec(pool=pool), {"review": ["good film", "bad film", None, "good"], "liked": [1, 0, 0, 1]}
    )
    model.save(tmp_path / "model.safetensors")
    saved = nnspec.load_model(tmp_path / "model.safetensors")
    texts = ["good", "bad", "", None, "ζζζ", "good " * 50]
    batched = model.predict({"review": texts})["liked_probability"].to_numpy()
    unbatched = [saved.predict({"review": [text]})["liked_probability"][0] for text in texts]
    np.testing.assert_allclose(unbatched, batched, rtol=1e-5, equal_nan=False)
    assert batched[0] > 0.9 > 0.1 > batched[1]


def test_vocabulary_is_fitted_on_training_rows_alone():
    column = make_column("seen", "held")
    fitted_vocabulary = fit_vocabulary(TextInput(type="text", char_ngrams=0), column[:1])
    assert fitted_vocabulary.encode_texts(column).counts.tolist() == [1, 0]


def test_most_frequent_tokens_are_selected(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VOCABULARY_SIZE", 1)
    fitted_vocabulary = fit_vocabulary(
        TextInput(type="text", char_ngrams=0), make_column("a b", "c b", "b d")
    )
    assert fitted_vocabulary.encode_texts(make_column("a", "b")).counts.tolist() == [0, 1]


def test_weights_match_scikit_learn_tfidf():
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = ["the cat the hat", "the dog", "one cat", "the end"]
    encoded = fit_vocabulary(TextInput(type="text", char_ngrams=0), make_column(*texts)).encode_texts(
        make_column(texts[0])
    )
    expected = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit_transform(texts)[0].data
    np.testing.assert_allclose(np.sort(encoded.weights), np.sort(expected), rtol=0.03)


def test_long_texts_use_character_ngrams_only_with_many_singletons():
    repeating = make_column(*(f"word{index} and so on " * 50 for index in range(5)))
    diverse = make_column(
        *(" ".join(f"word{index}x{position}" for position in range(100)) for index in range(5))
    )
    assert fit_vocabulary(TextInput(type="text"), repeating).char_ngrams == 0
    assert fit_vocabulary(TextInput(type="text"), diverse).char_ngrams == 4


def test_text_input_without_ngrams_is_rejected():
    with pytest.raises(NnspecError, match="no tokens"):
        nnspec.load_spec(make_spec(word_ngrams=0, char_ngrams=0))


def test_lone_surrogate_does_not_prevent_saving(tmp_path):
    rows = {"review": ["good \ud83d", "bad"], "liked": [1, 0]}
    nnspec.train(make_spec(), rows).save(tmp_path / "model.safetensors")
    assert nnspec.load_model(tmp_path / "model.safetensors").predict(rows)["liked"].to_list() == [1, 0]


def test_token_from_a_single_text_leaves_no_trace_in_the_vocabulary():
    texts = [f"order {index % 10} for table {index // 10}" for index in range(99)]
    columns = [make_column(*texts, f"order 9 for table 9 {secret}") for secret in ("hunter", "zyzzyva")]
    first, second = (fit_vocabulary(TextInput(type="text", word_ngrams=2), column) for column in columns)
    assert first == second
    assert first.size > 20
    # A format 1 checkpoint was trained with those tokens, and needs them to resume.
    assert fit_vocabulary(TextInput(type="text"), columns[0], keeps_unique_tokens=True).size > first.size


def test_relevance_favors_the_tokens_that_predict_the_class():
    texts = [f"{word} {noun}" for word in ("good", "bad") for noun in ("film", "plot", "cast", "score")]
    # The rows are in another order than the values, and one is repeated and one missing.
    codes = np.array([7, 0, 5, 2, 1, 6, 3, 4, 4, -1], np.int32)
    column = CategoricalColumn(texts, codes)
    plain = fit_vocabulary(TextInput(type="text", char_ngrams=0, word_ngrams=1), column)
    weighted = weight_by_relevance(plain, column, codes < 4)
    ratios = {}
    for word in ("good", "bad", "film"):
        (token_id,) = plain.encode_texts(make_column(word)).ids
        ratios[word] = weighted.idf[token_id] / plain.idf[token_id]
    assert ratios["good"] == ratios["bad"] == pytest.approx(ratios["film"] * (1 + 2 * np.log(5)), rel=0.02)
    assert weight_by_relevance(plain, column, codes < 8).idf == plain.idf


def test_word_is_listed_only_if_in_five_distinct_texts():
    texts = [f"common {'rare' if index else ''} {index}" for index in range(5)] + ["secret " * 9]
    repeated = CategoricalColumn(texts, np.array([*range(6), *[5] * 9], np.int32))
    assert fit_vocabulary(TextInput(type="text"), repeated).words == ["common"]


def test_claims_search_with_rare_words_of_available_rows():
    model = nnspec.train(make_spec(char_ngrams=0), {"review": ["good film", "bad plot"], "liked": [1, 0]})
    context = CheckContext(model, SearchConfig(0, 0.1), {"claims": {"bounded": {"always": "p(liked) < 0.9"}}})
    texts = context.build_domain(model, context.parse_claim("bounded", model)).text_pools["review"].texts
    assert model.fitted.vocabularies["review"].words == []
    assert any({"good", "plot"} <= set(text.split()) for text in texts)
