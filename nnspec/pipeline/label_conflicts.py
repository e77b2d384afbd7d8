"""Counts the training rows whose own labels violate an enforced claim."""

import logging
from functools import cached_property

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator, OutputValues
from nnspec.claims.core.results import pluralize
from nnspec.claims.core.rounding import ErrorKind
from nnspec.compiler.network import Network
from nnspec.data.auxiliary import get_exposures
from nnspec.data.core.classes import get_class_indices
from nnspec.data.core.table import Table
from nnspec.data.fitted_scope import parse_claim
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.preprocessing_state import CategoricalStats
from nnspec.data.splits import DataSources
from nnspec.data.streaming import ParquetStream, get_streaming_path
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree

log = logging.getLogger("nnspec")

UNLABELED_NODES = (tree.Probability, tree.Logit, tree.Hidden, tree.Weight)
"""The values that a row's label does not determine."""


class LabelEvaluator(BatchEvaluator):
    """Evaluates expressions on the rows of `table`, with each output replaced by its label."""

    def __init__(self, model: Model, table: Table) -> None:
        domain = Domain.from_spec(model.spec, model.fitted)
        super().__init__(model, domain, domain.to_points(table))
        self.table = table

    @cached_property
    def outputs(self) -> dict[str, OutputValues]:
        outputs, exposures = {}, get_exposures(self.model.spec, self.table)
        for name, stats in self.model.fitted.outputs.items():
            if isinstance(stats, CategoricalStats):
                indices = get_class_indices(self.table.get_categorical(name), stats.classes)[:, None]
                outputs[name] = OutputValues(None, indices.astype(float), indices)
            else:
                # A claim is about an output per unit of its exposure.
                rates = self.table.get_numeric(name).astype(float) / exposures.get(name, 1)
                outputs[name] = OutputValues(None, rates, None)
        return outputs

    def _bound_leaf_error(self, kind: ErrorKind, node: tree.Expr) -> float:
        return 0.0

    def count_violations(self, parsed: ParsedClaim) -> tuple[int, int]:
        """Return how many rows violate an `always` claim, and how many satisfy its `where`."""
        is_selected = self.is_true(parsed.where)
        return int(np.sum(is_selected & ~self.is_true(parsed.condition))), int(np.sum(is_selected))


def log_label_conflicts(sources: DataSources, init: Model | None) -> None:
    """Log a count for each enforced `always` claim that labels can decide. A stream gives a sample."""
    spec, seed = sources.spec, sources.spec.training.seed
    claims = {name: parse_claim(spec, name) for name in spec.enforced_claims}
    names = [name for name, parsed in claims.items() if _is_decided_by_labels(parsed)]
    if not names or not spec.needs_training:
        return
    path = get_streaming_path(sources)
    table = (ParquetStream(sources, path, seed).splits if path else sources.load_splits(seed)).train
    if not table:
        return
    network = Network(spec, init.fitted if init else fit_preprocessing(spec, table))
    model = Model(spec, network.fitted, network.init_numpy_params(seed), network=network)
    evaluator = LabelEvaluator(model, table)
    for name in names:
        parsed = parse_claim(spec, name, model.fitted)
        violation_count, selected_count = evaluator.count_violations(parsed)
        rows = pluralize(selected_count, "sampled training row" if path else "training row")
        scope = " under its `where`" if parsed.where else ""
        if violation_count:
            log.warning("%s: broken by the labels of %s of %s%s", name, f"{violation_count:,}", rows, scope)
        else:
            log.info("%s: consistent with the labels of %s%s", name, rows, scope)


def _is_decided_by_labels(parsed: ParsedClaim) -> bool:
    has_unlabeled_node = any(isinstance(node, UNLABELED_NODES) for node in parsed.nodes)
    return parsed.claim.kind == "always" and not has_unlabeled_node
