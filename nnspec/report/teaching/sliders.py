"""A slider for each weight and bias, in raw units.

The inference graph's arrays are an affine function of the sliders: `offsets`, plus each slider's value times
its `terms`. The page therefore runs the very graph that `predict` runs, and knows nothing of scaling.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnspec.compiler.raw_units import RawUnits
from nnspec.ir.arrays import Params
from nnspec.model.model import Model
from nnspec.report.teaching.labels import list_parameter_elements

RANGE_MARGIN = 1.25


class WeightSliders:
    """The sliders of a `model` whose parameters all belong to dense layers."""

    def __init__(self, model: Model) -> None:
        self._model, self._units = model, RawUnits(model.network)
        self._elements = list_parameter_elements(model.network, model.network.parameters)

    def get_values(self, raw_params: Params) -> list[float]:
        return [float(raw_params[name][index]) for name, index, _ in self._elements]

    def to_json(self, visited_params: Sequence[Params]) -> dict[str, Any]:
        """Return `offsets` and `sliders`, whose ranges include the saved weights and `visited_params`."""
        saved = self._units.to_raw_params(self._model.params)
        zeros = {name: np.zeros_like(array) for name, array in saved.items()}
        offsets, sliders = self._compute_arrays(zeros), []
        largest_stored = max(1.0, *(abs(array).max() for array in self._model.params.values()))
        for name, index, label in self._elements:
            unit_vector = zeros | {name: zeros[name].copy()}
            unit_vector[name][index] = 1
            stored_change = self._units.to_stored_params(unit_vector)[name][index]
            stored_change -= self._units.to_stored_params(zeros)[name][index]
            magnitudes = [abs(params[name][index]) for params in (saved, *visited_params)]
            differences = {
                key: array - offsets[key] for key, array in self._compute_arrays(unit_vector).items()
            }
            sliders.append(
                {
                    "label": label,
                    "value": float(saved[name][index]),
                    "limit": _round_up(RANGE_MARGIN * max(largest_stored / stored_change, *magnitudes)),
                    "terms": [
                        (key, int(position), float(array[position]))
                        for key, array in differences.items()
                        for position in np.flatnonzero(array)
                    ],
                }
            )
        return {"offsets": {key: array.tolist() for key, array in offsets.items()}, "sliders": sliders}

    def _compute_arrays(self, raw_params: Params) -> Params:
        """Return the inference graph's arrays, flat and in float64."""
        inference = self._model.network.architecture.to_inference(self._units.to_stored_params(raw_params))
        return {name: np.asarray(array, float).ravel() for name, array in inference.params.items()}


def _round_up(value: float) -> float:
    """Return the least number from `value` upwards that is 1, 2 or 5 times a power of ten."""
    exponent = math.floor(math.log10(value))
    return next(limit for factor in (1, 2, 5, 10) if (limit := float(f"{factor}e{exponent}")) >= value)
