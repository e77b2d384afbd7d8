"""Adam for the ascent on dual variables. Importing optax would cost more than most ascents."""

import numpy as np

from nnspec.ir.arrays import Array

ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON = 0.6, 0.9, 1e-30
RELU_ALPHA_RATE, SMOOTH_ALPHA_RATE = 0.35, 0.05
"""The initial learning rate of a relaxation's slope `alpha`, relative to its range."""
FINAL_RATE = 0.2
"""The last step's learning rate, relative to the first step's."""


def get_step_factor(step: int, step_count: int) -> float:
    """Return the decay of the learning rates."""
    return float(FINAL_RATE ** (step / step_count))


class Adam:
    """Updates `variable` in place."""

    def __init__(self, variable: Array, learning_rate: Array) -> None:
        self.variable, self.learning_rate = variable, learning_rate
        self.mean, self.square = np.zeros_like(variable), np.zeros_like(variable)

    def update_variable(self, gradient: Array, step: int, step_count: int) -> None:
        """Take the step with the index `step`, overwriting `gradient`."""
        # Both moments omit the factor of the new term, which is applied once at the end.
        self.mean *= ADAM_BETA1
        self.mean += gradient
        gradient *= gradient
        gradient += ADAM_EPSILON
        self.square *= ADAM_BETA2
        self.square += gradient
        mean_factor = (1 - ADAM_BETA1) / (1 - ADAM_BETA1 ** (step + 1))
        square_factor = (1 - ADAM_BETA2) / (1 - ADAM_BETA2 ** (step + 1))
        update = np.divide(self.mean, np.sqrt(self.square, out=gradient), out=gradient)
        update *= self.learning_rate
        update *= get_step_factor(step, step_count) * mean_factor / square_factor**0.5
        self.variable += update
