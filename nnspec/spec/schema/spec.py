"""The top-level spec model, and the source document from which it was validated."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PrivateAttr

from nnspec.errors import Location, NnspecError, Problem
from nnspec.spec.schema.base import KeyPath, Label, Name, SpecModel, ValidationIssue
from nnspec.spec.schema.claims import Claim
from nnspec.spec.schema.data import DataSpec, FileSource
from nnspec.spec.schema.inputs import Direction, InputSpec
from nnspec.spec.schema.layers import DenseBase, DenseLayer, LayerSpec
from nnspec.spec.schema.outputs import OutputSpec
from nnspec.spec.schema.training import TrainingSpec

MAX_LAYERS = 1000


@dataclass(frozen=True)
class SpecSource:
    """A spec's unvalidated document, with its file name and the `(line, column)` of each key."""

    document: dict[str, Any] = field(default_factory=dict)
    file: str = "spec"
    base_directory: Path = Path()
    """The directory against which data paths are resolved."""
    positions: dict[KeyPath, tuple[int, int]] = field(default_factory=dict)

    def locate_issue(self, issue: ValidationIssue) -> Problem:
        """Return `issue` with the position of its key or, if the file lacks it, of the nearest ancestor."""
        ancestor = issue.path
        while ancestor and ancestor not in self.positions:
            ancestor = ancestor[:-1]
        dotted_key = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in issue.path)
        message = f"{dotted_key.removeprefix('.')}: {issue.message}" if dotted_key else issue.message
        return Problem(message, issue.hint, Location(self.file, *self.positions.get(ancestor, ())))


class Spec(SpecModel):
    """A network's architecture, its data and training, and the claims that it must satisfy."""

    model_config = ConfigDict(title="nnspec")

    schema_: str | None = Field(None, alias="$schema")
    """The path at which an editor finds the output of `nnspec schema`."""
    name: str = "spec"
    """By default, the file's stem."""
    description: str = ""
    """A short description of the network."""
    inputs: Annotated[dict[Name, InputSpec], Field(min_length=1)]
    """The input layer, by name."""
    hidden: Annotated[list[LayerSpec], Field(max_length=MAX_LAYERS)] = []
    """The hidden layers, in order."""
    outputs: Annotated[dict[Name, OutputSpec], Field(min_length=1)]
    """The output layer, by name. Each is a dense layer on the last hidden layer."""
    data: DataSpec = Field(default_factory=DataSpec)
    """The data for training and evaluation."""
    training: TrainingSpec = Field(default_factory=TrainingSpec)
    """The training hyperparameters."""
    claims: dict[str, Claim] = Field(default_factory=dict)
    """The properties to check, each keyed by a sentence that describes it."""

    _source: SpecSource = PrivateAttr(default_factory=SpecSource)

    @property
    def source(self) -> SpecSource:
        return self._source

    def make_error(self, path: KeyPath, message: str, hint: str = "") -> NnspecError:
        """Return an error located at the key `path` of this spec."""
        return NnspecError.from_problems([self.source.locate_issue(ValidationIssue(path, message, hint))])

    def raise_issues(self, issues: Iterable[ValidationIssue]) -> None:
        """Raise one error that locates all of `issues`, unless there are none."""
        if problems := list(map(self.source.locate_issue, issues)):
            raise NnspecError.from_problems(problems)

    def get_column_name(self, name: str) -> str:
        """Return the table column of the input or output `name`."""
        return getattr(self._get_field(name), "column", None) or name

    def get_null_values(self, name: str) -> list[Label]:
        """Return the values that the spec declares as missing for the input or output `name`."""
        return self._get_field(name).missing + self.data.missing

    def get_loss(self, name: str) -> str:
        """Return the loss of the output `name`: its own, a compatible `training.loss`, or its default."""
        output, training = self.outputs[name], self.training
        if training.rule == "perceptron":
            return "perceptron"
        shared_loss = training.loss if training.loss in output.losses else None
        is_threshold = output.type == "binary" and output.activation != "sigmoid"
        return output.loss or shared_loss or ("perceptron" if is_threshold else output.losses[0])

    def _get_field(self, name: str) -> InputSpec | OutputSpec:
        return self.inputs.get(name) or self.outputs[name]

    @property
    def dense_layers(self) -> dict[KeyPath, DenseBase]:
        """Every dense hidden layer and output, by key path, in forward order."""
        layers: dict[KeyPath, DenseBase] = {
            ("hidden", index): layer
            for index, layer in enumerate(self.hidden)
            if isinstance(layer, DenseLayer)
        }
        layers.update((("outputs", name), output) for name, output in self.outputs.items())
        return layers

    @property
    def data_files(self) -> list[Path]:
        directory = self.source.base_directory
        return [source.resolve_path(directory) for _, source in self.data if isinstance(source, FileSource)]

    @property
    def first_layers(self) -> dict[KeyPath, DenseBase]:
        """The layers that read the inputs: the first dense hidden layer, or else every output."""
        path, layer = next(iter(self.dense_layers.items()))
        return {path: layer} if path[0] == "hidden" else self.dense_layers

    @property
    def monotone(self) -> dict[str, dict[str, Direction]]:
        """The direction of each output, for each input that has a `monotone` key."""
        numbers = {name: input_ for name, input_ in self.inputs.items() if input_.type == "number"}
        return {name: input_.monotone for name, input_ in numbers.items() if input_.monotone}

    @property
    def enforced_claims(self) -> dict[str, Claim]:
        return {name: claim for name, claim in self.claims.items() if claim.enforce}

    @property
    def has_text(self) -> bool:
        return any(input_.type == "text" for input_ in self.inputs.values())

    @property
    def has_hidden_units(self) -> bool:
        return any(layer.type not in ("dropout", "batch_norm") for layer in self.hidden)

    @property
    def is_unscaled(self) -> bool:
        """Whether scaling is disabled, because parameters are explicit or the rule is `perceptron`."""
        return self.training.rule == "perceptron" or any(
            layer.weights or layer.declared_bias for layer in self.dense_layers.values()
        )

    @property
    def needs_training(self) -> bool:
        has_all_weights = all(layer.weights for layer in self.dense_layers.values())
        return not has_all_weights or self.has_text or "training" in self.model_fields_set
