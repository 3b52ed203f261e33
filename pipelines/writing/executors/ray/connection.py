"""Joining a cluster, and learning its nodes. Nothing here ever starts one."""

import contextlib
import importlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, ClusterError

_AUTO = "auto"
_PATIENCE_SECONDS = 5
# HTTP/2's greeting and empty settings. A gRPC server answers with its own settings, a frame of type 4.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"
_WHICH = "Give the address that `ray start --head` printed, such as 10.0.0.5:6379, or 'auto' on one of its machines."

_joining = threading.Lock()
_runs_on_our_connection = 0


class Node(NamedTuple):
    id: str
    host: str
    cpus: int
    gpus: int


def import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise ClusterError("--ray-address needs Ray. Install it with: pip install 'gtpipe[ray]'") from None


def checked_address(typed: object) -> str:
    address: str = coerce("ray_address", typed, str).strip()
    origin = "'ray_address':"
    if address.casefold() == _AUTO:
        # Ray would follow the variable too, even to "local", which starts a cluster.
        address, origin = os.environ.get("RAY_ADDRESS") or _AUTO, "'auto' follows the variable RAY_ADDRESS, and"
    if address != _AUTO and not _host_and_port(address):
        raise ArgumentError(f"{origin} {address!r:.80} is no HOST:PORT of a cluster, and gtpipe starts none. {_WHICH}")
    return address


@contextlib.contextmanager
def joined(address: str) -> Iterator[str]:
    """Gives words for the cluster. A connection that the caller made is used, and left open."""
    global _runs_on_our_connection
    ray = import_ray()
    with _joining:
        is_callers = ray.is_initialized() and not _runs_on_our_connection
        if not ray.is_initialized():
            _connect(ray, address)
        _runs_on_our_connection += not is_callers
    try:
        yield "the Ray cluster that this program had joined" if is_callers else f"the Ray cluster at '{address}'"
    finally:
        with _joining:
            _runs_on_our_connection -= not is_callers
            if not is_callers and not _runs_on_our_connection:
                ray.shutdown()


def nodes() -> list[Node]:
    """Those that can run tasks."""
    found = (
        Node(node["NodeID"], node["NodeManagerHostname"], *(int(node["Resources"].get(n, 0)) for n in ("CPU", "GPU")))
        for node in import_ray().nodes()
        if node["Alive"]
    )
    return [node for node in found if node.cpus]


def _host_and_port(address: str) -> tuple[str, int] | None:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path and not any(map(str.isspace, address)):
            return parts.hostname, parts.port
    return None


def _connect(ray: Any, address: str) -> None:
    if place := _host_and_port(address):
        _knock(address, place)
    # Ray, which brings psutil along, would look for a minute.
    processes = importlib.import_module("psutil").process_iter(["name"])
    if not any(str(process.info["name"]).startswith("raylet") for process in processes):
        raise ClusterError(
            "This machine is not part of a running Ray cluster. Run gtpipe on one that is, or add this one "
            f"with: ray start --address={'HOST:PORT' if address == _AUTO else address} --num-cpus=0"
        )
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        ray.shutdown()
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise ClusterError(f"Cannot join the Ray cluster at '{address}': {cause}.") from error


def _knock(address: str, place: tuple[str, int]) -> None:
    """Ray itself would keep trying for minutes."""
    try:
        with socket.create_connection(place, _PATIENCE_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").casefold() in ("1", "true"):
                return
            connection.sendall(_GREETING)
            with connection.makefile("rb") as answer:
                if answer.read(4)[3:] == _SETTINGS:
                    return
        cause = "another program has that port"
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise ClusterError(f"No Ray cluster answers at '{address}': {cause}. {_WHICH}")
