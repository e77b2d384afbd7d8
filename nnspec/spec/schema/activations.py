"""The activation names that each kind of layer accepts. They follow from the operators' tables."""

from typing import TYPE_CHECKING, Literal

from nnspec.ir.ops.nonlinear import ACTIVATIONS, OUTPUT_ACTIVATIONS

if TYPE_CHECKING:
    ActivationName = str
    NumberActivationName = str
    OutputActivationName = str
else:
    ActivationName = Literal[*ACTIVATIONS]
    NumberActivationName = Literal[*ACTIVATIONS, "exp"]
    OutputActivationName = Literal[*OUTPUT_ACTIVATIONS]
