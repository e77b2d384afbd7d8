"""Ordering rules so that clamping one logit at a time satisfies them all, or finding their contradiction.

Linear rules go through Fourier-Motzkin elimination. Each is assigned to the last logit that it reads, and
each pair of a lower and an upper bound implies a rule on the earlier logits, which leaves that logit room.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

from nnspec.compiler.constraints.directions import close_rule, find_inherited_directions
from nnspec.compiler.constraints.exact_bounds import (
    derive_exact_bounds,
    get_bound_value,
    is_exact_bound,
    round_exact_bound,
)
from nnspec.compiler.constraints.margins import MarginEstimator
from nnspec.compiler.constraints.rules import MAX_RULE_COUNT, Rule, find_lowered_class, merge_guards
from nnspec.compiler.constraints.variables import InputSpace, Variable
from nnspec.compiler.heads import Head
from nnspec.data.constraint_state import LogitDirection
from nnspec.verification.arithmetic.formulas import (
    Affine,
    AllOf,
    Inequality,
    Point,
    build_all,
    build_any,
    measure_violation,
)

DERIVED_WEIGHT_FACTOR = 1 - 2.0**-10
"""A derived rule relaxes more slowly than its sources, which covers the rounding of their relaxations."""
NEGLIGIBLE_GAP = 1e-8
"""Bounds that cross by less than this, in logits, are equal up to float64's rounding."""


class Clamp(NamedTuple):
    """A rule, and the logit that moves to satisfy it."""

    rule: Rule
    target: Variable


class ContradictionError(Exception):
    """No outputs satisfy all of `claims` at `point` or, with `is_tie`, none leave room for rounding."""

    def __init__(self, claims: Iterable[str], point: Point, is_tie: bool = False) -> None:
        self.claims, self.point, self.is_tie = set(claims), point, is_tie


