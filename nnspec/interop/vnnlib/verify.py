"""Decides a VNN-LIB property of ONNX networks, with a solver for each box of its input set."""

import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import batched, cycle, islice
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from nnspec.errors import Location, NnspecError
from nnspec.interop.vnnlib.formulas import is_satisfied
from nnspec.interop.vnnlib.networks import NetworkGroup, read_networks
from nnspec.interop.vnnlib.parser import read_vnnlib
from nnspec.interop.vnnlib.regions import InputRegion, merge_equal_inputs, split_into_regions
from nnspec.interop.vnnlib.results import PropertyResult
from nnspec.interop.vnnlib.screening import iterate_open_regions
from nnspec.interop.vnnlib.translation import translate_formula
from nnspec.ir.lazy_jax import jax
from nnspec.verification.bounds.boxes import FloatArray, IndexArray, InputDomain
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.branching.portfolio import INITIAL_QUANTUM, PortfolioSolver, run_round_robin
from nnspec.verification.budget import CostBudget
from nnspec.verification.errors import UnsupportedClaimError

MAX_CONCURRENT_BOXES = 256

SAMPLE_COUNT, MAX_SAMPLING_SECONDS = 1000, 2.0
"""For a network without bounds. One that is too large to bound is also slow to run."""


def verify_property(
    onnx_paths: Path | Mapping[str, Path],
    vnnlib_path: Path,
    timeout: float,
    platform: str = "cpu",
    cost_by_kernel: Counter[object] | None = None,
) -> PropertyResult:
    """Search for an input with the property.

    Args:
        onnx_paths: The network's file, or a file for each name that the property declares.
        vnnlib_path: The property's file.
        timeout: In seconds. It is checked between steps, so only a `Worker` makes it a hard limit.
        platform: `gpu` adds input splitting on the first GPU to the CPU's methods.
        cost_by_kernel: Calls that share it share compilations.
    """
    deadline, location = time.monotonic() + timeout, Location(str(vnnlib_path))
    cost_by_kernel = Counter() if cost_by_kernel is None else cost_by_kernel
    budget = CostBudget(inf, lambda: time.monotonic() > deadline, cost_by_kernel=cost_by_kernel)
    budget.accelerator = None if platform == "cpu" else find_gpu()
    vnnlib = read_vnnlib(vnnlib_path)
    group = read_networks(onnx_paths, vnnlib, location)
    formula, dimensions = merge_equal_inputs(vnnlib.formula, group.input_sizes)

    def name_dimension(dimension: int) -> str:
        return group.get_input_name(dimensions.tolist().index(dimension))

    try:
        regions = split_into_regions(formula, int(dimensions.max()) + 1, name_dimension, location)
        return _RegionSearch(group, dimensions, budget).solve_regions(regions)
    except (UnsupportedClaimError, OverflowError) as reason:
        raise NnspecError(f"this property cannot be verified: {reason}", "", location) from None


def find_gpu() -> Any:
    try:
        return jax.local_devices(backend="gpu")[0]
    except RuntimeError:
        raise NnspecError("JAX finds no GPU", "Install nnspec's `cuda` extra, or omit --device.") from None


class _RegionSearch:
    """The search of regions over `dimensions`. `witness` is the last candidate that onnxruntime evaluated."""

    def __init__(self, group: NetworkGroup, dimensions: IndexArray, budget: CostBudget) -> None:
        self.group, self.dimensions, self.budget = group, dimensions, budget
        self.witness: dict[str, list[float]] = {}

    def solve_regions(self, regions: list[InputRegion]) -> PropertyResult:
        try:
            network = self.group.build_bounded_network(self.dimensions)
        except UnsupportedClaimError as reason:
            return self._sample_regions(regions) or PropertyResult("unknown", reason=str(reason))
        result = PropertyResult("unsat")
        open_regions = iterate_open_regions(regions, self.group, network, self.budget)
        for batch in batched(open_regions, MAX_CONCURRENT_BOXES, strict=False):
            solvers = [self._create_solver(network, region) for region in batch]
            for solver in run_round_robin(solvers, self.budget, INITIAL_QUANTUM):
                if solver.status == "refuted":
                    return PropertyResult("sat", self.witness, tuple(self.group.tensors))
                if solver.status != "proved":
                    result = PropertyResult("unknown")
            if any(solver.status == "open" for solver in solvers):
                return PropertyResult("timeout")
        return result

    def _sample_regions(self, regions: list[InputRegion]) -> PropertyResult | None:
        """Search by random sampling alone, which needs no bounds."""
        rng, deadline = np.random.default_rng(0), time.monotonic() + MAX_SAMPLING_SECONDS
        for region in islice(cycle(regions), max(SAMPLE_COUNT, len(regions))):
            if self._validate_witness(region, rng.uniform(region.lower, region.upper)):
                return PropertyResult("sat", self.witness, tuple(self.group.tensors))
            if time.monotonic() >= deadline:
                break
        return None

    def _create_solver(self, network: BoundedNetwork, region: InputRegion) -> PortfolioSolver:
        domain = InputDomain.from_bounds(region.lower, region.upper)
        query = translate_formula(region.formula, self.group, network, domain)
        return PortfolioSolver(query, domain.root_box, partial(self._validate_witness, region), self.budget)

    def _validate_witness(self, region: InputRegion, point: FloatArray) -> bool:
        """Run the files at `point`, rounded to the inputs' dtype and, where possible, towards the box."""
        dtype = min((network.dtype for network in self.group.networks), key=lambda dtype: dtype.itemsize)
        lower, upper, rounded = region.lower, region.upper, point.astype(dtype)
        neighbors = [np.nextafter(rounded, inf), np.nextafter(rounded, -inf)]
        rounded = np.select([rounded < lower, rounded > upper], neighbors, rounded)
        point = np.clip(rounded.astype(np.float64), lower, upper)
        outputs = self.group.run_onnxruntime(point[self.dimensions])
        self.witness = {"X": point[self.dimensions].tolist(), "Y": outputs.tolist()}
        # On a face of the box, the witness stands for the exact bound. The float of 0.1 would exceed 0.1.
        values = {"X": region.restore_exact_bounds(point), "Y": outputs.tolist()}
        return bool(np.isfinite(outputs).all()) and is_satisfied(region.formula, values)
