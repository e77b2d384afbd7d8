"""Zonotope bounds (DeepZ) on a ReLU system, with sparse generators, for a batch of boxes.

Each variable is an affine function of the inputs and of one noise symbol in [-1, 1] for each unstable neuron
that it depends on. The cost grows with the number of those dependencies, where CROWN's grows with the square
of the number of neurons.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nnspec.verification.bounds.boxes import Boxes, FloatArray
from nnspec.verification.bounds.crown import SENSITIVITY_WEIGHT
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE, BoxBounds
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.rounding import UNDERFLOW_ERROR
from nnspec.verification.sparse.relu_system import ReluSystem


class _Forms(NamedTuple):
    """Values within `errors` of `terms[..., 0] + terms[..., 1:] @ (x - box center) + generators @ noise`."""

    terms: FloatArray
    """`[values, boxes, 1 + dimensions]`"""
    generators: sparse.csr_array
    """`[values, variables * boxes]`. The noise of variable v in box b has the column `v * boxes + b`."""
    errors: FloatArray
    """`[values, boxes]`"""


class Zonotopes:
    """The forms of all variables of `system` over `boxes`."""

    def __init__(self, system: ReluSystem, boxes: Boxes) -> None:
        self.system, self.boxes = system, boxes
        (box_count, dimension_count), variable_count = boxes.lower.shape, system.rows.shape[1]
        self._radii = np.maximum(boxes.upper - boxes.center, boxes.center - boxes.lower)
        self._terms = np.zeros((variable_count, box_count, 1 + dimension_count))
        self._generators = sparse.csr_array((1 + dimension_count, variable_count * box_count))
        self._errors = np.zeros((variable_count, box_count))
        """These include each variable's share of the rounding error of any sum that reads it."""
        inputs = slice(1, 1 + dimension_count)
        self._terms[0, :, 0], self._terms[inputs, :, 0] = 1, boxes.center.T
        self._terms[inputs, :, 1:] = np.eye(dimension_count)[:, None]
        self._errors[0] = system.sum_error
        self._errors[inputs] = system.sum_error * (abs(boxes.center) + self._radii).T
        self.arguments: list[Interval] = [self._apply_layer(layer) for layer in system.layers]
        """Bounds `[neurons, boxes]` on each layer's arguments."""

    @property
    def element_count(self) -> int:
        """The size of the forms, to which the work of computing them is proportional."""
        return int(self._terms.size + self._generators.nnz)

    def bound_rows(self) -> BoxBounds:
        """Return a hyperplane below each row of the specification. The result has no bounds on layers."""
        forms = self._multiply_variables(self.system.rows)
        lower, _ = self._concretize_forms(forms)
        slopes, box_count = forms.terms[..., 1:], len(self._radii)
        # Each neuron's noise is attributed to the dimensions that move the neuron.
        ranges = abs(self._terms[..., 1:]) * self._radii
        fractions = (ranges / (ranges.sum(-1, keepdims=True) + UNDERFLOW_ERROR)).reshape(-1, ranges.shape[-1])
        scores, noise = SENSITIVITY_WEIGHT * abs(slopes) * self._radii, forms.generators.tocoo()
        np.add.at(scores, (noise.row, noise.col % box_count), abs(noise.data)[:, None] * fractions[noise.col])
        lower = lower.T - self.system.row_errors * (1 + self.system.sum_error)
        return BoxBounds(self.boxes, lower, slopes.swapaxes(0, 1), scores.swapaxes(0, 1), [])

    def _multiply_variables(self, matrix: sparse.csr_array) -> _Forms:
        value_count, variable_count = matrix.shape
        terms = matrix @ self._terms[:variable_count].reshape(variable_count, -1)
        errors = abs(matrix) @ self._errors[:variable_count] + UNDERFLOW_ERROR
        return _Forms(terms.reshape(value_count, *self._terms.shape[1:]), matrix @ self._generators, errors)

    def _concretize_forms(self, forms: _Forms) -> Interval:
        """Return bounds `[values, boxes]`, rounded outwards."""
        noise, (value_count, box_count) = forms.generators.tocoo(), forms.errors.shape
        cells = noise.row.astype(np.intp) * box_count + noise.col % box_count
        radius = np.bincount(cells, abs(noise.data), value_count * box_count).reshape(value_count, box_count)
        radius = radius + np.einsum("vbd,bd->vb", abs(forms.terms[..., 1:]), self._radii) + forms.errors
        center = forms.terms[..., 0]
        radius += self.system.sum_error * (radius + abs(center))
        return Interval(center - radius, center + radius)

    def _apply_layer(self, layer: sparse.csr_array) -> Interval:
        """Enclose each ReLU between `slope * z` and `slope * z + 2 * half_gap`, and return bounds on `z`."""
        forms, (neuron_count, first) = self._multiply_variables(layer), layer.shape
        lower, upper = bounds = self._concretize_forms(forms)
        slopes, gaps = compute_chords(bounds)
        neurons, half_gaps, box_count = slice(first, first + neuron_count), gaps / 2, len(self._radii)
        self._terms[neurons] = forms.terms * slopes[..., None]
        self._terms[neurons, :, 0] += half_gaps
        magnitudes = slopes * np.maximum(-lower, upper) + gaps
        self._errors[neurons] = slopes * forms.errors + 2 * self.system.sum_error * magnitudes
        inherited = forms.generators.tocoo()
        inherited.data *= slopes[inherited.row, inherited.col % box_count]
        units, boxes = np.nonzero(half_gaps)
        entries = half_gaps[units, boxes], (units, (first + units) * box_count + boxes)
        generators = inherited.tocsr() + sparse.csr_array(entries, shape=inherited.shape)
        self._generators = sparse.vstack([self._generators, generators], "csr")
        return bounds


def compute_chords(bounds: Interval) -> tuple[FloatArray, FloatArray]:
    """Return slopes and intercepts with `0 <= relu(z) - slope * z <= intercept` for `z` within `bounds`."""
    negative, positive = np.maximum(-bounds.lower, 0), np.maximum(bounds.upper, 0)
    slopes = positive / np.where(positive == 0, 1, positive + negative)
    return slopes, np.maximum(slopes * negative, (1 - slopes) * positive) * (1 + FLOAT64_TOLERANCE)
