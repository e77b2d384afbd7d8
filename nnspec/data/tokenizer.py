"""Split texts into words, and hash their word and character n-grams to 32-bit keys.

Model files store these keys, so the output of this module is part of the model format and must not change.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TEXT_CHARACTERS = 100_000
# Texts are tokenized in chunks of about this size, which bounds memory and fits the CPU cache.
CHUNK_CHARACTERS = 50_000

# Character kinds. A `STANDALONE` character (punctuation, symbol or ideograph) is a word by itself.
WHITESPACE, LETTER, MARK, STANDALONE, INVISIBLE = range(5)
CATEGORY_KINDS = {"Z": WHITESPACE, "Cc": WHITESPACE, "L": LETTER, "N": LETTER, "M": MARK, "Cf": INVISIBLE}
IDEOGRAPHS = (range(0x3400, 0xA000), range(0xF900, 0xFB00), range(0x20000, 0x40000))
ZERO_WIDTH_SPACE = "\u200b"
SPACE = ord(" ")
HASH_BASE = 0x9E3779B97F4A7C15

IntArray = NDArray[np.intp]
TokenRanges = tuple[IntArray, IntArray, IntArray]
"""The start and stop of each token in `WordSequence.code_points`, and the index of its first word."""


class WordSequence(NamedTuple):
    """The concatenated words of several texts, with one space before and after each word."""

    code_points: NDArray[np.uint32]
    space_indices: IntArray
    """Word `i` lies between `space_indices[i]` and `space_indices[i + 1]`."""
    text_indices: IntArray
    """The text that each word belongs to."""
    positions: IntArray
    """The index of each word within its text."""

    def to_strings(self) -> list[str]:
        return self.code_points.tobytes().decode("utf-32-le", "surrogatepass").split()


def iter_word_chunks(
    texts: Sequence[object], length: int | None = None
) -> Iterator[tuple[slice, WordSequence]]:
    """Yield consecutive slices of `texts` with their words, keeping the first `length` words of each text."""
    start, chunk, character_count = 0, [], 0
    for stop, text in enumerate(texts, 1):
        chunk.append(_normalize_text(str(text)[:MAX_TEXT_CHARACTERS]) + " ")
        character_count += len(chunk[-1])
        if character_count >= CHUNK_CHARACTERS or stop == len(texts):
            yield slice(start, stop), _split_words(chunk, length)
            start, chunk, character_count = stop, [], 0


def compute_token_keys(
    words: WordSequence, word_ngrams: int, char_ngrams: int
) -> tuple[NDArray[np.uint64], IntArray]:
    """Return the 32-bit key of each token, and the index of its first word.

    A token is a substring of `words.code_points`: up to `word_ngrams` words with their surrounding spaces,
    or up to `char_ngrams` characters of one word.
    """
    ranges = [
        (words.space_indices[:0],) * 3,
        *_iter_word_ngrams(words, word_ngrams),
        *_iter_char_ngrams(words, char_ngrams, has_word_tokens=word_ngrams > 0),
    ]
    starts, stops, word_indices = map(np.concatenate, zip(*ranges, strict=True))
    return _hash_substrings(words.code_points, starts, stops), word_indices


def _iter_word_ngrams(words: WordSequence, max_length: int) -> Iterator[TokenRanges]:
    word_count = len(words.text_indices)
    for length in range(1, min(max_length, word_count) + 1):
        is_within_text = words.text_indices[: word_count - length + 1] == words.text_indices[length - 1 :]
        first_words = np.flatnonzero(is_within_text)
        yield words.space_indices[first_words], words.space_indices[first_words + length] + 1, first_words


def _iter_char_ngrams(words: WordSequence, max_length: int, has_word_tokens: bool) -> Iterator[TokenRanges]:
    """Yield the n-grams within each space-padded word. A single space is not an n-gram."""
    word_sizes = np.diff(words.space_indices)
    word_indices = np.repeat(np.arange(len(word_sizes)), word_sizes)
    remaining_counts = words.space_indices[word_indices + 1] + 1 - np.arange(len(word_indices))
    if has_word_tokens:
        # A one-character word is already a token.
        remaining_counts[word_sizes[word_indices] == 2] = 0
    for length in range(1, max_length + 1):
        is_start = (remaining_counts >= length) & ((words.code_points[:-1] != SPACE) | (length > 1))
        starts = np.flatnonzero(is_start)
        yield starts, starts + length, word_indices[starts]


def _normalize_text(text: str) -> str:
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return folded.replace("\u2019", "'").replace(ZERO_WIDTH_SPACE, " ")


@cache
def _classify_character(code_point: int) -> int:
    if any(code_point in block for block in IDEOGRAPHS):
        return STANDALONE
    category = unicodedata.category(chr(code_point))
    return CATEGORY_KINDS.get(category, CATEGORY_KINDS.get(category[0], STANDALONE))


def _classify_characters(code_points: NDArray[np.uint32]) -> IntArray:
    """Vectorize `_classify_character` through a lookup table of the distinct code points."""
    lookup_table = np.bincount(code_points)
    distinct = np.flatnonzero(lookup_table)
    lookup_table[distinct] = [_classify_character(code_point) for code_point in distinct.tolist()]
    return lookup_table[code_points]


def _split_words(texts: list[str], length: int | None) -> WordSequence:
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    character_texts = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    kinds = _classify_characters(code_points)
    is_visible = kinds != INVISIBLE
    code_points, character_texts, kinds = (
        code_points[is_visible],
        character_texts[is_visible],
        kinds[is_visible],
    )
    is_word_start = _find_word_starts(kinds)
    text_indices = character_texts[is_word_start]
    positions = np.arange(len(text_indices)) - np.searchsorted(text_indices, text_indices)
    word_mask = positions < (length or len(code_points))
    character_mask = (kinds != WHITESPACE) & np.r_[False, word_mask][np.cumsum(is_word_start)]
    boundaries = np.r_[np.flatnonzero(is_word_start[character_mask]), character_mask.sum()]
    spaced = np.insert(code_points[character_mask], boundaries, SPACE)
    return WordSequence(
        spaced, np.flatnonzero(spaced == SPACE), text_indices[word_mask], positions[word_mask]
    )


def _find_word_starts(kinds: IntArray) -> NDArray[np.bool_]:
    # A combining mark inherits the kind of its base character. After whitespace, it counts as a letter.
    is_mark = kinds == MARK
    base_kinds = kinds[np.maximum.accumulate(np.where(is_mark, 0, np.arange(len(kinds))))]
    effective_kinds = np.where(is_mark & (base_kinds == WHITESPACE), LETTER, base_kinds)
    previous_kinds = np.r_[WHITESPACE, effective_kinds[:-1]]
    follows_boundary = (previous_kinds == WHITESPACE) | ((previous_kinds == STANDALONE) & (kinds == LETTER))
    return np.asarray((kinds == STANDALONE) | ((kinds != WHITESPACE) & follows_boundary))


def _hash_substrings(
    code_points: NDArray[np.uint32], starts: IntArray, stops: IntArray
) -> NDArray[np.uint64]:
    """Compute the polynomial rolling hash of each `code_points[start:stop]` from prefix sums.

    For characters `c` and `B = HASH_BASE`, it is the top 32 bits of `B * (c[0] * B**n + ... + c[n - 1] * B)`
    modulo 2**64.
    """
    bases = HASH_BASE, pow(HASH_BASE, -1, 2**64)
    powers, inverse_powers = (np.cumprod(np.full(len(code_points), base, np.uint64)) for base in bases)
    prefix_sums = np.r_[np.uint64(0), np.cumsum(code_points * inverse_powers)]
    hashes = (prefix_sums[stops] - prefix_sums[starts]) * powers[stops - 1] * np.uint64(HASH_BASE**2 % 2**64)
    return np.asarray(hashes >> np.uint64(32))
