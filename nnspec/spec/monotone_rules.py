"""Which specs can be monotone by construction."""

from collections.abc import Iterator

from nnspec.errors import suggest_name
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.spec.schema.base import ValidationIssue
from nnspec.spec.schema.spec import Spec

NON_MONOTONE_ACTIVATIONS = ("softmax", *(name for name, op in ACTIVATIONS.items() if not op.is_monotone))


def validate_monotonicity(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield an issue for each setting under which `monotone` cannot be guaranteed by construction."""
    if not spec.monotone:
        return
    reference = next(iter(spec.monotone.values()))
    for name, directions in spec.monotone.items():
        path = ("inputs", name, "monotone")
        for output_name in directions:
            output, output_path = spec.outputs.get(output_name), (*path, output_name)
            if output is None:
                yield ValidationIssue(
                    output_path,
                    f"no output is named {output_name!r}",
                    suggest_name(output_name, spec.outputs),
                )
            elif output.type == "category":
                yield ValidationIssue(
                    output_path, "a category has no order", "Use a number or binary output."
                )
            elif output.activation in NON_MONOTONE_ACTIVATIONS:
                yield ValidationIssue(
                    output_path,
                    f"its activation {output.activation} is not monotone",
                    "Use linear or softplus.",
                )
        has_same_outputs = directions.keys() == reference.keys()
        if not has_same_outputs or len({directions[key] == reference[key] for key in reference}) > 1:
            yield ValidationIssue(
                path,
                "outputs share hidden units, so each monotone input must name the same outputs, "
                "with the same directions or all reversed",
                "Use a separate spec for each of these outputs.",
            )
    if spec.training.rule == "perceptron":
        yield ValidationIssue(
            ("training", "rule"), "the perceptron rule cannot enforce `monotone`", "Use `rule: gradient`."
        )
    for index, layer in enumerate(spec.hidden):
        if layer.type == "batch_norm":
            yield ValidationIssue(
                ("hidden", index), "batch norm can reverse a monotone input", "Remove this layer."
            )
        elif layer.type not in ("dense", "dropout", "activation"):
            yield ValidationIssue(
                ("hidden", index), f"`monotone` cannot constrain a {layer.type} layer", "Use dense layers."
            )
        elif layer.type != "dropout" and layer.activation in NON_MONOTONE_ACTIVATIONS:
            yield ValidationIssue(
                ("hidden", index, "activation"), f"{layer.activation} is not monotone", "Use relu or tanh."
            )
    for layer_path, dense_layer in spec.dense_layers.items():
        if dense_layer.weights:
            yield ValidationIssue(
                (*layer_path, "weights"),
                "`monotone` cannot constrain explicit weights",
                "Remove `monotone` or `weights`.",
            )
