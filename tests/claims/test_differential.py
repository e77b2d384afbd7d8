"""Whole verdicts on seeded random claims, compared with an exact oracle through the public API alone."""

import json
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import cycle, islice, product
from typing import NamedTuple

import numpy as np
import pytest

import nnspec
from tests.claims import oracle
from tests.claims.oracle import Affine, Network, Region

INPUT_LIMIT, UNIT_COUNT, ROW_COUNT = 4, 3, 4
RELATIVE_DISTANCES = (0.5, 0.1, 1e-2, 1e-3, 1e-5, 1e-8)
SHORT_SEARCH_EFFORT = 0.05
FLOAT64_SLACK = Fraction(1, 10**12)


class Scale(NamedTuple):
    input: float
    output: float
    output_offset: float


SCALES = {
    "unit": Scale(1, 1, 0),
    "tiny": Scale(2**-20, 1e-9, 0),
    "huge": Scale(2**20, 1e9, 0),
    "offset": Scale(1, 1e5, 1.7e9),
    "below rounding": Scale(1, 1, 1.7e9),
}


@dataclass(frozen=True)
class Case:
    """A spec with one claim, and what the oracle knows of it."""

    spec: dict
    is_true: bool
    is_clear: bool
    """Whether `is_true` holds by more than the rounding error."""
    rounding_error: Fraction
    measure_counterexample: Callable | None
    """Maps a refuted result to its counterexample's exact violation, or to None outside the domain."""


def round_to_float32(value):
    return Fraction(float(np.float32(value)))


def read_points(result):
    return [(Fraction(row["x"]), Fraction(row["z"])) for row in result.counterexample]


def write_row(point, **outputs):
    return {"x": float(point[0]), "z": float(point[1])} | outputs


class CaseBuilder:
    """Draws a network on the inputs `x` and `z`, and builds a claim of any kind about it.

    `side` is 1 to put the claim's threshold on the false side of the extremum, and -1 for the true side.
    """

    def __init__(self, generator, scale, is_integer, has_where, has_within, side):
        self.generator, self.scale, self.side = generator, scale, side
        self.has_where, self.has_within = has_where, has_within
        self.input_scale = Fraction(1 if is_integer else scale.input)
        limit = INPUT_LIMIT * self.input_scale
        self.domain = Region(((-limit, limit), (-limit, limit)), is_integer)
        self.network = self.draw_network(x_gain=1)
        self.anchor = self.draw_point(INPUT_LIMIT - 1)
        self.region, self.where = self.draw_where() if has_where else (self.domain, None)

    def draw_network(self, x_gain):
        def draw_weight(magnitude):
            return round_to_float32(
                self.generator.choice([-1, 1]) * self.generator.uniform(0.25, 1) * magnitude
            )

        gains = (x_gain / self.input_scale, 1 / self.input_scale)
        hidden = tuple(Affine(tuple(map(draw_weight, gains)), draw_weight(2)) for _ in range(UNIT_COUNT))
        weights = tuple(draw_weight(self.scale.output) for _ in hidden)
        return Network(hidden, Affine(weights, draw_weight(self.scale.output_offset or self.scale.output)))

    def draw_point(self, limit=INPUT_LIMIT):
        denominator = 1 if self.domain.is_integer else 16
        numerators = [self.generator.randint(-limit * denominator, limit * denominator) for _ in range(2)]
        return tuple(Fraction(numerator, denominator) * self.input_scale for numerator in numerators)

    def draw_where(self):
        """A half-plane whose boundary passes through `anchor`, as a region and as an expression."""
        x_weight, z_weight = self.generator.choice([(1, 0), (-1, 0), (0, 1), (1, 1), (-1, 2), (2, -1)])
        threshold = x_weight * self.anchor[0] + z_weight * self.anchor[1]
        constraint = Affine((Fraction(x_weight), Fraction(z_weight)), -threshold)
        weights = {"x": x_weight, "z": z_weight}
        terms = [name if weight == 1 else f"{weight} * {name}" for name, weight in weights.items() if weight]
        return replace(self.domain, constraints=(constraint,)), f"{' + '.join(terms)} >= {float(threshold)!r}"

    def draw_rows(self):
        """Points of which the first is on the boundary of `where`, and the others on either side."""
        return [self.anchor, *(self.draw_point() for _ in range(ROW_COUNT - 1))]

    def draw_threshold(self, extremum, width=None):
        """A float64 just below `extremum` if `side` is 1, and otherwise just above."""
        distance = self.generator.choice(RELATIVE_DISTANCES) * (width or extremum or self.scale.output)
        return Fraction(float(extremum - self.side * Fraction(distance)))

    def draw_within(self, extremum):
        return abs(self.draw_threshold(extremum)) if self.has_within else None

    def write_spec(self, claim, within=None, rows=None, output_type=None):
        limit = float(self.domain.box[0][1])
        column = {"type": "number", "range": [-limit, limit], "integer": self.domain.is_integer}
        hidden, output = self.network.hidden, self.network.output
        layer = {
            "weights": [list(map(float, unit.weights)) for unit in hidden],
            "bias": [float(unit.bias) for unit in hidden],
        }
        head = {"type": "number", "weights": list(map(float, output.weights)), "bias": float(output.bias)}
        if output_type == "binary":
            head |= {"type": "binary", "activation": "step"}
        if self.where:
            claim |= {"where": self.where}
        if within is not None:
            claim |= {"within": float(within)}
        spec = {"inputs": {"x": column, "z": column}, "hidden": [layer], "outputs": {"y": head}}
        return spec | {"claims": {"claim": claim}} | ({"data": {"test": {"rows": rows}}} if rows else {})

    def shift_output(self, threshold):
        """Subtract `threshold` from the output, so that a step unit on it fires from there."""
        output = replace(self.network.output, bias=round_to_float32(self.network.output.bias - threshold))
        self.network = replace(self.network, output=output)

    def build_case(self, spec, violation, measure_counterexample, has_default_tolerance=False):
        """`violation` is the exact amount by which the claim fails at worst, and positive only if it does."""
        rounding_error = self.network.bound_rounding_error(self.domain)
        is_clear = abs(violation) > rounding_error or (has_default_tolerance and violation == 0)
        return Case(spec, violation <= 0, is_clear, rounding_error, measure_counterexample)

    def build_always(self):
        lower, upper = oracle.find_extrema(self.network, self.region)
        within, lower_limit, upper_limit = None, None, None
        if self.has_within:
            center = Fraction(float(lower + (upper - lower) * Fraction(self.generator.random())))
            within = self.draw_within(max(upper - center, center - lower))
            condition, lower_limit, upper_limit = f"y == {float(center)!r}", center - within, center + within
        elif self.generator.random() < 0.5:
            upper_limit = self.draw_threshold(upper, upper - lower or self.scale.output)
            condition = f"y <= {float(upper_limit)!r}"
        else:
            lower_limit = -self.draw_threshold(-lower, upper - lower or self.scale.output)
            condition = f"y >= {float(lower_limit)!r}"

        def measure_value(value):
            limits = [(-1, lower_limit), (1, upper_limit)]
            return max(sign * (value - limit) for sign, limit in limits if limit is not None)

        def measure_counterexample(result):
            (point,) = read_points(result)
            is_inside = self.region.contains_point(point, FLOAT64_SLACK)
            return measure_value(self.network.evaluate_point(point)) if is_inside else None

        spec = self.write_spec({"always": condition}, within)
        return self.build_case(spec, max(measure_value(lower), measure_value(upper)), measure_counterexample)

    def build_table(self):
        points = list(dict.fromkeys(self.draw_rows()))
        expected = {point: self.network.evaluate_point(point) for point in points}
        error = Fraction(self.generator.choice(RELATIVE_DISTANCES) * self.scale.output)
        within = self.draw_within(error)
        for point in points:
            if not self.region.contains_point(point):
                expected[point] += Fraction(100 * self.scale.output)
        if self.has_within or self.side == 1:
            expected[self.anchor] += self.generator.choice([-1, 1]) * error
        violations = {
            point: abs(self.network.evaluate_point(point) - value) - (within or 0)
            for point, value in expected.items()
            if self.region.contains_point(point)
        }
        table = [write_row(point, y=float(value)) for point, value in expected.items()]
        spec = self.write_spec({"table": table}, within)
        violation = max(violations.values())
        case = self.build_case(
            spec, violation, lambda result: violations.get(*read_points(result)), not self.has_within
        )
        # Without `within`, values that differ by no more than rounding may count as equal.
        return case if self.has_within else replace(case, is_true=violation <= case.rounding_error)

    def build_pair_claim(self, kind):
        signs = {"increasing": [-1], "decreasing": [1], "ignores": [-1, 1]}[kind]
        needs_change = self.has_within or self.side == 1
        # Without `within` there is no threshold to move, so networks are drawn until one is on `side`.
        for x_gain in [self.generator.choice([1, 1, 1e-3])] * 8 if needs_change else [1, 1, 1, 0]:
            self.network = self.draw_network(x_gain)
            changes = oracle.find_change_extrema(self.network, self.region)
            worst_change = max(sign * change for sign in signs for change in changes)
            if (worst_change > 0) == needs_change:
                break
        within = self.draw_within(worst_change)

        def measure_counterexample(result):
            first, second = sorted(read_points(result))
            is_inside = all(self.region.contains_point(point, FLOAT64_SLACK) for point in (first, second))
            if not is_inside or first[1] != second[1]:
                return None
            change = self.network.evaluate_point(second) - self.network.evaluate_point(first)
            return max(sign * change for sign in signs) - (within or 0)

        spec = self.write_spec({kind: {"output": "y", "input": "x"}}, within)
        violation = worst_change - (within or 0)
        return self.build_case(spec, violation, measure_counterexample, not self.has_within)

    def build_robust(self):
        """With `within` the output is a number, and without it a class."""
        points = self.draw_rows()
        radius = self.generator.choice([1, 1.5, 2]) * self.input_scale
        neighborhoods = {
            point: self.domain.get_neighborhood(point, Fraction(radius))
            for point in points
            if self.region.contains_point(point)
        }
        if not self.has_within:
            maximum = max(oracle.find_extrema(self.network, item)[1] for item in neighborhoods.values())
            self.shift_output(self.draw_threshold(maximum, self.scale.output))

        def measure_change(center, value):
            start = self.network.evaluate_point(center)
            if self.has_within:
                return abs(value - start)
            return -value if start >= 0 else value

        worst_change = max(
            measure_change(center, value)
            for center, neighborhood in neighborhoods.items()
            for value in oracle.find_extrema(self.network, neighborhood)
        )
        within = self.draw_within(worst_change)

        def measure_counterexample(result):
            center, neighbor = read_points(result)
            if center not in neighborhoods or not neighborhoods[center].contains_point(
                neighbor, FLOAT64_SLACK
            ):
                return None
            return measure_change(center, self.network.evaluate_point(neighbor)) - (within or 0)

        claim = {"robust": {"output": "y", "radius": float(radius)}}
        rows = [write_row(point, y=index % 2) for index, point in enumerate(points)]
        spec = self.write_spec(claim, within, rows, "number" if self.has_within else "binary")
        case = self.build_case(spec, worst_change - (within or 0), measure_counterexample)
        if not self.has_within and any(
            abs(self.network.evaluate_point(item)) <= case.rounding_error for item in points
        ):
            # Rounding decides the class of a row itself, so the oracle cannot know which class must be kept.
            return None
        return case

    def build_measured(self):
        points = self.draw_rows()
        errors = [self.generator.uniform(-1, 1) * self.scale.output for _ in points]
        targets = [
            float(self.network.evaluate_point(point) + error)
            for point, error in zip(points, errors, strict=True)
        ]
        labelled = list(zip(points, targets, strict=True))
        selected_errors = [
            abs(self.network.evaluate_point(point) - Fraction(target))
            for point, target in labelled
            if self.region.contains_point(point)
        ]
        mean_error = sum(selected_errors) / len(selected_errors)
        within = self.draw_within(mean_error)
        limit = within if self.has_within else self.draw_threshold(mean_error)
        claim = {"measured": "mae == 0" if self.has_within else f"mae <= {float(limit)!r}"}
        spec = self.write_spec(claim, within, [write_row(point, y=target) for point, target in labelled])
        return self.build_case(spec, mean_error - limit, None)

    def build_impossible(self):
        """No line fits `slope * abs(x - kink)`. A `where` removes part of one branch, or all of it."""
        lower, upper = self.domain.box[0]
        kink = self.generator.randint(-1, 2) * self.input_scale
        slope = round_to_float32(self.scale.output / self.input_scale)
        if self.has_where:
            lower = kink if self.side == 1 and not self.has_within else kink - 2 * self.input_scale
            self.where = f"x >= {float(lower)!r}"
        elif self.side == 1 and not self.has_within:
            kink = lower
        points = [(x, slope * abs(x - kink)) for x in (lower, kink, upper)]
        minimax_error = oracle.find_minimax_error(points)
        within = (
            minimax_error * Fraction(1 + self.side * self.generator.choice([0.5, 0.1]))
            if self.has_within
            else None
        )

        def measure_counterexample(result):
            rows = [write_row((x, z)) for x, _ in points for z in self.domain.box[1]]
            predictions = result.model.predict(rows)["y"]
            targets = [slope * abs(Fraction(row["x"]) - kink) for row in rows]
            errors = [
                abs(Fraction(value) - target) for value, target in zip(predictions, targets, strict=True)
            ]
            return (within or 0) - max(errors)

        weight_limit = float(2 * INPUT_LIMIT * slope * max(self.input_scale, 1))
        claim = {
            "impossible": f"y == {float(slope)!r} * abs(x - {float(kink)!r})",
            "weight_range": [-weight_limit, weight_limit],
        }
        spec = self.write_spec(claim, within) | {"hidden": [], "outputs": {"y": "number"}}
        line = Network((Affine((slope, Fraction(0)), slope * kink),), Affine((Fraction(1),), Fraction(0)))
        is_true = minimax_error > (within or 0)
        return Case(spec, is_true, True, line.bound_rounding_error(self.domain), measure_counterexample)


