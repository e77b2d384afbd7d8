"""Render an inferred spec as commented YAML, and format its warnings."""

import io
import math
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from nnspec.data import defaults
from nnspec.data.schema_inference.fields import InferredField
from nnspec.data.schema_inference.inferred_spec import InferredSpec
from nnspec.data.schema_inference.vectors import format_column_range
from nnspec.errors import replace_unprintable
from nnspec.spec.loading import load_spec
from nnspec.spec.scanning import CORE_SCALAR

COMMENT_COLUMN = 48
MAX_LISTED_NAMES = 20
MAX_INLINE_LAYERS = 3
IMBALANCE_THRESHOLD = 0.9
TEST_HINT = "  # test: 0.2    holds out rows, or names a file, to measure claims on"


def build_full_document(inferred_spec: InferredSpec, data: dict[str, Any]) -> dict[str, Any]:
    """Return the spec's document with `data`, and a claim that the model beats a constant prediction."""
    if (names := inferred_spec.column_names) and "names" not in data:
        name_range = len(names) > MAX_LISTED_NAMES and format_column_range(names)
        data = data | {"names": [name_range] if name_range else names}
    document = inferred_spec.to_document() | {"data": data}
    if "test" in data and inferred_spec.augmentation:
        # Under augmentation the last epoch is about the best, so no rows are held out to choose one.
        document["training"]["early_stopping"] = False
    if inferred_spec.time_input:
        document["data"] = data | _hold_out_latest_rows(inferred_spec, document)
    claim_name, condition = _get_baseline_claim(inferred_spec)
    claim = {"measured": condition}
    if "test" not in data:
        has_validation = defaults.get_validation_fraction(
            load_spec(document), inferred_spec.labeled_row_count
        )
        claim["split"] = "validation" if has_validation else "train"
    return document | {"claims": {claim_name: claim}}


def _hold_out_latest_rows(inferred_spec: InferredSpec, document: dict[str, Any]) -> dict[str, Any]:
    """Return the held-out fractions, by time. A random one would only measure interpolation."""
    fractions = {split: document["data"].get(split) for split in ("validation", "test")}
    if fractions["validation"] is None and not isinstance(fractions["test"], float):
        default = defaults.get_validation_fraction(load_spec(document), inferred_spec.row_count)
        fractions["validation"] = float(f"{default:.2g}")
    return {
        split: {"share": fraction, "order_by": inferred_spec.time_input}
        for split, fraction in fractions.items()
        if fraction and isinstance(fraction, float)
    }


def _get_baseline_claim(inferred_spec: InferredSpec) -> tuple[str, str]:
    (output,) = inferred_spec.outputs.values()
    if output.type in ("number", "vector"):
        return "beats predicting the mean", "r2 > 0"
    if output.type == "binary" and inferred_spec.majority_fraction > IMBALANCE_THRESHOLD:
        return "ranks the rare class better than chance", "auc > 0.5"
    # Round up: with 1/3 rounded down, always predicting the majority class would pass.
    baseline = min(math.ceil(1000 * inferred_spec.majority_fraction), 999) / 1000
    return "beats guessing the commonest class", f"accuracy > {baseline}"


def render_yaml(inferred_spec: InferredSpec, document: dict[str, Any]) -> str:
    ((claim_name, claim),) = document["claims"].items()
    lines = [
        f"# Inferred from {inferred_spec.row_count:,} rows. Every omitted key has a default.",
        "inputs:",
        *(_render_field(name, inferred) for name, inferred in inferred_spec.inputs.items()),
        *(f"  # {note}" for note in _format_by_message("left out ", inferred_spec.excluded_columns)),
        *(f"  # {note}" for note in _format_leaks(inferred_spec)),
        *_render_hidden(document["hidden"]),
        "outputs:",
        *(_render_field(name, inferred) for name, inferred in inferred_spec.outputs.items()),
        "data:",
        *(f"  {key}: {_to_flow_yaml(value)}" for key, value in document["data"].items()),
        *([] if "test" in document["data"] else [TEST_HINT]),
        *(["training:"] if "training" in document else []),
        *(f"  {key}: {_to_flow_yaml(value)}" for key, value in document.get("training", {}).items()),
        "claims:",
        f"  {claim_name}:",
        *(f"    {key}: {value}" for key, value in claim.items()),
    ]
    return "\n".join(lines) + "\n"


def collect_warnings(inferred_spec: InferredSpec) -> list[str]:
    fields = inferred_spec.get_fields_by_column()
    warnings = {column: inferred.warning for column, inferred in fields.items() if inferred.warning}
    exclusions = _format_by_message("left out ", inferred_spec.excluded_columns)
    return exclusions + _format_by_message("", warnings) + _format_leaks(inferred_spec)


def _format_leaks(inferred_spec: InferredSpec) -> list[str]:
    lines = []
    for columns, relation in inferred_spec.leaks:
        verb, advice = ("determines", "it if it is") if len(columns) == 1 else ("determine", "any that is")
        finding = f"{', '.join(columns)}: {verb} the target {relation}"
        lines.append(f"{finding}; remove {advice} unknown at prediction time")
    return list(map(replace_unprintable, lines))


def _format_by_message(prefix: str, messages_by_column: dict[str, str]) -> list[str]:
    """Return one line for each distinct message: `prefix`, up to eight of its columns, and the message."""
    columns_by_message: dict[str, list[str]] = {}
    for column, message in messages_by_column.items():
        columns_by_message.setdefault(message, []).append(column)
    lines = []
    for message, columns in columns_by_message.items():
        remainder = f" and {len(columns) - 8} more" if len(columns) > 8 else ""
        lines.append(replace_unprintable(f"{prefix}{', '.join(columns[:8])}{remainder}: {message}"))
    return lines


def _render_hidden(hidden: list[Any]) -> list[str]:
    if len(hidden) <= MAX_INLINE_LAYERS:
        return [f"hidden: {_to_flow_yaml(hidden)}"]
    return ["hidden:", *(f"  - {_to_flow_yaml(layer)}" for layer in hidden)]


def _render_field(name: str, inferred: InferredField) -> str:
    value = inferred.type if len(inferred.document) == 1 else inferred.document
    line = f"  {_to_flow_yaml(name)}: {_to_flow_yaml(value)}"
    return f"{line:{COMMENT_COLUMN}}  # {replace_unprintable(inferred.comment)}" if inferred.comment else line


def _to_flow_yaml(value: Any) -> str:
    """Dump `value` on one line. It is wrapped in a list, since a bare scalar gets a document end marker."""
    yaml, buffer = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _SingleLineRepresenter
    yaml.default_flow_style, yaml.width = True, 1 << 30
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump([value], buffer)
    return buffer.getvalue().strip()[1:-1]


class _SingleLineRepresenter(SafeRepresenter):
    """Quotes strings that would parse as another type, and escapes unprintable characters."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        if tag.endswith(":str") and CORE_SCALAR.fullmatch(value):
            style = "'"
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)
