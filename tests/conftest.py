import os
import pkgutil
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import nnspec
from nnspec.cli.main import run_command

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
os.environ["NNSPEC_CACHE"] = "off"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers can then share a GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # An idle BLAS thread spins on another worker's core.

# Hypothesis draws on the constants of whichever modules are loaded, so its examples repeat only if all are.
for module in pkgutil.walk_packages(nnspec.__path__, "nnspec."):
    if not module.name.endswith("__main__"):
        import_module(module.name)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public data sets, which are not part of the project."""
    if "NNSPEC_DATA" not in os.environ:
        pytest.skip("set NNSPEC_DATA to the directory of public data sets")
    return Path(os.environ["NNSPEC_DATA"])


@pytest.fixture
def cli(capsys):
    """Run a command in this process: `cli("validate", path)` has `.status`, `.out` and `.err`."""

    def invoke_command(*arguments):
        status = run_command([str(argument) for argument in arguments])
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return invoke_command
