"""Bounds many input regions in each batch, so that only the hard ones need a solver of their own."""

from collections.abc import Iterator
from functools import partial
from itertools import batched
from math import inf, nextafter

import numpy as np

from nnspec.interop.vnnlib.formulas import LinearConstraint, evaluate_formula, iterate_constraints
from nnspec.interop.vnnlib.networks import NetworkGroup
from nnspec.interop.vnnlib.regions import InputRegion
from nnspec.interop.vnnlib.translation import is_linear_in_logits
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.bounds.hyperplanes import ROW_UNDERFLOW_ERROR, LinearSpecification
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.screening import get_screening_batch_size, screen_boxes
from nnspec.verification.budget import CostBudget
from nnspec.verification.numpy_context import configure_numpy

MIN_REGION_COUNT = 8

MAX_ROW_COUNT = 256
"""Each distinct linear function is bounded over every region, so further ones are not bounded."""

type RowKey = tuple[object, ...]


def iterate_open_regions(
    regions: list[InputRegion], group: NetworkGroup, network: BoundedNetwork, budget: CostBudget
) -> Iterator[InputRegion]:
    """Yield the regions whose formula CROWN-IBP does not refute, or all once `budget` is exhausted."""
    if len(regions) < MIN_REGION_COUNT:
        yield from regions
        return
    rows, specification = _collect_rows(regions, network)
    boxes = Boxes(
        np.array([region.lower for region in regions]), np.array([region.upper for region in regions])
    )
    batch_size = get_screening_batch_size(network, specification, substitutes_lines=True)

    def may_hold(minima: list[float], constraint: LinearConstraint) -> bool:
        row = rows.get(_get_key(constraint))
        if row is None or not is_linear_in_logits(constraint, group):
            return True
        return not minima[row] > nextafter(-float(constraint.constant), inf)

    for indices in batched(range(len(regions)), batch_size, strict=False):
        with configure_numpy():
            bounds = screen_boxes(network, specification, boxes.take(list(indices)), substitutes_lines=True)
        for index, minima in zip(indices, bounds.lower.tolist(), strict=True):
            if evaluate_formula(regions[index].formula, partial(may_hold, minima)):
                yield regions[index]
        if budget.is_exhausted:
            yield from regions[indices[-1] + 1 :]
            return


def _get_key(constraint: LinearConstraint) -> RowKey:
    """Identify a constraint's linear part. Integers are much faster to hash than fractions."""
    return tuple(
        (variable, weight.as_integer_ratio()) for variable, weight in constraint.coefficients.items()
    )


def _collect_rows(
    regions: list[InputRegion], network: BoundedNetwork
) -> tuple[dict[RowKey, int], LinearSpecification]:
    """Return the row of each distinct linear part of a constraint, and those rows without constants."""
    constraints = {
        _get_key(constraint): constraint
        for region in regions
        for constraint in iterate_constraints(region.formula)
    }
    keys = list(constraints)[:MAX_ROW_COUNT]
    logits = np.zeros((len(keys), network.graph.output.type.width))
    inputs = np.zeros((len(keys), len(network.origin)))
    for row, key in enumerate(keys):
        for (kind, index), weight in constraints[key].coefficients.items():
            (inputs if kind == "X" else logits)[row, index] = weight
    rows = {key: row for row, key in enumerate(keys)}
    return rows, LinearSpecification(logits, inputs, np.full(len(keys), -ROW_UNDERFLOW_ERROR))
