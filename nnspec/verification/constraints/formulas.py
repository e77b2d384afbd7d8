"""Boolean formulas over a network's inputs and outputs, evaluated on bounds.

Each constraint has two methods. `clip_boxes` shrinks boxes to the region in which the constraint may hold,
and `compute_bound` says how far it is from being excluded. Both may keep too much, and never too little.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import get_namespace
from nnspec.verification.bounds.boxes import BoolArray, Boxes, FloatArray, IndexArray
from nnspec.verification.bounds.hyperplanes import BoxBounds

MAX_CLAUSES = 256

COMBINATION_COST = 6
"""The cost of combining a conjunction's hyperplanes, in comparisons."""


class ConstraintBound(NamedTuple):
    margin: FloatArray
    """`[boxes]`. It is positive where the constraint cannot hold."""
    row: IndexArray
    """The specification row that determines each margin, or -1."""
    branching_scores: FloatArray
    """`[boxes, dimensions]`"""

    @classmethod
    def from_mask(cls, is_feasible: BoolArray, scores: FloatArray) -> ConstraintBound:
        margins = get_namespace(is_feasible).where(is_feasible, -np.inf, np.inf)
        return cls(margins, np.full(len(is_feasible), -1), scores)

    @property
    def is_feasible(self) -> BoolArray:
        """Whether the constraint may hold in each box. A margin of NaN excludes nothing."""
        return ~(self.margin > 0)


@dataclass(frozen=True)
class RowConstraint:
    """A row of the specification is at most zero."""

    row: int

    def clip_boxes(self, bounds: BoxBounds, boxes: Boxes) -> Boxes:
        return bounds.get_hyperplane(self.row).clip_domain(boxes)

    def compute_bound(self, bounds: BoxBounds) -> ConstraintBound:
        rows = np.full(len(bounds.lower), self.row)
        return ConstraintBound(bounds.lower[:, self.row], rows, bounds.branching_scores[:, self.row])


@dataclass(frozen=True)
class RangeConstraint:
    """An input dimension lies in a closed interval. It is evaluated exactly."""

    dimension: int
    lower: float = -np.inf
    upper: float = np.inf

    def clip_boxes(self, bounds: BoxBounds, boxes: Boxes) -> Boxes:
        xp, is_limited = get_namespace(boxes.lower), np.arange(boxes.lower.shape[1]) == self.dimension
        return Boxes(
            xp.maximum(boxes.lower, np.where(is_limited, self.lower, -np.inf)),
            xp.minimum(boxes.upper, np.where(is_limited, self.upper, np.inf)),
        )

    def compute_bound(self, bounds: BoxBounds) -> ConstraintBound:
        lower, upper = (corner[:, self.dimension] for corner in bounds.boxes)
        is_crossed = (lower < self.lower) | (upper > self.upper)
        scores = is_crossed[:, None] * np.eye(1, bounds.boxes.lower.shape[1], self.dimension)
        return ConstraintBound.from_mask((upper >= self.lower) & (lower <= self.upper), scores)


@dataclass(frozen=True)
class NonlinearConstraint:
    """A constraint on an affine form. It can exclude an entire box, but cannot shrink one."""

    compute_bound: Callable[[BoxBounds], ConstraintBound]

    def clip_boxes(self, bounds: BoxBounds, boxes: Boxes) -> Boxes:
        return boxes.apply_mask(self.compute_bound(bounds).is_feasible)


@dataclass(frozen=True)
class OutcomeConstraint:
    """A discrete decision, such as a predicted class, has one of `outcomes`.

    It excludes no box. Two with disjoint outcomes make a conjunction false, even at a tie that bounds
    cannot resolve.
    """

    decision: object
    outcomes: frozenset[int]

    def clip_boxes(self, bounds: BoxBounds, boxes: Boxes) -> Boxes:
        return boxes

    def compute_bound(self, bounds: BoxBounds) -> ConstraintBound:
        return TRUE.compute_bound(bounds)


@dataclass(frozen=True)
class Conjunction:
    operands: tuple[Constraint, ...]

    def clip_boxes(self, bounds: BoxBounds, boxes: Boxes) -> Boxes:
        for operand in self.operands:
            boxes = operand.clip_boxes(bounds, boxes)
        rows = get_required_rows(self)
        return bounds.combine_hyperplanes(rows, boxes).clip_domain(boxes) if len(rows) > 1 else boxes

    def compute_bound(self, bounds: BoxBounds) -> ConstraintBound:
        return _reduce_bounds(self.operands, bounds, 1)


@dataclass(frozen=True)
class Disjunction:
    operands: tuple[Constraint, ...]

    def clip_boxes(self, bounds: BoxBounds, boxes: Boxes) -> Boxes:
        return compute_box_hull((operand.clip_boxes(bounds, boxes) for operand in self.operands), boxes)

    def compute_bound(self, bounds: BoxBounds) -> ConstraintBound:
        return _reduce_bounds(self.operands, bounds, -1)


