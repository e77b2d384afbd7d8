"""Binds a property's networks to ONNX files, and joins them into one graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.reader import OnnxNetwork, read_onnx
from nnspec.interop.vnnlib.declarations import NetworkDeclaration, TensorDeclaration
from nnspec.interop.vnnlib.parser import VnnlibProperty
from nnspec.verification.bounds.boxes import FloatArray, IndexArray
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.bounds.self_composition import build_product_network

FOLDING_ERROR = 2.0**-44
"""The relative error allowed to each operation, since constants are folded into the weights in float64."""


@dataclass(frozen=True)
class NetworkGroup:
    """The networks of one property. The variables `X` and `Y` are their inputs and outputs, concatenated."""

    networks: list[OnnxNetwork]
    declarations: list[NetworkDeclaration]
    """Empty in VNN-LIB 1."""

    @property
    def input_sizes(self) -> list[int]:
        return [network.input_size for network in self.networks]

    @property
    def tensors(self) -> list[TensorDeclaration]:
        return [tensor for network in self.declarations for tensor in network.inputs + network.outputs]

    @property
    def is_float32(self) -> bool:
        """Whether `unsat` must hold under float32 rounding too."""
        return any(tensor.element_type == "float32" for tensor in self.tensors)

    @cached_property
    def has_logistic_probabilities(self) -> bool:
        """Whether a file computes its final softmax otherwise. onnxruntime's sigmoid can exceed 1."""
        return any(
            network.final_operator
            and all(node.op_type != network.final_operator for node in network.model.graph.node)
            for network in self.networks
        )

    def get_input_name(self, index: int) -> str:
        """Return the property's own spelling of the variable `X` at `index`."""
        for tensor in self.tensors:
            if tensor.kind == "X" and index < tensor.offset + tensor.size:
                indices = np.unravel_index(index - tensor.offset, tensor.shape)
                return f"{tensor.name}[{','.join(map(str, indices))}]"
        return f"X_{index}"

    def find_output(self, index: int) -> tuple[str | None, range]:
        """Return the final operator of the network that has the variable `Y` at `index`, and all its `Y`."""
        start = 0
        for network in self.networks:
            if index < start + network.output_size:
                break
            start += network.output_size
        return network.final_operator, range(start, start + network.output_size)

    def run_onnxruntime(self, point: FloatArray) -> FloatArray:
        """Return all outputs at `point`, which concatenates the networks' inputs."""
        pairs = zip(self.networks, self._split_inputs(point), strict=True)
        return np.concatenate([network.run_onnxruntime(inputs) for network, inputs in pairs])

    def build_bounded_network(self, dimensions: IndexArray) -> BoundedNetwork:
        """Return one network for all outputs, in which the input `X` at i reads `dimensions[i]`."""
        unit_roundoff = FOLDING_ERROR + self.is_float32 * FLOAT32_UNIT_ROUNDOFF
        factors = [network.build_bounded_network(unit_roundoff) for network in self.networks]
        if len(factors) == 1:
            return factors[0]
        return build_product_network(factors, self._split_inputs(dimensions), int(dimensions.max()) + 1)

    def _split_inputs[Element: np.generic](self, inputs: NDArray[Element]) -> list[NDArray[Element]]:
        return np.split(inputs, np.cumsum(self.input_sizes)[:-1])


def read_networks(
    paths: Path | Mapping[str, Path], vnnlib: VnnlibProperty, location: Location
) -> NetworkGroup:
    """Read the ONNX files, given by name or as a single path, and check them against the declarations."""
    if not vnnlib.networks:
        if not isinstance(paths, Path):
            message = "this is VNN-LIB 1, which declares no network name"
            raise NnspecError(message, "Run: nnspec verify NET.onnx PROP.vnnlib", location)
        network, sizes = read_onnx(paths, vnnlib.sizes["X"]), vnnlib.sizes
        # Trailing outputs may be undeclared, unless a label or a constant without rows may shift the others.
        has_known_rows = network.batch_size == 1 or all(network.trace.output_batch_axes)
        min_output_size = 0 if has_known_rows and not network.has_label_outputs else network.output_size
        if sizes["X"] != network.input_size or not min_output_size <= sizes["Y"] <= network.output_size:
            raise _make_size_error("this", sizes["X"], sizes["Y"], network, paths, location)
        return NetworkGroup([network], [])
    paths = _match_names(paths, vnnlib.networks, location)
    input_sizes = {network.name: sum(tensor.size for tensor in network.inputs) for network in vnnlib.networks}
    networks = {name: read_onnx(path, input_sizes[name]) for name, path in paths.items()}
    for declaration in vnnlib.networks:
        name = declaration.implementation
        _validate_declaration(declaration, networks[name], paths[name], location)
    return NetworkGroup([networks[network.implementation] for network in vnnlib.networks], vnnlib.networks)


