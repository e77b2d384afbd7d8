"""Batched evaluation of expression trees, in NumPy or in a module with the same interface, such as JAX's."""

from collections.abc import Callable, Hashable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.spec.expressions import tree
from nnspec.spec.expressions.error_bounds import ErrorBounds
from nnspec.spec.expressions.parser import parse_expression
from nnspec.spec.expressions.scope import Scope, Symbol
from nnspec.spec.expressions.terms import to_number
from nnspec.spec.expressions.tree import NUMPY_NAMES, Expr

ValueCache = dict[Hashable, tuple[Expr, Any]]
"""Nodes with their values or tolerances, by `id(node)`. Holding a node prevents the reuse of its id."""


class ExpressionEvaluator:
    """Maps a node to its float values `[..., size]`. A scalar has size 1, and a Boolean is 0, 1 or NaN.

    Args:
        evaluate_leaf: Returns the values of a leaf other than a constant.
        xp: The array module.
        cache: Values that are already computed. It is updated in place.
        leaf_error: Returns the rounding error bound of a leaf, from which default tolerances are derived.
            With `None`, none is derived: a gradient needs no tolerance.
    """

    def __init__(
        self,
        evaluate_leaf: Callable[[Expr], Any],
        xp: Any = np,
        cache: ValueCache | None = None,
        leaf_error: Callable[[Expr], Any] | None = lambda _: 0.0,
    ) -> None:
        self.evaluate_leaf, self.xp, self.leaf_error = evaluate_leaf, xp, leaf_error
        self._cache = {} if cache is None else cache

    def __call__(self, node: Expr) -> Any:
        if id(node) not in self._cache:
            with np.errstate(all="ignore"):
                self._cache[id(node)] = node, self._compute_value(node)
        return self._cache[id(node)][1]

    def get_tolerance(self, node: tree.Compare) -> Any:
        """Return the maximum absolute difference at which the sides of `node` are equal."""
        if not node.derives_tolerance or self.leaf_error is None:
            return node.within
        if (key := ("tolerance", id(node))) not in self._cache:
            error_bounds = ErrorBounds(self, self.leaf_error, is_tolerance=True)
            self._cache[key] = node, error_bounds.derive_tolerance(node)
        return self._cache[key][1]

    def _compute_value(self, node: Expr) -> Any:
        xp = self.xp
        match node:
            case tree.Constant(value):
                return xp.full((1, 1), value)
            case tree.Vector(items):
                return xp.concatenate(xp.broadcast_arrays(*map(self, items)), axis=-1)
            case tree.Element(vector, index):
                return self(vector)[..., index : index + 1]
            case tree.Apply("round", (argument, tree.Constant(digits))):
                return xp.round(self(argument), int(digits))
            case tree.Apply("if", (condition, if_true, if_false)):
                selected = xp.where(self(condition) == 1, self(if_true), self(if_false))
                return self._propagate_nan(selected, self(condition))
            case tree.Apply("take", (vector, index)):
                return self._take_element(self(vector), self(index))
            case tree.Apply(function, arguments):
                return getattr(xp, NUMPY_NAMES.get(function, function))(*map(self, arguments))
            case tree.Reduce("all" | "any" as function, vector):
                absorbing_value = float(function == "any")
                is_decided = (self(vector) == absorbing_value).any(-1, keepdims=True)
                return xp.where(is_decided, absorbing_value, self(vector).max(-1, keepdims=True))
            case tree.Reduce("argmax", vector):
                max_index = self(vector).argmax(-1, keepdims=True)
                return self._propagate_nan(max_index, self(vector).max(-1, keepdims=True))
            case tree.Reduce(function, vector):
                return getattr(xp, function)(self(vector), axis=-1, keepdims=True)
            case tree.Compare():
                return self._propagate_nan(self._compare_sides(node), self(node.left), self(node.right))
            case tree.Not(operand):
                return 1 - self(operand)
            case tree.And(operands) | tree.Or(operands):
                values, absorbing_value = list(map(self, operands)), float(isinstance(node, tree.Or))
                is_decided = reduce(xp.logical_or, [value == absorbing_value for value in values])
                return xp.where(is_decided, absorbing_value, reduce(xp.maximum, values))
        return self.evaluate_leaf(node)

    def _take_element(self, vector: Any, index: Any) -> Any:
        """Return `vector` `[..., size]` at `index` `[..., 1]`, or NaN where the index is out of range."""
        xp, size = self.xp, vector.shape[-1]
        one_hot = xp.where(index < 0, index + size, index) == xp.arange(size)[None]
        element = xp.where(one_hot, vector, 0.0).sum(-1, keepdims=True)
        return xp.where(one_hot.any(-1, keepdims=True), element, xp.nan)

    def _compare_sides(self, node: tree.Compare) -> Any:
        left, right = self(node.left), self(node.right)
        if node.operator in NUMPY_NAMES:
            return getattr(self.xp, NUMPY_NAMES[node.operator])(left, right)
        is_equal = (left == right) | (abs(left - right) <= self.get_tolerance(node))
        return is_equal if node.operator == "==" else ~is_equal

    def _propagate_nan(self, result: Any, *operands: Any) -> Any:
        is_nan = reduce(self.xp.logical_or, map(self.xp.isnan, operands))
        if self.xp is np and is_nan.shape == result.shape and not is_nan.any():
            return result.astype(np.result_type(result, np.nan))  # It takes a tenth of the time of `where`.
        return self.xp.where(is_nan, self.xp.nan, result)


def evaluate_function(text: str, values: Mapping[str, NDArray[Any]]) -> NDArray[np.float64]:
    """Parse and evaluate `text`. Each of `values`, and the result, is `[rows]` or `[rows, size]`."""
    symbols = {
        name: Symbol(
            name,
            "number" if array.ndim == 1 else "vector",
            size=None if array.ndim == 1 else array.shape[1],
            is_integer=bool((array % 1 == 0).all()),
            is_boolean=bool(np.isin(array, (0, 1)).all()),
        )
        for name, array in values.items()
    }
    node = to_number(parse_expression(text, Scope(symbols, metrics=())))

    def evaluate_leaf(leaf: Any) -> Any:
        matrix = np.asarray(values[leaf.name], float).reshape(len(values[leaf.name]), -1)
        return np.isnan(matrix) * 1.0 if isinstance(leaf, tree.Missing) else matrix

    result: NDArray[np.float64] = ExpressionEvaluator(evaluate_leaf)(node)
    return result[:, 0] if node.size is None else result
