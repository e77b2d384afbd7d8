"""The `nnspec` program: its command table, error reporting and exit status."""

import atexit
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated

import typer

from nnspec.cli.commands import claims, init, interop, models, specs, trace, training
from nnspec.cli.core.options import EXIT_BAD_INPUT, log
from nnspec.errors import Location, NnspecError
from nnspec.process import configure_process

COMMANDS: dict[str, Callable[..., None]] = {
    "bound": claims.bound_expression,
    "check": claims.check_claims,
    "evaluate": models.evaluate_model,
    "examples": specs.copy_examples,
    "export": interop.export_model,
    "import": interop.import_model,
    "init": init.infer_spec,
    "predict": models.predict_rows,
    "report": claims.write_report,
    "schema": specs.print_schema,
    "show": models.show_model,
    "trace": trace.trace_training,
    "train": training.train_model,
    "tune": training.tune_settings,
    "validate": specs.validate_specs,
    "verify": interop.verify_network,
}


def build_app(command_names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_declare_global_options)
    for name in command_names:
        # Without `short_help`, the list of commands truncates each summary to one line.
        app.command(name, short_help=COMMANDS[name].__doc__)(COMMANDS[name])
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"nnspec {version('nnspec')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile, train and check neural networks from one JSON or YAML spec."""


def run_command(arguments: list[str] | None = None) -> int:
    """Run one command and return its exit status: 0 for success, 1 for a failed claim, 2 for bad input."""
    first_arguments = sys.argv[1:2] if arguments is None else arguments[:1]
    # Typer inspects every command that it is given, so it gets only the one that runs.
    app = build_app(COMMANDS.keys() & first_arguments or COMMANDS)
    log_handler = logging.StreamHandler()
    log.addHandler(log_handler)
    log.setLevel(logging.INFO)
    try:
        try:
            app(arguments, prog_name="nnspec")
        finally:
            print(end="", flush=True)  # A full disk must raise here, not during interpreter shutdown.
    except (NnspecError, OSError) as error:
        _print_error(error)
        return EXIT_BAD_INPUT
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    finally:
        log.removeHandler(log_handler)
        log.setLevel(logging.NOTSET)
    return 0


def _print_error(error: NnspecError | OSError) -> None:
    if isinstance(error, OSError):
        location = Location(str(error.filename)) if error.filename else None
        error = NnspecError(f"I/O error: {error.strerror or error}", location=location)
    with suppress(OSError):  # Standard error may be on the same full disk.
        print(error, file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, redirected output has a legacy encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_status = None

    @atexit.register  # It runs after the exit handlers of the libraries that a command imports.
    def skip_interpreter_teardown() -> None:
        if exit_status is not None:
            os._exit(exit_status)

    with configure_process():
        exit_status = run_command()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Discard the buffer: a failed flush during shutdown sets the exit status to 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(exit_status)
