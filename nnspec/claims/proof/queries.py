"""The verification queries of a claim. Each asks for a violation, and has a validator of candidates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.relational import DIRECTIONS
from nnspec.claims.core.space import Points
from nnspec.claims.proof.model_adapter import VerifierModel
from nnspec.claims.proof.translation import ClaimTranslator
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.verification.bounds.boxes import FloatArray, IndexArray, InputDomain
from nnspec.verification.bounds.self_composition import build_product_network
from nnspec.verification.constraints.builder import ConstraintBuilder
from nnspec.verification.constraints.expressions import InputVariable, LinearExpression
from nnspec.verification.constraints.formulas import (
    Constraint,
    RangeConstraint,
    RowConstraint,
    build_conjunction,
    build_disjunction,
    get_conjuncts,
)
from nnspec.verification.constraints.functions import build_comparison
from nnspec.verification.constraints.query import CounterexampleValidator, VerificationQuery
from nnspec.verification.constraints.term_table import LinearTermTable

type RowValidator = Callable[[Points], bool]
"""Whether `predict` violates the claim on one row or a pair of rows, `[rows, dimensions]` in raw units."""

type ValidatedQuery = tuple[VerificationQuery, CounterexampleValidator]

PAIR_RADII = (2.0**-3, 2.0**-7, 2.0**-11)
"""Pairs are tested at these distances from a violating derivative, as fractions of the dimension's width."""


