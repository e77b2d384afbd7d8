"""A warm training step, including shuffling and gathering, against a `lax.scan` over prebuilt batches."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnspec
from tests.benchmarks.harness import measure_min_seconds, print_table

# Layer widths, batch size, steps per epoch, and epoch count.
CASES = [
    ([4, 8, 3], 16, 500, 100),
    ([32, 64, 64, 2], 64, 500, 20),
    ([784, 256, 10], 128, 250, 6),
    ([784, 1024, 1024, 10], 512, 30, 2),
]


def make_scan_trainer(widths, x, y, batch_size):
    optimizer = optax.adam(1e-3)
    keys = jax.random.split(jax.random.key(0), len(widths))
    initial_params = [
        (jax.random.normal(key, (fan_in, fan_out)) / fan_in**0.5, jnp.zeros(fan_out))
        for key, (fan_in, fan_out) in zip(keys, pairwise(widths), strict=False)
    ]
    batches = jnp.asarray(x.reshape(-1, batch_size, widths[0])), jnp.asarray(y.reshape(-1, batch_size))

    def compute_loss(params, x, y):
        *hidden_params, (output_weights, output_bias) = params
        for weights, bias in hidden_params:
            x = jax.nn.relu(x @ weights + bias)
        logits = x @ output_weights + output_bias
        return optax.losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def run_step(state, batch):
        params, opt_state = state
        loss, gradients = jax.value_and_grad(compute_loss)(params, *batch)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return (optax.apply_updates(params, updates), opt_state), loss

    run_epoch = jax.jit(lambda state, batches: jax.lax.scan(run_step, state, batches)[0])

    def run_epochs(epoch_count):
        state = initial_params, optimizer.init(initial_params)
        for _ in range(epoch_count):
            state = run_epoch(state, batches)
        jax.block_until_ready(state)

    return run_epochs


def make_nnspec_trainer(widths, x, y, batch_size):
    spec = {
        "inputs": {"x": {"type": "vector", "size": widths[0], "bins": 0}},
        "hidden": widths[1:-1],
        "outputs": {"y": "category"},
        "data": {"validation": 0},
    }
    training = {"optimizer": "adam", "learning_rate": 1e-3, "schedule": "constant", "batch_size": batch_size}

    def run_epochs(epoch_count):
        nnspec.train(spec | {"training": training | {"epochs": epoch_count}}, {"x": x, "y": y})

    return run_epochs


def measure_step_seconds(run_epochs, steps_per_epoch, epoch_count):
    """Return the seconds per step. Subtracting a one-epoch run removes the fixed costs."""
    run_epochs(1)
    long_seconds = measure_min_seconds(lambda: run_epochs(epoch_count + 1), 3)
    short_seconds = measure_min_seconds(lambda: run_epochs(1), 3)
    return (long_seconds - short_seconds) / (steps_per_epoch * epoch_count)


def measure_peak_flops(size=3072):
    matrix = jnp.ones((size, size))
    square_matrix = jax.jit(lambda matrix: jnp.matmul(matrix, matrix, precision="highest"))
    return 2 * size**3 / measure_min_seconds(lambda: square_matrix(matrix).block_until_ready(), 8)


def main():
    rows, rng, peak_flops = [], np.random.default_rng(0), measure_peak_flops()
    for widths, batch_size, steps_per_epoch, epoch_count in CASES:
        x = rng.standard_normal((steps_per_epoch * batch_size, widths[0]), np.float32)
        y = rng.integers(widths[-1], size=len(x), dtype=np.int32)
        nnspec_seconds, scan_seconds = (
            measure_step_seconds(make_trainer(widths, x, y, batch_size), steps_per_epoch, epoch_count)
            for make_trainer in (make_nnspec_trainer, make_scan_trainer)
        )
        # Each layer has three matrix products, except the first, which needs no input gradient.
        weight_counts = [fan_in * fan_out for fan_in, fan_out in pairwise(widths)]
        flop_count = 2 * batch_size * (3 * sum(weight_counts) - weight_counts[0])
        rows.append(
            (
                f"{'-'.join(map(str, widths))}, batch {batch_size}",
                f"{nnspec_seconds * 1e6:,.1f}",
                f"{scan_seconds * 1e6:,.1f}",
                f"{nnspec_seconds / scan_seconds:.2f}",
                f"{flop_count / nnspec_seconds / peak_flops:.0%}",
            )
        )
    header = (
        "Microseconds per step",
        "nnspec",
        "Bare scan",
        "Ratio",
        f"Fraction of {peak_flops / 1e9:.0f} GFLOP/s",
    )
    print_table(header, rows)


if __name__ == "__main__":
    main()
