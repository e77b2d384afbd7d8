"""The candidate values of a text input. A point holds a text as its index in the pool."""

from collections.abc import Sequence

import numpy as np

from nnspec.data.core.table import CategoricalColumn
from nnspec.data.token_batches import TokenizedTexts
from nnspec.data.vocabulary import Vocabulary

EDGE_CASES = ("", "?", "0", "zqxjv", "\N{GRINNING FACE}", "ÄÖÜ ß 한국어 中文", "a " * 300 + "a")
MAX_WORD_COUNT = 40


class TextPool:
    def __init__(self, vocabulary: Vocabulary, texts: Sequence[str] = ("",)) -> None:
        self.vocabulary = vocabulary
        self.texts = list(dict.fromkeys(texts))
        self._indices = {text: index for index, text in enumerate(self.texts)}
        self._tokenized = self._tokenize_texts(self.texts)

    @classmethod
    def from_generated_texts(
        cls, vocabulary: Vocabulary, data_texts: list[str], literals: list[str], count: int, seed: int
    ) -> TextPool:
        """Build a pool of the edge cases, `literals`, `data_texts` and `count` random texts.

        Half of the random texts contain the claim's string `literals`, so that they can satisfy `where`.
        """
        rng, words, texts = np.random.default_rng(seed), vocabulary.words or ["a"], []
        for length in np.exp(rng.uniform(0, np.log(MAX_WORD_COUNT), count)).astype(int):
            # One repeated word drives mean and max pooling to their extremes.
            distinct_count = length if rng.random() < 0.9 else 1
            word_indices = np.resize(rng.integers(len(words), size=distinct_count), length)
            segments = [words[index] for index in word_indices]
            if literals and rng.random() < 0.5:
                if data_texts and rng.random() < 0.5:
                    segments = [data_texts[rng.integers(len(data_texts))]]
                segments += [literal for literal in literals if len(literals) == 1 or rng.random() < 0.7]
            texts.append(" ".join(segments[index] for index in rng.permutation(len(segments))))
        return cls(vocabulary, [*EDGE_CASES, *literals, *data_texts, *texts])

    def intern_text(self, text: str) -> int:
        """Return the index of `text`, adding it to the pool if it is new."""
        if text not in self._indices:
            self._indices[text] = len(self.texts)
            self.texts.append(text)
        return self._indices[text]

    def encode_indices(self, indices: np.typing.NDArray[np.intp]) -> TokenizedTexts:
        if indices.max(initial=0) < len(self._tokenized.counts):
            return self._tokenized[indices]
        distinct, inverse = np.unique(indices, return_inverse=True)
        return self._tokenize_texts([self.texts[index] for index in distinct])[inverse]

    def _tokenize_texts(self, texts: list[str]) -> TokenizedTexts:
        codes = np.arange(len(texts), dtype=np.int32)
        return self.vocabulary.encode_texts(CategoricalColumn(list(texts), codes))
