"""Bounds and solvers for a `robust` claim, on the L∞ neighborhood of each row."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from nnspec.claims.core.neighborhoods import RobustnessProperty
from nnspec.claims.core.space import Points, Space
from nnspec.claims.proof.model_adapter import VerifierModel
from nnspec.claims.proof.outputs import OutputTranslator
from nnspec.claims.proof.queries import RowValidator
from nnspec.ir.ops.encoding import Periodic
from nnspec.model.model import Model
from nnspec.verification.bounds.boxes import Boxes, FloatArray, IndexArray, InputDomain
from nnspec.verification.bounds.cycles import MAX_PREFERRED_STEPS
from nnspec.verification.bounds.hyperplanes import BoxBounds
from nnspec.verification.bounds.screening import get_screening_batch_size, screen_boxes
from nnspec.verification.bounds.self_composition import build_product_network
from nnspec.verification.branching.portfolio import PortfolioSolver
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.builder import ConstraintBuilder
from nnspec.verification.constraints.expressions import InputVariable, LinearExpression
from nnspec.verification.constraints.formulas import (
    Conjunction,
    Constraint,
    Disjunction,
    RowConstraint,
    build_disjunction,
)
from nnspec.verification.constraints.query import VerificationQuery
from nnspec.verification.constraints.term_table import LinearTermTable
from nnspec.verification.errors import UnsupportedClaimError

WINDOW_STEP_COUNT, MAX_WINDOW_COUNT = 128, 64
"""A window of dates spans at most this many steps of a cycle. A cycle that needs more windows is relaxed."""

type MarginBatches = Iterator[tuple[IndexArray, FloatArray]]
"""Batches of row indices with their margins. A positive margin proves its row."""


class NeighborhoodVerifier:
    """Bounds the neighborhood of each of `centers`, on the network of its window of dates.

    Boxes are built for one batch at a time, so memory does not grow with the number of rows.

    Args:
        prop: The claim.
        centers: `[rows, dimensions]`.
        class_indices: The class that is predicted at each center, or `None` for a numeric output.

    Raises:
        UnsupportedClaimError: If the network cannot be bounded.
    """

    def __init__(self, prop: RobustnessProperty, centers: Points, class_indices: IndexArray | None) -> None:
        self._window_indices = _assign_date_windows(prop.model, centers)
        has_classes = class_indices is not None
        self._class_indices = np.zeros(len(centers), np.intp) if class_indices is None else class_indices
        self._verifiers = [
            _WindowVerifier(prop, centers, np.flatnonzero(self._window_indices == index), has_classes)
            for index in np.unique(self._window_indices)
        ]

    def screen_rows(self, rows: IndexArray, substitutes_lines: bool) -> MarginBatches:
        """Bound `rows` by IBP or, with `substitutes_lines`, by CROWN-IBP."""
        for verifier, query, query_rows in self._group_rows(rows):
            batch_size = get_screening_batch_size(query.network, query.specification, substitutes_lines)
            for batch in _split_batches(query_rows, batch_size):
                boxes = verifier.build_boxes(batch)
                bounds = screen_boxes(query.network, query.specification, boxes, substitutes_lines)
                yield batch, _compute_margins(query.violation, bounds)

    def bound_rows(self, rows: IndexArray, budget: CostBudget) -> MarginBatches:
        """Bound `rows` by CROWN, which also tightens each unstable neuron."""
        for verifier, query, query_rows in self._group_rows(rows):
            for batch in _split_batches(query_rows, query.get_batch_size()):
                bounds = query.bound_boxes(verifier.build_boxes(batch), budget)
                budget.spent += query.estimate_check_cost(query.violation, len(batch))
                is_open = query.violation.clip_boxes(bounds, bounds.boxes).is_nonempty
                margins = np.minimum(_compute_margins(query.violation, bounds), 0)
                yield batch, np.where(is_open, margins, np.inf)

    def build_solver(self, row: int, is_counterexample: RowValidator, budget: CostBudget) -> PortfolioSolver:
        """Return the branch-and-bound solver of one row."""
        verifier, query, rows = next(self._group_rows(np.array([row])))
        validate_point = partial(verifier.validate_point, is_counterexample, row)
        return PortfolioSolver(query, verifier.build_boxes(rows), validate_point, budget)

    def _group_rows(
        self, rows: IndexArray
    ) -> Iterator[tuple[_WindowVerifier, VerificationQuery, IndexArray]]:
        """Yield the `rows` of each window and class, in the order of their first row."""
        keys = np.column_stack([self._window_indices[rows], self._class_indices[rows]])
        for window_index, class_index in dict.fromkeys(map(tuple, keys.tolist())):
            verifier, is_member = self._verifiers[window_index], (keys == (window_index, class_index)).all(1)
            yield verifier, verifier.get_query(class_index), rows[is_member]


class _WindowVerifier:
    """The network, the boxes and the queries of `centers[rows]`, which are one window. `rows` is sorted."""

    def __init__(
        self, prop: RobustnessProperty, centers: Points, rows: IndexArray, has_classes: bool
    ) -> None:
        self.prop, self.centers, self.rows, self.output_name = prop, centers, rows, prop.claim.robust.output
        space = _enclose_neighborhoods(prop, centers[rows])
        self._verifier_model = VerifierModel.from_model(prop.model, space, exact_dimensions=())
        self._has_classes = has_classes
        self._center_bounds = np.zeros((len(rows), 0)) if has_classes else self._bound_center_outputs()
        """For a numeric output, its bounds at each of `rows`. They are extra dimensions that the network
        ignores, so that one query serves all rows."""
        self.get_query = cache(self._build_query)

    def build_boxes(self, rows: IndexArray) -> Boxes:
        """Return the neighborhoods of `rows`, which must be in this window."""
        corners = map(self._verifier_model.encode_points, self.prop.get_corners(self.centers[rows]))
        boxes = self._verifier_model.domain.tighten_boxes(Boxes(*corners))
        center_bounds = self._center_bounds[np.searchsorted(self.rows, rows)]
        return Boxes(*(np.hstack([corner, center_bounds]) for corner in boxes))

    def validate_point(self, is_counterexample: RowValidator, row: int, coordinates: FloatArray) -> bool:
        point = self._verifier_model.decode_points(coordinates[: self.centers.shape[1]])
        return is_counterexample(np.stack([self.centers[row], point]))

    def _create_builder(self) -> ConstraintBuilder:
        return ConstraintBuilder(LinearTermTable(self._verifier_model.network, self._verifier_model.domain))

    def _build_query(self, class_index: int) -> VerificationQuery:
        return self._build_class_query(class_index) if self._has_classes else self._build_distance_query()

    def _build_class_query(self, class_index: int) -> VerificationQuery:
        """Return the query for any class other than `class_index`."""
        builder = self._create_builder()
        translator = OutputTranslator(self.prop.model, builder)
        return builder.build_query(translator.constrain_prediction(self.output_name, class_index, False))

    def _build_distance_query(self) -> VerificationQuery:
        """Return the query for an output that is further than `within` from its value at the center."""
        dimension_count, center_bounds = self.centers.shape[1], self._center_bounds
        verifier_model = self._verifier_model
        extra_domain = InputDomain.from_bounds(center_bounds.min(0), center_bounds.max(0))
        domain = verifier_model.domain.concatenate(extra_domain)
        network = build_product_network(
            [verifier_model.network], [np.arange(dimension_count)], len(domain.lower)
        )
        builder, distances = ConstraintBuilder(LinearTermTable(network, domain)), []
        values = OutputTranslator(self.prop.model, builder).translate_values(self.output_name)
        for index, value in enumerate(values):
            lower, upper = (
                LinearExpression.from_value(InputVariable(dimension_count + 2 * index + side))
                for side in (0, 1)
            )
            distances += [value - lower, upper - value]
        violation = build_disjunction(
            builder.constrain_nonpositive(-distance + (self.prop.claim.within or 0), is_strict=True)
            for distance in distances
        )
        return builder.build_query(violation)

    def _bound_center_outputs(self) -> FloatArray:
        """Return the lower and upper bound of each output element at each center, `[rows, 2 * elements]`."""
        builder = self._create_builder()
        values = OutputTranslator(self.prop.model, builder).translate_values(self.output_name)
        atoms, bound_batches = list(map(builder.to_atom, values)), []
        network, specification = self._verifier_model.network, builder.table.specification
        batch_size = get_screening_batch_size(network, specification, substitutes_lines=True)
        for rows in _split_batches(self.rows, batch_size):
            points = self._verifier_model.encode_points(self.centers[rows])
            bounds = screen_boxes(network, specification, Boxes(points, points), substitutes_lines=True)
            bound_batches.append(np.vstack([atom(bounds).interval for atom in atoms]).T)
        center_bounds = np.vstack(bound_batches)
        if not np.isfinite(center_bounds).all():
            raise UnsupportedClaimError(f"the output {self.output_name!r} is not finite")
        return center_bounds


def _split_batches(rows: IndexArray, batch_size: int) -> Iterator[IndexArray]:
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))


def _compute_margins(constraint: Constraint, bounds: BoxBounds) -> FloatArray:
    """Return `constraint.compute_bound(bounds).margin` without the branching scores, which cost far more."""
    match constraint:
        case RowConstraint(row):
            return bounds.lower[:, row]
        case Conjunction(operands) | Disjunction(operands) if operands:
            combine = np.max if isinstance(constraint, Conjunction) else np.min
            return np.asarray(combine([_compute_margins(operand, bounds) for operand in operands], axis=0))
    return constraint.compute_bound(bounds).margin


def _assign_date_windows(model: Model, centers: Points) -> IndexArray:
    """Number groups of `centers` whose dates are close enough for their cycles to be bounded exactly."""
    windows = np.zeros(len(centers), np.intp)
    for node in model.inference.graph.find_nodes(Periodic):
        assert isinstance(node.op, Periodic)
        steps = centers[:, node.op.column] / node.op.step_width
        if np.fmax.reduce(steps) - np.fmin.reduce(steps) > MAX_PREFERRED_STEPS:
            # The windows of all cycles are nested, so each cycle adds no more than it needs alone.
            width = 2 ** np.floor(np.log2(WINDOW_STEP_COUNT * node.op.step_width))
            keys = np.column_stack([windows, np.nan_to_num(centers[:, node.op.column] // width)])
            _, refined = np.unique(keys, axis=0, return_inverse=True)
            windows = refined if refined.max() < MAX_WINDOW_COUNT else windows
    return windows


def _enclose_neighborhoods(prop: RobustnessProperty, centers: Points) -> Space:
    """Return the domain's space, resized to contain every neighborhood, even of a center outside it."""
    space = prop.domain.space
    is_integer = space.is_ordered & (space.step == 1) & ~(centers > np.floor(centers)).any(0)
    # Each corner is monotone in its center. A dimension that is always missing gets an empty range.
    minimum = np.nan_to_num(prop.get_corners(np.fmin.reduce(centers))[0], nan=np.inf)
    maximum = np.nan_to_num(prop.get_corners(np.fmax.reduce(centers))[1], nan=-np.inf)
    return replace(
        space,
        lower=np.where(is_integer, np.ceil(minimum), minimum),
        upper=np.where(is_integer, np.floor(maximum), maximum),
        step=np.where(space.is_ordered, is_integer, space.step),
        allows_missing=np.asarray(np.isnan(centers).any(0)),
    )
