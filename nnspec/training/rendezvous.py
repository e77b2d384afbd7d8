"""A handshake on the coordinator's address, before JAX's distributed runtime starts there.

That runtime aborts the process when it cannot bind or connect. The handshake raises `NnspecError` instead.
"""

import ipaddress
import logging
import socket
import time
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from nnspec.errors import NnspecError

log = logging.getLogger("nnspec")

JOIN_TIMEOUT_SECONDS = 300.0
ATTEMPT_TIMEOUT_SECONDS = 5.0
RETRY_INTERVAL_SECONDS = 0.2
MAX_MESSAGE_BYTES = 100
READY = b"nnspec ready\n"
REJECTED = b"nnspec rejected\n"


def wait_for_processes(coordinator: str, process_count: int, process_index: int) -> str:
    """Return this process's IP address on the coordinator's network, once every process has connected."""
    host, port = _parse_address(coordinator)
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    log.info("waiting up to %g s for %d machines at %s", JOIN_TIMEOUT_SECONDS, process_count, coordinator)
    if process_index == 0:
        return _accept_workers(host, port, process_count, deadline)
    return _connect_to_coordinator(host, port, _format_greeting(process_index, process_count), deadline)


def _parse_address(coordinator: str) -> tuple[str, int]:
    with suppress(ValueError):
        url = urlsplit(f"//{coordinator}")
        if url.hostname and url.port and coordinator.endswith(f":{url.port}"):
            return url.hostname.encode("idna").decode(), url.port
    message = f"--coordinator must be HOST:PORT with a port from 1 to 65535, got {coordinator!r}"
    raise NnspecError(message, "Write it as 10.0.0.1:7070, or as [fd00::1]:7070.")


def _accept_workers(host: str, port: int, process_count: int, deadline: float) -> str:
    missing = {_format_greeting(index, process_count): index for index in range(1, process_count)}
    workers: list[socket.socket] = []
    with ExitStack() as connections:
        with _listen(host, port) as server:
            bound_address = server.getsockname()[0]
            while missing and (remaining := deadline - time.monotonic()) > 0:
                server.settimeout(remaining)
                with suppress(OSError):  # The deadline has passed, or a client has disconnected.
                    connection = connections.enter_context(server.accept()[0])
                    if missing.pop(_read_message(connection, ATTEMPT_TIMEOUT_SECONDS), None):
                        workers.append(connection)
                    else:
                        connection.sendall(REJECTED)
        if missing:
            raise _make_timeout_error(list(missing.values()), host, port, bound_address)
        # The port is free by now, so a worker's next connection reaches JAX.
        try:
            for connection in workers:
                connection.sendall(READY)
        except OSError as error:
            raise NnspecError(f"a machine disconnected: {error}", "Start all machines again.") from None
        return str(workers[0].getsockname()[0])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        message = f"--coordinator: cannot listen on port {port} of {host}: {error.strerror}"
        raise NnspecError(message, "Use an address of machine 0, and a free port.") from None


def _make_timeout_error(missing: list[int], host: str, port: int, bound_address: str) -> NnspecError:
    message = f"machine(s) {missing} did not connect to port {port} of {host} in {JOIN_TIMEOUT_SECONDS:g} s"
    hint = "Start each with the same --coordinator and --machines, and its own --machine."
    if ipaddress.ip_address(bound_address).is_loopback:
        hint += f" {host} is the loopback address {bound_address} here, which no other host can reach."
    return NnspecError(message, hint)


def _connect_to_coordinator(host: str, port: int, greeting: bytes, deadline: float) -> str:
    """Retry until `deadline`, since process 0 may start later."""
    while True:
        try:
            with socket.create_connection((host, port), ATTEMPT_TIMEOUT_SECONDS) as connection:
                connection.sendall(greeting)
                reply = _read_message(connection, max(deadline - time.monotonic(), RETRY_INTERVAL_SECONDS))
                local_address = str(connection.getsockname()[0])
        except OSError as error:
            if time.monotonic() < deadline:
                time.sleep(RETRY_INTERVAL_SECONDS)
                continue
            message = f"could not join port {port} of {host} in {JOIN_TIMEOUT_SECONDS:g} s: {error}"
            hint = "Start every machine, with an address of machine 0 that all can reach as --coordinator."
            raise NnspecError(message, hint) from None
        if reply == READY:
            return local_address
        cause = "rejected this machine" if reply == REJECTED else "did not start the training"
        hint = "Start each machine with the same --coordinator and --machines, and its own --machine."
        raise NnspecError(f"the program on port {port} of {host} {cause}", hint)


def _format_greeting(process_index: int, process_count: int) -> bytes:
    return f"nnspec machine {process_index} of {process_count}\n".encode()


def _read_message(connection: socket.socket, timeout: float) -> bytes:
    connection.settimeout(timeout)
    with connection.makefile("rb") as stream:
        return stream.readline(MAX_MESSAGE_BYTES)
