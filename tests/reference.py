"""`python -m tests.reference` writes the two reference pages from docstrings and help text."""

import json
from pathlib import Path

import typer

from nnspec.cli.main import build_app
from nnspec.spec.schema import claims, data, inputs, layers, outputs, training
from nnspec.spec.schema.spec import Spec

SPEC_INTRODUCTION = """\
# The spec

A spec is YAML 1.2 or JSON. This page is generated from the classes that validate it, as is `nnspec schema`.
For completion in an editor, save that command's output and name the file in the spec's `$schema` key, or in a
`# yaml-language-server: $schema=FILE` comment.

Names of inputs and outputs are identifiers, in any script. A bare type name is shorthand for `{type: NAME}`.
[Training](training.md) explains how the keys interact, and [Claims](claims.md) what each verdict guarantees.
"""

COMMANDS_INTRODUCTION = """\
# Commands

This page is generated from the commands' own help. A MODEL is a saved `.safetensors` model or a spec, which is
trained first where it needs it. Results go to standard output; progress and notes go to standard error.

| Exit status | Means |
|---|---|
| 0 | Success |
| 1 | A claim failed |
| 2 | Invalid input, reported as `file:line:column`, with the value, the rule and a hint |
| 130 | Interrupted |

`nnspec --version` prints the version, and `nnspec --install-completion` sets up completion for your shell.

## Shared options

| Option | Does |
|---|---|
| `--set KEY=VALUE` | Overrides a key of the spec, such as `training.epochs=5` or `hidden.0.units=32`. The value is YAML. On a saved model, only keys that leave the weights alone can be set: claims, data, ranges and cutoffs |
| `--data-dir DIR` | Resolves the spec's data paths in DIR, and not beside the spec |

## The compilation cache

Commands, and runs of pytest that hold nothing but claims, keep compiled programs in `~/.cache/nnspec` (under
`XDG_CACHE_HOME` where that is set), up to 256 MB.
`NNSPEC_CACHE=DIR` moves the cache, and `NNSPEC_CACHE=off` turns it off. Write access to that directory allows code
execution, so it has mode 0700, and is ignored if other users can access it. `import nnspec` sets up no cache and changes no
setting of JAX.
"""  # noqa: E501
SHARED_OPTIONS = ("--set", "--data-dir")
TYPE_NAMES = {
    "integer": "integer",
    "number": "number",
    "string": "string",
    "boolean": "true or false",
    "array": "list",
    "null": "",
}
SECTIONS = {
    "Top level": {"": Spec},
    "Inputs": inputs.INPUT_TYPES,
    "Hidden layers": layers.LAYER_TYPES,
    "Outputs": outputs.OUTPUT_TYPES,
    "Data": {"": data.DataSpec, **data.SOURCE_KINDS, "share": data.HeldOutFraction},
    "Training": {
        "": training.TrainingSpec,
        "early_stopping": training.EarlyStoppingSpec,
        "augmentation": training.AugmentationSpec,
    },
    "Claims": claims.CLAIM_KINDS,
}


def list_value_types(schema):
    """Return the names of the types and literals that a JSON schema accepts."""
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return list(dict.fromkeys(name for member in members for name in list_value_types(member) if name))
    if "enum" in schema or "const" in schema:
        return [f"`{value}`" for value in schema.get("enum") or [schema["const"]]]
    return [TYPE_NAMES.get(schema.get("type"), "mapping")]


def iter_key_rows(model):
    """Yield a Markdown table row for each key of a schema model."""
    schema = model.model_json_schema()
    if "$ref" in schema:  # The model is recursive.
        schema = schema["$defs"][model.__name__]
    for key, key_schema in schema["properties"].items():
        if key == "type":
            continue
        default = key_schema.get("default")
        if key in schema.get("required", ()):
            default_text = "required"
        elif default in (None, "", []) or key == "name":
            default_text = ""
        else:
            default_text = f"`{json.dumps(default).strip('"')}`"
        types = ", ".join(list_value_types(key_schema))
        yield f"| `{key}` | {types} | {default_text} | {unwrap_text(key_schema.get('description'))} |"


def unwrap_text(text):
    return " ".join(text.split())


def render_table(headers, rows):
    lines = [f"| {' | '.join(headers)} |", "|---" * len(headers) + "|", *rows]
    return "\n".join(lines) + "\n" if rows else ""


def render_spec_page():
    headers = ("Key", "Takes", "Default", "Meaning")
    blocks = [SPEC_INTRODUCTION]
    for title, models in SECTIONS.items():
        rows_by_kind = {kind: list(iter_key_rows(model)) for kind, model in models.items()}
        first_rows, *other_rows = rows_by_kind.values()
        common_rows = [row for row in first_rows if other_rows and all(row in rows for rows in other_rows)]
        blocks.append(f"## {title}\n")
        if common_rows:
            blocks += ["Each kind takes these keys.\n", render_table(headers, common_rows)]
        for kind, model in models.items():
            specific_rows = [row for row in rows_by_kind[kind] if row not in common_rows]
            heading = f"### `{kind}`\n" if kind else ""
            blocks += [heading, unwrap_text(model.__doc__) + "\n", render_table(headers, specific_rows)]
    return "\n".join(filter(None, blocks))


def render_option_row(option):
    usage = ", ".join(sorted(option.opts, key=len)) + ("" if option.is_flag else f" {option.metavar or 'N'}")
    default_text = "" if option.is_flag or option.default is None else f" Default: {option.default}."
    return f"| `{usage.replace('|', '\\|')}` | {option.help}{default_text} |"


def render_commands_page():
    blocks = [COMMANDS_INTRODUCTION]
    for name, command in typer.main.get_command(build_app()).commands.items():
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        options = [param for param in command.params if param not in arguments]
        usage = [argument.metavar or argument.name.upper() for argument in arguments]
        usage += [f"[{option.opts[0]}]" for option in options if option.opts[0] in SHARED_OPTIONS]
        rows = [
            f"| {argument.metavar} | {argument.help} |"
            for argument in arguments
            if argument.help and argument.metavar != "MODEL"
        ]
        rows += [render_option_row(option) for option in options if option.opts[0] not in SHARED_OPTIONS]
        heading = f"## `{' '.join(['nnspec', name, *usage])}`\n"
        blocks += [heading, unwrap_text(command.help) + "\n", render_table(("Argument", "Meaning"), rows)]
    return "\n".join(filter(None, blocks))


PAGES = {"spec.md": render_spec_page, "commands.md": render_commands_page}

if __name__ == "__main__":
    for name, render_page in PAGES.items():
        (Path(__file__).parents[1] / "docs" / name).write_text(render_page(), encoding="utf-8")
