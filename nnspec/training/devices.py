"""The choice of the devices that train a run."""

from functools import cache
from typing import Any

import jax
from jaxlib.xla_client import make_cpu_client

from nnspec.spec.schema.spec import Spec
from nnspec.training.batches import FORWARD_PASSES_PER_STEP

CPU_MULTIPLY_ADDS_PER_SECOND = 5e10
ACCELERATOR_STARTUP_SECONDS = 4.0
ACCELERATOR_STEP_SECONDS = 1e-4
"""An accelerator launches a step's kernels no faster than this, however small they are."""
MIN_SHARDED_STEP_COST = 3e7
MIN_SHARDED_COST_PER_PARAMETER = 500
"""Below either number of multiply-adds in a step, summing the gradients costs more than sharding saves."""


def select_devices(spec: Spec, step_cost: float, step_count: int, owns_process: bool) -> list[Any]:
    """Return the devices for `training.device`.

    Args:
        spec: The spec to train.
        step_cost: The number of multiply-adds in one step's forward pass.
        step_count: The number of steps.
        owns_process: Whether JAX may be restricted to the CPU, so that it never starts an accelerator.
    """
    platform: str | None = spec.training.device
    if platform == "auto":
        is_cpu_allowed = "cpu" in (jax.config.jax_platforms or "cpu") and not jax.distributed.is_initialized()
        platform = "cpu" if is_cpu_allowed and is_faster_on_cpu(step_cost, step_count) else None
    if platform == "cpu" and owns_process:
        jax.config.update("jax_platforms", "cpu")
    try:
        return list(jax.devices(platform))
    except RuntimeError:
        extra = {"gpu": "cuda", "tpu": "tpu"}.get(spec.training.device)
        if extra is None:
            raise
        message, hint = f"JAX finds no {spec.training.device.upper()}", f"Install nnspec's `{extra}` extra"
        raise spec.make_error(("training", "device"), message, f"{hint}, or use `device: auto`.") from None


def is_faster_on_cpu(step_cost: float, step_count: int) -> bool:
    """Estimate whether the CPU would finish first."""
    cpu_seconds = step_count * FORWARD_PASSES_PER_STEP * step_cost / CPU_MULTIPLY_ADDS_PER_SECOND
    return cpu_seconds < ACCELERATOR_STARTUP_SECONDS + step_count * ACCELERATOR_STEP_SECONDS


def split_cpu(devices: list[Any], step_cost: float, parameter_count: int) -> list[Any]:
    """Replace a single CPU device with two, if a convolutional network's steps are large enough.

    One device divides each operation among its threads anew, so images move between the cores' caches
    all the time. With two, each half of a batch stays on one thread. The number is constant, so that the
    weights do not depend on the number of cores.
    """
    is_single_cpu = len(devices) == 1 and not is_accelerator(devices[0])
    is_large = step_cost >= max(MIN_SHARDED_STEP_COST, MIN_SHARDED_COST_PER_PARAMETER * parameter_count)
    return _create_cpu_pair() if is_single_cpu and is_large else devices


@cache
def _create_cpu_pair() -> list[Any]:
    """The devices have a client of their own, which leaves a host program's JAX devices unchanged."""
    client: Any = make_cpu_client(num_devices=2)
    return list(client.devices())


def is_accelerator(device: Any) -> bool:
    return bool(device.platform != "cpu")
