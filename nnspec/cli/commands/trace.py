"""The command `trace`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from nnspec.cli.core.options import AsJson, DataDir, Settings, parse_overrides


def trace_training(
    spec: Annotated[Path, typer.Argument(metavar="SPEC")],
    steps: Annotated[int, typer.Option(metavar="N", help="The maximum number of updates to show.")] = 1,
    as_json: AsJson = False,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Print each step of training: sums, activations, loss, error signals, gradients and the update."""
    from nnspec.pipeline.tracing.trace import trace
    from nnspec.report.teaching.trace_tables import describe_trace

    result = trace(spec, steps, overrides=parse_overrides(settings), data_dir=data_dir)
    print(json.dumps(result.to_json(), allow_nan=False) if as_json else describe_trace(result))
