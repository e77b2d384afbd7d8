"""Room for float32 rounding, so that a rule holds for what `predict` returns."""

from collections.abc import Iterable, Mapping

from nnspec.compiler.constraints.rules import Rule
from nnspec.compiler.constraints.variables import InputSpace, Variable
from nnspec.compiler.heads import Head
from nnspec.data.preprocessing_state import NumericStats
from nnspec.verification.arithmetic.formulas import Affine, sum_forms
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF

ROUNDING_COUNT = 32
"""Covers a feature's encoding, its coefficient and the output's cast, with a factor of four to spare."""
ACTIVATION_MARGIN = 2.0**-10
"""Keeps a probability on the same side of its cutoff, or of its competitors, as the logit."""
FLOAT64_WEIGHT = 2.0**-22
"""The weight of an offset that is subtracted in float64, relative to one that float32 holds."""
MIN_LOGIT_LIMIT, LOGIT_LIMIT_FACTOR = 64.0, 4.0


def get_relative_margin(term_count: int) -> float:
    """Return the margin of a sum of `term_count` terms, as a fraction of the sum of their magnitudes."""
    return (ROUNDING_COUNT + 2 * term_count) * FLOAT32_UNIT_ROUNDOFF


class MarginEstimator:
    """Margins for the rules of one network.

    Attributes:
        logit_limit: A magnitude far above that of any training target or constant bound, in logits. A logit
            that another one depends on is clamped to it, which bounds the rounding error of their relation.
    """

    def __init__(self, space: InputSpace, heads: Mapping[str, Head], rules: Iterable[Rule]) -> None:
        self._space, self._heads = space, heads
        magnitudes = [
            abs(end[index] - center) / scale
            for stats in space.fitted.outputs.values()
            if isinstance(stats, NumericStats) and stats.lower and stats.upper
            for index, (center, scale) in enumerate(zip(stats.center, stats.scale, strict=True))
            for end in (stats.lower, stats.upper)
        ]
        magnitudes += [
            abs(form.constant / form.terms[0][1])
            for rule in rules
            for form in rule.forms
            if len(form.terms) == 1 and form.constant < 0
        ]
        self.logit_limit = max(MIN_LOGIT_LIMIT, LOGIT_LIMIT_FACTOR * max(magnitudes, default=0))

    def estimate_bound_margin(self, form: Affine, target: Variable) -> Affine:
        """Return the margin that `form` needs, where a bound on `target` makes it zero."""
        gain = abs(form.get_coefficient(target))
        others = form - target.form * form.get_coefficient(target)
        magnitude = self._bound_terms(others) + gain * (1 + self._get_offset(target))
        margin = magnitude * get_relative_margin(len(form.terms))
        return margin + gain * ACTIVATION_MARGIN * (self._heads[target.name].activation != "linear")

    def estimate_guard_margin(self, guard: Affine) -> Affine:
        """Return the margin that `guard` needs where it is zero."""
        magnitude = self._bound_terms(guard)
        if len(guard.terms) == 1:  # Only the magnitude at its threshold matters.
            ((variable, coefficient),) = guard.terms
            magnitude = Affine(
                (), 2 * abs(guard.constant) + abs(coefficient) * (1 + self._get_offset(variable))
            )
        return magnitude * get_relative_margin(len(guard.terms))

    def _bound_terms(self, form: Affine) -> Affine:
        """Return an upper bound on the sum of the magnitudes that `form` is computed from."""
        magnitudes = (
            (self._bound_magnitude(variable) + self._get_offset(variable)) * abs(coefficient)
            for variable, coefficient in form.terms
        )
        return sum_forms(magnitudes) + abs(form.constant)

    def _bound_magnitude(self, variable: Variable) -> Affine:
        """Return an upper bound on the absolute value of `variable`: for a number, its chord."""
        if variable.kind != "number":
            return Affine((), 1.0 if variable.is_input else self.logit_limit)
        lower, upper = self._space.get_bounds(variable)
        slope = (abs(upper) - abs(lower)) / (upper - lower) if upper > lower else 0.0
        return (variable.form - lower) * slope + abs(lower)

    def _get_offset(self, variable: Variable) -> float:
        """Return the magnitude of the center that float32 holds together with `variable`, in its units."""
        fitted, (kind, name, index) = self._space.fitted, variable
        stats = fitted.inputs[name] if variable.is_input else fitted.outputs[name]
        if not isinstance(stats, NumericStats) or kind not in ("number", "logit"):
            return 0.0
        index -= 0 if variable.is_input else self._heads[name].start
        is_float64 = not variable.is_input and stats.float64_offset.any()
        origin = stats.center[index] if is_float64 else stats.float64_offset[index]
        return float((abs(stats.center[index] - origin) + FLOAT64_WEIGHT * abs(origin)) / stats.scale[index])
