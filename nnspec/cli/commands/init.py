"""The `init` command, which infers a spec from data."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nnspec.cli.core.options import create_output_option, log, parse_overrides
from nnspec.errors import Location, NnspecError, escape_lines
from nnspec.files import get_relative_path, validate_output_path, write_atomically

PLACEHOLDER_SPEC = {"inputs": {"x": "number"}, "outputs": {"y": "number"}}
"""Read options are validated as overrides of this spec, before the real one exists."""


def infer_spec(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A table, or a directory of images for each class.")
    ],
    target: Annotated[
        str | None,
        typer.Option(metavar="COL", help="The column to predict: its name or number, first or last."),
    ] = None,
    output: Annotated[Path | None, create_output_option("SPEC", "By default it is printed.")] = None,
    target_type: Annotated[
        Literal["number", "binary", "category"] | None,
        typer.Option("--type", metavar="number|binary|category", help="The target's type."),
    ] = None,
    test: Annotated[str | None, typer.Option(metavar="DATA|SHARE", help="Rows to measure claims on.")] = None,
    names: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Column names for a table with no header.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="data.KEY=VALUE", help="A read option, such as data.missing=-1."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace SPEC if it exists.")] = False,
) -> None:
    """Write a spec for a table, ready to train."""
    from nnspec.data.readers.images import CLASS_COLUMN
    from nnspec.data.schema_inference.held_out import reconcile_test_table
    from nnspec.data.schema_inference.inferred_spec import build_inferred_spec
    from nnspec.data.schema_inference.rendering import build_full_document, collect_warnings, render_yaml
    from nnspec.spec.loading import load_spec

    if (data / "train").is_dir():
        if not test and (data / "test").is_dir():
            test = str(data / "test")
        data /= "train"
    if target is None and not data.is_dir():
        raise NnspecError("--target is required for a table", "Name the column to predict with --target.")
    if output:
        validate_output_path(
            output, (data, Path(test or data)), "--output must not overwrite the spec's data"
        )
    placeholder = load_spec(PLACEHOLDER_SPEC, _parse_read_options(settings, names))
    inferred = build_inferred_spec(data, target or CLASS_COLUMN, target_type, placeholder.data)
    spec_directory = output.parent if output else Path()
    arguments = {"train": str(data), "test": test}
    sources = {split: _resolve_source(value, spec_directory) for split, value in arguments.items() if value}
    if test and Path(test).exists():
        reconcile_test_table(inferred, Path(test), placeholder.data)
    document = build_full_document(inferred, sources | placeholder.source.document.get("data", {}))
    load_spec(document)
    for warning in collect_warnings(inferred):
        log.warning("%s", warning)
    if output and output.suffix.lower() == ".json":
        text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    else:
        text = render_yaml(inferred, document)
    if output:
        _write_spec_text(text.encode(), output, force)
    else:
        typer.echo((escape_lines(text) if sys.stdout.isatty() else text).encode(), nl=False)


def _parse_read_options(settings: list[str] | None, names: str | None) -> dict[str, Any]:
    overrides = parse_overrides(settings)
    if invalid_key := next((key for key in overrides if not key.startswith("data.")), None):
        message = f"init takes only settings under `data`, got {invalid_key}"
        raise NnspecError(message, "Edit the spec afterwards.")
    if names:
        overrides["data.names"] = [name.strip() for name in names.split(",")]
    return overrides


def _resolve_source(argument: str, spec_directory: Path) -> str | float:
    """Return `argument` as a spec in `spec_directory` states it: a path, or a held-out fraction."""
    path = Path(argument)
    if argument == "-" or (path.is_absolute() and path.exists()):
        return argument
    try:
        return get_relative_path(path, spec_directory) if path.exists() else float(argument)
    except ValueError:
        hint = "Give a table, or a fraction such as 0.2."
        raise NnspecError("no such file", hint, Location(argument)) from None


def _write_spec_text(content: bytes, output: Path, force: bool) -> None:
    if output.is_file() and not force and output.read_bytes() not in (b"", content):
        raise NnspecError("this file exists already", "Name another, or add --force.", Location(str(output)))
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(content)
    log.info("wrote %s; next: nnspec check %s", output, output)
