"""The commands that use a model: `show`, `evaluate` and `predict`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from nnspec.cli.core.options import (
    AsJson,
    DataDir,
    ModelPath,
    Settings,
    create_output_option,
    open_model,
    parse_overrides,
)
from nnspec.cli.core.output_paths import validate_not_data_source
from nnspec.errors import NnspecError


def show_model(model: ModelPath, settings: Settings = None, data_dir: DataDir = None) -> None:
    """Print a model's layers, its effective settings and, for a small model, its weights in raw units."""
    from nnspec.compiler.network import compile
    from nnspec.model.serialization import is_model_file
    from nnspec.pipeline.train import train
    from nnspec.report.model_text import describe_model, describe_network
    from nnspec.spec.loading import load_spec

    if is_model_file(model):
        print(describe_model(open_model(model, settings, data_dir)))
        return
    spec = load_spec(model, parse_overrides(settings), data_dir)
    lacks_training_data = spec.needs_training and spec.data.train is None
    print(describe_network(compile(spec)) if lacks_training_data else describe_model(train(spec)))


def evaluate_model(
    model: ModelPath,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Labelled rows, or - for standard input.")],
    as_json: AsJson = False,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Compute a model's metrics on labelled rows, beside those of a constant baseline."""
    from nnspec.report.model_text import describe_evaluation

    evaluation = open_model(model, settings, data_dir).evaluate(data)
    print(json.dumps(evaluation.to_json()) if as_json else describe_evaluation(evaluation))


def predict_rows(
    model_path: ModelPath,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Rows, or - for standard input.")],
    output: Annotated[
        Path | None, create_output_option("FILE", "A .csv, .tsv or .parquet. By default CSV is printed.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="Copy this column of DATA too. May be repeated.")
    ] = None,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Write a row of predictions for each row of a table."""
    from nnspec.data.core.writers import validate_output_format
    from nnspec.model.streaming import write_predictions

    if output:
        validate_output_format(output)
        validate_not_data_source(output, [model_path, data])
    model = open_model(model_path, settings, data_dir)
    if output:
        overridden_files = _list_data_files(model_path) if settings or data_dir else []
        validate_not_data_source(output, [*model.spec.data_files, *overridden_files])
    write_predictions(model, data, keep or [], output)


def _list_data_files(path: Path) -> list[Path]:
    """Return the data files that the spec or model at `path` names before any override."""
    from nnspec.model.serialization import is_model_file, read_stored_spec
    from nnspec.spec.loading import load_spec

    try:
        return (read_stored_spec(path) if is_model_file(path) else load_spec(path)).data_files
    except NnspecError:  # The spec is valid only with the overrides.
        return []
