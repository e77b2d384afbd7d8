"""Repeating a proof on the subdomains whose rounding error, and so whose default tolerance, is smaller.

Bounds use one tolerance for a whole domain. It comes from the rows of largest magnitude, so it can exceed a
real violation among rows of small magnitude, which sampling misses if it is narrow.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.space import Points, Space
from nnspec.claims.core.tolerances import fix_proof_tolerances, list_equalities
from nnspec.claims.falsification.falsifier import Falsifier
from nnspec.claims.falsification.sampling import Sampler
from nnspec.claims.proof.prove import prove_claim
from nnspec.model.model import Model
from nnspec.spec.expressions import tree

TOLERANCE_RATIO = 8
"""Each subdomain holds the rows whose tolerance is this many times smaller than the previous one's."""
MAX_DEPTH = 12
MAX_SAMPLES = 1024


def prove_subdomains(falsifier: Falsifier) -> bool:
    """Return whether each subdomain is proved at its own tolerance. `falsifier` stores a counterexample."""
    prop, parsed_claim = falsifier.prop, falsifier.prop.parsed_claim
    if prop.domain.text_pools:  # Bounds cannot cover text, so the proof was structural.
        return True

    def is_counterexample(rows: Points) -> bool:
        return falsifier.confirm_counterexample(prop.build_point(rows))

    equalities = list_equalities(parsed_claim, prop.domain.scope)
    for equality in dict.fromkeys(node for node in equalities if node.derives_tolerance):
        if _reads_probability(prop.model, equality):
            continue
        for evaluator in _sample_subdomains(falsifier, equality):
            fixed_claim = fix_proof_tolerances(parsed_claim, [evaluator])
            if not prove_claim(prop.model, fixed_claim, evaluator.domain, is_counterexample).is_proved:
                return False
    return True


def _reads_probability(model: Model, equality: tree.Compare) -> bool:
    """Bounds on a saturated sigmoid or softmax have an absolute error, which a tiny tolerance cannot meet."""
    heads = model.inference.heads
    names = [node.name for node in equality.walk() if isinstance(node, tree.Value | tree.Probability)]
    return any(heads[name].activation in ("sigmoid", "softmax") for name in names if name in heads)


def _sample_subdomains(falsifier: Falsifier, equality: tree.Compare) -> Iterator[BatchEvaluator]:
    """Yield samples of nested boxes, each of which at least halves the largest tolerance of `equality`."""
    evaluator = _sample_space(falsifier, falsifier.prop.domain.space)
    tolerances = _compute_tolerances(evaluator, equality)
    threshold = proved_tolerance = tolerances.max()
    for _ in range(MAX_DEPTH):
        threshold /= TOLERANCE_RATIO
        points = evaluator.points[tolerances < threshold]
        if not len(points):
            return
        evaluator = _sample_space(falsifier, _build_bounding_box(evaluator.domain.space, points))
        tolerances = _compute_tolerances(evaluator, equality)
        if tolerances.max() < proved_tolerance / 2:
            proved_tolerance = tolerances.max()
            yield evaluator


def _sample_space(falsifier: Falsifier, space: Space) -> BatchEvaluator:
    prop, count = falsifier.prop, min(falsifier.batch_size, MAX_SAMPLES)
    sampler = Sampler(space, falsifier.rng, falsifier.config.seed, [], np.zeros((0, len(space))))
    points = np.concatenate(
        [sampler.sample_corners(count), sampler.sample_edge_cases(count), sampler.sample_uniform(count)]
    )
    return BatchEvaluator(prop.model, replace(prop.domain, space=space), points)


def _compute_tolerances(evaluator: BatchEvaluator, equality: tree.Compare) -> Points:
    """Return each point's tolerance `[points]`, the largest among the elements of a vector."""
    tolerances = evaluator.bound_errors("worst_case").derive_tolerance(equality)
    return np.broadcast_to(tolerances.max(axis=-1), len(evaluator.points))


def _build_bounding_box(space: Space, points: Points) -> Space:
    """Return the bounding box of `points`. A dimension that is missing in all of them keeps its range."""
    lower, upper = np.fmin.reduce(points), np.fmax.reduce(points)
    return replace(
        space,
        lower=np.where(np.isnan(lower), space.lower, lower),
        upper=np.where(np.isnan(upper), space.upper, upper),
        allows_missing=np.asarray(np.isnan(points).any(axis=0)),
    )
