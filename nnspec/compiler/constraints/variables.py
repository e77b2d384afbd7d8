"""The variables in which a claim is a formula of linear arithmetic, and their domain."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nnspec.data.preprocessing_state import CategoricalStats, NumericStats, PreprocessingState
from nnspec.ir.arrays import Array
from nnspec.spec.schema.inputs import get_declared_range
from nnspec.spec.schema.spec import Spec
from nnspec.verification.arithmetic.formulas import (
    Affine,
    AllOf,
    AnyOf,
    Formula,
    Inequality,
    Point,
    walk_inequalities,
)
from nnspec.verification.arithmetic.solver import Bounds, find_point

DEFAULT_MAGNITUDE = 1e6
"""Bounds a number that has no range. Checking a claim on it is an error, which names the input."""


class Variable(NamedTuple):
    """An element `index` of an input, an output or a graph node. An output's is a column of `LOGITS`.

    - `number`: a numeric input, imputed and standardized in real arithmetic.
    - `missing`: 1 if that number is missing, and otherwise 0.
    - `state`: 1 if a binary or category input has that class. Missing and unseen follow the classes.
    - `logit`: an output's pre-activation.
    - `value`: a linear output as `predict` rounds it, in the units of its logit.
    - `activation`: any other output's value or probability, in the network's units.
    - `node` and `magnitude`: a value in the graph, and at most the absolute value of another variable.
    """

    kind: Literal["number", "missing", "state", "logit", "value", "activation", "node", "magnitude"]
    name: str
    position: int

    @property
    def is_input(self) -> bool:
        return self.kind in ("number", "missing", "state")

    @property
    def form(self) -> Affine:
        return Affine.from_variable(self)


def list_states(fitted: PreprocessingState, name: str) -> list[Variable]:
    """Return the variables of a binary or category input: its classes, then missing, then unseen."""
    return [Variable("state", name, index) for index in range(len(fitted.get_classes(name)) + 2)]


def standardize_number(stats: NumericStats, index: int, value: float) -> float:
    return float((value - stats.center[index]) / stats.scale[index])


@dataclass(frozen=True)
class InputSpace:
    """The inputs over which a formula ranges.

    Arrays have one entry for each numeric column, in raw units, and then one for each category, whose
    values are class indices, or the class count for an unseen class.
    """

    fitted: PreprocessingState
    lower: Array
    upper: Array
    allows_missing: Array

    @classmethod
    def from_spec(cls, spec: Spec, fitted: PreprocessingState) -> InputSpace:
        """Return the declared ranges, or else those of the training rows."""
        dimensions: list[tuple[float, float, bool]] = []
        for name, stats in fitted.numeric_inputs.items():
            declared = get_declared_range(spec.inputs[name])
            for index in range(stats.width):
                observed = (stats.lower[index], stats.upper[index]) if stats.lower and stats.upper else None
                lower, upper = declared or observed or (-DEFAULT_MAGNITUDE, DEFAULT_MAGNITUDE)
                dimensions.append((lower, upper, index in stats.missing_columns))
        dimensions += [
            (0, len(stats.classes), stats.has_missing) for stats in fitted.categorical_inputs.values()
        ]
        return cls(fitted, *np.reshape(dimensions, (-1, 3)).T)

    def get_bounds(self, variable: Variable) -> tuple[float, float]:
        kind, name, position = variable
        fitted, stats = self.fitted, self.fitted.inputs[name]
        if isinstance(stats, CategoricalStats):
            dimension = len(fitted.float64_offset) + list(fitted.categorical_inputs).index(name)
        else:
            dimension = fitted.column_slices[name].start + (0 if kind == "state" else position)
        lower, upper = self.lower[dimension], self.upper[dimension]
        allows_missing = self.allows_missing[dimension]
        class_count = len(fitted.get_classes(name))
        if kind == "missing" or (kind == "state" and position == class_count):
            return 0.0, float(allows_missing)
        if isinstance(stats, CategoricalStats):
            return 0.0, float(lower <= min(position, class_count) <= upper)
        if kind == "state":
            return 0.0, float(position < class_count)
        assert isinstance(stats, NumericStats)
        values = [lower, upper, stats.get_fill_value(position)] if allows_missing else [lower, upper]
        ends = [standardize_number(stats, position, value) for value in values]
        return min(ends), max(ends)

    def find_point(self, formula: Formula, other_bounds: Bounds | None = None) -> Point | None:
        """Return a point of this space that satisfies `formula`, or `None` if there is provably none.

        `other_bounds` has the bounds of the variables that are not inputs.
        """
        variables = [variable for atom in walk_inequalities(formula) for variable in atom.form.variables]
        formula = AllOf((formula, *self._build_axioms(dict.fromkeys(variables))))
        variables = [variable for atom in walk_inequalities(formula) for variable in atom.form.variables]
        bounds = {
            variable: self.get_bounds(variable) for variable in dict.fromkeys(variables) if variable.is_input
        }
        return find_point(formula, {**bounds, **(other_bounds or {})})

    def _build_axioms(self, variables: Iterable[Variable]) -> Iterator[Formula]:
        """Yield that each indicator is 0 or 1, and that each binary or category input has one state."""
        indicators = [variable for variable in variables if variable.kind == "missing"]
        for name in dict.fromkeys(variable.name for variable in variables if variable.kind == "state"):
            states = list_states(self.fitted, name)
            excess = Affine.from_terms(((state, 1) for state in states), -1)
            yield from (Inequality(excess), Inequality(-excess))
            indicators += states
        for indicator in indicators:
            yield AnyOf((Inequality(indicator.form), Inequality(-indicator.form + 1)))
