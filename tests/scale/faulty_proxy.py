"""An HTTP proxy on loopback that delays requests and makes them fail."""

import contextlib
import http.client
import itertools
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

DROP = "closes the connection without passing the request on"
BUSY = "answers 503"
THROTTLE = "answers 429"
CUT = "closes the connection half way through the answer"
LOSE = "passes the request on, and closes the connection without the answer"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict

    @property
    def is_commit(self):
        return self.method == "PUT" and self.headers.get("if-none-match") == "*"


def every(count, faults=(DROP, BUSY, CUT, LOSE)):
    """A rule under which each `count`-th request fails, in each of these ways by turns."""
    numbers, turns = itertools.count(1), itertools.cycle(faults)
    return lambda request: None if next(numbers) % count else next(turns)


class FaultyProxy(ThreadingHTTPServer):
    """A context manager. `rule` and `delay` may be changed while it runs.

    `rule` is given each Request, and returns a fault or None. It may also wait, or do something else first.
    """

    request_queue_size = 256

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.endpoint = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.rule, self.delay = lambda request: None, 0.0
        self.requests, self.faults = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        # Either side may be killed at any moment.
        with contextlib.closing(self._upstream), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def _relay(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        request = Request(self.command, unquote(self.path), {k.lower(): v for k, v in self.headers.items()})
        proxy.requests.append(request)
        if fault := proxy.rule(request):
            proxy.faults.append(fault)
        time.sleep(proxy.delay)
        if fault in (BUSY, THROTTLE):
            self.wfile.write(b"HTTP/1.1 %d Slow Down\r\nContent-Length: 0\r\n\r\n" % (503 if fault == BUSY else 429))
            return
        if fault != DROP:
            answer = self._ask(body)
            self.wfile.write({None: answer, CUT: answer[: len(answer) // 2], LOSE: b""}[fault])
        if fault:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    def _ask(self, body):
        # The headers stay as they are, since they are signed.
        self._upstream.request(self.command, self.path, body or None, dict(self.headers))
        response = self._upstream.getresponse()
        content = response.read()
        headers = {name.lower(): value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        headers.setdefault("content-length", len(content))
        lines = [f"HTTP/1.1 {response.status} {response.reason}", *(f"{k}: {v}" for k, v in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode("latin-1") + content

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay
