"""Running error analysis: a bound on the change of an expression's value, from bounds on its leaves."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from nnspec.spec.expressions import tree
from nnspec.spec.expressions.tree import Expr

if TYPE_CHECKING:
    from nnspec.spec.expressions.evaluator import ExpressionEvaluator

FLOAT64_ERROR = 2.0**-50
"""The relative error allowed for a float64 input, constant or operation: 4 ulps."""

PROOF_TOLERANCE_FACTOR = 3
"""The multiple of a derived tolerance that a proof uses. A proof covers every float32 evaluation, and two
evaluations can differ by twice the error of one."""

EXACT_FUNCTIONS = ("neg", "abs", "min", "max", "if", "take", "//")
"""The functions that add no rounding error."""


class ErrorBounds:
    """Maps a node to its absolute error bound `[..., size]`, the shape of its value. Results are cached.

    Args:
        evaluator: Computes the values around which errors are bounded.
        leaf_error: Returns the error bound of a leaf other than a constant.
        is_tolerance: If true, float64 rounding is included, and a discrete value, such as a Boolean, has
            no error. If false, a discrete value that could change has a positive error.
    """

    def __init__(
        self, evaluator: ExpressionEvaluator, leaf_error: Callable[[Expr], Any], is_tolerance: bool
    ) -> None:
        self.evaluator, self.leaf_error, self.is_tolerance = evaluator, leaf_error, is_tolerance
        self._cache: dict[int, tuple[Expr, Any]] = {}

    def __call__(self, node: Expr) -> Any:
        if id(node) not in self._cache:
            with np.errstate(all="ignore"):
                self._cache[id(node)] = node, self._compute_error(node)
        return self._cache[id(node)][1]

    def derive_tolerance(self, node: tree.Compare) -> Any:
        """Return the difference of the sides of `node` that rounding can cause, or 0 if it is unbounded."""
        error = self(node.left) + self(node.right)
        return np.where(np.isfinite(error), error, 0)

    def _compute_error(self, node: Expr) -> Any:
        """Return the error that `node` inherits from its children, plus its own rounding error."""
        value = self.evaluator(node)
        if self.is_tolerance and node.kind != "number" and not (abs(value) >= 2.0**53).any():
            return np.zeros_like(value, float)
        if not node.children:
            error = 0.0 if isinstance(node, tree.Constant) else self.leaf_error(node)
            is_rounded = (np.rint(value) != value) | (abs(value) >= 2.0**53)
        else:
            error = np.fmin(self._propagate_error(node, value), np.inf)  # NaN becomes infinite.
            if not any(self(child).all() for child in node.children):  # An exact case inherits no error.
                may_change = [self(child).any(-1, keepdims=True) for child in node.children]
                error = np.where(reduce(np.logical_or, may_change), error, 0.0)
            is_rounded = isinstance(node, tree.Apply | tree.Reduce) and node.function not in EXACT_FUNCTIONS
        if self.is_tolerance and np.any(is_rounded):
            rounding_error = FLOAT64_ERROR * abs(value)
            rounding_error[~(is_rounded & np.isfinite(value))] = 0
            error = error + rounding_error
        if np.shape(error) == value.shape:
            return error
        return np.broadcast_to(error, np.broadcast_shapes(np.shape(error), value.shape))

    def _propagate_error(self, node: Expr, value: Any) -> Any:
        """Return a bound on the change of `value`, the value of `node`, within its children's errors."""
        evaluate = self.evaluator
        match node:
            case tree.Vector(items):
                return np.concatenate(np.broadcast_arrays(*map(self, items)), axis=-1)
            case tree.Element(vector, index):
                return self(vector)[..., index : index + 1]
            case tree.Apply("+" | "-" | "neg" | "abs") | tree.Not():
                return sum(map(self, node.children))
            case tree.Apply("sin" | "cos", (argument,)):
                return np.minimum(self(argument), 1 + abs(value))
            case tree.Apply("if", (condition, if_true, if_false)):
                error = np.where(evaluate(condition) == 1, self(if_true), self(if_false))
                return np.where(self(condition) == 0, error, np.inf)
            case tree.Apply("take", (vector, index)):
                return np.where(self(index) == 0, self(vector).max(-1, keepdims=True), np.inf)
            case tree.Apply("round" | "//") if self.is_tolerance:
                return 0.0
            case tree.Apply("round", (argument, tree.Constant(digits))):
                return self._bound_at_corners(partial(np.round, decimals=int(digits)), [argument], value)
            case tree.Apply("%", (dividend, divisor)):
                quotient = evaluate(dividend) // evaluate(divisor)
                error = self(dividend) + abs(quotient) * self(divisor)
                if self.is_tolerance:
                    return np.minimum(error, abs(evaluate(divisor)) + self(divisor))
                may_wrap = self._bound_at_corners(np.floor_divide, [dividend, divisor], quotient) != 0
                return np.where(may_wrap, np.inf, error)
            case tree.Apply(function, arguments):
                # The remaining functions have their extremes at the corners of a box that has no pole.
                ufunc = getattr(np, tree.NUMPY_NAMES.get(function, function))
                error = self._bound_at_corners(ufunc, list(arguments), value)
                return np.where(self._may_have_pole(function, arguments), np.inf, error)
            case tree.Reduce("sum", vector):
                summation_error = FLOAT64_ERROR * abs(evaluate(vector)) * self.is_tolerance
                return (self(vector) + summation_error).sum(-1, keepdims=True)
            case tree.Reduce("min" | "max" as function, vector):
                reduction = partial(getattr(np, function), axis=-1, keepdims=True)
                return self._bound_at_corners(reduction, [vector], value)
            case tree.Reduce("argmax", vector):
                return may_change_argmax(evaluate(vector), self(vector)) * np.float64(vector.size or 1)
            # A true operand with no error decides `any` and `or`. A false one decides `all` and `and`.
            case tree.Reduce(function, vector):
                is_decisive = (evaluate(vector) == float(function == "any")) & (self(vector) == 0)
                return 1.0 - is_decisive.any(-1, keepdims=True)
            case tree.And(operands) | tree.Or(operands):
                absorbing_value = float(isinstance(node, tree.Or))
                is_decisive = [
                    (evaluate(operand) == absorbing_value) & (self(operand) == 0) for operand in operands
                ]
                may_change = reduce(np.logical_or, [self(operand) != 0 for operand in operands])
                return may_change * (1.0 - reduce(np.logical_or, is_decisive))
        assert isinstance(node, tree.Compare)
        return 1.0 * self._may_flip(node)

    def _may_flip(self, node: tree.Compare) -> Any:
        """Return whether the errors of the sides of `node` can change its result."""
        distance = abs(self.evaluator(node.left) - self.evaluator(node.right))
        error, tolerance = self(node.left) + self(node.right), self.evaluator.get_tolerance(node)
        is_stable = (error == 0) | (distance - error > tolerance)
        if node.operator in ("==", "!="):
            proof_tolerance = tolerance * (PROOF_TOLERANCE_FACTOR if node.derives_tolerance else 1)
            is_stable |= (distance <= tolerance) & (distance + error <= proof_tolerance)
        return ~is_stable

    def _may_have_pole(self, function: str, arguments: tuple[Expr, ...]) -> Any:
        """Return whether the error interval of a divisor, or of the base of a negative power, contains 0."""
        if function not in ("/", "//", "**"):
            return False
        argument = arguments[0 if function == "**" else 1]
        may_be_zero = (abs(self.evaluator(argument)) <= self(argument)) & (self(argument) > 0)
        return may_be_zero & (self.evaluator(arguments[1]) < 0 if function == "**" else True)

    def _bound_at_corners(self, function: Callable[..., Any], arguments: list[Expr], value: Any) -> Any:
        """Return the maximum of `|function(corner) - value|` over the corners of the arguments' error box."""
        intervals = [[self.evaluator(node) + sign * self(node) for sign in (-1, 1)] for node in arguments]
        deviations = [abs(function(*corner) - value) for corner in product(*intervals)]
        # A corner outside the function's domain is NaN. That can change a Boolean, but widens no tolerance.
        return reduce(np.fmax if self.is_tolerance else np.maximum, deviations)


def may_change_argmax(values: Any, errors: Any) -> Any:
    """Return whether absolute `errors` can change the argmax of `values` `[..., size]`, as `[..., 1]`."""
    values, errors = np.broadcast_arrays(values, errors)
    max_index = values.argmax(-1, keepdims=True)
    max_value, max_error = (np.take_along_axis(array, max_index, -1) for array in (values, errors))
    is_candidate = (np.arange(values.shape[-1]) != max_index) & (errors + max_error != 0)
    return (is_candidate & ~(max_value - values > errors + max_error)).any(-1, keepdims=True)