def _match_names(
    paths: Path | Mapping[str, Path], declarations: list[NetworkDeclaration], location: Location
) -> Mapping[str, Path]:
    """Return a path for each network that is not `equal-to` another."""
    names = list(dict.fromkeys(declaration.implementation for declaration in declarations))
    hint = f"Run: nnspec verify PROP.vnnlib {' '.join(f'--network {name}=PATH' for name in names)}"
    if isinstance(paths, Path):
        if len(names) > 1:
            raise NnspecError(f"this declares {len(names)} networks, but one file was given", hint, location)
        return {names[0]: paths}
    if sorted(paths) != sorted(names):
        raise NnspecError(f"expected files for the networks {names}, got {list(paths)}", hint, location)
    return paths


def _validate_declaration(
    declaration: NetworkDeclaration, network: OnnxNetwork, path: Path, location: Location
) -> None:
    input_size, output_size = (
        sum(tensor.size for tensor in tensors) for tensors in (declaration.inputs, declaration.outputs)
    )
    if (input_size, output_size) != (network.input_size, network.output_size):
        subject = f"the network {declaration.name!r}"
        raise _make_size_error(subject, input_size, output_size, network, path, location)
    _validate_order(declaration.inputs, [input_.name for input_ in network.inputs], path, location)
    _validate_order(declaration.outputs, [info.name for info in network.model.graph.output], path, location)
    for tensor, (_, shape, dtype) in zip(declaration.inputs, network.inputs, strict=False):
        matches_shape = _is_same_layout(tensor.shape, shape[network.batch_size > 1 :])
        if not matches_shape or tensor.element_type not in ("real", dtype.name):
            declared = f"{tensor.element_type} {list(tensor.shape)}"
            message = (
                f"{tensor.name} is declared {declared}, but {path.name} reads {dtype.name} {list(shape)}"
            )
            raise NnspecError(message, "Declare the file's shape, with its type or `real`.", location)
    for tensor, shape in zip(declaration.outputs, network.trace.output_shapes, strict=False):
        if not _is_same_layout(tensor.shape, shape):
            message = f"{tensor.name} is declared {list(tensor.shape)}, but {path.name} writes {list(shape)}"
            raise NnspecError(message, "Declare the file's outputs in order, with their shapes.", location)


def _validate_order(
    tensors: list[TensorDeclaration], names: list[str], path: Path, location: Location
) -> None:
    """Tensors bind by position, so reject one that has the file's name for another position."""
    for index, tensor in enumerate(tensors):
        if tensor.name in names and names.index(tensor.name) != index:
            message = f"{tensor.name} is declared in another order than in {path.name}, which has {names}"
            raise NnspecError(message, "Declare them in the file's order.", location)


def _is_same_layout(declared: tuple[int, ...], actual: tuple[int, ...]) -> bool:
    """Return whether `declared` is the shape `actual` or its flat form, apart from axes of length 1."""
    declared_axes, axes = ([size for size in shape if size > 1] for shape in (declared, actual))
    return declared_axes in (axes, [prod(axes)])


def _make_size_error(
    subject: str, input_size: int, output_size: int, network: OnnxNetwork, path: Path, location: Location
) -> NnspecError:
    actual = f"{path.name} has {network.input_size} and {network.output_size}"
    message = f"{subject} declares {input_size} input(s) and {output_size} output(s), but {actual}"
    label_hint = " Declare every output but its labels." if network.has_label_outputs else ""
    return NnspecError(message, f"Check that the property is for this network.{label_hint}", location)
