"""The result of verifying a property, and its printed form."""

from typing import Literal, NamedTuple

from nnspec.interop.vnnlib.declarations import TensorDeclaration


class PropertyResult(NamedTuple):
    result: Literal["sat", "unsat", "unknown", "timeout"]
    witness: dict[str, list[float]] = {}
    """For `sat`: the inputs `X`, and the outputs `Y` that onnxruntime computes for them."""
    tensors: tuple[TensorDeclaration, ...] = ()
    """For `sat` in VNN-LIB 2.0, the tensors that `X` and `Y` concatenate."""
    reason: str = ""
    """For `unknown`: why the network cannot be bounded, if that is the cause."""

    def format_witness(self) -> str:
        """Return the assignment in the format of the property's version."""
        lines = []
        for tensor in self.tensors:
            lines.append(f"{tensor.name} {tensor.element_type} [{','.join(map(str, tensor.shape))}]")
            lines += map(repr, self.witness[tensor.kind][tensor.offset : tensor.offset + tensor.size])
        if lines:
            return "\n".join(lines)
        for kind, values in self.witness.items():
            lines += (f"({kind}_{index} {value!r})" for index, value in enumerate(values))
        return "(" + "\n ".join(lines) + ")"
