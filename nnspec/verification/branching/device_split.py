"""Input splitting on an accelerator, which keeps the open boxes in its own memory.

One call bounds, clips and bisects several large batches, with the code that `InputSplitSolver` runs on the
host. Only the number of open boxes and a few candidate counterexamples are copied back. All arithmetic is
IEEE float64, and the rounding errors allow for sums in any order, so a proof does not depend on the device.
"""

from collections.abc import Generator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnspec.ir.arrays import Array
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.branching.attack import Attack
from nnspec.verification.branching.input_branching import InputBranching
from nnspec.verification.constraints.query import VerificationQuery

BATCH_SIZE_RATIO, MAX_BATCH_SIZE = 64, 8192
"""The ratio is to the size of the host's batch, which fits the CPU cache."""

BATCHES_PER_CALL = 32

STACK_BATCH_COUNT = 128
"""The stack's capacity in batches. A depth-first search adds at most one batch for each level."""

CANDIDATE_POINT_COUNT = 64


class BoxStack(NamedTuple):
    boxes: Boxes
    """The first `size` are open."""
    size: Array
    is_undecidable: Array
    """Whether an open box was lost, because it cannot be bisected or exceeds the capacity."""


def prove_on_device(attack: Attack, root: Boxes, device: Any) -> Generator[None, None, bool]:
    """Return whether the single box `root` has no violation. Yield while the device works."""
    query, kernel = attack.query, attack.query.kernels[False]
    batch_size = min(BATCH_SIZE_RATIO * kernel.batch_size, MAX_BATCH_SIZE)
    run_batches = jax.jit(partial(_run_batches, query, root, batch_size), donate_argnums=0)
    boxes = root.take(np.zeros(STACK_BATCH_COUNT * batch_size, np.intp))
    with jax.enable_x64():
        stack = jax.device_put(BoxStack(boxes, np.int64(1), np.False_), device)
        kernel_arrays = jax.device_put((kernel.parameters, kernel.shared), device)
    while True:
        with jax.enable_x64():
            stack, points = run_batches(stack, *kernel_arrays)
        # The host's solvers get about as long as the call takes, if a batch takes as long as one of theirs.
        attack.budget.spent += BATCHES_PER_CALL * kernel.batch_size * kernel.item_cost
        yield
        size, is_undecidable, points = jax.device_get((stack.size, stack.is_undecidable, points))
        if not size and not is_undecidable:
            return True
        attack.check_points(points)
        if is_undecidable:
            return False


def _run_batches(
    query: VerificationQuery, root: Boxes, batch_size: int, stack: BoxStack, parameters: Any, shared: Any
) -> tuple[BoxStack, Array]:
    """Return the stack after at most `BATCHES_PER_CALL` batches, and the centers of its deepest boxes."""
    kernel, branching = query.kernels[False], InputBranching(query, root)

    def process_batch(state: tuple[Array, BoxStack]) -> tuple[Array, BoxStack]:
        batch_count, stack = state
        start = jnp.maximum(stack.size - batch_size, 0)
        indices: Array = start + jnp.arange(batch_size)
        boxes = stack.boxes.take(indices)
        results = kernel.function(kernel.graph, parameters, query.build_batch(boxes), shared)
        bounds = query.build_box_bounds(boxes, *results)
        clipped = query.domain.tighten_boxes(query.violation.clip_boxes(bounds, boxes))
        scores = query.violation.compute_bound(bounds).branching_scores
        dimensions = branching.select_dimensions(boxes, clipped, scores)
        is_open = (indices < stack.size) & clipped.is_nonempty
        # A box that clipping made indivisible is kept whole, as its lower half, to be bounded once more.
        is_pushed = jnp.concatenate([is_open, is_open & (dimensions >= 0)])
        is_stuck = (is_open & ~branching.is_divisible(boxes).any(1)).any()
        stack = BoxStack(stack.boxes, start, is_stuck)
        return batch_count + 1, _push_boxes(stack, query.domain.bisect_boxes(clipped, dimensions), is_pushed)

    def should_continue(state: tuple[Array, BoxStack]) -> Array:
        batch_count, stack = state
        return (batch_count < BATCHES_PER_CALL) & (stack.size > 0) & ~stack.is_undecidable

    _, stack = jax.lax.while_loop(should_continue, process_batch, (jnp.array(0), stack))
    deepest: Array = jnp.maximum(stack.size - 1 - jnp.arange(CANDIDATE_POINT_COUNT), 0)
    return stack, stack.boxes.take(deepest).center


def _push_boxes(stack: BoxStack, boxes: Boxes, mask: Array) -> BoxStack:
    """Append the non-empty `boxes` that `mask` selects."""
    mask, capacity = mask & boxes.is_nonempty, len(stack.boxes.lower)
    indices = jnp.where(mask, stack.size + mask.cumsum() - 1, capacity)
    stored = jax.tree.map(lambda old, new: old.at[indices].set(new, mode="drop"), stack.boxes, boxes)
    size = stack.size + mask.sum()
    return BoxStack(stored, jnp.minimum(size, capacity), stack.is_undecidable | (size > capacity))
