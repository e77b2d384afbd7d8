"""Model files and checkpoints: safetensors arrays with a JSON header. Nothing in them runs as code.

This is the only module that knows the stored names. Files keep their spelling for good, so a renamed
field needs an entry in one of the tables below.
"""

import hashlib
import json
import logging
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from nnspec.compiler.network import Network
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.data.redaction import redact_inline_rows
from nnspec.data.serializable import SerializableModel
from nnspec.data.training_config import TrainingConfig
from nnspec.errors import Location, NnspecError
from nnspec.files import get_relative_path, validate_output_path, write_atomically
from nnspec.ir.arrays import Params
from nnspec.ir.lazy_jax import jax
from nnspec.model.record import INVALID_FINGERPRINT, TrainingRecord, remove_stale_scores
from nnspec.model.validation import find_parameter_errors, find_preprocessing_errors, find_record_errors
from nnspec.spec.loading import SPEC_SUFFIXES, load_spec, validate_source
from nnspec.spec.reference_models import list_reference_paths, pin_references
from nnspec.spec.schema.spec import Spec, SpecSource

log = logging.getLogger("nnspec")

type FilePath = str | os.PathLike[str]
type FileKind = Literal["model", "checkpoint"]

MODEL_SUFFIX = ".safetensors"
FORMAT_VERSION = 2
METADATA_KEYS = {"model": "nnspec", "checkpoint": "nnspec checkpoint"}

STORED_STATS_KEYS = {
    "center": "centre",
    "lower": "low",
    "upper": "high",
    "missing_columns": "gaps",
    "bin_means": "ramp_means",
    "class_frequencies": "shares",
    "has_missing": "has_gaps",
    "embedding_size": "embedding",
    "idf": "rarities",
}
STORED_KEYS = {
    "fitted": {"vector_columns": "columns", "column_formats": "styles", "row_count": "rows"},
    "fitted.inputs.*": STORED_STATS_KEYS,
    "fitted.outputs.*": STORED_STATS_KEYS,
    "record": {
        "config": "plan",
        "row_counts": "rows",
        "best_epoch": "kept_epoch",
        "dataset_statistics": "facts",
        "data_fingerprint": "fingerprint",
    },
    "record.plan": {"restart_count": "starts"},
}
"""For the JSON objects whose stored path matches a pattern: each field name that differs from its key."""

STATE_ARRAY_PREFIXES = {
    ".train_state.params": ".learner.params",
    ".train_state.opt_state": ".learner.moments",
    ".train_state.adagrad_accumulators": ".learner.squares",
    ".train_state.step": ".learner.step",
    ".train_state.loss": ".learner.loss",
    ".train_state.mistakes": ".learner.mistakes",
    ".train_state.gradient_max_norm": ".learner.slope",
    ".train_state.multipliers": ".learner.multipliers",
    ".early_stopping.best_params": ".standing.kept",
    ".early_stopping.best_epoch": ".standing.kept_epoch",
    ".early_stopping.best_validation_loss": ".standing.best_loss",
    ".early_stopping.epoch": ".standing.epoch",
    ".early_stopping.min_training_loss": ".standing.lowest_loss",
    ".early_stopping.epochs_without_improvement": ".standing.stalled",
    ".early_stopping.is_done": ".standing.done",
    ".early_stopping.overconfidence": ".standing.overconfidence",
}
"""For each field of the training loop's state, the prefix of its arrays' names in a checkpoint."""

METRIC_ARRAY_NAMES = {
    "is_epoch_end": "counts",
    "loss": "loss",
    "validation_loss": "validation_loss",
    "mistakes": "mistakes",
    "is_done": "done",
}
"""For each field of the epoch metrics, the name of its array in a checkpoint."""

WEIGHT_KEYS = ("inputs", "hidden", "outputs", "training")
"""The top-level spec keys that affect the weights."""

OVERRIDABLE_KEYS = (
    "name",
    "description",
    "claims",
    "claims.*",
    "data.*",
    "inputs.*.range",
    "inputs.*.integer",
    "outputs.*.cutoff",
)
"""Patterns of the dotted spec keys that may change after training."""


