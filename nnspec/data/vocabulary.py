"""Fit a text input's token vocabulary, and encode texts as token ids with pooling weights."""

import unicodedata
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from nnspec.data.core.table import CategoricalColumn
from nnspec.data.token_batches import TokenizedTexts
from nnspec.data.tokenizer import (
    MAX_TEXT_CHARACTERS,
    IntArray,
    WordSequence,
    compute_token_keys,
    iter_word_chunks,
)
from nnspec.spec.schema.inputs import Pool, TextInput

MAX_VOCABULARY_SIZE = 2**18
# The tokens and the word list of a larger corpus come from evenly spaced texts.
MAX_TOKEN_SAMPLE_CHARACTERS = 20_000_000
MAX_WORD_SAMPLE_CHARACTERS = 1_000_000
MAX_LISTED_WORDS = 500
# A word in fewer distinct texts than this may be a name or a secret, and is never stored as plain text.
MIN_LISTED_TEXT_COUNT = 5
# From this many distinct texts, a token that is unique to one text is dropped: its hash could reveal it.
# A smaller corpus has too few shared tokens to learn from.
MIN_FILTERED_TEXT_COUNT = 100
IDF_SCALE = 16
# Each token counts as having this many more texts, with the classes in their overall proportions.
PRIOR_TEXT_COUNT = 2
NEUTRAL_RELEVANCE = 0.5

# Character n-grams cost several times as much as words. They are off by default if texts are longer than
# `LONG_TEXT_CHARACTERS` on average, and fewer than `MAX_SINGLETON_FRACTION` of their words occur only once.
LONG_TEXT_CHARACTERS = 500
MAX_SINGLETON_FRACTION = 0.1
DEFAULT_CHAR_NGRAMS = 4


class Vocabulary(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, ser_json_bytes="base64", val_json_bytes="base64"
    )

    keys: bytes
    """The sorted token keys as little-endian uint32. A key's index is its token id."""
    idf: bytes
    """Each token's weight, as uint8: its inverse document frequency, times any relevance to the target."""
    words: list[str]
    """The most frequent words that occur in several training texts, from which claims generate texts."""
    word_ngrams: int
    char_ngrams: int
    pool: Pool
    length: int | None
    embedding_size: int

    @property
    def size(self) -> int:
        """The row count of the embedding table."""
        return max(len(self.idf), 1)

    @property
    def slots_per_row(self) -> int:
        return (self.length or 1) if self.pool == "concat" else 1

    @cached_property
    def _sorted_keys(self) -> NDArray[np.int64]:
        """The keys followed by a sentinel above all of them, so that `searchsorted` gives a valid index."""
        return np.append(np.frombuffer(self.keys, "<u4").astype(np.int64), 2**32)

    def encode_texts(self, column: CategoricalColumn) -> TokenizedTexts:
        """Tokenize `column`. Out-of-vocabulary tokens are dropped, and a missing value is an empty text."""
        codes, rows = np.unique(column.codes, return_inverse=True)
        texts = [column.values[code] if code >= 0 else "" for code in codes.tolist()]
        counts = np.zeros(len(texts), np.int64)
        chunks = [(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, np.int32))]
        for chunk, words in iter_word_chunks(texts, self.length):
            ids, segments, term_counts = self._look_up_tokens(words)
            text_indices, positions = segments, segments[:0]
            if self.slots_per_row > 1:
                text_indices, positions = words.text_indices[segments], words.positions[segments]
            counts[chunk] = np.bincount(text_indices, minlength=len(counts[chunk]))
            weights = self._compute_weights(ids, segments, term_counts)
            chunks.append((ids.astype(np.int32), weights.astype(np.float32), positions.astype(np.int32)))
        all_ids, all_weights, all_positions = map(np.concatenate, zip(*chunks, strict=True))
        starts = np.cumsum(counts) - counts
        return TokenizedTexts(all_ids, all_weights, all_positions, starts, counts, self.slots_per_row)[rows]

    def _look_up_tokens(self, words: WordSequence) -> tuple[IntArray, IntArray, IntArray]:
        """Return the id, segment and count of each distinct known token of each segment, sorted by segment.

        A segment is the unit of pooling: a word for `concat`, else a text.
        """
        all_keys, word_indices = compute_token_keys(words, self.word_ngrams, self.char_ngrams)
        all_segments = word_indices if self.slots_per_row > 1 else words.text_indices[word_indices]
        keys, segments, term_counts = _count_pairs(all_keys, all_segments)
        ids = np.searchsorted(self._sorted_keys, keys)
        known_indices = np.flatnonzero(self._sorted_keys[ids] == keys)
        segments, order, _ = _count_pairs(segments[known_indices], known_indices)
        return ids[order], segments, term_counts[order]

    def _compute_weights(self, ids: IntArray, segments: IntArray, term_counts: IntArray) -> NDArray[Any]:
        """Return L2-normalized sublinear TF-IDF for `tfidf` pooling, else relative term frequencies."""
        if self.pool != "tfidf":
            return term_counts / np.bincount(segments, term_counts)[segments]
        weights = (1 + np.log(term_counts)) * np.frombuffer(self.idf, np.uint8)[ids]
        return np.asarray(weights / np.sqrt(np.bincount(segments, weights**2))[segments])


