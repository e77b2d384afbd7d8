"""The commands for ONNX and VNN-LIB files: `export`, `import` and `verify`."""

import csv
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import typer

from nnspec.cli.core.options import (
    DataDir,
    ModelPath,
    Settings,
    create_output_option,
    log,
    open_model,
    parse_overrides,
)
from nnspec.cli.core.output_paths import validate_suffix
from nnspec.errors import NnspecError, Problem, escape_controls, require_extra
from nnspec.files import validate_output_path

DEFAULT_TIMEOUT = 300.0


def export_model(
    model: ModelPath,
    output: Annotated[Path, create_output_option("F.onnx", "The file to write.")],
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Skip the claims, and state them as unchecked.")
    ] = False,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Write a model as ONNX, with its preprocessing, so that it takes raw columns, and its verdicts."""
    require_extra("onnx", "onnx")
    validate_suffix(output, [".onnx"])
    from nnspec.interop.onnx.exporter import export_onnx, format_signature

    onnx_model = export_onnx(open_model(model, settings, data_dir), output, check=not no_check)
    print("\n".join(map(escape_controls, format_signature(onnx_model))))
    log.info("wrote %s", output)


def import_model(
    onnx_path: Annotated[Path, typer.Argument(metavar="F.onnx")],
    output: Annotated[
        Path, create_output_option("MODEL", "A .safetensors model, or a .yaml spec that holds the weights.")
    ],
    spec: Annotated[
        Path | None,
        typer.Option(
            metavar="SPEC", help="A spec with no hidden layers: the inputs and outputs by name, and claims."
        ),
    ] = None,
    settings: Settings = None,
    data_dir: DataDir = None,
) -> None:
    """Read an ONNX network as a model, so that claims about it can be checked."""
    require_extra("onnx", "onnx", "onnxruntime")
    from nnspec.interop.onnx.importer import import_onnx
    from nnspec.model.serialization import MODEL_SUFFIX
    from nnspec.spec.loading import SPEC_SUFFIXES
    from nnspec.spec.writing import write_spec

    validate_suffix(output, (MODEL_SUFFIX, *SPEC_SUFFIXES))
    writes_spec = output.suffix.lower() in SPEC_SUFFIXES
    model = import_onnx(onnx_path, spec, parse_overrides(settings), data_dir, written=writes_spec)
    if writes_spec:
        validate_output_path(output, model.spec.data_files, "--output must not overwrite the spec's data")
        write_spec(model.spec, output)
        hint = "Give its inputs a `range`, and add `claims`."
    else:
        model.save(output)
        hint = "To name its inputs and state claims, import it with --spec."
    signature = f"{', '.join(model.spec.inputs)} to {', '.join(model.spec.outputs)}"
    log.info("wrote %s: %s, with %s parameters", output, signature, f"{model.network.parameter_count:,}")
    if not model.spec.claims:
        log.info("It has no claims yet. %s", hint)


def verify_network(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[NET.onnx] PROP.vnnlib", help="With --network, only the property."),
    ] = None,
    networks: Annotated[
        list[str] | None,
        typer.Option(
            "--network", metavar="NAME=PATH", help="The ONNX file of a network that VNN-LIB 2.0 declares."
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help=f"For each instance. By default the CSV's value, or {DEFAULT_TIMEOUT:g}."
        ),
    ] = None,
    instances: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Verify each line of onnx,vnnlib,timeout instead.")
    ] = None,
    device: Annotated[
        Literal["cpu", "gpu"], typer.Option(help="A GPU also splits inputs, beside the CPU's methods.")
    ] = "cpu",
) -> None:
    """Decide a VNN-LIB property of ONNX networks: sat, unsat, unknown or timeout."""
    require_extra("onnx", "onnx", "onnxruntime")
    if timeout is not None and not timeout > 0:
        raise NnspecError(f"--timeout must be more than 0, got {timeout:g}", "Give it in seconds.")
    match paths or [], networks, instances:
        case [onnx_path, property_path], None, None:
            _verify_instance(onnx_path, property_path, timeout or DEFAULT_TIMEOUT, device)
        case [property_path], [*assignments], None:
            _verify_instance(
                _parse_network_options(assignments), property_path, timeout or DEFAULT_TIMEOUT, device
            )
        case [], None, Path() as list_path:
            _verify_instance_list(list_path, timeout, device)
        case _:
            message = (
                "expected NET.onnx and PROP.vnnlib, PROP.vnnlib and --network NAME=PATH, or --instances CSV"
            )
            raise NnspecError(message, "Give exactly one of these.")


def _parse_network_options(assignments: list[str]) -> dict[str, Path]:
    paths = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not name or not path:
            raise NnspecError(f"--network expects NAME=PATH, got {assignment!r}", "Write, say, f=net.onnx.")
        if name in paths:
            raise NnspecError(f"--network gives {name!r} twice", "Give each network one file.")
        paths[name] = Path(path).expanduser()
    return paths


def _verify_instance(
    onnx_paths: Path | dict[str, Path], property_path: Path, timeout: float, platform: str
) -> None:
    from nnspec.interop.vnnlib.worker import Worker

    with closing(Worker(platform)) as worker:
        verdict = worker.verify_property(onnx_paths, property_path, timeout)
    uses_standard_form = isinstance(onnx_paths, dict)
    print("timed-out" if verdict.result == "timeout" and uses_standard_form else verdict.result)
    if verdict.reason:
        log.info("Only samples were tried: %s", verdict.reason)
    if verdict.witness:
        print(verdict.format_witness())


def _verify_instance_list(path: Path, timeout: float | None, platform: str) -> None:
    """Print a CSV line for each instance as it finishes, and raise all their errors at the end."""
    from nnspec.interop.vnnlib.instances import read_instances, verify_instances

    problems: list[Problem] = []
    writer = csv.writer(sys.stdout, lineterminator="\n")
    instances = read_instances(path, timeout, DEFAULT_TIMEOUT)
    with closing(verify_instances(instances, path.parent, platform)) as results:
        for instance, result, seconds, error in results:
            writer.writerow(
                [*map(escape_controls, (instance.onnx, instance.vnnlib)), result, f"{seconds:.3f}"]
            )
            sys.stdout.flush()
            problems += error.problems if error else ()
    if problems:
        raise NnspecError.from_problems(dict.fromkeys(problems))
