"""Unicode normalization of strings inside an ONNX graph, which has no operator for it.

No operator returns a string's characters either, but a regular expression can test the one at a fixed
position. A loop therefore shifts each string past that position, reads the character there with one
`RegexFullMatch` per bit, and appends its folded form to the result.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import collapse_whitespace
from nnspec.interop.onnx.builder import OnnxBuilder

type Fold = Callable[[str], str]
"""Maps each character independently of the others, up to canonical equivalence."""

WHITESPACE = r"\t-\r\x1c-\x1f\x85\pZ"
"""The characters of `str.isspace`, as the contents of an RE2 character class."""
SEPARATOR = rf"\x00{WHITESPACE}"
"""The characters that `collapse_whitespace` collapses."""
NEXT_CHARACTER = f"(?:[{SEPARATOR}]*[^{SEPARATOR}])"
MAX_CHARACTERS = 250
"""How far a string is read, not counting whitespace. From about 350, the patterns exceed RE2's DFA memory."""
MAX_PREFIX_CHARACTERS = 5000
"""The total length of the prefixes by which the texts that exceed `MAX_CHARACTERS` are recognized."""
FOLDABLE_CODE_POINTS = range(0x30000)
"""No higher code point has a decomposition or a letter case."""
UNKNOWN_CHARACTER = "\t"
"""The output for a character outside the alphabet. It occurs in no projection of a text."""


class Transducer:
    """Computes `project` in a graph, for the strings whose projections are those of one of `texts`.

    Any other string gets projections that none of `texts` has. The graph cannot compare beyond
    `MAX_CHARACTERS`, so it fails at run time on a longer string that starts as one of `long_texts` does.
    """

    def __init__(self, texts: Iterable[str], fold: Fold) -> None:
        decomposed = [unicodedata.normalize("NFD", fold(text)) for text in texts]
        self.fold = fold
        self.alphabet = set(" ".join(decomposed)) | {" "}
        self.combining_classes = sorted(set(map(unicodedata.combining, self.alphabet)) - {0}) or [0]
        # Folding deletes no character, so a longer string matches no text.
        lengths = [len(text.replace(" ", "")) for text in decomposed]
        self.read_length = min(max(lengths) + 1, MAX_CHARACTERS + 1)
        self.long_texts = list(compress(decomposed, (length > MAX_CHARACTERS for length in lengths)))

    def project(self, text: str) -> list[str]:
        """Return the folded `text`, with a space before each word, once per combining class.

        Each projection omits the marks of the other classes. Two strings are canonically equivalent if all
        their projections are equal, so the graph need not sort combining marks.
        """
        words = collapse_whitespace(self.fold(text))
        return self._filter_marks(unicodedata.normalize("NFD", f" {words}".rstrip()))

    def add_projections(self, builder: OnnxBuilder, strings: str) -> list[str]:
        """Return a tensor `[rows]` for each projection of `strings` `[rows]`."""
        prefix = f"(?s){NEXT_CHARACTER}{{{self.read_length}}}"
        bit_patterns, outputs = self._build_symbol_table()
        bit_values = 2 ** np.arange(len(bit_patterns), dtype=np.int64)

        def add_step(body: OnnxBuilder, padded: str, *projections: str) -> tuple[str, ...]:
            column = body.expand_to_column(padded)
            bits = [body("RegexFullMatch", column, pattern=f"{prefix}{bit}.*") for bit in bit_patterns]
            symbols = body("MatMul", body.add_cast(body.concat_columns(bits), np.int64), bit_values)
            has_symbol = body.add_cast(body("ReduceMax", symbols, keepdims=0), np.bool_)
            _, shifted = body.split_once(padded, "_")
            # One `Gather` per projection: onnxruntime copies only the first string of a gathered row.
            suffixes = [body("Gather", table, symbols) for table in outputs.T]
            return has_symbol, shifted, *map(body.concat_strings, projections, suffixes, strict=True)

        # The padding ends with a space, so that whitespace precedes the first word too.
        padded = builder.concat_strings(np.array("_" * self.read_length + " ", object), strings)
        empty = builder("Expand", np.array("", object), builder("Shape", strings))
        has_rows = builder.add_cast(builder("Size", strings), np.bool_)
        initial_state = [padded, *[empty] * len(self.combining_classes)]
        _, first, *others = builder.add_string_loop(add_step, self.read_length, has_rows, *initial_state)
        if self.long_texts:
            is_truncated = builder("RegexFullMatch", strings, pattern=f"{prefix}.*")
            is_candidate = builder("RegexFullMatch", first, pattern=self._build_long_text_pattern())
            message = f"a class name of over {MAX_CHARACTERS} characters must be spelled as in the model"
            first = builder.add_assertion(first, builder("And", is_truncated, is_candidate), message)
        return [first, *others]

    def _build_long_text_pattern(self) -> str:
        """Return a pattern for the first projection of any string that starts as one of `long_texts`."""
        length = min(MAX_PREFIX_CHARACTERS // len(self.long_texts), MAX_CHARACTERS // 2)
        prefixes = {self.project(text[:length])[0] for text in self.long_texts}
        return f"(?:{'|'.join(map(re.escape, sorted(prefixes)))}).*"

    def _build_symbol_table(self) -> tuple[list[str], NDArray[np.object_]]:
        """Return a pattern for each bit of a character's symbol, and the outputs `[symbols, projections]`.

        Characters that fold alike share a symbol. The end of a string sets no bit, and a character outside
        the alphabet sets all. One more bit, the highest, is set if whitespace precedes the character.
        """
        characters_by_output: dict[str, str] = defaultdict(str)
        for character in sorted({*self.alphabet, *_find_foldable_characters()}):
            output = unicodedata.normalize("NFD", self.fold(character))
            if collapse_whitespace(character) and self.alphabet.issuperset(output):
                characters_by_output[output] += character
        outputs = ["", *characters_by_output]
        bit_count = len(outputs).bit_length()
        outputs += [UNKNOWN_CHARACTER] * (2**bit_count - len(outputs))
        outputs += [" " + output.removeprefix(" ") for output in outputs]
        bit_patterns = []
        for bit in range(bit_count):
            groups = enumerate(characters_by_output.values(), start=1)
            unset = "".join(characters for symbol, characters in groups if not symbol >> bit & 1)
            bit_patterns.append(f"[{SEPARATOR}]*[^{SEPARATOR}{re.escape(unset)}]")
        bit_patterns.append(f"[{SEPARATOR}]+[^{SEPARATOR}]")
        return bit_patterns, np.array(list(map(self._filter_marks, outputs)), object)

    def _filter_marks(self, text: str) -> list[str]:
        """Return, for each combining class, the decomposed `text` without the marks of other classes."""
        return [
            "".join(character for character in text if unicodedata.combining(character) in (0, mark_class))
            for mark_class in self.combining_classes
        ]


@cache
def _find_foldable_characters() -> list[str]:
    return [
        character
        for character in map(chr, FOLDABLE_CODE_POINTS)
        if character != character.casefold() or not unicodedata.is_normalized("NFKD", character)
    ]
