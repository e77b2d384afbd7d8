"""Proving an `equivalent` claim: by identical weights, or on the product of the two networks."""

from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from nnspec.claims.core.equivalence import EquivalenceProperty
from nnspec.claims.core.reference import match_classes, translate_expression
from nnspec.claims.core.relational import get_allowed_change
from nnspec.claims.proof.model_adapter import VerifierModel
from nnspec.claims.proof.outputs import OutputTranslator, build_logit_variables
from nnspec.claims.proof.prove import ProofResult, solve_strategies
from nnspec.claims.proof.queries import RowValidator, ValidatedQuery
from nnspec.claims.proof.translation import ClaimTranslator
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.verification.bounds.alignment import reencode_inputs
from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.bounds.difference import DifferenceBound, have_matching_layers
from nnspec.verification.bounds.hyperplanes import BoxBounds
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.network import BoundedNetwork, InputEncoding
from nnspec.verification.bounds.self_composition import build_product_network
from nnspec.verification.constraints.affine_forms import AffineForm, make_interval_form
from nnspec.verification.constraints.builder import ConstraintBuilder
from nnspec.verification.constraints.expressions import LinearExpression, LogitVariable, NonlinearAtom
from nnspec.verification.constraints.formulas import build_conjunction, build_disjunction
from nnspec.verification.constraints.functions import build_comparison
from nnspec.verification.constraints.query import VerificationQuery
from nnspec.verification.constraints.term_table import LinearTermTable
from nnspec.verification.errors import UnsupportedClaimError
from nnspec.verification.numpy_context import configure_numpy


def are_identical(model: Model, other: Model) -> bool:
    """Return whether both `predict`s read a row alike, and run the same operations on the same arrays."""

    def describe_encoding(owner: Model) -> object:
        inputs = [(name, stats.model_dump_json()) for name, stats in owner.fitted.inputs.items()]
        outputs = [(name, stats.model_dump_json()) for name, stats in owner.fitted.outputs.items()]
        return inputs, outputs, [owner.spec.get_null_values(name) for name in owner.spec.inputs]

    has_same_encoding = describe_encoding(model) == describe_encoding(other)
    return has_same_encoding and model.inference.is_identical(other.inference)


def prove_equivalence(
    prop: EquivalenceProperty, parsed_claim: ParsedClaim, is_counterexample: RowValidator
) -> ProofResult:
    """Try to prove `parsed_claim`, which is the claim of `prop` with fixed tolerances, by bounds."""
    try:
        with configure_numpy():
            product = _ModelProduct(prop, parsed_claim)
            queries = product.build_queries()
    except (UnsupportedClaimError, OverflowError) as error:
        return ProofResult(False, 0.0, str(error))

    def validate_point(point: FloatArray) -> bool:
        return is_counterexample(product.verifier_model.decode_points(point[None]))

    strategies: list[list[ValidatedQuery]] = [[(query, validate_point)] for query in queries]
    return solve_strategies(strategies, parsed_claim.claim.expect == "proved", effort=len(strategies))


