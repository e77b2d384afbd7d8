"""The scope of a claim's expressions once the data has determined classes and vector sizes."""

from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.spec.claim_parser import ClaimParser, ParsedClaim
from nnspec.spec.expressions.scope import Scope, build_scope
from nnspec.spec.schema.spec import Spec


def build_fitted_scope(spec: Spec, fitted: PreprocessingState) -> Scope:
    fields = {**fitted.inputs, **fitted.outputs}
    classes = {name: labels for name, stats in fields.items() if (labels := getattr(stats, "classes", None))}
    sizes = {name: stats.width for name, stats in fields.items() if stats.kind == "numbers"}
    return build_scope(spec, classes, sizes)


def parse_claim(spec: Spec, name: str, fitted: PreprocessingState | None = None) -> ParsedClaim:
    """Parse the claim `name`, with the classes and vector sizes of `fitted`, or raise `NnspecError`."""
    scope = build_scope(spec) if fitted is None else build_fitted_scope(spec, fitted)
    parser = ClaimParser(name, spec.claims[name], scope)
    spec.raise_issues(parser.issues)
    return parser.parsed
