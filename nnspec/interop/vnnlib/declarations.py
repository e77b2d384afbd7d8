"""The networks that a VNN-LIB 2.0 property declares, and the variables that they introduce."""

import re
from dataclasses import dataclass, field
from math import prod
from operator import ge
from typing import NamedTuple

from nnspec.errors import Location, NnspecError, suggest_name
from nnspec.interop.vnnlib.formulas import Variable
from nnspec.interop.vnnlib.s_expressions import SExpression

SUBSCRIPTED_NAME = re.compile(r"([A-Za-z]\w*)\s*(?:\[((?:\s*\d{1,9}\s*,)*(?:\s*\d{1,9})?)\s*\])?")
ELEMENT_TYPES = ("real", "float32", "float64")
TENSOR_KINDS = {"declare-input": "X", "declare-output": "Y"}


class TensorDeclaration(NamedTuple):
    name: str
    element_type: str
    shape: tuple[int, ...]
    kind: str
    offset: int
    """The index of its first element among the variables of its `kind`."""

    @property
    def size(self) -> int:
        return prod(self.shape)


class NetworkDeclaration(NamedTuple):
    name: str
    inputs: list[TensorDeclaration]
    outputs: list[TensorDeclaration]
    implementation: str
    """The name under which its ONNX file is given. It differs from `name` under `equal-to`."""


@dataclass
class Declarations:
    networks: dict[str, NetworkDeclaration] = field(default_factory=dict)
    tensors: dict[str, TensorDeclaration] = field(default_factory=dict)

    def declare_network(self, name: str, items: list[SExpression | str], location: Location) -> None:
        """Register `(declare-network name items...)`."""
        if name in self.networks:
            raise NnspecError(f"the network {name!r} is declared twice", "Rename one.", location)
        implementation, tensors = name, []
        for item in items:
            match item.items if isinstance(item, SExpression) else []:
                case ["equal-to" | "isomorphic-to" as relation, str(other)]:
                    if other not in self.networks:
                        message = f"{relation} must name an earlier network, got {other!r}"
                        raise NnspecError(message, suggest_name(other, self.networks), location)
                    if relation == "equal-to":
                        implementation = self.networks[other].implementation
                case [str(keyword), str(variable), str(type_text)] if keyword in TENSOR_KINDS:
                    tensors.append(self._declare_tensor(TENSOR_KINDS[keyword], variable, type_text, location))
                case ["declare-hidden", *_]:
                    hint = "Export a network whose output is that tensor."
                    raise NnspecError("declare-hidden is not supported", hint, location)
                case _:
                    message = "expected (declare-input X float32 [1, 5]), or the same with declare-output"
                    raise NnspecError(message, "", location)
        inputs, outputs = ([tensor for tensor in tensors if tensor.kind == kind] for kind in "XY")
        if not inputs or not outputs:
            raise NnspecError(f"the network {name!r} must declare an input and an output", "", location)
        self.networks[name] = NetworkDeclaration(name, inputs, outputs, implementation)

    def find_variable(self, token: str, location: Location) -> Variable | None:
        """Return the element that `token`, such as `X[0, 1]`, refers to, or `None` if it names no tensor."""
        name, indices = _split_subscript(token)
        if (tensor := self.tensors.get(name)) is None:
            return None
        if len(indices) != len(tensor.shape) or any(map(ge, indices, tensor.shape, strict=True)):
            message = f"{token[:40]} is not an element of {name}, which has the shape {list(tensor.shape)}"
            raise NnspecError(message, "Give one zero-based index for each axis.", location)
        flat_index = 0
        for index, length in zip(indices, tensor.shape, strict=True):
            flat_index = flat_index * length + index
        return tensor.kind, tensor.offset + flat_index

    def _declare_tensor(self, kind: str, name: str, type_text: str, location: Location) -> TensorDeclaration:
        element_type, shape = _split_subscript(type_text)
        if name in self.tensors:
            raise NnspecError(f"the variable {name!r} is declared twice", "Rename one.", location)
        if element_type.lower() not in ELEMENT_TYPES:
            message = f"the type of {name} must be one of {', '.join(ELEMENT_TYPES)}, got {type_text[:40]!r}"
            raise NnspecError(message, "Declare it `real` for a result in real arithmetic.", location)
        offset = sum(tensor.size for tensor in self.tensors.values() if tensor.kind == kind)
        self.tensors[name] = TensorDeclaration(name, element_type.lower(), shape, kind, offset)
        return self.tensors[name]


def _split_subscript(token: str) -> tuple[str, tuple[int, ...]]:
    """Split `name[1, 2]` into the name and the integers. The name is empty if `token` has another form."""
    if not (match := SUBSCRIPTED_NAME.fullmatch(token)):
        return "", ()
    return match[1], tuple(map(int, (match[2] or "").replace(",", " ").split()))
