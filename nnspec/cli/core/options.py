"""The arguments, options, logger and exit statuses that several commands share."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnspec.errors import NnspecError

if TYPE_CHECKING:
    from nnspec.model.model import Model

log = logging.getLogger("nnspec")

EXIT_CLAIM_FAILED, EXIT_BAD_INPUT = 1, 2

ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="A saved .safetensors model, or a spec, which is trained if necessary."
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the spec, such as training.epochs=5."),
]
DataDir = Annotated[Path | None, typer.Option(metavar="DIR", help="Resolve the spec's data paths here.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def create_output_option(metavar: str, help: str) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help=help)


def parse_overrides(settings: list[str] | None, option: str = "--set") -> dict[str, Any]:
    """Parse the `KEY=VALUE` arguments of `option`. Each value is YAML."""
    if not settings:
        return {}
    from nnspec.spec.documents import YamlDocument

    overrides = {}
    for setting in settings:
        key, separator, value = setting.partition("=")
        if not separator:
            message = f"{option} takes KEY=VALUE, got {setting!r}"
            raise NnspecError(message, f"For example: {option} training.epochs=5")
        overrides[key.strip()] = YamlDocument(value, f"{option} {key}").value
    return overrides


def open_model(path: Path, settings: list[str] | None, data_dir: Path | None) -> Model:
    """Load the saved model at `path`, or train the spec there."""
    from nnspec.pipeline.errors import EnforcementError
    from nnspec.pipeline.train import load_or_train_model

    try:
        return load_or_train_model(path, parse_overrides(settings), data_dir)
    except EnforcementError as error:
        log.error("%s", error)
        raise typer.Exit(EXIT_CLAIM_FAILED) from None
