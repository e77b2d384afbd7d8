"""The handshake between processes. Every address here is a loopback port that the test allocates."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from jaxlib import _jax

from nnspec import NnspecError
from nnspec.training import rendezvous
from nnspec.training.rendezvous import wait_for_processes
from nnspec.training.sharding import initialize_distributed
from tests.training.specs import find_free_port, make_linear_spec


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    """Run `train` as one of two machines. JAX must not start: it would abort the test process."""
    spec = tmp_path / "line.json"
    spec.write_text(json.dumps(make_linear_spec() | {"data": {"train": {"rows": [{"x": 1, "y": 1}]}}}))
    monkeypatch.setattr(rendezvous, "JOIN_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("JAX was started"))
    return lambda address, index: cli(
        "train", spec, "--coordinator", address, "--machines", 2, "--machine", index
    )


def test_address_in_use_exits_2(train):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        result = train(f"127.0.0.1:{port}", 0)
    assert (result.status, f"cannot listen on port {port} of 127.0.0.1" in result.err) == (2, True)


@pytest.mark.parametrize(("index", "expected"), [(0, "cannot listen"), (1, "could not join")])
def test_unknown_host_exits_2(index, expected, train, monkeypatch):
    def fail_to_resolve(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail_to_resolve)
    result = train("localhost:7070", index)
    assert (result.status, expected in result.err, "not known" in result.err) == (2, True, True)


@pytest.mark.parametrize(
    "address", ["localhost", "localhost:", "localhost:0", "localhost:70000", ":1", "a..b:1"]
)
def test_malformed_address_exits_2(address, train):
    result = train(address, 0)
    assert (result.status, "must be HOST:PORT" in result.err) == (2, True)


def test_coordinator_timeout_names_a_loopback_address(train):
    result = train(f"localhost:{find_free_port()}", 0)
    assert result.status == 2
    assert "machine(s) [1] did not connect" in result.err
    assert "localhost is the loopback address" in result.err


def test_worker_timeout_exits_2(train):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = train(f"127.0.0.1:{server.getsockname()[1]}", 1)
    assert (result.status, "could not join" in result.err) == (2, True)


def test_worker_with_another_process_count_is_rejected(monkeypatch):
    monkeypatch.setattr(rendezvous, "JOIN_TIMEOUT_SECONDS", 30)
    address = f"127.0.0.1:{find_free_port()}"
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(wait_for_processes, address, 3, index) for index in (2, 0)]
        with pytest.raises(NnspecError, match="rejected this machine"):
            wait_for_processes(address, 2, 1)
        addresses = [wait_for_processes(address, 3, 1), *(future.result() for future in futures)]
    assert addresses == ["127.0.0.1"] * 3


def test_collectives_listen_on_the_address_that_reached_the_coordinator(monkeypatch):
    """By default Gloo would resolve the host name."""
    hostnames = []
    monkeypatch.setattr("nnspec.training.sharding.wait_for_processes", lambda *_: "127.0.0.7")
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    monkeypatch.setattr("jax.extend.backend.register_backend_factory", lambda *_, **__: None)
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda _, hostname: hostnames.append(hostname))
    initialize_distributed("127.0.0.1:7070", 2, 1)
    assert hostnames == ["127.0.0.7"]


def test_unreadable_data_exits_2_before_the_process_joins(cli, tmp_path, monkeypatch):
    """After joining, the process would wait at exit for machines that are waiting for it."""
    monkeypatch.setattr(
        "nnspec.training.sharding.initialize_distributed", lambda *_: pytest.fail("it joined")
    )
    spec = tmp_path / "line.json"
    spec.write_text(json.dumps(make_linear_spec() | {"data": {"train": "absent.csv"}}))
    result = cli("train", spec, "--coordinator", "127.0.0.1:7070", "--machines", 2, "--machine", 1)
    assert (result.status, "absent.csv" in result.err) == (2, True)
