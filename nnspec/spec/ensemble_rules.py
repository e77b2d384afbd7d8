"""Which specs can be trained as an ensemble."""

from collections.abc import Iterator

from nnspec.spec.schema.base import KeyPath, ValidationIssue
from nnspec.spec.schema.spec import Spec

ENSEMBLE_LAYER_TYPES = ("dense", "dropout", "batch_norm", "activation")
"""The layers that never mix the units of two members."""


def validate_ensemble(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield an issue for each key that conflicts with a declared `ensemble_size` above 1."""
    if spec.training.ensemble_size not in (1, "auto"):
        for path, message in list_ensemble_conflicts(spec):
            yield ValidationIssue(path, message, "Set `training.ensemble_size` to 1 or auto.")


def list_ensemble_conflicts(spec: Spec) -> Iterator[tuple[KeyPath, str]]:
    """Yield the path of each key that needs a single network, with the reason."""
    if not any(layer.type == "dense" for layer in spec.hidden):
        yield ("training", "ensemble_size"), "an ensemble needs a dense hidden layer"
    for index, layer in enumerate(spec.hidden):
        if layer.type not in ENSEMBLE_LAYER_TYPES:
            yield ("hidden", index), f"an ensemble cannot have a {layer.type} layer"
    for path, dense_layer in spec.dense_layers.items():
        if dense_layer.weights or dense_layer.declared_bias:
            yield path, "an ensemble cannot have explicit parameters"
    if spec.training.rule == "perceptron":
        yield ("training", "rule"), "the perceptron rule cannot train an ensemble"
    if (optimizer := spec.training.optimizer) not in (None, "adam", "adamw"):
        yield ("training", "optimizer"), f"an ensemble needs adam or adamw, got {optimizer}"
    for name, claim in spec.claims.items():
        if claim.generates_weights:
            yield ("claims", name), "a claim cannot generate the weights of an ensemble"