class RuleScheduler:
    """`directions` has those of each claim, by name.

    Attributes:
        inherited_directions: The further directions that the scheduled clamps need of the raw logits.
    """

    def __init__(
        self,
        space: InputSpace,
        heads: Mapping[str, Head],
        directions: Mapping[str, list[LogitDirection]],
        margins: MarginEstimator,
    ) -> None:
        self._space, self._heads, self._margins = space, heads, margins
        self._directions = {name: list(items) for name, items in directions.items()}
        self._claimed_changes = {
            (item.column, item.input, item.element) for item in chain(*directions.values())
        }
        self.inherited_directions: list[LogitDirection] = []

    def schedule_rules(self, rules: list[Rule]) -> list[Clamp]:
        """Return the clamps in their order of application, or raise `ContradictionError`."""
        rules = [*rules, *derive_exact_bounds(rules, self._heads)]
        targets = {rule: find_lowered_class(rule, self._heads) for rule in rules}
        class_clamps = [self._assign_rule(rule, target) for rule, target in targets.items() if target]
        self._validate_classes(class_clamps)
        related = dict.fromkeys(logit for rule in rules if len(rule.logits) > 1 for logit in rule.logits)
        return [
            *(
                Clamp(Rule((), (logit.form * sign + self._margins.logit_limit,), False), logit)
                for sign in (1, -1)
                for logit in sorted(related, key=lambda logit: logit.position)
            ),
            *self._eliminate_logits([rule for rule, target in targets.items() if target is None]),
            *self._order_class_clamps(class_clamps),
        ]

    def _assign_rule(self, rule: Rule, target: Variable, crosses_bound: bool = False) -> Clamp:
        """Make `rule` preserve the directions of `target`, and add its margin."""
        for name, directions in self._directions.items():
            if (closed := close_rule(rule, target, directions, self._space)) != rule:
                rule = replace(closed, claims=rule.claims | {name})
        if not rule.is_equality or crosses_bound:
            margins = [self._margins.estimate_bound_margin(form, target) for form in rule.forms]
            rule = replace(rule, margin=rule.margin + max(margins, key=lambda margin: margin.constant))
        return Clamp(rule, target)

    def _assign_rules(self, rules: list[Rule], target: Variable) -> Iterator[Clamp]:
        """Assign `rules` to `target`. An equality at an exact bound only has to cross that bound."""
        exact_bounds = {
            (rule.get_sign(target), get_bound_value(rule))
            for rule in rules
            if is_exact_bound(rule, self._heads)
        }
        for rule in rules:
            sign, value = rule.get_sign(target), get_bound_value(rule)
            if is_exact_bound(rule, self._heads):
                yield Clamp(round_exact_bound(rule), target)
            elif (sign, value) not in exact_bounds or not rule.is_equality:
                yield self._assign_rule(rule, target, crosses_bound=(-sign, value) in exact_bounds)

    def _inherit_directions(self, clamps: list[Clamp]) -> None:
        """Pass each target's directions to the logits that bound it, unless a claim gives them another."""
        for (rule, target), directions in product(clamps, self._directions.values()):
            for direction in list(find_inherited_directions(rule, target, directions)):
                is_claimed = (direction.column, direction.input, direction.element) in self._claimed_changes
                if not is_claimed and direction not in directions:
                    directions.append(direction)
                    self.inherited_directions.append(direction)

    def _eliminate_logits(self, rules: list[Rule]) -> list[Clamp]:
        # A logit that has directions comes first, so that it does not inherit another's dependence.
        counts = Counter[int]()
        for direction in chain(*self._directions.values()):
            counts[direction.column] += 1 if direction.sign else 2
        logits = {logit for rule in rules for logit in rule.logits}
        are_related = any(len(rule.logits) > 1 for rule in rules)
        clamps: list[Clamp] = []
        for logit in sorted(
            logits, key=lambda logit: (-counts[logit.position], logit.position), reverse=True
        ):
            assigned = list(self._assign_rules([rule for rule in rules if rule.get_sign(logit)], logit))
            self._inherit_directions(assigned)
            rules = [rule for rule in rules if not rule.get_sign(logit)]
            rules = list(dict.fromkeys([*rules, *self._derive_rules(assigned)]))[:MAX_RULE_COUNT]
            clamps[:0] = sorted(assigned, key=lambda clamp: _rank_rule(clamp.rule))
        if not are_related:  # Then adjacent logits can share nodes.
            clamps.sort(key=lambda clamp: (*_rank_rule(clamp.rule), clamp.rule.get_sign(clamp.target)))
        return clamps

    def _derive_rules(self, clamps: list[Clamp]) -> Iterator[Rule]:
        """Yield the rules that keep each lower bound of one logit below each of its upper bounds."""
        bounds = [clamp for clamp in clamps if len(clamp.rule.forms) == 1]
        lower, upper = (
            [clamp for clamp in bounds if clamp.rule.get_sign(clamp.target) == sign] for sign in (1, -1)
        )
        for pair in product(lower, upper):
            (first, _), (second, _) = pair
            a, b = (1 / abs(rule.forms[0].get_coefficient(target)) for rule, target in pair)
            form = first.forms[0] * a + second.forms[0] * b
            form = Affine(tuple(term for term in form.terms if abs(term[1]) > 1e-12), form.constant)
            guards = [(guard, weight * a * DERIVED_WEIGHT_FACTOR) for guard, weight in first.guards]
            guards += [(guard, weight * b * DERIVED_WEIGHT_FACTOR) for guard, weight in second.guards]
            allows_tie = first.allows_tie and second.allows_tie
            margin = first.margin * a + second.margin * b
            if allows_tie and (first.is_exact or second.is_exact):  # The other bound may cross it.
                margin = first.margin * (a * first.is_exact) + second.margin * (b * second.is_exact)
                margin = Affine() if first.is_equality or second.is_equality else margin
            derived = Rule(
                merge_guards(guards),
                (form,),
                first.is_equality and second.is_equality,
                margin,
                first.claims | second.claims,
                allows_tie,
            )
            if not derived.logits:
                self._validate_rule(derived)
            elif self._space.find_point(derived.widened_region) is not None:
                yield derived

    def _validate_rule(self, rule: Rule) -> None:
        """Raise unless a rule that reads only inputs holds."""
        for is_tie, slack in enumerate([rule.forms[0], rule.forms[0] - rule.margin]):
            if not slack.terms and slack.constant > -NEGLIGIBLE_GAP:
                continue
            point = self._space.find_point(AllOf((rule.region, Inequality(slack + NEGLIGIBLE_GAP))))
            if point is not None:
                is_rounding = rule.forms[0].evaluate(point) > -2 * NEGLIGIBLE_GAP
                raise ContradictionError(rule.claims, point, bool(is_tie) and is_rounding)

    def _validate_classes(self, clamps: list[Clamp]) -> None:
        """Raise if some input rules out every class of an output."""
        for name, head in self._heads.items():
            rules: dict[int, list[Rule]] = {column: [] for column in range(head.start, head.stop)}
            for rule, target in clamps:
                if target.name == name and all(form.constant <= 0 for form in rule.forms):
                    rules[target.position].append(rule)
            if not all(rules.values()):
                continue
            regions = (build_any(rule.region for rule in class_rules) for class_rules in rules.values())
            if (point := self._space.find_point(build_all(regions))) is not None:
                closest = (
                    min(items, key=lambda rule: measure_violation(rule.region, point))
                    for items in rules.values()
                )
                raise ContradictionError((claim for rule in closest for claim in rule.claims), point)

    def _order_class_clamps(self, clamps: list[Clamp]) -> list[Clamp]:
        """Choose each clamp's competitors and an order, so that none is lowered after it was compared.

        If there is no such choice, the target is masked: it goes below the negative of the logit limit.
        """
        masks, stable, single, unstable = [], [], [], []
        for clamp in clamps:
            rule, target = clamp
            competitors = {
                logit: form
                for form in rule.forms
                for logit in form.variables
                if logit != target and self._get_directions(target) <= self._get_directions(logit)
            }
            if not competitors:
                masks.append(self._mask_class(clamp))
            elif len(rule.forms) == 1:
                single.append(clamp)
            elif forms := [
                form for logit, form in competitors.items() if not self._is_lowered([logit], rule, clamps)
            ]:
                stable.append(Clamp(replace(rule, forms=tuple(forms)), target))
            else:
                unstable.append(Clamp(replace(rule, forms=tuple(competitors.values())), target))
        last = []
        for clamp in unstable:
            if self._is_lowered(set(clamp.rule.logits) - {clamp.target}, clamp.rule, unstable):
                masks.append(self._mask_class(clamp))
            else:
                last.append(clamp)
        return [*masks, *stable, *single, *last]

    def _mask_class(self, clamp: Clamp) -> Clamp:
        rule, target = clamp
        limit = min(form.constant for form in rule.forms) - self._margins.logit_limit
        return Clamp(replace(rule, forms=(-target.form + limit,)), target)

    def _is_lowered(self, logits: Container[Variable], rule: Rule, clamps: list[Clamp]) -> bool:
        """Return whether one of `clamps` targets one of `logits` somewhere in the region of `rule`."""
        overlaps = (AllOf((rule.region, other.region)) for other, target in clamps if target in logits)
        return any(self._space.find_point(overlap) is not None for overlap in overlaps)

    def _get_directions(self, logit: Variable) -> set[tuple[str, int | None, int]]:
        directions = chain(*self._directions.values())
        return {(item.input, item.element, item.sign) for item in directions if item.column == logit.position}


def _rank_rule(rule: Rule) -> tuple[bool, bool, int]:
    """Sort equalities first and exact bounds last, and otherwise relations first. A later clamp prevails."""
    return rule.is_exact, rule.margin != Affine(), -len(rule.logits)
