"""The schema's base model, validation errors, tagged unions and shared field types."""

import keyword
import operator
import unicodedata
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import reduce
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError, core_schema

from nnspec.spec.schema.descriptions import add_field_descriptions

KeyPath = tuple[str | int, ...]


class ValidationIssue(NamedTuple):
    """An error at the key `path` of a spec. `SpecSource.locate_issue` adds its line and column."""

    path: KeyPath
    message: str
    hint: str = ""


class SpecModel(BaseModel):
    """The base of every schema model. It rejects type coercion, such as `true` to 1, and unknown keys."""

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        json_schema_extra=add_field_descriptions,
        defer_build=True,
    )


def make_validation_error(message: str, hint: str = "", key: str | None = None) -> PydanticCustomError:
    """Return the error for a validator to raise. `key` names the invalid field of the validated model."""
    return PydanticCustomError("rule", "{message}", {"message": message, "hint": hint, "key": key})


class _DeferredSchema:
    """Annotates a model in a union, so that its schema is built only when a value selects it."""

    def __init__(self, model: type[SpecModel]) -> None:
        self.model = model

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(self.model.model_validate)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        self.model.model_rebuild()
        # Only a nested schema becomes a `$ref`.
        return handler(core_schema.definitions_schema(self.model.__pydantic_core_schema__, []))


def _annotate_member(model: type[SpecModel], tag: str) -> Any:
    """A recursive model is not deferred, since its JSON Schema would then be generated endlessly."""
    is_recursive = not model.__pydantic_fields_complete__
    return Annotated[model, Tag(tag)] if is_recursive else Annotated[model, _DeferredSchema(model), Tag(tag)]


def make_tagged_union(
    models: Mapping[str, type[SpecModel]], get_kind: Callable[[dict[str, Any]], object], message: str
) -> Any:
    """Return a union type that validates a mapping as `models[get_kind(mapping)]`.

    Any other value fails with `message`. Tags are `<kind>`, to distinguish them from keys in error locations.
    """

    def get_tag(value: Any) -> str | None:
        for kind, model in models.items():
            if type(value) is model or (isinstance(value, dict) and get_kind(value) == kind):
                return f"<{kind}>"
        return None

    members = [_annotate_member(model, f"<{kind}>") for kind, model in models.items()]
    discriminator = Discriminator(
        get_tag, custom_error_type=f"kind {' '.join(models)}", custom_error_message=message
    )
    return Annotated[reduce(operator.or_, members), discriminator]


def make_typed_union(models: Mapping[str, type[SpecModel]]) -> Any:
    """Return a union type discriminated by the key `type`. A string is shorthand for `{type: string}`."""
    union = make_tagged_union(models, lambda value: value.get("type"), "needs a known type")
    type_name: Any = Literal[tuple(models)]
    return Annotated[
        union,
        BeforeValidator(
            lambda value: {"type": value} if isinstance(value, str) else value,
            json_schema_input_type=union | type_name,
        ),
    ]


def merge_union_errors(expected: str) -> WrapValidator:
    """Return a validator that replaces an untagged union's error for each member with a single error."""

    def validate_union(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("union", "should be {expected}", {"expected": expected}) from None

    return WrapValidator(validate_union)


def _validate_identifier(name: str) -> str:
    # Python's parser normalises identifiers to NFKC, so an expression could not refer to any other form.
    if not name.isidentifier() or keyword.iskeyword(name) or unicodedata.normalize("NFKC", name) != name:
        raise make_validation_error(
            f"{name!r} cannot be a name: use letters, digits and underscores, and no Python keyword",
            f"Choose another name, and add `column: {name!r}` to select the table's column.",
        )
    return name


def _validate_range(bounds: list[float]) -> list[float]:
    if bounds[0] > bounds[1]:
        raise make_validation_error(f"a range is [lower, upper], got {bounds}", f"Write {bounds[::-1]}.")
    return bounds


def _validate_classes(classes: list[Any]) -> list[Any]:
    if len(set(classes)) < len(classes):
        raise make_validation_error(f"classes must be distinct, got {classes}", "Remove the duplicate.")
    return classes


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Label = bool | int | float | str
DeclaredLabel = Annotated[Label, merge_union_errors("a string, a number, true or false")]
Name = Annotated[str, AfterValidator(_validate_identifier)]
Count = Annotated[int, Field(ge=1)]
Range = Annotated[list[float], Field(min_length=2, max_length=2), AfterValidator(_validate_range)]
Classes = Annotated[list[DeclaredLabel], Field(min_length=2), AfterValidator(_validate_classes)]
TwoClasses = Annotated[Classes, Field(max_length=2)]
NullValues = Annotated[
    list[DeclaredLabel], BeforeValidator(_to_list, json_schema_input_type=list[Label] | Label)
]
Numbers = Annotated[list[float], BeforeValidator(_to_list, json_schema_input_type=list[float] | float)]


def parse_iso_timestamp(text: str) -> float:
    """Return the Unix time of an ISO 8601 date, or raise `ValueError`. The default time zone is UTC."""
    parsed = datetime.fromisoformat(text)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
