"""What an exported file states about its model: the hash, and the verdicts on these very weights."""

import json
import logging
from typing import Any

from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.errors import NnspecError
from nnspec.model.model import Model
from nnspec.model.provenance import compute_model_hash, get_nnspec_version, is_about_model_weights
from nnspec.pipeline.check import check_claim
from nnspec.pipeline.context import CheckContext

log = logging.getLogger("nnspec")

STATED_FIELDS = ("verdict", "passed", "summary", "tolerance", "domain")
"""Of a result. Its counterexample and its evidence are left out, since they may hold rows of the data."""


def build_metadata(model: Model, checks_claims: bool) -> dict[str, str]:
    """Return the ONNX `metadata_props`. A claim that fails or cannot be checked is logged as a warning."""
    if checks_claims and model.spec.claims:
        log.info("checking the claims, to state their verdicts; --no-check skips this")
    context, claims = CheckContext(model, SearchConfig()), []
    for name, claim in model.spec.claims.items():
        outcome = _check_claim(context, name) if checks_claims else _mark_unchecked("checking was turned off")
        statement = claim.model_dump(mode="json", exclude_unset=True)
        claims.append({"name": name, "claim": statement, **outcome})
    return {
        "nnspec.version": get_nnspec_version(),
        "nnspec.model_hash": compute_model_hash(model),
        "nnspec.claims": json.dumps(claims),
    }


def _check_claim(context: CheckContext, name: str) -> dict[str, Any]:
    if not is_about_model_weights(context.spec.claims[name]):
        return _mark_unchecked("it is about other weights than these")
    try:
        result = check_claim(context, name)
    except NnspecError as error:
        log.warning("%s is exported as unchecked: %s", name, error)
        return _mark_unchecked("it could not be evaluated")
    if result.passed:
        log.info("%s: %s", result.verdict, name)
    else:
        log.warning("%s: %s. The export states that this claim failed", result.verdict, name)
    return {field: getattr(result, field) for field in STATED_FIELDS}


def _mark_unchecked(reason: str) -> dict[str, Any]:
    return {"verdict": "unchecked", "passed": False, "summary": reason}