class RunIdentity(NamedTuple):
    """Everything that determines a run's weights. A checkpoint resumes only a run of the same identity."""

    spec: Spec
    train_fingerprint: str
    validation_fingerprint: str
    config: TrainingConfig
    chunk_layout: list[int]
    """Batches per chunk, epochs per chunk and steps per epoch."""


class _ModelHeader(SerializableModel):
    version: int
    spec: dict[str, Any]
    """As declared, so that retraining inherits no fitted value. Inline rows are redacted."""
    data_folder: str
    """The base directory of the spec's data paths, relative to the model file."""
    fitted: PreprocessingState
    record: TrainingRecord | None
    checksum: str | None = None
    """Absent in format 1."""


def is_model_file(path: Path) -> bool:
    if path.suffix.lower() in (MODEL_SUFFIX, *SPEC_SUFFIXES) or not path.is_file():
        return path.suffix.lower() == MODEL_SUFFIX
    with path.open("rb") as file:
        return file.read(9)[6:] == b"\0\0{"  # safetensors starts with an 8-byte header length, then JSON.


def write_model(
    path: FilePath,
    spec: Spec,
    preprocessing: PreprocessingState,
    params: Params,
    record: TrainingRecord | None,
) -> None:
    validate_output_path(Path(path), spec.data_files, "a model must not overwrite its data")
    validate_output_path(
        Path(path),
        list_reference_paths(spec),
        "a model must not overwrite one that its claims compare it with",
    )
    if error := next(find_parameter_errors(params), None):
        raise NnspecError(f"this model cannot be saved: {error}", "Retrain the model.", Location(str(path)))
    header = _ModelHeader(
        version=FORMAT_VERSION,
        spec=pin_references(spec, redact_inline_rows(spec), Path(path)),
        data_folder=get_relative_path(spec.source.base_directory, Path(path).resolve().parent),
        fitted=preprocessing,
        record=record,
    )
    stored = _translate_keys(json.loads(header.model_dump_json()), to_stored=True)
    _write_arrays(path, "model", params, stored | {"checksum": _compute_checksum(stored)})


def read_model(
    path: FilePath, overrides: Mapping[str, Any], data_dir: FilePath | None
) -> tuple[Network, Params, TrainingRecord | None]:
    """Read and validate a model file, and apply `overrides` and `data_dir` to its spec."""
    params, stored = read_arrays(path, "model")
    header, stored_spec = _parse_model_header(path, stored)
    record = header.record
    errors = chain(
        find_preprocessing_errors(stored_spec, header.fitted),
        find_parameter_errors(params),
        find_record_errors(stored_spec, record) if record else (),
    )
    if error := next(errors, None):
        raise _make_corruption_error(path, "model", error)
    if record is not None:
        fingerprint = None if header.version == 1 else record.weights_fingerprint
        if header.version > 1 and header.checksum != _compute_checksum(stored):
            log.warning("%s: the header was modified after saving, so the training record is not used", path)
            fingerprint = INVALID_FINGERPRINT
        record = record.model_copy(update={"weights_fingerprint": fingerprint})
    spec = override_model_spec(stored_spec, overrides, data_dir)
    network = Network(spec, header.fitted)
    expected = {name: list(parameter.initial_value.shape) for name, parameter in network.parameters.items()}
    for name in expected | params:
        shape = list(params[name].shape) if name in params else None
        if shape != expected.get(name):
            error = (
                f"parameter {name!r} has shape {shape}, expected {expected.get(name)} from the stored spec"
            )
            raise _make_corruption_error(path, "model", error)
    return network, params, remove_stale_scores(record, stored_spec, spec)


def read_stored_spec(path: FilePath) -> Spec:
    """Return the spec in a model file, with no overrides."""
    return _parse_model_header(path, read_arrays(path, "model")[1])[1]


def override_model_spec(spec: Spec, overrides: Mapping[str, Any], data_dir: FilePath | None) -> Spec:
    """Apply `overrides` and `data_dir` to a trained model's spec. Only `OVERRIDABLE_KEYS` may change."""
    for key in overrides:
        if not any(fnmatchcase(key, pattern) for pattern in OVERRIDABLE_KEYS):
            message = f"{key} cannot change in a model that is already trained"
            raise NnspecError(message, "Set it on the spec, and train again.", Location(spec.source.file))
    return load_spec(spec, overrides, data_dir)


