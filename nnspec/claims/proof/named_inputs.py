"""The inputs that a claim names. Interval proofs split only these, so fine-tuning spans all the others."""

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.space import Mask
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree


def find_named_dimensions(domain: Domain, parsed: ParsedClaim) -> Mask:
    """Return the dimensions that the claim's expressions read directly, and not through the network."""
    mask = np.zeros(len(domain.space), bool)
    pending: list[tree.Expr] = parsed.roots
    while pending:
        node = pending.pop()
        if (columns := domain.get_input_slice(node)) is None:
            pending += node.children
        else:
            mask[columns] = True
    return mask