def fit_vocabulary(
    input_: TextInput, column: CategoricalColumn, keeps_unique_tokens: bool = False
) -> Vocabulary:
    texts = [str(column.values[code]) for code in np.unique(column.codes[column.codes >= 0]).tolist()]
    character_count = _count_characters(texts)
    length = input_.length or (_get_max_word_count(texts) if input_.pool == "concat" else None)
    word_counts, text_counts = _count_words(texts, length)
    word_ngrams, char_ngrams = input_.word_ngrams, input_.char_ngrams
    if word_ngrams is None:
        word_ngrams = 2 if input_.pool == "tfidf" else 1
    if char_ngrams is None:
        is_large = character_count > min(LONG_TEXT_CHARACTERS * len(texts), MAX_TOKEN_SAMPLE_CHARACTERS)
        singleton_count = sum(count == 1 for count in word_counts.values())
        has_few_singletons = singleton_count < MAX_SINGLETON_FRACTION * word_counts.total()
        char_ngrams = 0 if word_ngrams and is_large and has_few_singletons else DEFAULT_CHAR_NGRAMS

    sample = texts[:: 1 + character_count // MAX_TOKEN_SAMPLE_CHARACTERS]
    keys, document_frequencies = _select_frequent_tokens(sample, length, word_ngrams, char_ngrams)
    if len(texts) >= MIN_FILTERED_TEXT_COUNT and not keeps_unique_tokens:
        keys, document_frequencies = (
            keys[document_frequencies > 1],
            document_frequencies[document_frequencies > 1],
        )
    idf = IDF_SCALE * (1 + np.log((1 + len(sample)) / (1 + document_frequencies)))
    return Vocabulary(
        keys=keys.astype("<u4").tobytes(),
        idf=np.minimum(idf.round(), 255).astype(np.uint8).tobytes(),
        words=[
            word for word in _select_common_words(word_counts) if text_counts[word] >= MIN_LISTED_TEXT_COUNT
        ],
        word_ngrams=word_ngrams,
        char_ngrams=char_ngrams,
        pool=input_.pool,
        length=length,
        embedding_size=input_.embedding,
    )


def weight_by_relevance(
    vocabulary: Vocabulary, column: CategoricalColumn, is_positive: NDArray[np.bool_]
) -> Vocabulary:
    """Multiply each token's IDF by `NEUTRAL_RELEVANCE` plus its absolute naive Bayes log-count ratio.

    `is_positive` `[rows]` is a binary target. A text that occurs in several rows counts once.
    """
    _, rows = np.unique(column.codes, return_index=True)
    rows = rows[:: 1 + _count_characters(list(map(str, column.values))) // MAX_TOKEN_SAMPLE_CHARACTERS]
    # The rows are distinct and sorted by code, which is the order of `texts.ids`.
    texts = vocabulary.encode_texts(column[rows])
    token_classes = np.repeat(is_positive[rows], texts.counts)
    if token_classes.all() or not token_classes.any():
        return vocabulary
    class_fractions = np.array([1 - token_classes.mean(), token_classes.mean()])
    counts = np.bincount(2 * texts.ids + token_classes, minlength=2 * vocabulary.size).reshape(-1, 2)
    log_rates = np.log(counts / class_fractions + PRIOR_TEXT_COUNT)
    relevance = NEUTRAL_RELEVANCE + np.abs(log_rates[:, 1] - log_rates[:, 0])
    weights = np.frombuffer(vocabulary.idf, np.uint8) * relevance
    quantized = np.ceil(255 * (weights / weights.max())).astype(np.uint8)
    return vocabulary.model_copy(update={"idf": quantized.tobytes()})


def list_common_words(texts: list[str], length: int | None) -> list[str]:
    """Return the most frequent words. They may be unique to one text, so they must not be stored."""
    return _select_common_words(_count_words(texts, length)[0])


def _count_characters(texts: list[str]) -> int:
    return sum(min(len(text), MAX_TEXT_CHARACTERS) for text in texts)


def _count_words(texts: list[str], length: int | None) -> tuple[Counter[str], Counter[str]]:
    """Return each word's term frequency and document frequency in a sample of `texts`."""
    word_counts, text_counts = Counter[str](), Counter[str]()
    sample = texts[:: 1 + _count_characters(texts) // MAX_WORD_SAMPLE_CHARACTERS]
    for _, words in iter_word_chunks(sample, length):
        strings = words.to_strings()
        word_counts.update(strings)
        text_counts.update(word for word, _ in set(zip(strings, words.text_indices.tolist(), strict=True)))
    return word_counts, text_counts


def _select_common_words(word_counts: Counter[str]) -> list[str]:
    """Skip lone surrogates, which end a text truncated inside an emoji and cannot be encoded as UTF-8."""
    words = (word for word, _ in word_counts.most_common(MAX_LISTED_WORDS))
    return [word for word in words if unicodedata.category(word[0]) != "Cs"]


def _select_frequent_tokens(
    texts: list[str], length: int | None, word_ngrams: int, char_ngrams: int
) -> tuple[NDArray[np.uint32], IntArray]:
    """Return the sorted keys of the most frequent tokens, and their document frequencies."""
    key_chunks = [np.zeros(0, np.uint32)]
    for _, words in iter_word_chunks(texts, length):
        keys, word_indices = compute_token_keys(words, word_ngrams, char_ngrams)
        keys_per_text, _, _ = _count_pairs(keys, words.text_indices[word_indices])
        key_chunks.append(keys_per_text.astype(np.uint32))
    distinct_keys, frequencies = np.unique(np.concatenate(key_chunks), return_counts=True)
    selected = np.sort(np.argsort(-frequencies, kind="stable")[:MAX_VOCABULARY_SIZE])
    return distinct_keys[selected], frequencies[selected]


def _get_max_word_count(texts: list[str]) -> int:
    return 1 + max((int(words.positions.max(initial=0)) for _, words in iter_word_chunks(texts)), default=0)


def _count_pairs(major: NDArray[Any], minor: NDArray[Any]) -> tuple[IntArray, IntArray, IntArray]:
    """Return the sorted distinct pairs of two 32-bit arrays, and their counts. Packed pairs sort fastest."""
    packed = major.astype(np.uint64) << np.uint64(32) | minor.astype(np.uint64)
    pairs, counts = np.unique(packed, return_counts=True)
    return (pairs >> np.uint64(32)).astype(np.intp), pairs.astype(np.uint32).astype(np.intp), counts
