"""From forms of input variables to forms of the encoder's features, whose variables are feature indices."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from nnspec.compiler.constraints.margins import MarginEstimator, get_relative_margin
from nnspec.compiler.constraints.variables import (
    InputSpace,
    Variable,
    list_states,
    standardize_number,
)
from nnspec.compiler.features import Feature
from nnspec.data.preprocessing_state import CategoricalStats, get_binary_levels
from nnspec.verification.arithmetic.formulas import Affine, sum_forms
from nnspec.verification.errors import UnsupportedClaimError

RELAXATION_FACTOR = 8
"""A guard relaxes a bound by this many logit limits at one class, one standard deviation or the next rule."""
MIN_TRANSITION_WIDTH = 1e-5


class FeatureForms:
    """Each method raises `UnsupportedClaimError` if no feature carries what it needs."""

    def __init__(self, space: InputSpace, features: list[Feature]) -> None:
        self._space, self._fitted = space, space.fitted
        self._indices: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, feature in enumerate(features):
            self._indices[feature.input, feature.kind].append(index)

    def convert_form(self, form: Affine) -> Affine:
        """Return a form of features that equals `form` wherever each of its inputs has a value or a class."""
        return form.substitute(self._convert_variable)

    def convert_guards(self, guards: Iterable[Affine], margins: MarginEstimator) -> list[Affine]:
        """Return for each guard a form that is not positive where the guard is not, and then is steep."""
        guards, height = list(guards), RELAXATION_FACTOR * margins.logit_limit
        thresholds = defaultdict(list)
        for guard in guards:
            direction, threshold = _normalize_guard(guard)
            thresholds[direction].append(threshold)

        def convert_guard(guard: Affine) -> Affine:
            if not guard.terms:
                return guard * height
            names = {variable.name for variable in guard.variables}
            if len(names) == 1 and all(variable.kind != "number" for variable in guard.variables):
                form = self._convert_indicator(guard) * height
                magnitude = sum(abs(coefficient) for _, coefficient in form.terms) + abs(form.constant)
                return form - magnitude * get_relative_margin(len(form.terms))
            direction, threshold = _normalize_guard(guard)
            # The ramp ends before the next parallel guard, and is short beside either end of the range.
            distances = abs(np.array([*thresholds[direction], *self._find_range(direction)]) - threshold)
            transition_width = distances.min(initial=1.0, where=distances > MIN_TRANSITION_WIDTH)
            slope = height / transition_width / max(abs(coefficient) for _, coefficient in guard.terms)
            return self.convert_form(guard - margins.estimate_guard_margin(guard)) * slope

        return list(map(convert_guard, guards))

    def _find_range(self, form: Affine) -> tuple[float, float]:
        ends = [sorted(end * value for end in self._space.get_bounds(item)) for item, value in form.terms]
        return sum(lower for lower, _ in ends), sum(upper for _, upper in ends)

    def _convert_indicator(self, guard: Affine) -> Affine:
        """Return a form that is at least 1 where a guard on one input's classes or missing flag is positive.

        Elsewhere it is at most 0. An unknown class is encoded as a mixture of the known ones, so their
        coefficients are chosen to give that mixture the right sign too.
        """
        kind, name, _ = guard.variables[0]
        if kind == "missing":
            return self.convert_form(guard)
        states = list_states(self._fitted, name)
        is_outside = np.array([guard.get_coefficient(state) + guard.constant > 0 for state in states])
        priors = self._get_priors(name)
        is_known_outside, is_mixture_outside = is_outside[: len(priors)], is_outside[-1]
        if name in self._fitted.numeric_inputs:  # A binary's missing value is the mixture.
            is_mixture_outside = is_outside[-2]
        outside_mass, inside_mass = priors[is_known_outside].sum(), priors[~is_known_outside].sum()
        if is_mixture_outside:
            coefficients = is_known_outside / (outside_mass or 1)
        elif inside_mass:
            coefficients = np.where(is_known_outside, 1, -outside_mass / inside_mass)
        else:
            coefficients = 1.0 * is_known_outside
        form = sum_forms(
            self._get_class_form(name, index) * value for index, value in enumerate(coefficients)
        )
        if self._indices[name, "missing"]:
            correction = float(is_mixture_outside - priors @ coefficients)
            return form + Affine.from_variable(self._indices[name, "missing"][0]) * correction
        if not (is_mixture_outside or inside_mass):
            raise UnsupportedClaimError(f"no feature tells an unknown {name} from a known one")
        return form

    def _get_priors(self, name: str) -> np.ndarray:
        """Return the value of each class's form at an unknown class."""
        stats = self._fitted.inputs[name]
        if isinstance(stats, CategoricalStats):
            frequencies = np.array(stats.class_frequencies)
            if len(self._indices[name, "class"]) > len(frequencies):  # Missing is a class of its own.
                return np.append(frequencies, 1 - frequencies.sum())
            return np.asarray(frequencies / frequencies.sum())
        first, second = get_binary_levels(self._fitted.get_classes(name))
        fraction = (self._fitted.numeric_inputs[name].get_fill_value(0) - first) / (second - first)
        return np.array([1 - fraction, fraction])

    def _get_class_form(self, name: str, index: int) -> Affine:
        if (stats := self._fitted.numeric_inputs.get(name)) is None:
            return self._get_feature(name, "class", index)
        levels = [standardize_number(stats, 0, level) for level in get_binary_levels(stats.classes or [])]
        class_level, other_level = levels[index], levels[1 - index]
        return (self._get_feature(name, "value", 0) - other_level) * (1 / (class_level - other_level))

    def _convert_variable(self, variable: Variable) -> Affine:
        kind, name, position = variable
        if kind == "number":
            return self._get_feature(name, "value", position)
        if kind == "missing":
            columns = sorted(self._fitted.numeric_inputs[name].missing_columns)
            return self._get_feature(name, "missing", columns.index(position))
        is_class = position < len(self._fitted.get_classes(name))
        return self._get_class_form(name, position) if is_class else Affine()

    def _get_feature(self, name: str, kind: str, position: int) -> Affine:
        if not (indices := self._indices[name, kind]):
            raise UnsupportedClaimError(f"{name} has no {kind} feature")
        return Affine.from_variable(indices[position])


def _normalize_guard(guard: Affine) -> tuple[Affine, float]:
    """Return a direction that parallel guards share, whose largest coefficient is 1, and the threshold."""
    gain = max((coefficient for _, coefficient in guard.terms), key=abs, default=1.0)
    direction = Affine.from_terms((variable, round(value / gain, 9)) for variable, value in guard.terms)
    return direction, -guard.constant / gain
