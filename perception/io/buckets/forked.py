"""Requests from a forked process, such as a worker of a DataLoader.

obstore's threads do not survive a fork, and its calls then never return. So a new helper process makes them instead.
"""

import functools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

from gtpipe.perception.io.buckets.requests import Requests

_starting = threading.Lock()
_is_needed = False


class _Relay(Requests):
    """Passes requests on to the helper."""

    def __init__(self, relayed: Requests) -> None:
        self._relayed = relayed

    def make(self, method: str, *arguments: Any, **options: Any) -> Any:
        if method != "put" or isinstance(arguments[1], bytes):
            return self._relayed.make(method, *arguments, **options)
        # An open file cannot be sent.
        key, file = arguments
        with tempfile.NamedTemporaryFile(prefix="gtpipe-") as named:
            shutil.copyfileobj(file, named)
            named.flush()
            return self._relayed.make(method, key, Path(named.name), **options)


class _Manager(BaseManager):
    pass


_Manager.register("Requests", Requests, exposed=["make"])


def requests_to(scheme: str, bucket: str, retry_seconds: float) -> Requests:
    """Return a way to make requests that works in this process."""
    if not _is_needed:
        return Requests(scheme, bucket, retry_seconds)
    with _starting:
        manager, _ = _helper(os.getpid())
        return _Relay(manager.Requests(scheme, bucket, retry_seconds))


@functools.cache
def _helper(process: int) -> tuple[Any, object]:
    """Start the helper and connect to it. It ends when its input closes, however this process ends."""
    start = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as forked; forked._serve()"
    helper = subprocess.Popen([sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert helper.stdin and helper.stdout
    password = secrets.token_hex()
    print(password, file=helper.stdin, flush=True)
    manager = _Manager(helper.stdout.readline().strip(), password.encode())
    manager.connect()
    return manager, helper


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    server: Any = _Manager(authkey=input().encode()).get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.address, flush=True)
    sys.stdin.read()


def _after_fork() -> None:
    global _is_needed, _starting
    _is_needed, _starting = "obstore" in sys.modules, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
