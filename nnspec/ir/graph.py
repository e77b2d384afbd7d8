"""The graph: named nodes in topological order, each an operator applied to earlier nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from nnspec.ir.arrays import Array, Params


class TensorType(NamedTuple):
    """The type of a value `[..., width]`. Leading axes are batch axes."""

    width: int
    kind: Literal["float", "code", "tokens"] = "float"


@dataclass(frozen=True)
class Op(ABC):
    """An operator. It is hashable and holds no array: each of its `str` fields is a key of `params`."""

    @property
    def parameter_names(self) -> list[str]:
        return [value for value in vars(self).values() if isinstance(value, str)]

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        """Return the result's type, or raise `TypeError`. By default, all types are one float type."""
        return validate_types(self, TensorType(inputs[0].width), *inputs)

    @abstractmethod
    def apply(self, params: Params, *inputs: Array) -> Array:
        """Compute the result, in NumPy or in JAX."""


@dataclass(frozen=True)
class Input(Op):
    """A placeholder for a value that the caller supplies."""

    type: TensorType

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        return self.type

    def apply(self, params: Params, *inputs: Array) -> Array:
        raise ValueError(f"no value was given for a graph input of {self.type}")


def validate_types(op: Op, expected: TensorType, *inputs: TensorType) -> TensorType:
    """Return `expected`, which each of `inputs` must equal."""
    if any(actual != expected for actual in inputs):
        raise TypeError(f"{op} expects inputs of {expected}, got {list(inputs)}")
    return expected


class Node(NamedTuple):
    name: str
    op: Op
    inputs: tuple[str, ...]
    type: TensorType


@dataclass(frozen=True)
class Graph:
    """A DAG whose last node is its output. It is hashable, so `jit` takes it as a static argument."""

    nodes: tuple[Node, ...]

    def __getitem__(self, name: str) -> Node:
        return self._nodes_by_name[name]

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties: a string's hash differs between processes."""
        return {"nodes": self.nodes}

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    def get_input_types(self, node: Node) -> list[TensorType]:
        return [self[name].type for name in node.inputs]

    def find_nodes(self, op_type: type) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, op_type)]

    def extract_subgraph(self, output: str) -> Graph:
        """Return the node `output` with the nodes that it depends on."""
        required = {output}
        for node in reversed(self.nodes):
            if node.name in required:
                required.update(node.inputs)
        return Graph(tuple(node for node in self.nodes if node.name in required))

    def interpret[Value](self, rule: Callable[..., Value], inputs: Mapping[str, Value]) -> dict[str, Value]:
        """Return each node's value: the one in `inputs`, or else `rule(node, *input_values)`.

        Every forward interpreter is such a rule: evaluation, training, export, intervals and signs.
        """
        values = dict(inputs)
        for node in self.nodes:
            if node.name not in values:
                values[node.name] = rule(node, *(values[name] for name in node.inputs))
        return values

    def evaluate(self, params: Params, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return each node's value `[..., width]` in inference mode."""
        return self.interpret(lambda node, *operands: node.op.apply(params, *operands), inputs)

    @cached_property
    def _nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def _hash(self) -> int:
        return hash(self.nodes)


class GraphBuilder:
    """Appends nodes, inferring and checking their types."""

    def __init__(self, params: Params | None = None) -> None:
        self.nodes: dict[str, Node] = {}
        self.params: Params = dict(params or {})

    def add_node(self, name: str, op: Op, *inputs: str) -> str:
        """Append `op` applied to the nodes `inputs`, and return `name`."""
        if name in self.nodes:
            raise ValueError(f"the graph already has a node named {name!r}")
        input_types = (self.nodes[source].type for source in inputs)
        self.nodes[name] = Node(name, op, inputs, op.infer_type(self.params, *input_types))
        return name

    def add_layer(self, name: str, op_type: Callable[..., Op], *inputs: str, **arrays: Any) -> str:
        """Append an operator whose fields are the keys of `arrays`, each stored as `<name>.<key>`."""
        self.params |= {f"{name}.{key}": array for key, array in arrays.items()}
        return self.add_node(name, op_type(**{key: f"{name}.{key}" for key in arrays}), *inputs)

    def get_width(self, name: str) -> int:
        return self.nodes[name].type.width

    def copy_node(self, node: Node, *inputs: str) -> str:
        return self.add_node(node.name, node.op, *inputs)

    def build_graph(self, output: str) -> tuple[Graph, Params]:
        """Return the graph of `output` and its parameters, without whatever `output` does not depend on."""
        graph = Graph(tuple(self.nodes.values())).extract_subgraph(output)
        return graph, {name: self.params[name] for node in graph.nodes for name in node.op.parameter_names}