class _ModelProduct:
    """Both networks on the checked model's coordinates, and the queries for a row on which they disagree."""

    def __init__(self, prop: EquivalenceProperty, parsed_claim: ParsedClaim) -> None:
        self.prop, self.parsed_claim = prop, parsed_claim
        self.verifier_model = VerifierModel.from_model(prop.model, prop.domain.space)
        self.reference = VerifierModel.from_model(prop.reference.model, prop.reference.space)
        encoding, dimensions = self._merge_encodings(), np.arange(len(prop.domain.space))
        points = encoding.knot_points
        self.networks = (
            reencode_inputs(self.verifier_model.network, encoding, dimensions, points),
            reencode_inputs(
                self.reference.network,
                encoding,
                prop.reference.source_dimensions,
                self._map_coordinates(points),
            ),
        )
        self.network = build_product_network(self.networks, [dimensions] * 2, len(dimensions))

    def build_queries(self) -> list[VerificationQuery]:
        """Return alternative queries. If any of them has no violation, the claim is proved."""
        builder, (first_count, second_count) = self._create_builder(), map(_count_logits, self.networks)
        queries = [self._build_query(builder, build_logit_variables(first_count, second_count))]
        if have_matching_layers(*self.networks):
            related_logits = self._relate_logits()
            objectives = np.zeros((second_count, first_count))
            for row, logit in zip(objectives, related_logits, strict=True):
                for atom, coefficient in logit.coefficients.items():
                    assert isinstance(atom, LogitVariable)
                    row[atom.index] = coefficient
            if (difference := DifferenceBound(*self.networks, objectives)).is_useful:
                queries.append(self._build_difference_query(difference, related_logits))
        return queries

    def _create_builder(self) -> ConstraintBuilder:
        return ConstraintBuilder(LinearTermTable(self.network, self.verifier_model.domain))

    def _build_query(
        self, builder: ConstraintBuilder, reference_logits: list[LinearExpression]
    ) -> VerificationQuery:
        prop, other, output = self.prop, self.prop.reference.model, self.parsed_claim.output
        assert output is not None
        outputs = OutputTranslator(other, builder, 1, reference_logits)
        outputs.heads = {
            name: head for name, head in outputs.heads.items() if name in prop.model.spec.outputs
        }
        for name, head in outputs.heads.items():
            order = match_classes(prop.model, other, name).tolist() if head.type == "category" else []
            if sorted(order) == list(range(head.stop - head.start)):
                outputs.class_orders[name] = order
        ours = ClaimTranslator(prop.model, prop.domain, self.verifier_model, builder)
        theirs = ClaimTranslator(prop.model, prop.domain, self.verifier_model, builder, outputs=outputs)
        other_output = translate_expression(output, prop.model, other, outputs_only=True)
        pairs = zip(ours.translate_values(output), theirs.translate_values(other_output), strict=True)
        tolerance = get_allowed_change(self.parsed_claim)
        disagreement = build_disjunction(
            build_comparison(builder, "!=", *pair, value=True, or_nan=True, tolerance=tolerance)
            for pair in pairs
        )
        return builder.build_query(
            build_conjunction([ours.constrain_true(self.parsed_claim.where), disagreement])
        )

    def _build_difference_query(
        self, difference: DifferenceBound, related_logits: list[LinearExpression]
    ) -> VerificationQuery:
        """Write each logit of the reference as its related logit plus a term that `difference` bounds."""
        builder = self._create_builder()

        def evaluate_term(index: int, related: NonlinearAtom, bounds: BoxBounds) -> AffineForm:
            if difference not in bounds.cache:
                bounds.cache[difference] = difference.bound_difference(bounds)
            interval = Interval(*(bound[:, index] for bound in bounds.cache[difference]))
            return make_interval_form(interval, related(bounds).branching_scores)

        logits = [
            logit + builder.register_atom(partial(evaluate_term, index, builder.to_atom(logit)))
            for index, logit in enumerate(related_logits)
        ]
        query = self._build_query(builder, logits)
        return replace(query, constraint_cost=query.constraint_cost + difference.box_cost)

    def _relate_logits(self) -> list[LinearExpression]:
        """Return, for each logit of the reference, the multiple of one of ours that should be near it."""
        model, other = self.prop.model, self.prop.reference.model
        logits = build_logit_variables(0, _count_logits(self.networks[0]))
        related = [LinearExpression()] * _count_logits(self.networks[1])
        for name, head in other.inference.heads.items():
            if (own_head := model.inference.heads.get(name)) is None or own_head.type != head.type:
                continue
            own_logits = logits[own_head.start : own_head.stop]
            if head.type == "category":
                terms = [
                    LinearExpression() if i < 0 else own_logits[i] for i in match_classes(other, model, name)
                ]
            elif head.type == "binary":
                terms = [own_logits[0] * (-1 if match_classes(other, model, name)[1] == 0 else 1)]
            else:  # With this exact ratio, the logit cancels in a difference of raw values.
                scales = zip(own_logits, own_head.scale, head.scale, strict=False)
                is_linear = head.activation == "linear"
                terms = [logit * (Fraction(a) / Fraction(b) if is_linear else 1) for logit, a, b in scales]
            related[head.start : head.start + len(terms)] = terms
        return related

    def _map_coordinates(self, coordinates: FloatArray) -> FloatArray:
        """Return the reference's coordinates for the checked model's `coordinates` `[points, dimensions]`."""
        points = self.verifier_model.decode_points(coordinates)
        return self.reference.encode_points(self.prop.reference.map_points(points))

    def _merge_encodings(self) -> InputEncoding:
        """Return an encoding with the knots of both networks, and knots wherever their coordinates differ."""
        network, domain = self.verifier_model.network, self.verifier_model.domain
        other, sources = self.reference.network, self.prop.reference.source_dimensions
        knots = dict(zip(network.encoded_dimensions.tolist(), map(list, network.knots), strict=True))
        is_ordered, is_encoded = self.prop.reference.space.is_ordered, np.zeros(len(sources), bool)
        for dimension, other_knots in zip(other.encoded_dimensions, other.knots, strict=True):
            is_encoded[dimension] = True
            if is_ordered[dimension]:
                knots.setdefault(int(sources[dimension]), []).extend(other_knots)
        is_recoded = self._map_coordinates(domain.lower[None])[0] != domain.lower[sources]
        for dimension in sources[~is_ordered & (is_encoded | is_recoded)].tolist():
            knots.setdefault(dimension, [domain.missing_sentinel[dimension], 0, 1])
        dimensions = sorted(knots)
        rows = [np.unique(knots[dimension]) for dimension in dimensions]
        return InputEncoding.from_knots(network.origin, np.array(dimensions, np.intp), rows)


def _count_logits(network: BoundedNetwork) -> int:
    return network.graph.output.type.width
