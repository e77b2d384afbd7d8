"""The commands that train: `train` and `tune`."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnspec.cli.core.options import (
    EXIT_CLAIM_FAILED,
    AsJson,
    DataDir,
    Settings,
    create_output_option,
    log,
    parse_overrides,
)
from nnspec.cli.core.output_paths import validate_file_signature, validate_suffix, validate_suffix_not_in
from nnspec.errors import Location, NnspecError, escape_controls
from nnspec.files import remove_file, validate_output_path

if TYPE_CHECKING:
    from nnspec.claims.core.results import Result
    from nnspec.model.model import Model

SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON spec.")]


def train_model(
    spec_path: SpecPath,
    output: Annotated[
        Path | None, create_output_option("MODEL", "By default, SPEC's name with .safetensors.")
    ] = None,
    init: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Fine-tune this model, and keep its preprocessing.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume from MODEL.checkpoint.")] = False,
    checkpoint_every: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="The interval between checkpoints.")
    ] = 30,
    settings: Settings = None,
    data_dir: DataDir = None,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="To train on several machines: the address of machine 0."),
    ] = None,
    machines: Annotated[int, typer.Option(min=1, help="The number of machines.")] = 1,
    machine: Annotated[int, typer.Option(min=0, help="The index of this machine, from 0.")] = 0,
) -> None:
    """Train a spec, prove its enforced claims and save the model."""
    from nnspec.cli.core.prefetch import prefetch_training_data
    from nnspec.data.splits import DataSources
    from nnspec.spec.loading import SAFETENSORS_SIGNATURE, SPEC_SUFFIXES, load_spec
    from nnspec.spec.reference_models import list_reference_paths

    spec = load_spec(spec_path, parse_overrides(settings), data_dir)
    output = output or spec_path.with_suffix(".safetensors")
    if output.is_dir():
        raise NnspecError("--output must not be a directory", "Name a file.", Location(str(output)))
    validate_suffix_not_in(output, SPEC_SUFFIXES, "--output must not overwrite a spec")
    validate_output_path(
        output, (spec_path, *spec.data_files), "--output must not overwrite the spec or its data"
    )
    validate_output_path(
        output, list_reference_paths(spec), "--output must not overwrite a model that a claim compares with"
    )
    if output.resolve().suffix.lower() != ".safetensors":
        validate_file_signature(
            output, SAFETENSORS_SIGNATURE, "--output must not overwrite a file that is not a model"
        )
    if (coordinator is None) != (machines == 1) or machine >= machines:
        raise NnspecError(
            f"--machines {machines}, --machine {machine} and --coordinator {coordinator} conflict",
            "Several machines need --coordinator, --machines N, and each a --machine from 0 to N - 1.",
        )
    sources = DataSources(spec)
    with nullcontext() if init else prefetch_training_data(sources, resume and coordinator is None):
        from nnspec.pipeline.errors import EnforcementError
        from nnspec.pipeline.train import is_training_finished, prepare_training, train_and_enforce
        from nnspec.training.options import TrainingOptions
        from nnspec.training.sharding import initialize_distributed
    sources, options = prepare_training(spec, None, init) if init else (sources, TrainingOptions())
    options = replace(options, owns_process=True)
    # Data errors must be raised before this: a process that has joined cannot exit until the others do.
    if coordinator is not None:
        initialize_distributed(coordinator, machines, machine)
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    if resume and is_training_finished(sources, options, output, checkpoint):
        print(f"kept {escape_controls(output)}: its training has finished, so there is nothing to resume")
        return
    try:
        model, results = train_and_enforce(sources, checkpoint, checkpoint_every, resume, options)
    except EnforcementError as error:
        if machine == 0:
            unproved_path = _find_unproved_path(output)
            _save_model(error.model, error.results, unproved_path, checkpoint)
            print(error, file=sys.stderr)
            log.error("%s was not written, because an enforced claim is not proved", output)
        raise typer.Exit(EXIT_CLAIM_FAILED) from None
    if machine == 0:
        _save_model(model, results, output, checkpoint)


def _find_unproved_path(output: Path) -> Path:
    """Return a path beside `output` at which no file exists, so that no model is overwritten."""
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    paths = (output.with_name(f"{output.stem}.unproved{suffix}.safetensors") for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))


def _save_model(model: Model, results: Sequence[Result], path: Path, checkpoint: Path) -> None:
    """Save `model`, and print its training and the verdicts on its enforced claims."""
    from nnspec.report.model_text import describe_training

    model.save(path)
    remove_file(checkpoint)
    print(describe_training(model))
    for result in results:
        print(escape_controls(f"{result.verdict}: {result.name} ({result.description})"))
    for name, claim in model.spec.enforced_claims.items():
        if claim.kind == "robust":
            print(escape_controls(f"trained for: {name} (`nnspec check` gives its verdict)"))
    print(f"saved {escape_controls(path)}")


def tune_settings(
    spec_path: SpecPath,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to try for a key, such as 'hidden=[32],[64,64]'."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Seeds for each setting.")] = 1,
    folds: Annotated[int, typer.Option(min=1, help="Cross-validation folds. 1 holds out a fifth once.")] = 5,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The metric to rank by. By default log_loss, or rmse.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="OUTPUT", help="The output to rank by. By default the first.")
    ] = None,
    output: Annotated[Path | None, create_output_option("SPEC", "Write the best spec.")] = None,
    as_json: AsJson = False,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Rank a grid of settings over seeds and folds, training many runs at once. Test rows are not used."""
    from nnspec.report.ranking import describe_ranking, ranking_to_json
    from nnspec.spec.loading import SPEC_SUFFIXES, load_spec
    from nnspec.spec.writing import write_spec
    from nnspec.training.tuning import tune

    spec = load_spec(spec_path, parse_overrides(settings), data_dir)
    if output:
        validate_suffix(output, SPEC_SUFFIXES)
        validate_output_path(output, spec.data_files, "--output must not overwrite the spec's data")
    # `KEY=A,B` becomes `KEY=[A,B]`, which YAML reads as a list.
    list_settings = [entry.replace("=", "=[", 1) + "]" if "=" in entry else entry for entry in grid or ()]
    grid_values = parse_overrides(list_settings, "--grid")
    trials = tune(spec, grid_values, seeds=seeds, folds=folds, metric=metric, output=target)
    print(json.dumps(ranking_to_json(trials)) if as_json else describe_ranking(trials))
    if output:
        write_spec(trials[0].spec, output)
        log.info("wrote the best spec to %s", output)
