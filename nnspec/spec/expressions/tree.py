"""The typed expression tree, in which every name is resolved.

A value is a number or a Boolean, or a vector of either. A Boolean is 1 or 0, so it is also a number. Logic is
three-valued (Kleene's): a comparison with NaN is NaN, and `and` and `or` are NaN unless another operand
decides them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

UNKNOWN_SIZE = 0
"""The size of a vector whose columns or classes the data has not yet determined."""

NUMPY_NAMES = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "divide",
    "//": "floor_divide",
    "%": "mod",
    "**": "power",
    "neg": "negative",
    "min": "minimum",
    "max": "maximum",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
"""The NumPy ufunc of each element-wise function or inequality whose name differs from it."""

ValueKind = Literal["number", "integer", "boolean"]
Operator = Literal["<", "<=", ">", ">=", "==", "!="]


def select_kind(*, is_boolean: bool, is_integer: bool) -> ValueKind:
    if is_boolean:
        return "boolean"
    return "integer" if is_integer else "number"


def promote_kinds(nodes: Iterable[Expr]) -> ValueKind:
    """Return the narrowest kind that includes the values of all `nodes`."""
    kinds = {node.kind for node in nodes}
    return select_kind(is_boolean=kinds == {"boolean"}, is_integer="number" not in kinds)


@dataclass(frozen=True, kw_only=True)
class Expr:
    """A node of the tree. Nodes are hashable, and compare by structure."""

    kind: ValueKind = "number"
    size: int | None = None
    """The element count of a vector, or `None` for a scalar."""
    text: str = field(default="", compare=False, repr=False)
    """The source text, for messages."""

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        values = (getattr(self, attribute.name) for attribute in fields(self))
        items = (item for value in values for item in (value if isinstance(value, tuple) else (value,)))
        return tuple(item for item in items if isinstance(item, Expr))

    @cached_property
    def node_count(self) -> int:
        """The size of the tree, counting a shared node once for each use."""
        return 1 + sum(child.node_count for child in self.children)

    def walk(self) -> Iterator[Expr]:
        """Yield this node and its descendants in preorder."""
        yield self
        for child in self.children:
            yield from child.walk()

    def map_children(self, transform: Callable[[Expr], Expr]) -> Expr:
        """Return a copy of this node in which each child is replaced by `transform(child)`."""
        if not self.children:
            return self
        names = [attribute.name for attribute in fields(self)]
        return replace(self, **{name: _map_field(transform, getattr(self, name)) for name in names})


def _map_field(transform: Callable[[Expr], Expr], value: Any) -> Any:
    """A recursive closure would form a reference cycle, which keeps the arrays of `transform` alive."""
    if isinstance(value, tuple):
        return tuple(_map_field(transform, item) for item in value)
    return transform(value) if isinstance(value, Expr) else value


@dataclass(frozen=True)
class Constant(Expr):
    value: float


@dataclass(frozen=True)
class FieldReference(Expr):
    """The base of the leaves that read the input or output `name`."""

    name: str


class Value(FieldReference):
    """A number, date, vector or image input, or a number or vector output, in raw units."""


@dataclass(frozen=True)
class ClassEquals(FieldReference):
    """Whether a binary or category field has the class `index`. A missing or unseen value has no class."""

    index: int


@dataclass(frozen=True)
class ClassValue(FieldReference):
    """`class_values` at the class index of a binary or category field. A missing or unseen value is NaN."""

    class_values: tuple[float, ...]


class Probability(FieldReference):
    """The probability of a binary output's positive class, or a category output's probability vector."""


class Logit(FieldReference):
    """An output's pre-activation values, in the network's units."""


class Missing(FieldReference):
    """Whether an input, or each element of a vector input, is a missing value."""


@dataclass(frozen=True)
class TextMatch(FieldReference):
    """Whether a text input equals `pattern` or, with `is_substring`, contains it."""

    pattern: str
    is_substring: bool


@dataclass(frozen=True)
class Hidden(Expr):
    """The activations of the dense layer at the index `layer` of the spec's `hidden`."""

    layer: int


@dataclass(frozen=True)
class Weight(Expr):
    """Parameters in raw units. At most one of the indices `unit` and `element` is `None`, meaning all."""

    layer: str
    """An output's name, or `hidden[0]`."""
    unit: int | None
    source: str | None
    """An input's name or `hidden[0]`, or `None` for the bias."""
    element: int | None


@dataclass(frozen=True)
class Metric(Expr):
    """`parameters`, or a metric or statistic that `measured` reads, such as `accuracy`."""

    name: str


@dataclass(frozen=True)
class Vector(Expr):
    items: tuple[Expr, ...]


@dataclass(frozen=True)
class Element(Expr):
    vector: Expr
    index: int


@dataclass(frozen=True)
class Apply(Expr):
    """An element-wise function. Scalar arguments broadcast to the size of vector arguments.

    One argument: `neg abs exp log sqrt sin cos`. Two: `+ - * / // % ** min max`, `round` (value, digits)
    and `take` (vector, computed index). Three: `if` (condition, value if true, value if false).
    """

    function: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Reduce(Expr):
    """`sum`, `min`, `max`, `argmax`, `all` or `any` of a vector."""

    function: str
    vector: Expr


@dataclass(frozen=True)
class Compare(Expr):
    """An element-wise comparison. The sides are equal if they differ by at most `within`.

    On an inequality, `within` is the margin that a proof must leave for float64 rounding of the sides.
    """

    operator: Operator
    left: Expr
    right: Expr
    within: float = 0.0
    derives_tolerance: bool = False
    """Whether the tolerance is the sides' rounding error bound for each row, instead of `within`."""


@dataclass(frozen=True)
class Not(Expr):
    operand: Expr


@dataclass(frozen=True)
class And(Expr):
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Or(Expr):
    operands: tuple[Expr, ...]


def get_conjuncts(node: Expr | None) -> list[Expr]:
    """Return the conditions whose conjunction is `node`, flattening nested `and`s."""
    if isinstance(node, And):
        return [conjunct for operand in node.operands for conjunct in get_conjuncts(operand)]
    return [] if node is None else [node]


def get_element_conjuncts(node: Expr | None) -> list[Expr]:
    """Return the conjuncts of `node` with each `all(...)` unwrapped, so that some are vectors."""
    conditions = (
        conjunct.vector if isinstance(conjunct, Reduce) and conjunct.function == "all" else conjunct
        for conjunct in get_conjuncts(node)
    )
    return [conjunct for condition in conditions for conjunct in get_conjuncts(condition)]
