"""How certified training, fine-tuning and a caller's options change the resolved hyperparameters."""

from typing import Any

from nnspec.data.training_config import TrainingConfig
from nnspec.model.record import compute_weights_fingerprint
from nnspec.spec.schema.spec import Spec
from nnspec.training.certified import get_certified_defaults
from nnspec.training.options import TrainingOptions

FINE_TUNING_RATE_FACTOR = 0.25


def override_config(
    spec: Spec, config: TrainingConfig, options: TrainingOptions, is_certified: bool
) -> TrainingConfig:
    """Return `config` with those changes. `options.config_overrides` prevails over the others."""
    overrides: dict[str, Any] = get_certified_defaults(spec.training, config) if is_certified else {}
    if options.init is not None:
        overrides["init_fingerprint"] = compute_weights_fingerprint(options.init.params)
        overrides["restart_count"] = 1
        if spec.training.learning_rate is None and config.rule == "gradient":
            learning_rate = overrides.get("learning_rate", config.learning_rate)
            overrides["learning_rate"] = learning_rate * FINE_TUNING_RATE_FACTOR
    if options.loss is not None:
        overrides["custom_loss"] = getattr(options.loss, "__qualname__", type(options.loss).__qualname__)
    if options.penalty is not None:
        overrides |= {"early_stopping": False, "patience": None}
    return config.model_copy(update=overrides | dict(options.config_overrides))
