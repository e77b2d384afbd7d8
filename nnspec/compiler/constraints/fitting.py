"""The entry point: from a spec's enforced claims to the constraints that its network is built with."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from nnspec.compiler.constraints.directions import CLAIM_SIGNS, find_directions
from nnspec.compiler.constraints.exact_units import convert_to_exact_units, remove_constraints
from nnspec.compiler.constraints.formatting import make_contradiction_error
from nnspec.compiler.constraints.guards import FeatureForms
from nnspec.compiler.constraints.margins import MarginEstimator
from nnspec.compiler.constraints.missing_values import validate_missing_values
from nnspec.compiler.constraints.rules import Rule, extract_rules
from nnspec.compiler.constraints.scheduling import Clamp, ContradictionError, RuleScheduler
from nnspec.compiler.constraints.translation import ViolationTranslator
from nnspec.compiler.constraints.variables import InputSpace
from nnspec.compiler.heads import build_heads
from nnspec.compiler.lowering import SpecLowering
from nnspec.compiler.monotone import build_polarities, list_declared_directions
from nnspec.data.constraint_state import (
    ConstraintState,
    LogitBound,
    LogitDirection,
    LogitRescaling,
    StoredForm,
)
from nnspec.data.fitted_scope import parse_claim
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.schema.spec import Spec
from nnspec.verification.arithmetic.formulas import Affine
from nnspec.verification.errors import UnsupportedClaimError

CONSTRUCTED_KINDS = ("always", "table", *CLAIM_SIGNS)


def fit_constraints(
    spec: Spec, fitted: PreprocessingState, is_fine_tuning: bool = False
) -> PreprocessingState:
    """Return `fitted` with the constraints of the enforced claims whose form can be constructed.

    With `is_fine_tuning`, the features stay as they are, so that existing weights fit them.

    Raises:
        NnspecError: If those claims contradict each other.
    """
    claims = {
        name: parse_claim(spec, name, fitted)
        for name, claim in spec.enforced_claims.items()
        if claim.kind in CONSTRUCTED_KINDS
    }
    fitted = remove_constraints(fitted, build_heads(spec, fitted))
    if not claims:
        return fitted
    for name, parsed in claims.items():
        validate_missing_values(spec, fitted, name, parsed)
    if not is_fine_tuning:
        fitted = _remove_embeddings(fitted, claims)

    def add_constraints(base: PreprocessingState, rescaling: LogitRescaling | None) -> PreprocessingState:
        fitter = _ConstraintFitter(spec, base)
        for name, parsed in claims.items():
            with suppress(UnsupportedClaimError):
                if parsed.output is None:
                    fitter.add_rules(name, parsed)
                elif (spec.needs_training or is_fine_tuning) and not _is_reversed_elsewhere(parsed, claims):
                    fitter.add_directions(name, parsed)
        return base.model_copy(update={"constraints": fitter.build_state(rescaling)})

    try:
        try:
            return add_constraints(fitted, None)
        except ContradictionError as error:
            if not error.is_tie:
                raise
        bounded_names = _list_field_names(parsed for parsed in claims.values() if parsed.output is None)
        return add_constraints(*convert_to_exact_units(fitted, build_heads(spec, fitted), bounded_names))
    except ContradictionError as error:
        raise make_contradiction_error(spec, fitted, error.claims, error.point, error.is_tie) from None
    except UnsupportedClaimError as error:
        message = f"the enforced claims cannot be combined: {error}"
        raise spec.make_error(("claims",), message, "Simplify their conditions.") from None


class _ConstraintFitter:
    """Collects claims. A method that raises `UnsupportedClaimError` adds nothing."""

    def __init__(self, spec: Spec, fitted: PreprocessingState) -> None:
        self._heads, self._space = build_heads(spec, fitted), InputSpace.from_spec(spec, fitted)
        self._lowering = SpecLowering(spec, fitted, self._heads)
        self._features = FeatureForms(self._space, self._lowering.features)
        self._declared_directions = list_declared_directions(spec, self._heads)
        self._rules: dict[str, list[Rule]] = {}
        self._directions: dict[str, list[LogitDirection]] = {}

    def add_rules(self, name: str, parsed: ParsedClaim) -> None:
        violation = ViolationTranslator(self._space.fitted, self._heads).translate_violation(parsed)
        # A table's row may lie outside the inputs' ranges.
        rules = list(extract_rules(name, violation, None if parsed.rows else self._space))
        for rule in rules:
            if not any(map(rule.get_sign, rule.logits)):
                raise UnsupportedClaimError("it has alternatives that bound no common output")
            for form in rule.forms:
                self._features.convert_form(_select_inputs(form))
        guards = dict.fromkeys(guard for rule in rules for guard, _ in rule.guards)
        self._features.convert_guards(guards, MarginEstimator(self._space, self._heads, rules))
        self._rules[name] = rules

    def add_directions(self, name: str, parsed: ParsedClaim) -> None:
        directions = find_directions(parsed, self._heads)
        build_polarities(self._lowering, [*self._declared_directions, *self._list_directions(), *directions])
        self._directions[name] = directions

    def build_state(self, rescaling: LogitRescaling | None) -> ConstraintState | None:
        if not (self._rules or self._directions):
            return None
        rules = list(dict.fromkeys(rule for claim_rules in self._rules.values() for rule in claim_rules))
        margins = MarginEstimator(self._space, self._heads, rules)
        directions = {"": self._declared_directions, **self._directions}
        scheduler = RuleScheduler(self._space, self._heads, directions, margins)
        clamps = scheduler.schedule_rules(rules)
        stored_directions = [*self._list_directions(), *scheduler.inherited_directions]
        if scheduler.inherited_directions:
            build_polarities(self._lowering, [*self._declared_directions, *stored_directions])
        guards = dict.fromkeys(guard for clamp in clamps for guard, _ in clamp.rule.guards)
        guard_indices = {guard: index for index, guard in enumerate(guards)}
        return ConstraintState(
            claims=[*self._rules, *self._directions],
            guards=[
                StoredForm(constant=form.constant, features=dict(form.terms))
                for form in self._features.convert_guards(guards, margins)
            ],
            bounds=[self._build_bound(clamp, guard_indices) for clamp in clamps],
            directions=stored_directions,
            rescaling=rescaling,
        )

    def _list_directions(self) -> list[LogitDirection]:
        return [direction for directions in self._directions.values() for direction in directions]

    def _build_bound(self, clamp: Clamp, guard_indices: Mapping[Affine, int]) -> LogitBound:
        """Solve each form of the rule for its target."""
        (rule, target), limits = clamp, []
        for form in rule.forms:
            gain = form.get_coefficient(target)
            limit = (rule.margin - form + target.form * gain) * (1 / gain)
            inputs = self._features.convert_form(_select_inputs(limit))
            limits.append(
                StoredForm(
                    constant=inputs.constant,
                    features=dict(inputs.terms),
                    logits={logit.position: value for logit, value in limit.terms if not logit.is_input},
                    distances={guard_indices[guard]: -weight / gain for guard, weight in rule.guards},
                )
            )
        is_lower = rule.get_sign(target) > 0
        return LogitBound(column=target.position, side="lower" if is_lower else "upper", limits=limits)


def _select_inputs(form: Affine) -> Affine:
    return Affine(tuple(term for term in form.terms if term[0].is_input), form.constant)


def _list_field_names(claims: Iterable[ParsedClaim]) -> set[str]:
    return {node.name for parsed in claims for node in parsed.nodes if isinstance(node, tree.FieldReference)}


def _remove_embeddings(fitted: PreprocessingState, claims: Mapping[str, ParsedClaim]) -> PreprocessingState:
    """Give a one-hot encoding to each category whose classes a guard or an order must tell apart."""
    names = {parsed.input_name for parsed in claims.values() if parsed.claim.kind != "ignores"}
    for parsed in claims.values():
        if parsed.output is None:
            names.update(fitted.inputs if parsed.rows else _list_field_names([parsed]))
    one_hot = {
        name: stats.model_copy(update={"embedding_size": 0})
        for name, stats in fitted.categorical_inputs.items()
        if name in names
    }
    return fitted.replace_fields(inputs=fitted.inputs | one_hot)


def _is_reversed_elsewhere(parsed: ParsedClaim, claims: Mapping[str, ParsedClaim]) -> bool:
    """Return whether a claim with a `where` conflicts with another, once it is extended to all inputs."""
    return parsed.where is not None and any(
        (other.output, other.input_name) == (parsed.output, parsed.input_name)
        and other.claim.kind != parsed.claim.kind
        for other in claims.values()
    )
