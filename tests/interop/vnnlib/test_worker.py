"""The worker process stops at the timeout, and survives whatever one instance does."""

import os
from contextlib import closing

import pytest

from nnspec.errors import NnspecError
from nnspec.interop.vnnlib.worker import Worker
from tests.interop.helpers import write_graph, write_property


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_worker_continues_after_blocked_read_exception_and_crash(tmp_path):
    network = write_graph(tmp_path / "net.onnx", "y = Relu(x)", "float[1, 1] x")
    property_path = write_property(tmp_path / "p.vnnlib", 1, 1, "(>= Y_0 2)", box=[(0, 1)])
    os.mkfifo(pipe_path := tmp_path / "pipe.vnnlib")
    with closing(Worker()) as worker:
        worker.wait_until_ready()
        with pytest.raises(NnspecError, match="the verifier failed: AttributeError"):
            worker.verify_property(network, None, 100)
        assert worker.verify_property(network, pipe_path, 0.2).result == "timeout"
        assert worker.verify_property(network, property_path, 100).result == "unsat"
        worker.kill()
        with pytest.raises(NnspecError, match="its process ended with status -9"):
            worker.verify_property(network, property_path, 100)