BUILDERS = {
    "always": CaseBuilder.build_always,
    "table": CaseBuilder.build_table,
    "increasing": lambda builder: builder.build_pair_claim("increasing"),
    "decreasing": lambda builder: builder.build_pair_claim("decreasing"),
    "ignores": lambda builder: builder.build_pair_claim("ignores"),
    "robust": CaseBuilder.build_robust,
    "measured": CaseBuilder.build_measured,
    "impossible": CaseBuilder.build_impossible,
}
# How many scales item combination of options gets: fewer for the kinds that are slow to check.
SCALE_COUNTS = dict.fromkeys(BUILDERS, 2) | {"always": 3, "table": 5, "measured": 5, "impossible": 1}


def generate_cases(kind, domain, seed):
    """Each combination of `where`, `within` and `side`, at scales that rotate with the combination."""
    combinations = product([-1, 1], [False, True], [False, True])
    scale_names = islice(cycle(SCALES), seed + list(BUILDERS).index(kind), None)
    for side, has_within, has_where in combinations:
        for scale_name in islice(scale_names, SCALE_COUNTS[kind]):
            label = f"{kind}, {domain}, {scale_name}, {has_where=}, {has_within=}, {side=}, {seed=}"
            is_integer = domain == "enumerated"
            generator, scale = random.Random(label), SCALES[scale_name]
            case = BUILDERS[kind](CaseBuilder(generator, scale, is_integer, has_where, has_within, side))
            # A claim that holds by less than the rounding error may get any verdict.
            if case and (case.is_clear or not case.is_true):
                yield label, case


def check_case(case):
    """A short search saves time. Only the default effort is required to find a counterexample."""
    (result,) = nnspec.check(case.spec, effort=SHORT_SEARCH_EFFORT)
    if case.is_clear and not case.is_true and result.verdict == "tested":
        (result,) = nnspec.check(case.spec)
    return result


def find_fault(case, result):
    """How `result` contradicts the oracle, or None."""
    verdict = result.verdict
    if verdict == "inconclusive":
        return "the verdict is inconclusive on a domain that is not empty"
    if verdict == "proved" and not case.is_true:
        return "a false claim is proved"
    if case.is_clear and case.is_true == (verdict == "refuted"):
        return f"a clearly {'true' if case.is_true else 'false'} claim is {verdict}"
    if result.tolerance > case.spec["claims"]["claim"].get("within", case.rounding_error):
        return "the tolerance exceeds `within`, or else the rounding error"
    if verdict == "refuted" and case.measure_counterexample:
        violation = case.measure_counterexample(result)
        if violation is None:
            return "the counterexample is outside the domain"
        if violation < -case.rounding_error:
            return "the counterexample satisfies the claim"
    return None


@pytest.mark.parametrize("domain", ["enumerated", "continuous"])
@pytest.mark.parametrize("kind", BUILDERS)
def test_verdicts_agree_with_the_oracle(kind, domain):
    faults, clear_verdicts = [], Counter()
    for label, case in generate_cases(kind, domain, seed=0):
        result = check_case(case)
        if fault := find_fault(case, result):
            faults.append(f"{fault} ({label})\n{result}\n{json.dumps(case.spec)}")
        if case.is_clear:
            clear_verdicts[result.verdict] += 1
    assert not faults, "\n\n".join(faults)
    assert clear_verdicts["refuted"] >= 2
    if kind in ("measured", "impossible"):
        assert clear_verdicts["tested"] >= 2
        assert clear_verdicts["proved"] == 0
    else:
        assert clear_verdicts["proved"] >= max(2, 2 * clear_verdicts["tested"])
