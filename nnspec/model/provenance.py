"""What a report or an export states about its origin."""

import hashlib
import json
from importlib.metadata import version

from nnspec.model.model import Model
from nnspec.model.record import compute_weights_fingerprint
from nnspec.spec.schema.claims import Claim


def compute_model_hash(model: Model) -> str:
    """Return the SHA-256 of all that determines predictions: the layers, the preprocessing and the weights.

    Claims, data paths and the training record do not change it, and neither does saving and loading.
    """
    layers = model.spec.model_dump(
        mode="json", include={"inputs", "hidden", "outputs"}, exclude_defaults=True
    )
    preprocessing = model.fitted.model_dump_json(exclude_defaults=True)
    components = [layers, model.spec.data.missing, preprocessing, compute_weights_fingerprint(model.params)]
    return hashlib.sha256(json.dumps(components).encode()).hexdigest()


def is_about_model_weights(claim: Claim) -> bool:
    """Return false for a claim whose verdict comes from generated weights, or from new training runs."""
    return not claim.generates_weights and getattr(claim, "runs", 1) == 1


def get_nnspec_version() -> str:
    return version("nnspec")
