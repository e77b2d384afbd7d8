"""Refit the bias of each output with a log link after training, as a GLM's intercept is fitted.

Early stopping and minibatch noise leave the bias off its optimum, which scales every prediction. At the
optimum of the Poisson deviance, the predicted total on the training rows equals the observed total.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from nnspec.data.baselines import sum_factor_terms
from nnspec.data.core.table import Table
from nnspec.ir.arrays import Params
from nnspec.model.model import Model
from nnspec.model.scoring import RegressionRows

MAX_ITERATIONS = 5
"""One step is exact, unless a constraint layer clamps some rows."""
TOLERANCE = 1e-3


def refit_intercepts(model: Model, iter_tables: Callable[[], Iterable[Table]]) -> Params:
    """Return the parameters of `model`, with each learned log-link bias refitted on all of the tables."""
    for name, output in model.spec.outputs.items():
        power, bias_name = getattr(output, "deviance_power", None), f"outputs.{name}.bias"
        if power is None or output.frozen or output.bias is False:
            continue
        for _ in range(MAX_ITERATIONS):
            terms = [_sum_table_terms(model, table, name, power) for table in iter_tables()]
            factors = np.divide(*np.sum(terms, axis=0))
            shift = np.log(np.where(factors > 0, factors, 1))
            if abs(shift).max() < TOLERANCE:
                break
            model = model.with_params(model.params | {bias_name: model.params[bias_name] + shift})
    return model.params


def _sum_table_terms(model: Model, table: Table, name: str, power: float) -> NDArray[np.float64]:
    rows = model.score_rows(table)[name]
    assert isinstance(rows, RegressionRows)
    return sum_factor_terms(rows.targets, rows.predictions, rows.weights, power)
