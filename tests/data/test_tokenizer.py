import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnspec.data import tokenizer
from nnspec.data.tokenizer import compute_token_keys, iter_word_chunks

TEXTS = st.lists(st.text(max_size=12) | st.text("ab ,中\u0301\u200d", max_size=12), min_size=1, max_size=5)


def split_words(text, length=None):
    ((_, words),) = iter_word_chunks([text], length)
    return words.to_strings()


def compute_sorted_keys(texts, word_ngrams, char_ngrams):
    keys_by_text = [[] for _ in texts]
    for chunk, words in iter_word_chunks(texts):
        keys, word_indices = compute_token_keys(words, word_ngrams, char_ngrams)
        for key, text in zip(keys.tolist(), words.text_indices[word_indices], strict=True):
            keys_by_text[chunk.start + text].append(key)
    return [sorted(keys) for keys in keys_by_text]


def hash_token(token):
    """Compute the hash that the model format defines, with Python integers."""
    total = 0
    for character in token:
        total = total * 0x9E3779B97F4A7C15 + ord(character)
    return total * 0x9E3779B97F4A7C15**2 % 2**64 >> 32


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't STOP,\tnow!!\r\n", "don ' t stop , now ! !"),
        ("£5 in 2nd", "£ 5 in 2nd"),
        ("हिन्दी भाषा।", "हिन्दी भाषा ।"),
        ("ง่าย\u200bมาก", "ง่าย มาก"),
        ("영화가 재밌어요", "영화가 재밌어요"),
        ("我爱NLP。", "我 爱 nlp 。"),
        ("これは本です", "これは 本 です"),
        ("ok❤️ok", "ok ❤️ ok"),
        ("\u0301a", "\u0301a"),
        (" \x00 ", ""),
    ],
)
def test_text_is_split_into_expected_words(text, words):
    assert split_words(text) == words.split()


@pytest.mark.parametrize(
    ("variant", "canonical"),
    [
        (unicodedata.normalize("NFD", "café 한국어"), "café 한국어"),
        ("\uff26\uff55\uff4c\uff4c\u3000\uff11", "full 1"),
        ("STRASSE", "Straße"),
        ("\ufeffco\u00adop\u00a0don\u2019t", "coop don't"),
    ],
)
def test_equivalent_unicode_forms_give_the_same_words(variant, canonical):
    assert split_words(variant) == split_words(canonical)


def test_keys_match_format_1():
    assert compute_sorted_keys(["Hi 中"], 2, 0) == [sorted(map(hash_token, [" hi ", " 中 ", " hi 中 "]))]
    assert compute_sorted_keys(["Hi 中"], 0, 2) == [
        sorted(map(hash_token, ["h", "i", " h", "hi", "i ", "中", " 中", "中 "]))
    ]


@given(TEXTS, st.integers(1, 3), st.integers(0, 4))
def test_keys_match_a_reference_loop(texts, word_ngrams, char_ngrams):
    def list_ngrams(items, max_length):
        return [
            items[start : start + n] for n in range(1, max_length + 1) for start in range(len(items) - n + 1)
        ]

    for text, keys in zip(texts, compute_sorted_keys(texts, word_ngrams, char_ngrams), strict=True):
        words = split_words(text)
        word_tokens = [f" {' '.join(ngram)} " for ngram in list_ngrams(words, word_ngrams)]
        char_tokens = [
            ngram
            for word in words
            if len(word) > 1
            for ngram in list_ngrams(f" {word} ", char_ngrams)
            if ngram != " "
        ]
        assert keys == sorted(map(hash_token, word_tokens + char_tokens))


def test_chunk_size_does_not_change_keys(monkeypatch):
    texts = ["one two", "", "three 中文", "\ud800 four"]
    expected = compute_sorted_keys(texts, 2, 3)
    monkeypatch.setattr(tokenizer, "CHUNK_CHARACTERS", 1)
    assert compute_sorted_keys(texts, 2, 3) == expected


def test_long_texts_are_truncated():
    assert split_words("a b, c d", length=3) == ["a", "b", ","]
    assert len(split_words("a " * tokenizer.MAX_TEXT_CHARACTERS)) == tokenizer.MAX_TEXT_CHARACTERS // 2
