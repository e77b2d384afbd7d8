"""A user's loss function, which sees outputs and targets in raw units."""

from collections.abc import Callable, Mapping

from nnspec.compiler.heads import Head
from nnspec.data.auxiliary import SAMPLE_WEIGHT_KEY, get_exposure_key
from nnspec.errors import NnspecError
from nnspec.ir.arrays import Array
from nnspec.ir.lazy_jax import jnp

type LossFunction = Callable[[dict[str, Array], dict[str, Array]], Array]
"""`loss(outputs, targets)` returns each row's loss, `[rows]`."""


def compute_custom_losses(
    loss: LossFunction, heads: Mapping[str, Head], logits: Mapping[str, Array], targets: Mapping[str, Array]
) -> Array:
    """Return `loss` for each row of a batch, times the row's sample weight."""
    raw_outputs, raw_targets = {}, {}
    for name, head in heads.items():
        activated, exposures = head.op.apply({}, logits[name]), targets.get(get_exposure_key(name), 1.0)
        raw_outputs[name] = head.to_raw_units(activated * exposures)
        raw_targets[name] = targets[name] if head.has_classes else head.to_raw_units(targets[name])
    try:
        row_losses, row_count = loss(raw_outputs, raw_targets), len(activated)
    except Exception as error:
        error.add_note(f"`loss(outputs, targets)` gets two dicts of JAX arrays, with the keys {list(heads)}.")
        raise
    if jnp.shape(row_losses) != (row_count,):
        message = (
            f"`loss` must return one value for each row, [{row_count}], got {list(jnp.shape(row_losses))}"
        )
        raise NnspecError(message, "Leave out the mean over the rows, since a batch may hold padding.")
    return row_losses * targets.get(SAMPLE_WEIGHT_KEY, 1.0)
