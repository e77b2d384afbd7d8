"""Per-parameter step sizes for fine-tuning a network in raw units, such as an imported one.

Adam moves every weight by about the learning rate, which suits standardized values only. Scaling its updates
is equivalent to training the standardized network, and leaves the stored preprocessing as it is.
"""

from typing import Any

import numpy as np
import optax

from nnspec.compiler.features import FEATURES, get_graph_inputs
from nnspec.data.encoding import encode_table
from nnspec.data.splits import Splits
from nnspec.ir.arrays import Params
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.spatial import Conv2d
from nnspec.model.model import Model

SAMPLE_SIZE = 512


def scale_updates(optimizer: Any, scales: Params) -> Any:
    """Return `optimizer` with the update of each parameter in `scales` multiplied by its entry."""

    def update(gradients: Params, state: Any, params: Params) -> tuple[Params, Any]:
        updates, state = optimizer.update(gradients, state, params)
        return updates | {name: updates[name] * scales[name] for name in scales if name in updates}, state

    return optax.GradientTransformation(optimizer.init, update) if scales else optimizer


def compute_update_scales(model: Model | None, optimizer: str, splits: Splits) -> Params:
    """Return a factor for the updates of each layer's arrays: its output's spread over its input's size.

    There are none unless Adam fine-tunes a `model` in raw units.
    """
    rows = splits.train or splits.validation
    if model is None or not rows or not (model.spec.is_unscaled and optimizer.startswith("adam")):
        return {}
    architecture = model.network.architecture
    sample = rows[np.random.default_rng(0).permutation(len(rows))[:SAMPLE_SIZE]]
    batch = encode_table(model.fitted, sample).take_batch(np.arange(len(sample)))
    values = architecture.graph.evaluate(architecture.constants | model.params, get_graph_inputs(batch))
    scales: Params = {}
    for node in architecture.graph.nodes:
        if not isinstance(node.op, Dense | Conv2d):
            continue
        squares = np.square(values[node.inputs[0]], dtype=float)
        input_size = np.sqrt(squares.mean()) or 1
        if isinstance(node.op, Dense) and node.inputs[0] == FEATURES:  # Each raw column has its own size.
            is_indicator = np.isin(squares, (0, 1)).all(axis=0)
            input_size = np.where(is_indicator, 1, np.sqrt(squares.mean(axis=0)))[:, None]
        output_spread = np.std(values[node.name], axis=0).mean() or 1
        scales |= {node.op.weights: output_spread / input_size, node.op.bias: output_spread}
    return {
        name: np.broadcast_to(scale, model.params[name].shape).astype(np.float32)
        for name, scale in scales.items()
        if name in model.params
    }
