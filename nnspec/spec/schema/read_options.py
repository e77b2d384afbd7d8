"""The keys of `data` that override how a table file is parsed."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from nnspec.spec.schema.base import NullValues, SpecModel, make_validation_error

CHARACTER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "point": "."}


def _expand_character_name(value: object) -> object:
    return CHARACTER_NAMES.get(value, value) if isinstance(value, str) else value


def _validate_delimiter(text: str) -> str:
    if len(text) > 1 or not text.isascii() or text.isalnum() or text in ("\n", "\r", "\0"):
        raise make_validation_error(
            f"should be one punctuation character, got {text!r}", 'Write it in quotes, as in ";".'
        )
    return text


def _validate_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError, ValueError:
        raise make_validation_error(
            f"unknown text encoding {encoding!r}", "Try utf-8, cp1252, cp949 or utf-16."
        ) from None
    return encoding


Delimiter = Annotated[str, AfterValidator(_validate_delimiter)]


class ReadOptions(SpecModel):
    missing: NullValues = Field(default_factory=list)
    """Values that mean a missing value in any column, in addition to the standard ones."""
    separator: Annotated[Delimiter, BeforeValidator(_expand_character_name)] | None = None
    """The field delimiter: a character, `tab` or `space`. By default it is inferred from the header."""
    quote: Delimiter | None = None
    """The character that quotes fields containing a separator, or `""` for none."""
    decimal: (
        Annotated[
            Literal[".", ","],
            BeforeValidator(
                _expand_character_name, json_schema_input_type=Literal[".", ",", "point", "comma"]
            ),
        ]
        | None
    ) = None
    """The decimal separator, or `point` or `comma`. Needed only if the values are ambiguous."""
    encoding: Annotated[str, AfterValidator(_validate_encoding)] | None = None
    """The encoding of text files that have no byte-order mark. By default UTF-8."""
    names: list[str] | None = None
    """The column names, for a file with no header. `x1..x9` expands to a numbered sequence."""
    sheet: str | None = None
    """A workbook's sheet. By default, the first that has the spec's columns."""