type Constraint = (
    RowConstraint | RangeConstraint | NonlinearConstraint | OutcomeConstraint | Conjunction | Disjunction
)
TRUE, FALSE = Conjunction(()), Disjunction(())


def build_conjunction(operands: Iterable[Constraint]) -> Constraint:
    """Return the flattened conjunction of `operands`, or `FALSE` if a decision has no outcome left."""
    conjuncts = tuple(conjunct for operand in operands for conjunct in get_conjuncts(operand))
    outcomes: dict[object, frozenset[int]] = {}
    for conjunct in conjuncts:
        if isinstance(conjunct, OutcomeConstraint):
            outcomes[conjunct.decision] = (
                outcomes.get(conjunct.decision, conjunct.outcomes) & conjunct.outcomes
            )
    if FALSE in conjuncts or not all(outcomes.values()):
        return FALSE
    return conjuncts[0] if len(conjuncts) == 1 else Conjunction(conjuncts)


def build_disjunction(operands: Iterable[Constraint]) -> Constraint:
    disjuncts = tuple(disjunct for operand in operands for disjunct in get_disjuncts(operand))
    if TRUE in disjuncts:
        return TRUE
    return disjuncts[0] if len(disjuncts) == 1 else Disjunction(disjuncts)


def to_dnf(constraint: Constraint) -> list[Constraint]:
    """Return the clauses of the disjunctive normal form, without outcome constraints.

    A conjunction that would expand to more than `MAX_CLAUSES` clauses stays nested.
    """
    return [
        build_conjunction(
            conjunct for conjunct in get_conjuncts(clause) if not isinstance(conjunct, OutcomeConstraint)
        )
        for clause in _distribute_conjunctions(constraint)
    ]


def _distribute_conjunctions(constraint: Constraint) -> list[Constraint]:
    if isinstance(constraint, Disjunction):
        return [clause for operand in constraint.operands for clause in _distribute_conjunctions(operand)]
    if not isinstance(constraint, Conjunction):
        return [constraint]
    factors = list(map(_distribute_conjunctions, constraint.operands))
    if prod(map(len, factors)) > max(MAX_CLAUSES, *map(len, factors), 0):
        return [constraint]
    return [clause for clause in map(build_conjunction, product(*factors)) if clause != FALSE]


def get_conjuncts(constraint: Constraint) -> tuple[Constraint, ...]:
    return constraint.operands if isinstance(constraint, Conjunction) else (constraint,)


def get_disjuncts(constraint: Constraint) -> tuple[Constraint, ...]:
    return constraint.operands if isinstance(constraint, Disjunction) else (constraint,)


def get_required_rows(constraint: Constraint) -> list[int]:
    """Return the rows that are at most zero wherever `constraint` holds."""
    conjuncts = get_conjuncts(constraint)
    return sorted({conjunct.row for conjunct in conjuncts if isinstance(conjunct, RowConstraint)})


def count_comparisons(constraint: Constraint) -> int:
    """Return the approximate number of comparisons that evaluating `constraint` on one box takes."""
    if not isinstance(constraint, Conjunction | Disjunction):
        return 1
    combination_cost = COMBINATION_COST * (len(get_required_rows(constraint)) > 1)
    return 1 + sum(map(count_comparisons, constraint.operands)) + combination_cost


def compute_box_hull(sub_boxes: Iterable[Boxes], boxes: Boxes) -> Boxes:
    """Return, for each of `boxes`, the bounding box of its non-empty `sub_boxes`."""
    xp, hull = get_namespace(boxes.lower), boxes.apply_mask(np.zeros(len(boxes.lower), bool))
    for batch in sub_boxes:
        lower, upper = batch.apply_mask(batch.is_nonempty)
        hull = Boxes(xp.minimum(hull.lower, lower), xp.maximum(hull.upper, upper))
    return hull


def normalize_scores(scores: FloatArray) -> FloatArray:
    """Scale branching scores `[..., dimensions]` to sum to 1, unless all are 0."""
    return scores / (scores.sum(-1, keepdims=True) + 1e-300)


def _reduce_bounds(operands: tuple[Constraint, ...], bounds: BoxBounds, sign: int) -> ConstraintBound:
    """Select the operand with the largest `sign * margin`. Every feasible operand adds to its scores."""
    xp, box_count = get_namespace(bounds.lower), len(bounds.lower)
    if not operands:
        return ConstraintBound.from_mask(np.full(box_count, sign > 0), xp.zeros_like(bounds.boxes.lower))
    operand_bounds = (operand.compute_bound(bounds) for operand in operands)
    margins, rows, scores = map(xp.stack, zip(*operand_bounds, strict=True))
    selected = (sign * margins).argmax(0), np.arange(box_count)
    scores = normalize_scores(scores) * ~(margins > 0)[..., None]
    return ConstraintBound(margins[selected], rows[selected], scores[selected] + scores.mean(0))
