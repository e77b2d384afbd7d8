"""Collects each claim as a pytest item, in projects that opt in. Heavy imports wait until an item runs."""

import json
import os
import re
from collections.abc import Generator, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from nnspec.errors import NnspecError, escape_controls, escape_lines
from nnspec.process import CORRUPT_ENTRY_WARNING, configure_process

if TYPE_CHECKING:
    from nnspec.pipeline.context import CheckContext
    from nnspec.spec.schema.spec import Spec

REQUESTED_PATHS, SKIPPED_PATHS = pytest.StashKey[list[Path]](), pytest.StashKey[list[Path]]()
SPEC_SUFFIXES, MODEL_SUFFIX = (".yaml", ".yml", ".json"), ".safetensors"
MAX_SCANNED_BYTES = 2**24


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nnspec")
    group.addoption(
        "--nnspec", action="store_true", help="Collect the claims of every spec that pytest finds."
    )
    group.addoption("--nnspec-seed", type=int, default=0, help="As `nnspec check --seed`.")
    group.addoption("--nnspec-effort", type=float, default=1.0, help="As `nnspec check --effort`.")
    group.addoption("--nnspec-data-dir", help="As `nnspec check --data-dir`.")
    parser.addini(
        "nnspec_specs", "Specs, models or directories of them, whose claims are tests.", type="paths"
    )


def pytest_configure(config: pytest.Config) -> None:
    """Request claims from `nnspec_specs`, and from the arguments that are files or hold no Python."""
    has_arguments = config.args_source == pytest.Config.ArgsSource.ARGS
    arguments = config.args if has_arguments else []
    paths = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in arguments]
    configured_paths = [path.resolve() for path in config.getini("nnspec_specs")]
    config.stash[REQUESTED_PATHS] = [
        *configured_paths,
        *(path for path in paths if path.is_file() or not any(path.rglob("*.py"))),
    ]
    config.stash[SKIPPED_PATHS] = []
    for path in configured_paths:
        if not path.exists():
            raise pytest.UsageError(f"nnspec_specs: {escape_controls(path)} does not exist")
    # As with `testpaths`, a run from the root directory with no arguments collects them.
    if not has_arguments and config.invocation_params.dir == config.rootpath:
        config.args += [os.path.normpath(path) for path in config.getini("nnspec_specs")]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in (*SPEC_SUFFIXES, MODEL_SUFFIX):
        return None
    config = parent.config
    # Each ancestor is resolved separately, since a symbolic link below it may point anywhere.
    ancestors = {path.resolve() for path in (file_path, *file_path.parents)} | {*file_path.resolve().parents}
    if not config.getoption("nnspec") and ancestors.isdisjoint(config.stash[REQUESTED_PATHS]):
        return None
    if file_path.suffix.lower() == MODEL_SUFFIX or _has_claims(file_path):
        return SpecFile.from_parent(parent, path=file_path)
    config.stash[SKIPPED_PATHS].append(file_path)
    return None


def pytest_report_collectionfinish(config: pytest.Config) -> list[str]:
    paths = dict.fromkeys(config.stash[SKIPPED_PATHS])
    return [f"nnspec: {escape_controls(path)} is skipped: it has no claims" for path in paths]


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """Configure the process as the commands do (the compilation cache), if every item is a claim."""
    if {type(item) for item in session.items} != {ClaimItem}:
        return (yield)
    session.add_marker(pytest.mark.filterwarnings(f"ignore:{CORRUPT_ENTRY_WARNING}"))
    with configure_process(runs_user_code=True):
        return (yield)


def _has_claims(path: Path) -> bool:
    """Scan the text for a spec's keys, so that a malformed spec is reported and unrelated files are not."""
    with path.open("rb") as file:
        text = file.read(MAX_SCANNED_BYTES).replace(b"\0", b"")  # ASCII in UTF-16 then matches too.
    keys = set(re.findall(rb"\b(claims|inputs|outputs)[\"']?\s*:", text))
    return b"claims" in keys and len(keys) > 1


def _read_claim_names(model_path: Path) -> list[str]:
    """Read the names from the model file's header, so that collection does not import JAX."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(model_path, "numpy") as file:
            metadata = file.metadata() or {}
        return list(json.loads(metadata["nnspec"])["spec"].get("claims", ())) if "nnspec" in metadata else []
    except SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError:
        return ["the model is valid"]


class SpecFile(pytest.File):
    """A spec or a saved model."""

    def collect(self) -> Iterator[pytest.Item]:
        try:
            names = _read_claim_names(self.path) if self.is_model else list(self.spec.claims)
        except NnspecError:
            # A collection error would abort the session, so the spec's error fails one item instead.
            names = ["the spec is valid"]
        if not names:
            self.config.stash[SKIPPED_PATHS].append(self.path)
        return (ClaimItem.from_parent(self, name=escape_controls(name), claim_name=name) for name in names)

    @property
    def is_model(self) -> bool:
        return self.path.suffix.lower() == MODEL_SUFFIX

    @cached_property
    def spec(self) -> Spec:
        from nnspec.spec.loading import load_spec

        return load_spec(self.path, data_dir=self.config.getoption("nnspec_data_dir"))

    @cached_property
    def context(self) -> CheckContext:
        """Shared by the file's claims, so that a spec is trained once."""
        from nnspec.claims.falsification.falsifier import SearchConfig
        from nnspec.pipeline.context import CheckContext

        search_config = SearchConfig(*map(self.config.getoption, ("nnspec_seed", "nnspec_effort")))
        if self.is_model:
            return CheckContext(self.path, search_config, data_dir=self.config.getoption("nnspec_data_dir"))
        return CheckContext(self.spec, search_config)

    def teardown(self) -> None:
        vars(self).pop("context", None)


class ClaimItem(pytest.Item):
    parent: SpecFile

    def __init__(self, *, name: str, parent: SpecFile, claim_name: str) -> None:
        super().__init__(name=name, parent=parent)
        self.claim_name = claim_name

    def runtest(self) -> None:
        from nnspec.pipeline.check import check_claim

        result = check_claim(self.parent.context, self.claim_name)
        self.user_properties += [("verdict", result.verdict), ("cases", result.cases)]
        if not result.passed:
            pytest.fail(escape_lines(str(result)), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, NnspecError | pytest.fail.Exception):
            return escape_lines(str(excinfo.value))
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        spec = vars(self.parent).get("spec")
        line, _ = spec.source.positions.get(("claims", self.claim_name), (1, 1)) if spec else (1, 1)
        return self.path, line - 1, self.name
