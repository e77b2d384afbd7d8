"""The base class of the values that a model file's JSON header stores."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field


class SerializableModel(BaseModel):
    """An immutable value that is stored in a model file's JSON header."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="constants")

    def replace_fields(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`. Unlike `model_copy`, it drops the cached properties."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**fields | changes)


def create_optional_field(default: Any, **constraints: Any) -> Any:
    """Return a field that is left out of the JSON while it equals `default`."""
    return Field(default, exclude_if=lambda value: value == default, **constraints)
