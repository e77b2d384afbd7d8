"""A claim's result for a page: its status style, its source text and the plots of its counterexample."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from nnspec.claims.core.results import Result, pluralize
from nnspec.claims.core.space import Points
from nnspec.model.provenance import is_about_model_weights
from nnspec.report.core.figure import CLASS_COLORS
from nnspec.report.core.sweeper import InputDimension, ModelSweeper
from nnspec.report.figures import counterexample_plots, images
from nnspec.report.figures.diagram import draw_network
from nnspec.report.figures.metric_plots import plot_learning_curve
from nnspec.report.figures.model_comparison import plot_both_models
from nnspec.report.figures.tables import build_truth_table
from nnspec.report.model_view import Panel, plot_output
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.terms import reads_network


class StatusStyle(NamedTuple):
    """Each status has a symbol, so that color is never the only indicator."""

    css_class: str
    symbol: str
    label: str
    meaning: str


STATUS_STYLES = {
    "proved": StatusStyle("proved", "\N{BLACK CIRCLE}", "proved", "true for every input in the domain"),
    "tested": StatusStyle("tested", "\N{WHITE CIRCLE}", "tested", "no counterexample was found"),
    "refuted": StatusStyle(
        "expected", "\N{BLACK DIAMOND}", "refuted", "false as expected, with a counterexample"
    ),
    "failed": StatusStyle(
        "failure", "\N{MULTIPLICATION X}", "failed", "not the verdict that the claim expects"
    ),
}


class ClaimView(NamedTuple):
    result: Result
    style: StatusStyle
    source: str
    """The claim's keys, as the spec states them."""
    panels: list[Panel]

    @property
    def is_about_model_weights(self) -> bool:
        return is_about_model_weights(self.result.parsed_claim.claim)


def build_claim_view(result: Result) -> ClaimView:
    claim = result.parsed_claim.claim
    explicit_keys = claim.model_dump(exclude_unset=True, exclude={"expect"})
    explicit_keys = {claim.kind: explicit_keys[claim.kind]} | explicit_keys
    if claim.kind == "table":
        explicit_keys["table"] = pluralize(len(explicit_keys["table"]), "row")
    source = "\n".join(f"{key}: {_format_inline(value)}" for key, value in explicit_keys.items())
    style = STATUS_STYLES[result.verdict if result.passed else "failed"]
    return ClaimView(result, style, source, list(_plot_refutation(result)))


def _format_inline(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_inline(item)}" for key, item in value.items()) + "}"
    return f"{value:g}" if isinstance(value, float) else " ".join(str(value).split())


def _plot_refutation(result: Result) -> Iterator[Panel]:
    """Yield the panels that show why a claim was refuted, about the first output that it names."""
    if result.verdict != "refuted" or result.model is None:
        return
    model, parsed_claim, claim = result.model, result.parsed_claim, result.parsed_claim.claim
    field_names = [node.name for node in parsed_claim.nodes if isinstance(node, tree.FieldReference)]
    named_output = next((name for name in field_names if name in model.spec.outputs), None)
    output_name = named_output or getattr(claim, "output", None) or next(iter(model.spec.outputs))
    sweeper = ModelSweeper(model, output_name, include_rows=not claim.generates_weights)
    reads_values = field_names or any(isinstance(node, tree.Hidden) for node in parsed_claim.nodes)
    if claim.generates_weights:
        yield draw_network(model)._replace(title="The weights that were found")
    if claim.kind == "impossible":
        yield from islice(plot_output(sweeper), 1)
    elif claim.kind == "measured":
        # The figures of a single run are already in the model's view.
        if getattr(claim, "runs", 1) > 1 and model.record:
            figure = next(plot_output(sweeper), None) or plot_learning_curve(model.record)
            yield figure._replace(title="A run that fails")
    elif result.counterexample and reads_values:
        points, layout = sweeper.encode_rows(result.counterexample), images.find_image_layout(sweeper)
        if layout and parsed_claim.input_name in ("", layout.input_name):
            yield images.plot_image_counterexample(sweeper, layout, points)
        elif claim.kind == "equivalent":
            for dimension in _rank_plottable_dimensions(sweeper, parsed_claim, points)[:1]:
                yield plot_both_models(sweeper, parsed_claim, dimension, result.counterexample[0])
        else:
            plot_points = _plot_pair if len(points) == 2 else _plot_single_row
            yield from plot_points(sweeper, parsed_claim, points)


