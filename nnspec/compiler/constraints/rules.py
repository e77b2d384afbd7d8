"""Guarded linear rules on logits, and how a claim's formula splits into them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from nnspec.compiler.constraints.translation import EqualitySide, StrictInequality
from nnspec.compiler.constraints.variables import InputSpace, Variable
from nnspec.compiler.heads import Head
from nnspec.verification.arithmetic.formulas import (
    Affine,
    Formula,
    Inequality,
    build_all,
    convert_to_dnf,
)
from nnspec.verification.errors import UnsupportedClaimError

MAX_RULE_COUNT = 4096


@dataclass(frozen=True)
class Rule:
    """Where no guard is positive, one of `forms` must be at least `margin`.

    Elsewhere each guard's positive part, times its weight and a steep slope, relaxes the rule.
    """

    guards: tuple[tuple[Affine, float], ...]
    """Forms of the inputs, each with its weight."""
    forms: tuple[Affine, ...]
    """Forms of the inputs and of `logit` variables."""
    is_equality: bool
    """Whether it is one side of an equality, which leaves no room for a margin."""
    margin: Affine = field(default_factory=Affine)
    claims: frozenset[str] = field(default=frozenset(), compare=False)
    allows_tie: bool = False
    """Whether its claims also hold where a form is 0, as `y >= 0` does and `y > 0` does not."""
    is_exact: bool = False
    """Whether it is applied last and without rounding, as `exact_bounds` describes."""

    @property
    def region(self) -> Formula:
        return build_all(Inequality(guard) for guard, _ in self.guards)

    @property
    def widened_region(self) -> Formula:
        """Includes the ramps on which the rule still has an effect. None exceeds one standard deviation."""
        return build_all(
            Inequality(
                guard - max((abs(value) for item, value in guard.terms if item.kind == "number"), default=0)
            )
            for guard, _ in self.guards
        )

    @property
    def logits(self) -> list[Variable]:
        variables = (variable for form in self.forms for variable in form.variables)
        return list(dict.fromkeys(variable for variable in variables if not variable.is_input))

    def get_sign(self, logit: Variable) -> int:
        """Return 1 if every form bounds `logit` from below, -1 if from above, and otherwise 0."""
        coefficients = [form.get_coefficient(logit) for form in self.forms]
        return int(min(coefficients) > 0) - int(max(coefficients) < 0)


def extract_rules(name: str, violation: Formula, space: InputSpace | None) -> Iterator[Rule]:
    """Yield a rule for each term of `violation`, except those that no input of `space` reaches."""
    for term in dict.fromkeys(convert_to_dnf(violation, MAX_RULE_COUNT)):
        atoms = list(dict.fromkeys(term))
        guards = [atom for atom in atoms if all(variable.is_input for variable in atom.form.variables)]
        if space is not None and space.find_point(build_all(guards)) is None:
            continue
        if not (goals := [atom for atom in atoms if atom not in guards]):
            raise UnsupportedClaimError("it may fail whatever the outputs are")
        weight = max(
            sum(abs(value) for item, value in goal.form.terms if not item.is_input) for goal in goals
        )
        yield Rule(
            guards=tuple(dict.fromkeys((guard.form, weight) for guard in guards)),
            forms=tuple(goal.form.substitute(_convert_to_logit) for goal in goals),
            is_equality=any(isinstance(goal, EqualitySide) for goal in goals),
            claims=frozenset([name]),
            allows_tie=all(isinstance(goal, StrictInequality) for goal in goals),
        )


def find_lowered_class(rule: Rule, heads: Mapping[str, Head]) -> Variable | None:
    """Return the logit that `rule` keeps below a competitor's, if it compares only classes of one output."""
    head = heads[rule.logits[0].name]
    is_one_output = all(logit.name == rule.logits[0].name for logit in rule.logits)
    are_differences = all(sorted(dict(form.terms).values()) == [-1, 1] for form in rule.forms)
    has_classes = head.type == "category" or head.activation == "softmax"
    reads_input = any(variable.is_input for form in rule.forms for variable in form.variables)
    if not (has_classes and is_one_output and are_differences) or reads_input:
        return None
    return next((logit for logit in rule.logits if rule.get_sign(logit) < 0), None)


def merge_guards(guards: Iterable[tuple[Affine, float]]) -> tuple[tuple[Affine, float], ...]:
    """Sum the weights of equal guards, and drop those that are never positive."""
    weights: dict[Affine, float] = {}
    for guard, weight in guards:
        if guard.terms or guard.constant > 0:
            weights[guard] = weights.get(guard, 0.0) + weight
    return tuple(weights.items())


def _convert_to_logit(variable: Variable) -> Affine:
    return (variable._replace(kind="logit") if variable.kind == "value" else variable).form
