"""Fusion of the activations that exporters write as several ONNX operators."""

from dataclasses import dataclass

import numpy as np

from nnspec.interop.onnx.affine_tensor import AffineTensor
from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Op
from nnspec.ir.ops.nonlinear import ACTIVATIONS, Softmax
from nnspec.verification.bounds.relaxations import LIBRARY_ULPS
from nnspec.verification.bounds.rounding import drop_negligible_error


@dataclass(frozen=True)
class Placeholder(Op):
    """An ONNX operator that is supported only inside a pattern, or as the last operator of the network."""

    operator: str

    @property
    def parameter_names(self) -> list[str]:
        return []

    def apply(self, params: Params, *inputs: Array) -> Array:
        raise TypeError(f"{self} must be removed from the graph before the graph is evaluated")


GATES: dict[Op, tuple[str, float, int]] = {
    ACTIVATIONS["sigmoid"]: ("silu", 1.0, 0),
    Placeholder("Erf"): ("gelu", np.sqrt(2), 1),
}
"""`gate: (name, divisor, shift)` means `name(z) = z * (shift + gate(z / divisor)) / (1 + shift)`."""


def fuse_gated_activation(left: AffineTensor, right: AffineTensor) -> AffineTensor | None:
    """Return the product of two tensors if it is a multiple of SiLU or of GELU."""
    for value, gate in (left, right), (right, left):
        argument = gate.pre_activation
        if argument is None or gate.source_op not in GATES or not argument.reads_same_elements(value):
            continue
        name, divisor, shift = GATES[gate.source_op]
        _, _, gate_scale, gate_offset, gate_terms = gate.selection
        # The fused activation allows for a few more roundings, but not for sums that differ or cancel.
        has_cancellation = drop_negligible_error(gate_terms["offset"] - abs(gate_offset)).any()
        gate_count = gate_terms["rounding_count"].max()
        if argument.sum_id is not value.sum_id or has_cancellation or gate_count > LIBRARY_ULPS // 2:
            continue
        # Keras writes `1 - erf(-z)`, which equals `1 + erf(z)`.
        sign = -1 if shift and np.array_equal(gate_offset, -gate_scale) else 1
        z = argument.multiply_constant(divisor * sign)
        z_arrays, value_arrays = np.array(z.selection[2:4]), np.array(value.selection[2:4])
        ratio = (value_arrays * z_arrays).sum() / ((z_arrays * z_arrays).sum() or 1)
        is_multiple_of_z = np.allclose(value_arrays, ratio * z_arrays, rtol=1e-14, atol=0)
        if is_multiple_of_z and np.array_equal(gate_offset, shift * sign * gate_scale):
            fused = z.apply_elementwise_op(ACTIVATIONS[name])
            # The two multiples of `z` round independently, which is a relative error of their ratio.
            ratio_count = sum(x.selection.terms["rounding_count"] for x in (value, argument))
            fused = fused if value is argument else fused.add_roundings(ratio_count)
            return fused.multiply_constant(gate_scale * sign * ratio * (1 + shift))
    return None


def is_activation_of(tensor: AffineTensor, op: Op, argument: AffineTensor) -> bool:
    """Return whether `tensor` is exactly `op(argument)`."""
    return tensor.pre_activation is argument and tensor.is_unscaled and tensor.source_op == op


def split_final_operator(output: AffineTensor) -> tuple[AffineTensor, str | None]:
    """Return the logits of the flat `output` and its `Softmax` or `LogSoftmax`, or `output` and `None`."""
    source, indices, scale, offset, _ = output.selection
    node = output.builder.nodes[source]
    operator = {Softmax(): "Softmax", Placeholder("LogSoftmax"): "LogSoftmax"}.get(node.op)
    if operator and output.is_unscaled and np.array_equal(indices, np.arange(node.type.width)):
        return AffineTensor.from_node(output.builder, node.inputs[0], output.shape), operator
    # skl2onnx writes two classes as `[1 - sigmoid(z), sigmoid(z)]`, which equals `softmax([0, z])`.
    is_complement = [indices.tolist(), scale.tolist(), offset.tolist()] == [[0, 0], [-1, 1], [1, 0]]
    if node.op == ACTIVATIONS["sigmoid"] and is_complement and output.is_precise:
        output.builder.release_node(node.inputs[0])
        logit = AffineTensor.from_node(output.builder, node.inputs[0], (1,))
        return logit.gather_elements(np.array([-1, 0])), "Softmax"
    return output, None
