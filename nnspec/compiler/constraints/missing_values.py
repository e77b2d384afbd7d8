"""Rejects an enforced claim about missing values that the model cannot see, and its domain does not have."""

from collections.abc import Iterator

from nnspec.data.preprocessing_state import CategoricalStats, NumericStats, PreprocessingState
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.schema.spec import Spec


def validate_missing_values(spec: Spec, fitted: PreprocessingState, name: str, parsed: ParsedClaim) -> None:
    """Raise if the claim `name` applies where an input is missing, and no training row lacks that input."""
    for root, outcome in (parsed.where, True), (parsed.condition, False):
        for input_name in _find_missing_inputs(root, outcome) if root else ():
            match fitted.inputs.get(input_name):
                case NumericStats(missing_columns=[]) | CategoricalStats(has_missing=False):
                    message = (
                        f"no training row lacks {input_name}, so the network cannot tell that it is missing"
                    )
                    hint = f"Add training rows without {input_name}, or remove `missing({input_name})`."
                    raise spec.make_error(("claims", name), message, hint)


def _find_missing_inputs(node: tree.Expr, outcome: bool) -> Iterator[str]:
    """Yield the inputs whose being missing can give `node` the value `outcome`."""
    if isinstance(node, tree.Missing) and outcome:
        yield node.name
    if isinstance(node, tree.Not | tree.And | tree.Or | tree.Reduce | tree.Element):
        for child in node.children:
            yield from _find_missing_inputs(child, outcome != isinstance(node, tree.Not))
