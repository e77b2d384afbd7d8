"""The docstrings of a model's fields, as descriptions in its JSON Schema.

Pydantic's `use_attribute_docstrings` would parse the source of every model in every process.
"""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic import BaseModel


def add_field_descriptions(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Add each field's docstring to its entry in `schema`, the JSON Schema of `model`."""
    docstrings: dict[str, str | None] = {}
    for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        docstrings |= _read_field_docstrings(base)
    for name, field in model.model_fields.items():
        if docstring := docstrings.get(name):
            schema["properties"][field.alias or name]["description"] = docstring


def _read_field_docstrings(model: type) -> dict[str, str | None]:
    """Return the docstring, if any, of each field that `model` itself declares."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings: dict[str, str | None] = {}
    for statements in pairwise([*definition.body, None]):
        match statements:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                docstrings[name] = inspect.cleandoc(docstring)
            case ast.AnnAssign(ast.Name(name)), _:
                docstrings[name] = None
    return docstrings