def write_checkpoint(
    path: Path,
    identity: RunIdentity,
    state: Any,
    metrics: Mapping[str, Any],
    chunk_count: int,
    is_format_1: bool,
) -> None:
    """Write a checkpoint.

    Args:
        path: The checkpoint file.
        identity: The run that it belongs to.
        state: The training loop's state, a pytree with the fields in `STATE_ARRAY_PREFIXES`.
        metrics: The metrics of each finished epoch, by field name. Empty during the first epoch.
        chunk_count: The number of chunks trained so far.
        is_format_1: Whether the run parses its data as format 1 did. The layout of the file is the same.
    """
    config = _translate_keys(identity.config.model_dump(mode="json"), to_stored=True, path="record.plan")
    run = {
        **{f"the spec's {key}": identity.spec.model_dump_json(include={key}) for key in WEIGHT_KEYS},
        "the enforced claims": _dump_enforced_claims(identity.spec),
        "the training rows": identity.train_fingerprint,
        "the validation rows": identity.validation_fingerprint,
        "nnspec's defaults": [to_json(config).decode(), *identity.chunk_layout],
    }
    header = {"version": 1 if is_format_1 else FORMAT_VERSION, "chunks": chunk_count, "run": run}
    arrays = _flatten_state(state) | {METRIC_ARRAY_NAMES[field]: array for field, array in metrics.items()}
    model_path = path.with_suffix("")  # MODEL.checkpoint holds the same weights as MODEL.
    is_private = model_path.is_file() and not model_path.stat().st_mode & stat.S_IROTH
    _write_arrays(path, "checkpoint", arrays, header, is_private)


def read_checkpoint(path: Path, identity: RunIdentity, initial_state: Any) -> tuple[Any, dict[str, Any], int]:
    """Return the stored state, metrics and chunk count, if they match `identity` and `initial_state`."""
    arrays, header = read_arrays(path, "checkpoint")
    shapes = {name: np.shape(leaf) for name, leaf in _flatten_state(initial_state).items()}
    with _convert_read_errors(path, "checkpoint"):
        pairs = _pair_identities(identity, header["run"])
        changes = [subject for subject, value, stored in pairs if not _matches_stored(value, stored)]
        if any(name not in arrays or arrays[name].shape != shape for name, shape in shapes.items()):
            changes.append("the optimizer")
        if changes:
            message = f"since this checkpoint was saved, there is a change in {changes[0]}"
            raise NnspecError(message, "Undo the change, or train without resuming.", Location(str(path)))
        state = jax.tree.unflatten(jax.tree.structure(initial_state), [arrays[name] for name in shapes])
        metrics = {field: arrays[name] for field, name in METRIC_ARRAY_NAMES.items() if "counts" in arrays}
        return state, metrics, header["chunks"]


def is_format_1_checkpoint(path: Path) -> bool:
    return path.exists() and read_arrays(path, "checkpoint")[1]["version"] == 1


def read_arrays(path: FilePath, kind: FileKind) -> tuple[dict[str, Any], Any]:
    """Return a file's arrays and its JSON header, both under their stored names."""
    location = Location(str(path))
    if not Path(path).is_file():
        raise NnspecError("there is no such file", "Check the path.", location)
    with _convert_read_errors(path, kind), safe_open(path, "numpy") as file:
        if METADATA_KEYS[kind] not in (metadata := file.metadata() or {}):
            raise NnspecError(f"this safetensors file is not an nnspec {kind}", "Check the path.", location)
        header = json.loads(metadata[METADATA_KEYS[kind]])
        if header["version"] > FORMAT_VERSION:
            message = f"this {kind} has format {header['version']}, and this release reads {FORMAT_VERSION}"
            raise NnspecError(message, "Upgrade nnspec.", location)
        return {name: file.get_tensor(name) for name in file.offset_keys()}, header


def _write_arrays(
    path: FilePath, kind: FileKind, arrays: Mapping[str, Any], header: Any, is_private: bool = False
) -> None:
    # safetensors ignores strides, so it would store a transposed array in the wrong order.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with write_atomically(path) as temporary_path:
        if is_private:
            with suppress(OSError):  # Some file systems have no modes.
                temporary_path.chmod(0o600)
        temporary_path.write_bytes(save(contiguous, {METADATA_KEYS[kind]: to_json(header).decode()}))