def _plot_pair(sweeper: ModelSweeper, parsed_claim: ParsedClaim, points: Points) -> Iterator[Panel]:
    if parsed_claim.input_name and sweeper.domain.get_classes(parsed_claim.input_name):
        yield counterexample_plots.plot_pair_by_class(sweeper, parsed_claim, points)
        return
    dimensions = _rank_plottable_dimensions(sweeper, parsed_claim, points)
    distances = abs(points[1] - points[0])
    changed = [dimension for dimension in sweeper.dimensions if distances[dimension.index] > 0]
    plane = _select_plane(sweeper, [*changed, *dimensions])
    if parsed_claim.claim.kind == "robust" and plane and len(changed) <= 2 <= len(dimensions):
        yield counterexample_plots.plot_on_decision_boundary(sweeper, parsed_claim, plane, points)
    elif changed and np.array_equal(*np.isnan(points)):
        yield counterexample_plots.plot_pair_interpolation(sweeper, parsed_claim, changed, points)


def _plot_single_row(sweeper: ModelSweeper, claim: ParsedClaim, points: Points) -> Iterator[Panel]:
    dimensions = _rank_plottable_dimensions(sweeper, claim, points)
    operands = _find_numeric_operands(sweeper, claim, points)
    has_curves = operands and any(not dimension.classes for dimension in dimensions)
    if truth_table := None if has_curves else build_truth_table(sweeper, claim):
        yield truth_table
    if not operands and (plane := _select_plane(sweeper, dimensions)):
        yield counterexample_plots.plot_on_decision_boundary(sweeper, claim, plane, points)
    elif dimensions and not truth_table:
        name = sweeper.output_name
        if not operands and sweeper.head.has_classes:
            operands = [tree.Probability(name, text=sweeper.probability_label)]
        operands = operands or [tree.Value(name, text=name)]
        yield counterexample_plots.plot_comparison(sweeper, claim, operands, dimensions[0], points[0])


def _rank_plottable_dimensions(
    sweeper: ModelSweeper, claim: ParsedClaim, points: Points
) -> list[InputDimension]:
    """Return the dimensions in which `points` are finite: numbers before binaries, and named inputs first."""
    names = {node.name for node in claim.nodes if isinstance(node, tree.FieldReference)}
    is_finite = np.isfinite(points).all(axis=0)
    dimensions = [dimension for dimension in sweeper.rank_dimensions(points[0]) if is_finite[dimension.index]]
    return sorted(
        dimensions, key=lambda dimension: (bool(dimension.classes), dimension.input_name not in names)
    )


def _select_plane(sweeper: ModelSweeper, candidates: list[InputDimension]) -> list[InputDimension]:
    """Return the first two distinct `candidates`, or none if no decision boundary can be plotted."""
    plane = sorted(list(dict.fromkeys(candidates))[:2], key=lambda dimension: dimension.index)
    return plane if len(plane) == 2 and 0 < len(sweeper.classes) <= len(CLASS_COLORS) else []


def _find_numeric_operands(sweeper: ModelSweeper, claim: ParsedClaim, points: Points) -> list[tree.Expr]:
    """Return the operands of a numeric comparison that is false at `points`, the network's side first."""
    evaluator, scope = sweeper.create_evaluator(points), sweeper.domain.scope
    table_conditions = [row.condition for row in claim.rows if sweeper.match_row(points, row.inputs).all()]
    for condition in [claim.condition] if claim.condition else table_conditions:
        for node in condition.walk():
            if isinstance(node, tree.Compare) and not (evaluator.evaluate_node(node) == 1).all():
                operands = sorted(
                    (node.left, node.right), key=lambda operand: not reads_network(operand, scope)
                )
                if operands[0].kind == "number" and reads_network(operands[0], scope):
                    return operands
    return []
