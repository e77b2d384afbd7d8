"""The `claims` section: one model for each kind, discriminated by the key that holds its statement."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from nnspec.spec.schema.base import Count, Range, SpecModel, make_tagged_union, make_validation_error

MAX_RUNS = 100_000

ExpressionText = Annotated[str, Field(min_length=1)]
PassFraction = Annotated[float, Field(gt=0, le=1)]
Split = Literal["train", "validation", "test"]
Radius = Annotated[float, Field(gt=0)]
Radii = Annotated[
    Annotated[Radius, Tag("<number>")] | Annotated[dict[str, Radius], Field(min_length=1), Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, dict) else "<number>"),
]


class ClaimBase(SpecModel):
    where: ExpressionText | None = None
    """A precondition. It restricts the domain, both rows of a pair, or the measured rows."""
    within: Annotated[float, Field(ge=0)] | None = None
    """The absolute tolerance of an equality between continuous values. The default covers rounding error."""
    weights: Literal["any"] | None = None
    """`any` makes it a claim about the architecture: the weights of unfrozen layers are generated too."""
    weight_range: Range = [-10.0, 10.0]
    """The range of generated weights and biases, for `weights: any` and `impossible`."""
    expect: Literal["holds", "proved", "refuted"] = "holds"
    """The expected verdict. `holds` is proved or tested. `refuted` keeps a false claim as a test."""
    enforce: bool = False
    """Whether `train` makes the claim hold. It implies `expect: proved`."""

    @model_validator(mode="before")
    @classmethod
    def _validate_single_kind(cls, value: Any) -> Any:
        kinds = [key for key in value if key in CLAIM_KINDS] if isinstance(value, dict) else []
        if len(kinds) > 1:
            raise make_validation_error(
                f"a claim has one kind, got {' and '.join(kinds)}", "Split it into two claims.", kinds[1]
            )
        return value

    @model_validator(mode="before")
    @classmethod
    def _expect_proof_if_enforced(cls, value: Any) -> Any:
        is_enforced = isinstance(value, dict) and value.get("enforce") is True
        if is_enforced and value.get("expect", "holds") == "holds":
            return value | {"expect": "proved"}
        return value

    @property
    def kind(self) -> str:
        return _get_kind(type(self))

    @property
    def generates_weights(self) -> bool:
        return bool(self.weights) or self.kind == "impossible"


class Always(ClaimBase):
    """A condition is true for every input in the domain."""

    always: ExpressionText
    """The condition."""


class TableClaim(ClaimBase):
    """The listed inputs give the listed outputs."""

    table: Annotated[list[dict[str, Any]], Field(min_length=1)]
    """Each row has every input, and the expected value of one or more outputs or expressions like `p(y)`."""


class Influence(SpecModel):
    """An output, and the one input that changes."""

    output: ExpressionText
    """An output's name, or any numeric expression."""
    input: ExpressionText
    """An input's name, or one element of a vector, such as `x[0]`."""


class Increasing(ClaimBase):
    """An output never decreases when only one input increases."""

    increasing: Influence
    """The output and the input."""


class Decreasing(ClaimBase):
    """An output never increases when only one input increases."""

    decreasing: Influence
    """The output and the input."""


class Ignores(ClaimBase):
    """Changing only one input changes an output by at most `within`."""

    ignores: Influence
    """The output and the input."""


class Neighbourhood(SpecModel):
    """An output, and the L-infinity radius of the input perturbation."""

    output: str
    """An output's name."""
    radius: Radii
    """The maximum change of each number and each vector element, in raw units, inside its range.
    A mapping gives a radius to each input that it names, and the other inputs stay fixed."""

    def get_radius(self, input_name: str) -> float:
        """Return the radius of a number, date, vector or image input. It is 0 if that input stays fixed."""
        return self.radius.get(input_name, 0.0) if isinstance(self.radius, dict) else self.radius


class Robust(ClaimBase):
    """In a neighbourhood of each test row the class is constant, or a number changes by at most `within`."""

    robust: Neighbourhood
    """The output and the radius."""
    share: PassFraction = 1.0
    """The fraction of the rows that must be robust."""
    split: Split = "test"
    """The split that supplies the rows."""
    rows: Count | None = None
    """Check only this many rows, from the start of the split."""


class Reference(SpecModel):
    """A saved model, and the value that is compared with it."""

    model: Annotated[str, Field(min_length=1)]
    """The path of a saved model, relative to the spec."""
    output: ExpressionText
    """An output's name, or any expression of inputs and outputs."""
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The digest that the file must have. Saving a model records it."""


class Equivalent(ClaimBase):
    """This model and a saved one predict the same class, or numbers that differ by at most `within`."""

    equivalent: Reference
    """The saved model and the output."""


class Impossible(ClaimBase):
    """No weights make a condition true for every input."""

    impossible: ExpressionText
    """The condition that the architecture cannot satisfy."""


class Measured(ClaimBase):
    """A condition is true of the result of training."""

    measured: ExpressionText
    """A condition on metrics, `converged`, `updates`, weights, or generated data's `radius` and `margin`."""
    output: str | None = None
    """The output that the metrics refer to, if there are several."""
    split: Split = "test"
    """The split on which metrics are computed."""
    group_by: Annotated[str, Field(min_length=1)] | None = None
    """A column, which need not be an input. Each metric is then a vector over its sorted values."""
    runs: Annotated[Count, Field(le=MAX_RUNS)] = 1
    """The number of training runs, each with a new seed and newly generated data."""
    share: PassFraction = 1.0
    """The fraction of the runs that must pass."""


def _get_kind(claim_type: type[ClaimBase]) -> str:
    return claim_type.__name__.removesuffix("Claim").lower()


CLAIM_KINDS: dict[str, type[SpecModel]] = {
    _get_kind(model): model
    for model in (
        Always,
        TableClaim,
        Increasing,
        Decreasing,
        Ignores,
        Robust,
        Equivalent,
        Impossible,
        Measured,
    )
}

if TYPE_CHECKING:
    Claim = (
        Always | TableClaim | Increasing | Decreasing | Ignores | Robust | Equivalent | Impossible | Measured
    )
else:
    Claim = make_tagged_union(
        CLAIM_KINDS,
        lambda claim: next((key for key in claim if key in CLAIM_KINDS), None),
        "needs a key that gives its kind",
    )
