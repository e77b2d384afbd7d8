"""Builds an ONNX model one operator at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSETS = {"": 20, "ai.onnx.ml": 4}
"""The oldest that have `Gelu`, `RegexFullMatch`, and a `LabelEncoder` for float64."""


class OnnxBuilder:
    def __init__(self, name_ids: Iterator[int] | None = None) -> None:
        """A subgraph takes the `name_ids` of its parent, since names must be distinct across both."""
        self.graph, self._name_ids = onnx.GraphProto(), name_ids or itertools.count()

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its result.

        An operand is a tensor's name, or else an array or a NumPy scalar, which becomes an initializer.
        """
        return self.add_node(operator, 1, *operands, **attributes)[0]

    def add_node(self, operator: str, result_count: int, *operands: Any, **attributes: Any) -> list[str]:
        """Add a node, and return the names of its first `result_count` results."""
        inputs = [
            operand if isinstance(operand, str) else self._add_initializer(operand) for operand in operands
        ]
        results = [self._generate_name() for _ in range(result_count)]
        self.graph.node.append(helper.make_node(operator, inputs, results, **attributes))
        return results

    def add_string_loop(
        self, add_step: Callable[..., tuple[str, ...]], max_iterations: int, condition: str, *state: str
    ) -> list[str]:
        """Add a loop that runs while `condition`, and return the final value of the string tensors `state`.

        `add_step(body, *state)` adds an iteration to the builder `body`. It returns `(condition, *state)`.
        """
        body = OnnxBuilder(self._name_ids)
        body.graph.name = self._generate_name()
        iteration, previous_condition, *inputs = (self._generate_name() for _ in range(2 + len(state)))
        next_condition, *outputs = add_step(body, *inputs)
        body.graph.input.append(_make_value_info(iteration, np.int64, []))
        body.graph.input.append(_make_value_info(previous_condition, np.bool_, []))
        body.graph.input.extend(_make_value_info(name, object) for name in inputs)
        body.graph.output.append(_make_value_info(next_condition, np.bool_, []))
        body.graph.output.extend(_make_value_info(name, object) for name in outputs)
        return self.add_node("Loop", len(state), np.int64(max_iterations), condition, *state, body=body.graph)

    def add_assertion(self, tensor: str, is_invalid: str, message: str) -> str:
        """Return `tensor`, or fail at run time if any of `is_invalid` is true.

        ONNX has no assertion. This indexes out of range, and the error quotes the node's name.
        """
        invalid_count = self("ReduceSum", self.add_cast(is_invalid, np.int64), keepdims=0)
        node_name = f"{self._generate_name()}: {message}"
        unit_shape = self("Gather", np.ones((1, 1), np.int64), invalid_count, name=node_name)
        return self("Expand", tensor, unit_shape)

    def add_cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self("Cast", tensor, to=_get_tensor_type(dtype))

    def gather_columns(self, matrix: str, indices: ArrayLike) -> str:
        """Return `matrix[:, indices]`."""
        return self("Gather", matrix, np.asarray(indices, np.int64), axis=1)

    def expand_to_column(self, vector: str) -> str:
        return self("Unsqueeze", vector, np.array([1], np.int64))

    def concat_columns(self, matrices: list[str]) -> str:
        return matrices[0] if len(matrices) == 1 else self("Concat", *matrices, axis=1)

    def concat_strings(self, first: Any, *others: Any) -> str:
        """Concatenate string operands element by element."""
        return str(reduce(partial(self, "StringConcat"), others, first))

    def split_once(self, strings: str, delimiter: str) -> tuple[str, str]:
        """Return the substrings of `strings` `[rows]` before and after the first `delimiter`, if any."""
        # The result has a column per substring. An additional row ensures two, even for no `strings`.
        extended = self("Concat", np.array([delimiter], object), strings, axis=0)
        substrings, _ = self.add_node("StringSplit", 2, extended, delimiter=delimiter, maxsplit=1)
        start, stop = np.array([[1], [np.iinfo(np.int64).max]], np.int64)
        substrings = self("Slice", substrings, start, stop)
        return self.gather_columns(substrings, 0), self.gather_columns(substrings, 1)

    def add_input(self, name: str, dtype: DTypeLike, *width: int) -> str:
        """Declare an input `[rows]` or `[rows, width]`, and return `name`."""
        self.graph.input.append(_make_value_info(name, dtype, ["rows", *width]))
        return name

    def add_output(self, name: str, tensor: str, dtype: DTypeLike) -> None:
        """Declare `tensor` `[rows]` as the output `name`."""
        self.graph.node.append(helper.make_node("Identity", [tensor], [name]))
        self.graph.output.append(_make_value_info(name, dtype, ["rows"]))

    def build_model(self, name: str, description: str) -> onnx.ModelProto:
        self.graph.name, domains = name, {node.domain for node in self.graph.node}
        opsets = [helper.make_opsetid(domain, OPSETS[domain]) for domain in sorted(domains)]
        # `make_model` would declare the newest IR version, which most runtimes cannot read yet.
        return helper.make_model_gen_version(
            self.graph, opset_imports=opsets, producer_name="nnspec", doc_string=description
        )

    def _add_initializer(self, array: ArrayLike) -> str:
        name = self._generate_name()
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def _generate_name(self) -> str:
        return f"nnspec/{next(self._name_ids)}"


def _make_value_info(
    name: str, dtype: DTypeLike, shape: Sequence[int | str] | None = None
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _get_tensor_type(dtype), shape)


def _get_tensor_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
