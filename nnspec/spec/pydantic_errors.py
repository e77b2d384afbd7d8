"""Converting Pydantic's errors to validation issues that name the rule, the value and a fix."""

import json
import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nnspec.errors import suggest_name, truncate_text
from nnspec.spec.schema.base import KeyPath, SpecModel, ValidationIssue
from nnspec.spec.schema.spec import Spec

MAX_ISSUES = 200
TYPE_NAMES = {"a integer": "an integer", "a boolean": "true or false", "a dictionary": "a mapping"}
HINTS = {
    "int_type": "Write an integer, without quotes.",
    "float_type": "Write a number, with a decimal point and without quotes.",
    "finite_number": "Write a finite number.",
    "bool_type": "Write true or false.",
    "string_type": "Put quotes around it.",
    "list_type": "Write a list in square brackets.",
    "dict_type": "Write keys and values, as in {key: value}.",
    "model_type": "Write keys and values, as in {key: value}.",
    "too_short": "Add the missing items.",
    "too_long": "Remove the extra items.",
}


def convert_errors(error: ValidationError) -> Iterator[ValidationIssue]:
    """Yield an issue for each error. A misspelt key is not also reported as a missing key."""
    details = error.errors(include_url=False)[:MAX_ISSUES]
    issues = [_convert_error(detail) for detail in details]
    suggestions = {(issue.path[:-1], issue.hint) for issue in issues}
    for detail, issue in zip(details, issues, strict=True):
        if (
            detail["type"] != "missing"
            or (issue.path[:-1], f"Did you mean {issue.path[-1]!r}?") not in suggestions
        ):
            yield issue


def _convert_error(detail: ErrorDetails) -> ValidationIssue:
    path: KeyPath = tuple(key for key in detail["loc"] if not _is_tag(key) and key != "[key]")
    value, context = detail["input"], detail.get("ctx", {})
    rule = _simplify_message(detail["msg"])
    hint = _suggest_syntax_fix(value) or HINTS.get(detail["type"], "Change the value to satisfy this rule.")
    match detail["type"].split():
        case ["rule"]:
            return ValidationIssue(
                (*path, context["key"]) if context["key"] else path, detail["msg"], context["hint"]
            )
        case ["extra_forbidden"]:
            syntax_hint = _suggest_syntax_fix(path[-1]) if value is None else ""
            valid_keys = _list_valid_keys(detail["loc"][:-1])
            return ValidationIssue(path, "unknown key", syntax_hint or suggest_name(path[-1], valid_keys))
        case ["missing"]:
            return ValidationIssue(path, "this key is required", "Add it.")
        case ["kind", *kinds]:
            # The discriminator is the value of `type` or, for a claim or a data source, one of the keys.
            value = discriminator = value.get("type", value) if isinstance(value, dict) else value
            if isinstance(value, dict):
                discriminator = "" if "type" in rule else next(iter(value), "")
            hint = suggest_name(discriminator, kinds)
        case ["literal_error"]:
            hint = suggest_name(value, re.findall(r"'([^']*)'", context["expected"]))
        case ["model_type"]:
            rule = "should be a mapping"
    value_text = truncate_text(json.dumps(value, ensure_ascii=False, default=str))
    return ValidationIssue(path, f"{rule}, got {value_text}", hint)


def _simplify_message(message: str) -> str:
    """Drop the subject of Pydantic's `message`, and use YAML's type names."""
    rule = re.sub(r"^(Input|List|Dictionary|String|Value) | after validation.*| valid(?= )", "", message)
    for python_name, yaml_name in TYPE_NAMES.items():
        rule = rule.replace(python_name, yaml_name)
    return rule[0].lower() + rule[1:]


def _suggest_syntax_fix(value: Any) -> str:
    """Return a hint if `value` results from a YAML typo, as `key:` and `key:value` do, or else `""`."""
    if value is None:
        return "Give it a value, or remove the key."
    lacks_space = isinstance(value, str) and re.match(r"\w+(:\S| ?=)", value)
    return "Write `key: value`, with a space after the colon." if lacks_space else ""


def _is_tag(key: str | int) -> bool:
    return isinstance(key, str) and re.fullmatch(r"<\w+>", key) is not None


def _list_valid_keys(location: KeyPath) -> list[str]:
    """Return the keys of the model at a Pydantic error `location`, which includes union tags."""
    models: list[tuple[str | None, type[SpecModel]]] = [(None, Spec)]
    for key in location:
        if _is_tag(key):
            models = [(None, model) for tag, model in models if tag == key]
        elif models and models[0][0] is None and key in models[0][1].model_fields:
            models = list(_find_models(models[0][1].model_fields[str(key)].annotation))
    return [field.alias or name for _, model in models for name, field in model.model_fields.items()]


def _find_models(annotation: Any) -> Iterator[tuple[str | None, type[SpecModel]]]:
    """Yield `(tag, model)` for each model in a type annotation. The tag is `None` outside a tagged union."""
    arguments = get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, SpecModel):
        yield None, annotation
    elif arguments and hasattr(arguments[-1], "tag"):
        yield arguments[-1].tag, arguments[0]
    else:
        for argument in arguments:
            yield from _find_models(argument)
