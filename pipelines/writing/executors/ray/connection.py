"""Joining a Ray cluster and listing its nodes. Nothing here ever starts a cluster."""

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
_TRIES = "RAY_gcs_server_port_wait_time_s"  # despite its name, how often a driver tries to connect
_WHICH = "Give the address that `ray start --head` printed, such as 10.0.0.5:6379, or 'auto' on one of its machines."

_joining = threading.Lock()
_users_of_our_connection = 0


class Node(NamedTuple):
    """A machine of the cluster."""

    id: str
    cpus: int
    gpus: int


def import_ray() -> Any:
    """Import Ray, or raise an error that says how to install it."""
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise ClusterError(
            "`ray_address=` needs Ray. Install the ray extra from your clone of gtpipe: pip install '.[ray]'"
        ) from None


def checked_address(typed: object) -> str:
    """Return HOST:PORT or "auto". Anything else is refused, since Ray would start a cluster for some."""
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
    """Join a cluster for the block, and give its description. A connection of the caller's is used and left open."""
    global _users_of_our_connection
    ray = import_ray()
    with _joining:
        is_callers = ray.is_initialized() and not _users_of_our_connection
        if not ray.is_initialized():
            _connect(ray, address)
        if not is_callers:
            _users_of_our_connection += 1
    if is_callers:
        yield "the Ray cluster that this program had joined"
        return
    try:
        yield f"the Ray cluster at '{address}'"
    finally:
        with _joining:
            _users_of_our_connection -= 1
            if not _users_of_our_connection:
                ray.shutdown()


def nodes() -> list[Node]:
    """List the nodes that can run tasks."""
    found = (
        Node(node["NodeID"], int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))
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
        # A mistyped address should be an error at once, and Ray would keep trying it for minutes.
        try:
            socket.create_connection(place, _PATIENCE_SECONDS).close()
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise ClusterError(f"No Ray cluster answers at '{address}': {cause}. {_WHICH}") from None
    # Another program may listen at the port, and Ray would try it 20 times, for most of a minute each.
    added = {} if _TRIES in os.environ or not place else {_TRIES: "1"}
    os.environ.update(added)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        ray.shutdown()
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise ClusterError(
            f"Cannot join the Ray cluster at '{address}': {cause}. Check that the port is the head's, usually 6379. "
            "Run gtpipe on one of the cluster's machines, or add this one "
            f"with: ray start --address={address if place else 'HOST:PORT'} --num-cpus=0"
        ) from error
    finally:
        for name in added:
            del os.environ[name]
