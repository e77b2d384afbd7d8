"""Data parallelism: each batch is sharded over the devices of one or more JAX processes."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from nnspec.training.batches import Batch
from nnspec.training.rendezvous import wait_for_processes


def initialize_distributed(coordinator: str, process_count: int, process_index: int) -> None:
    """Start JAX's distributed runtime, which listens on the `coordinator` address and no other interface."""
    from jax._src import distributed, xla_bridge
    from jax.extend.backend import register_backend_factory
    from jaxlib import _jax

    local_address = wait_for_processes(coordinator, process_count, process_index)
    # Only process 0 writes JAX's cache, so on a second run it alone might skip a compilation.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        coordinator, process_count, process_index, coordinator_bind_address=coordinator
    )
    # By default Gloo listens on the address of the host name, which is often loopback, as on Debian.
    # JAX has no public setting for that address.
    if jax.config.jax_cpu_collectives_implementation == "gloo":
        collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=local_address)
        register_backend_factory("cpu", partial(xla_bridge.make_cpu_client, collectives), fail_quietly=False)


class DataParallelSharding:
    """Shards the rows of each batch over the devices, and replicates everything else."""

    def __init__(self, devices: list[Any], batch_size: int, is_enabled: bool) -> None:
        self.first_device, process_count = devices[0], jax.process_count()
        if process_count == 1:
            divisors = (count for count in range(1, len(devices) + 1) if batch_size % count == 0)
            devices = devices[: max(divisors) if is_enabled else 1]
        self.mesh = Mesh(np.array(devices), "rows", axis_types=(AxisType.Auto,)) if len(devices) > 1 else None
        kind = "CPU" if devices[0].platform == "cpu" else devices[0].device_kind
        suffix = f" on {process_count} machines" if process_count > 1 else ""
        self.description = f"{len(devices)} {kind} devices{suffix}" if self.mesh else kind

    def replicate(self, tree: Any) -> Any:
        return (
            _put_on_mesh(tree, self.mesh, PartitionSpec())
            if self.mesh
            else jax.device_put(tree, self.first_device)
        )

    def shard_batches(self, batches: Batch) -> Any:
        """Shard axis 1 of this process's `batches`. Tokens have no row axis, so they are replicated."""
        if self.mesh is None:
            return self.replicate(batches)
        without_tokens = batches._replace(inputs=batches.inputs._replace(tokens={}))
        sharded = _put_on_mesh(without_tokens, self.mesh, PartitionSpec(None, "rows"))
        return sharded._replace(inputs=sharded.inputs._replace(tokens=self.replicate(batches.inputs.tokens)))


def copy_to_host(tree: Any) -> Any:
    """Return NumPy copies of replicated arrays."""
    local_arrays = jax.tree.map(lambda array: array.addressable_data(0), tree)
    return jax.tree.map(np.array, jax.device_get(local_arrays))


def _put_on_mesh(tree: Any, mesh: Mesh, partition_spec: PartitionSpec) -> Any:
    sharding = NamedSharding(mesh, partition_spec)
    return jax.tree.map(
        lambda array: jax.make_array_from_process_local_data(sharding, np.asarray(array)), tree
    )