@dataclass(frozen=True)
class QueryBuilder:
    model: Model
    parsed_claim: ParsedClaim
    domain: Domain
    verifier_model: VerifierModel
    is_counterexample: RowValidator

    @property
    def output(self) -> tree.Expr:
        """The expression that a relational claim compares between two rows."""
        assert self.parsed_claim.output is not None
        return self.parsed_claim.output

    def build_always_query(self) -> ValidatedQuery:
        """Ask for a row that satisfies `where` and does not satisfy the condition."""
        where, condition = self.parsed_claim.where, self.parsed_claim.condition
        assert condition is not None
        builder = ConstraintBuilder(LinearTermTable(self.verifier_model.network, self.verifier_model.domain))
        translator = self._build_translator(builder)
        violation = build_conjunction(
            [translator.constrain_true(where), translator.constrain_not_true(condition)]
        )
        return builder.build_query(violation), lambda point: self._validate_rows(point[None])

    def build_derivative_query(self, dimension: int, tolerance: float) -> ValidatedQuery:
        """Ask for a derivative along `dimension` that could violate the claim by more than `tolerance`."""
        domain = self._get_pair_domain(dimension)
        # The path between two rows also passes between integers, and from the missing sentinel to `lower`.
        lower, is_integer = domain.lower.copy(), domain.is_integer.copy()
        lower[dimension], is_integer[dimension] = domain.missing_sentinel[dimension], False
        path_domain = replace(domain, lower=lower, is_integer=is_integer)
        builder = ConstraintBuilder(LinearTermTable(self.verifier_model.network, path_domain, dimension))
        translator, width = self._build_translator(builder), domain.upper[dimension] - lower[dimension]
        limit = -tolerance / width * (1 - 2.0**-40) if width else -np.inf
        violation = build_disjunction(
            builder.constrain_atom(
                builder.to_atom(element), is_strict=True, derivative_sign=sign, limit=limit
            )
            for element in translator.translate_values(self.output)
            for sign in self._signs
        )

        def validate_pair(point: FloatArray, radius: float) -> bool:
            pair = np.stack([point, point])
            pair[:, dimension] += np.array([-1, 1]) * max(radius * width, 0.51 * domain.is_integer[dimension])
            return self._validate_rows(
                domain.project_points(np.clip(pair, domain.missing_sentinel, domain.upper))
            )

        query = builder.build_query(
            build_conjunction([*self._constrain_path(translator, dimension), violation])
        )
        return query, lambda point: any(validate_pair(point, radius) for radius in PAIR_RADII)

    def build_pair_query(self, changed: list[int], tolerance: float) -> ValidatedQuery:
        """Ask for two rows that differ only in the `changed` dimensions, on a product of two networks."""
        where, dimension_count = self.parsed_claim.where, len(self.verifier_model.base)
        first, second = np.arange(dimension_count), np.arange(dimension_count)
        second[changed] = dimension_count + np.arange(len(changed))
        domain = self._get_pair_domain(changed[0]) if len(changed) == 1 else self.verifier_model.domain
        domain = domain.take(np.concatenate([first, changed]))
        network = build_product_network([self.verifier_model.network] * 2, [first, second], len(domain.lower))
        builder = ConstraintBuilder(LinearTermTable(network, domain))
        translators = self._build_translator(builder), self._build_translator(builder, second)
        outputs = (translator.translate_values(self.output) for translator in translators)
        limit = LinearExpression.from_value(-tolerance)
        violation = build_disjunction(
            build_comparison(builder, "<", (after - before) * sign, limit, value=True, or_nan=True)
            for before, after in zip(*outputs, strict=True)
            for sign in self._signs
        )
        order = self._constrain_order(builder, [(dimension, int(second[dimension])) for dimension in changed])
        preconditions = (translator.constrain_true(where) for translator in translators)
        query = builder.build_query(build_conjunction([*order, *preconditions, violation]))
        return query, lambda point: self._validate_rows(point[np.stack([first, second])])

    def reads_input(self, node: tree.Expr) -> bool:
        """Return whether `node` refers to the input in which the two rows differ."""
        name = self.parsed_claim.input_name
        return any(isinstance(child, tree.FieldReference) and child.name == name for child in node.walk())

    @property
    def _direction(self) -> int:
        """1 for `increasing`, -1 for `decreasing`, and 0 for `ignores`."""
        return DIRECTIONS.get(self.parsed_claim.claim.kind, 0)

    @property
    def _signs(self) -> list[int]:
        """The multiples of the output that must not decrease."""
        return [self._direction] if self._direction else [1, -1]

    def _build_translator(
        self, builder: ConstraintBuilder, dimensions: IndexArray | None = None
    ) -> ClaimTranslator:
        return ClaimTranslator(self.model, self.domain, self.verifier_model, builder, dimensions)

    def _validate_rows(self, coordinates: FloatArray) -> bool:
        return self.is_counterexample(self.verifier_model.decode_points(coordinates))

    def _get_pair_domain(self, dimension: int) -> InputDomain:
        """Return the domain of two rows that differ in `dimension`. An ordered value is never missing."""
        domain, sentinel = self.verifier_model.domain, self.verifier_model.domain.missing_sentinel.copy()
        if self._direction:
            sentinel[dimension] = domain.lower[dimension]
        return replace(domain, missing_sentinel=sentinel)

    def _constrain_order(
        self, builder: ConstraintBuilder, pairs: list[tuple[int, int]]
    ) -> Iterator[Constraint]:
        """Yield the order of each pair of a changed dimension of the first row and its copy in the second."""
        for pair in pairs:
            before, after = (LinearExpression.from_value(InputVariable(dimension)) for dimension in pair)
            if len(pairs) == 1:  # Even for `ignores`, the rows then differ, and can be ordered by symmetry.
                yield builder.constrain_nonpositive(before - after, is_strict=True)
            elif self._direction:
                yield builder.constrain_nonpositive(before - after)
                cases = map(builder.constrain_present, pair), map(builder.constrain_missing, pair)
                yield build_disjunction(map(build_conjunction, cases))

    def _constrain_path(self, translator: ClaimTranslator, dimension: int) -> Iterator[Constraint]:
        """Yield the conjuncts of `where` that hold between two rows if they hold at both.

        They are those that are constant along `dimension`, and linear inequalities in the inputs.
        """
        columns = self.domain.input_slices[self.parsed_claim.input_name]
        is_scalar = self.parsed_claim.element_index is not None or columns.stop - columns.start == 1
        is_segment = is_scalar and not self.verifier_model.domain.allows_missing[dimension]
        for node in tree.get_conjuncts(self.parsed_claim.where):
            if not self.reads_input(node) and not self._reads_network(node):
                yield translator.constrain_true(node)
            elif is_segment and isinstance(node, tree.Compare):
                conjuncts = get_conjuncts(translator.constrain_true(node))
                reads_logits = translator.builder.table.specification.logits.any(1)
                yield from (bound for bound in conjuncts if isinstance(bound, RangeConstraint))
                yield from (
                    bound
                    for bound in conjuncts
                    if isinstance(bound, RowConstraint) and not reads_logits[bound.row]
                )

    def _reads_network(self, node: tree.Expr) -> bool:
        return any(
            isinstance(child, tree.Hidden)
            or (isinstance(child, tree.FieldReference) and child.name in self.model.spec.outputs)
            for child in node.walk()
        )