def _translate_keys(value: Any, to_stored: bool, path: str = "") -> Any:
    """Rename the keys in the JSON `value` at the stored `path` to, or from, their `STORED_KEYS` spelling."""
    if not isinstance(value, dict) or path == "spec":
        return value
    renames = next((keys for pattern, keys in STORED_KEYS.items() if fnmatchcase(path, pattern)), {})
    if not to_stored:
        renames = {stored_key: field for field, stored_key in renames.items()}
    translated = {}
    for key, child in value.items():
        new_key = renames.get(key, key)
        child_path = f"{path}.{new_key if to_stored else key}".removeprefix(".")
        translated[new_key] = _translate_keys(child, to_stored, child_path)
    return translated


def _parse_model_header(path: FilePath, stored: Any) -> tuple[_ModelHeader, Spec]:
    try:
        with _convert_read_errors(path, "model"):
            header = _ModelHeader.model_validate(_translate_keys(stored, to_stored=False))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise _make_corruption_error(path, "model", f"header field {field} is missing or invalid") from None
    base_directory = Path(os.path.normpath(Path(path).resolve().parent / header.data_folder))
    return header, validate_source(SpecSource(header.spec, str(path), base_directory))


def _compute_checksum(stored: Mapping[str, Any]) -> str:
    """Return the SHA-256 of the stored JSON, which does not depend on the classes that parse it."""
    return hashlib.sha256(
        json.dumps([stored["spec"], stored["fitted"], stored["record"]]).encode()
    ).hexdigest()


def _flatten_state(state: Any) -> dict[str, Any]:
    """Return the leaves of the training loop's `state` by their stored names, in pytree order."""
    return {
        STATE_ARRAY_PREFIXES[jax.tree_util.keystr(path[:2])] + jax.tree_util.keystr(path[2:]): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _pair_identities(identity: RunIdentity, run: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield a description, the current value and the stored value of each component of a run's identity."""
    for key in WEIGHT_KEYS:
        yield f"the spec's {key}", getattr(identity.spec, key), json.loads(run[f"the spec's {key}"])[key]
    yield "the enforced claims", _dump_enforced_claims(identity.spec), run.get("the enforced claims", [])
    yield "the training rows", identity.train_fingerprint, run["the training rows"]
    yield "the validation rows", identity.validation_fingerprint, run["the validation rows"]
    config_json, *chunk_layout = run["nnspec's defaults"]
    config = _translate_keys(json.loads(config_json), to_stored=False, path="record.plan")
    yield "nnspec's defaults", [identity.config, *identity.chunk_layout], [config, *chunk_layout]


def _dump_enforced_claims(spec: Spec) -> list[str]:
    """Return the JSON of the claims that change the network or its loss. Their names change neither."""
    return [claim.model_dump_json(exclude_defaults=True) for claim in spec.enforced_claims.values()]


def _matches_stored(value: Any, stored: Any) -> bool:
    """Compare `value` with stored JSON through the current schema: an absent field has its default.

    Validating the JSON would not do, since it spells out defaults, and some keys exclude each other.
    """
    match value, stored:
        case BaseModel(), dict():
            fields = type(value).model_fields
            defaults = {name: field.get_default(call_default_factory=True) for name, field in fields.items()}
            return _matches_stored({name: getattr(value, name) for name in fields}, defaults | stored)
        case dict(), dict():
            return _matches_stored(list(value.items()), [list(item) for item in stored.items()])
        case list() | tuple(), list():
            return len(value) == len(stored) and all(map(_matches_stored, value, stored, strict=True))
    return bool(value == stored)


@contextmanager
def _convert_read_errors(path: FilePath, kind: FileKind) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        cause = f"the file is truncated, damaged or in another format ({error})"
        raise _make_corruption_error(path, kind, cause) from None


def _make_corruption_error(path: FilePath, kind: FileKind, cause: str) -> NnspecError:
    hint = f"The {kind} file is corrupt. Restore it from a copy, or retrain the model."
    return NnspecError(cause, hint, Location(str(path)))
