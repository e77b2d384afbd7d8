"""Output heads: from an output's logits to its value in raw units, and to its class."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nnspec.data.preprocessing_state import CategoricalStats, NumericStats, PreprocessingState
from nnspec.ir.arrays import Array, expand_batch_dims
from nnspec.ir.graph import Op
from nnspec.ir.lazy_jax import register_dataclass
from nnspec.ir.ops.nonlinear import OUTPUT_ACTIVATIONS
from nnspec.spec.schema.outputs import BinaryOutput
from nnspec.spec.schema.spec import Spec

STATIC = {"static": True}


@register_dataclass
@dataclass(frozen=True)
class Head:
    """One output: the columns `start:stop` of the node `LOGITS`. Methods run on NumPy and on JAX."""

    center: Array
    scale: Array
    """`raw = activated * scale + center`. Both have the shape `[width]`, and are float64 on the host."""
    cutoff: Array
    """The logit from which a binary is positive."""
    type: str = field(metadata=STATIC)
    activation: str = field(metadata=STATIC)
    start: int = field(metadata=STATIC)
    stop: int = field(metadata=STATIC)
    loss_parameter: Array | None = None
    """The quantile or the Tweedie power, for a loss that has one."""
    mean_exposure: Array | None = None
    """The unit in which the loss measures exposures, so that it is the same for days as for years."""

    @property
    def has_classes(self) -> bool:
        return self.type in ("binary", "category")

    @property
    def is_scalar(self) -> bool:
        return self.type in ("binary", "number")

    @property
    def effective_activation(self) -> str:
        """The activation that gives its values. A binary's are probabilities, so its `sign` is a step."""
        return "step" if self.type == "binary" and self.activation == "sign" else self.activation

    @property
    def op(self) -> Op:
        """The operator from its logits to probabilities, or to numbers in the network's units."""
        return OUTPUT_ACTIVATIONS[self.effective_activation]

    def to_raw_units(self, activated: Array) -> Array:
        """Return `[...]` for a number or a binary's probability, and otherwise `[..., width]`."""
        scale, center = (expand_batch_dims(array, activated) for array in (self.scale, self.center))
        raw = activated if self.has_classes else activated * scale + center
        return raw[..., 0] if self.is_scalar else raw

    def predict_class(self, logits: Array) -> Array:
        """Return the class's index `[...]` from logits `[..., width]`. A tie goes to the first class."""
        return (logits[..., 0] >= self.cutoff).astype(np.int32) if self.is_scalar else logits.argmax(axis=-1)


def split_by_head(heads: Mapping[str, Head], columns: Array) -> dict[str, Array]:
    """Return each output's slice of `columns` `[..., total_width]`."""
    return {name: columns[..., head.start : head.stop] for name, head in heads.items()}


def _estimate_mean_exposure(stats: NumericStats | CategoricalStats) -> np.float32:
    """Return the mean target over the mean rate, or 1 if either is unknown or 0."""
    assert isinstance(stats, NumericStats)
    mean_target, mean_rate = sum(stats.mean or ()), sum(stats.baseline or ())
    return np.float32(mean_target / mean_rate if mean_target and mean_rate else 1)


def build_heads(spec: Spec, fitted: PreprocessingState) -> dict[str, Head]:
    heads, start = {}, 0
    for name, output in spec.outputs.items():
        stats = fitted.outputs[name]
        if isinstance(stats, NumericStats):
            center, scale = np.array(stats.center), np.array(stats.scale)
        else:
            width = 1 if output.type == "binary" else len(stats.classes)
            center, scale = np.zeros(width), np.ones(width)
        cutoff = output.cutoff if isinstance(output, BinaryOutput) and output.activation == "sigmoid" else 0.5
        logit = np.float32(math.log(cutoff / (1 - cutoff)))
        parameter = getattr(output, "loss_parameter", None)
        stop, parameter = start + len(center), parameter and np.float32(parameter)
        mean_exposure = _estimate_mean_exposure(stats) if getattr(output, "exposure", None) else None
        heads[name] = Head(
            center, scale, logit, output.type, output.activation, start, stop, parameter, mean_exposure
        )
        start = stop
    return heads
