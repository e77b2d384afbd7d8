"""Output units in which a clamp to a constant is exact, so that other bounds may touch that constant.

With a center of 0 and a scale that is a power of two, the conversion to raw units does not round. The first
constraint layer converts the logits from the standardized units, in which the network still learns.
"""

import math
from collections.abc import Container, Mapping

import numpy as np

from nnspec.compiler.heads import Head
from nnspec.data.constraint_state import LogitRescaling
from nnspec.data.preprocessing_state import NumericStats, PreprocessingState


def is_exact_column(head: Head, column: int) -> bool:
    """Return whether the raw value at `column` of the logits is an exact multiple of its logit."""
    index = column - head.start
    is_linear = head.activation == "linear" and not head.has_classes
    return bool(is_linear and head.center[index] == 0 and math.frexp(head.scale[index])[0] == 0.5)


def convert_to_exact_units(
    fitted: PreprocessingState, heads: Mapping[str, Head], names: Container[str]
) -> tuple[PreprocessingState, LogitRescaling]:
    """Return `fitted` with exact units for the linear outputs among `names`, and the conversion to them."""
    outputs, gains, offsets = dict(fitted.outputs), [], []
    for name, head in heads.items():
        center, scale, stats = head.center, head.scale, outputs[name]
        is_selected = name in names and head.activation == "linear"
        if is_selected and isinstance(stats, NumericStats) and not stats.float64_offset.any():
            center, scale = np.zeros_like(center), np.exp2(np.round(np.log2(scale)))
            outputs[name] = _replace_units(stats, center, scale)
        gains += (head.scale / scale).tolist()
        offsets += ((head.center - center) / scale).tolist()
    return fitted.model_copy(update={"outputs": outputs}), LogitRescaling(gains=gains, offsets=offsets)


def remove_constraints(fitted: PreprocessingState, heads: Mapping[str, Head]) -> PreprocessingState:
    """Return `fitted` without constraints, and with its outputs in the units of the unconstrained logits."""
    if fitted.constraints is None:
        return fitted
    outputs = dict(fitted.outputs)
    if rescaling := fitted.constraints.rescaling:
        for name, head in heads.items():
            if isinstance(stats := outputs[name], NumericStats):
                columns = slice(head.start, head.stop)
                center = head.center + head.scale * rescaling.offsets[columns]
                outputs[name] = _replace_units(stats, center, head.scale * rescaling.gains[columns])
    return fitted.model_copy(update={"constraints": None, "outputs": outputs})


def _replace_units(stats: NumericStats, center: np.ndarray, scale: np.ndarray) -> NumericStats:
    return stats.replace_fields(center=center.tolist(), scale=scale.tolist())
