"""The layers of an ensemble, whose members' units lie side by side: `[..., members * units]`.

The first layer is an ordinary `Dense`, since all members read the same features. The inference form of the
others is a `Dense` too, so export and the verifier need no rule for an ensemble.
"""

from dataclasses import dataclass

from nnspec.ir.arrays import Array, Params, expand_batch_dims, get_namespace, is_numpy, multiply_matrix
from nnspec.ir.graph import GraphBuilder, TensorType, validate_types
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.training import TrainingOp


@dataclass(frozen=True)
class GroupedDense(TrainingOp):
    """A dense layer in each member, with weights `[members, inputs, units]` and bias `[members * units]`."""

    weights: str
    bias: str

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        member_count, input_size, unit_count = params[self.weights].shape
        validate_types(self, TensorType(member_count * input_size), *inputs)
        return TensorType(member_count * unit_count)

    def apply(self, params: Params, *inputs: Array) -> Array:
        weights = params[self.weights]
        bias = params[self.bias].reshape(len(weights), 1, -1)
        by_member = _multiply_by_member(inputs[0], weights) + bias
        return by_member.swapaxes(0, 1).reshape(*inputs[0].shape[:-1], bias.size)

    def add_inference_node(self, builder: GraphBuilder, name: str, source: str) -> str:
        """Add a dense layer with a block-diagonal matrix."""
        blocks = builder.params[self.weights]
        xp, (member_count, input_size, _) = get_namespace(blocks), blocks.shape
        is_diagonal = xp.eye(member_count, dtype=bool)[:, None, :, None]
        weights = xp.where(is_diagonal, blocks[:, :, None, :], 0).reshape(member_count * input_size, -1)
        return builder.add_layer(name, Dense, source, weights=weights, bias=builder.params[self.bias])


@dataclass(frozen=True)
class AveragedDense(TrainingOp):
    """The mean of the members' output layers, with weights `[members * inputs, units]` and one bias."""

    member_count: int
    weights: str
    bias: str

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        return Dense(self.weights, self.bias).infer_type(params, *inputs)

    def apply(self, params: Params, *inputs: Array) -> Array:
        mean = multiply_matrix(inputs[0], params[self.weights] / self.member_count)
        return mean + expand_batch_dims(params[self.bias], mean)

    def apply_members(self, params: Params, x: Array) -> Array:
        """Return each member's result `[members, rows, units]` from `x` `[rows, members * inputs]`."""
        weights = params[self.weights].reshape(self.member_count, -1, len(params[self.bias]))
        return _multiply_by_member(x, weights) + params[self.bias][None, None]

    def add_inference_node(self, builder: GraphBuilder, name: str, source: str) -> str:
        weights = builder.params[self.weights] / self.member_count
        return builder.add_layer(name, Dense, source, weights=weights, bias=builder.params[self.bias])


def _multiply_by_member(x: Array, weights: Array) -> Array:
    """Return `[members, rows, units]` from `x` `[..., members * inputs]` and `[members, inputs, units]`."""
    by_row, xp = x.reshape(-1, *weights.shape[:2]), get_namespace(x, weights)
    if is_numpy(xp):
        return by_row.swapaxes(0, 1) @ weights
    if weights.shape[2] == 1:  # On the CPU, XLA's matrix-vector product is several times slower.
        return (by_row * weights[None, :, :, 0]).sum(-1).T[..., None]
    return xp.matmul(by_row.swapaxes(0, 1), weights, precision="highest")
