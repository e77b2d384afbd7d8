"""The commands that read no data: `validate`, `schema` and `examples`."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import typer

from nnspec.cli.core.options import Settings, parse_overrides
from nnspec.errors import Location, NnspecError, Problem, escape_controls


def validate_specs(
    paths: Annotated[list[Path], typer.Argument(metavar="SPEC...")], settings: Settings = None
) -> None:
    """Report every error in specs, without reading their data."""
    from nnspec.spec.claim_rules import find_vacuous_claims
    from nnspec.spec.loading import load_spec

    problems: list[Problem] = []
    for path in paths:
        try:
            spec = load_spec(path, parse_overrides(settings))
            spec.raise_issues(find_vacuous_claims(spec))
        except NnspecError as error:
            problems += error.problems
        else:
            print(f"{escape_controls(path)}: valid")
    if problems:
        raise NnspecError.from_problems(problems)


def print_schema() -> None:
    """Print the JSON Schema of a spec, for completion in editors."""
    from nnspec.spec.schema.spec import Spec

    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Spec.model_json_schema()}
    print(json.dumps(schema, indent=2))


def copy_examples(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="A new directory.")] = Path("specs"),
) -> None:
    """Copy the bundled specs, including the textbook suite, to a directory."""
    package = Path(__file__).parents[2]
    # The specs are inside the package in a wheel, and beside it in a checkout.
    bundled_specs = package / "specs" if (package / "specs").is_dir() else package.parent / "specs"
    try:
        shutil.copytree(bundled_specs, directory)
    except OSError as error:
        message = f"cannot be created: {error.strerror or error}"
        raise NnspecError(message, "Name a new directory.", Location(str(directory))) from None
    message = f"copied the bundled specs to {directory}; now try: nnspec check {directory / 'textbook'}"
    print(escape_controls(message))
