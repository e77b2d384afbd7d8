"""The symbol table of an expression: a spec's inputs, outputs, hidden layers and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from nnspec.spec.expressions.tree import UNKNOWN_SIZE, ValueKind, select_kind
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.layers import THRESHOLD_ACTIVATIONS
from nnspec.spec.schema.outputs import LOG_LINK_LOSSES, OutputSpec
from nnspec.spec.schema.spec import Spec

CLASS_METRICS = ("accuracy", "precision", "recall", "f1", "auc", "log_loss", "brier", "ece")
BINARY_METRICS = ("selection_rate", "tpr", "fpr")
NUMBER_METRICS = ("rmse", "mae", "r2")
QUANTILE_METRICS = ("pinball_loss", "coverage")
LOSS_METRICS = (*QUANTILE_METRICS, "deviance")
METRICS = (*CLASS_METRICS, *BINARY_METRICS, *NUMBER_METRICS, *LOSS_METRICS)
TRAINING_STATISTICS = ("converged", "updates", "epochs")
DATA_STATISTICS = ("radius", "margin")
MEASURED_NAMES = (*METRICS, *TRAINING_STATISTICS, *DATA_STATISTICS)


@dataclass(frozen=True)
class Symbol:
    """The static type of an input, an output or a dense hidden layer."""

    name: str
    type: str
    is_output: bool = False
    size: int | None = None
    """The element count of a vector, or `None` for a scalar."""
    classes: tuple[Label, ...] | None = None
    """`None` if it has no classes, or until the data determines them."""
    is_integer: bool = False
    is_boolean: bool = False
    has_declared_classes: bool = False
    cutoff: float = 0.5
    """The minimum probability at which a binary output is positive."""

    @property
    def has_classes(self) -> bool:
        return self.type in ("binary", "category")

    @property
    def has_string_classes(self) -> bool:
        return any(isinstance(label, str) for label in self.classes or ())

    @property
    def kind(self) -> ValueKind:
        return select_kind(is_boolean=self.is_boolean, is_integer=self.is_integer)

    @property
    def unit_count(self) -> int | None:
        """The number of units or features that represent it, or `None` for a single one."""
        return len(self.classes or ()) if self.type == "category" else self.size


@dataclass(frozen=True)
class Scope:
    """The names that an expression may use, and the settings that affect how it is parsed."""

    symbols: Mapping[str, Symbol]
    hidden: tuple[Symbol | None, ...] = ()
    """One entry for each of the spec's `hidden` layers: `None` unless the layer is dense."""
    hidden_types: tuple[str, ...] = ()
    """The `type` of each of those layers."""
    is_measured: bool = False
    """Whether the expression applies to the result of training, and so cannot read a row."""
    within: float | None = None
    """The claim's declared tolerance."""
    exact_inputs: bool = False
    """Whether equalities of inputs ignore `within`, as they do in `where`."""
    metrics: tuple[str, ...] = ("parameters",)
    groups: tuple[Label, ...] | None = None
    """Under `group_by`, the labels over which a metric is a vector. Empty until the data determines them."""

    @property
    def inputs(self) -> dict[str, Symbol]:
        return {name: symbol for name, symbol in self.symbols.items() if not symbol.is_output}

    @property
    def outputs(self) -> dict[str, Symbol]:
        return {name: symbol for name, symbol in self.symbols.items() if symbol.is_output}


def build_scope(
    spec: Spec, classes: Mapping[str, list[Label]] | None = None, sizes: Mapping[str, int] | None = None
) -> Scope:
    """Return the scope of `spec`. `classes` and `sizes` supply, by field name, what the data determines."""
    classes, sizes, symbols = classes or {}, sizes or {}, {}
    has_no_data = not spec.needs_training and spec.data.train is None
    for name, field in (spec.inputs | spec.outputs).items():
        declared_classes = getattr(field, "classes", None)
        default_classes = (0, 1) if field.type == "binary" and has_no_data else ()
        activation, is_integer = getattr(field, "activation", None), getattr(field, "integer", False)
        symbols[name] = Symbol(
            name,
            field.type,
            is_output=name in spec.outputs,
            size=(sizes.get(name) or field.width or UNKNOWN_SIZE)
            if field.type in ("vector", "image")
            else None,
            classes=tuple(classes.get(name) or declared_classes or default_classes) or None,
            is_integer=is_integer or activation in THRESHOLD_ACTIVATIONS,
            is_boolean=activation == "step" or (is_integer and getattr(field, "range", None) == [0, 1]),
            has_declared_classes=declared_classes is not None,
            cutoff=getattr(field, "cutoff", 0.5),
        )
    hidden = tuple(
        Symbol(
            f"hidden[{index}]",
            "vector",
            size=layer.width,
            is_integer=layer.activation in THRESHOLD_ACTIVATIONS,
            is_boolean=layer.activation == "step",
        )
        if layer.type == "dense"
        else None
        for index, layer in enumerate(spec.hidden)
    )
    return Scope(symbols, hidden, tuple(layer.type for layer in spec.hidden))


def build_column_symbol(name: str, kind: str, classes: list[Label] | None = None) -> Symbol:
    """Return the symbol of a column that is no field. Until its classes are known, it may be Boolean."""
    if kind != "label":
        return Symbol(name, kind)
    if not classes:
        return Symbol(name, "binary")
    return Symbol(name, "category", classes=tuple(classes))


def list_metrics(output: OutputSpec) -> tuple[str, ...]:
    """Return the metrics that `output` has, which depend on its type and its loss."""
    if output.type in ("binary", "category"):
        return (*CLASS_METRICS, *BINARY_METRICS) if output.type == "binary" else CLASS_METRICS
    if output.loss == "quantile":
        return (*QUANTILE_METRICS, *NUMBER_METRICS)
    return ("deviance", *NUMBER_METRICS) if output.loss in LOG_LINK_LOSSES else NUMBER_METRICS


def build_measured_scope(scope: Scope, groups: tuple[Label, ...] | None = None) -> Scope:
    """Return the scope of a `measured` condition, which adds metrics and statistics to `scope`."""
    return replace(scope, is_measured=True, metrics=(*scope.metrics, *MEASURED_NAMES), groups=groups)
