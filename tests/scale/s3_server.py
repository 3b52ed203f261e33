"""SeaweedFS as an S3 server on loopback."""

import contextlib
import functools
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

ACCESS_KEY, READ_ONLY_KEY, SECRET = "test-writer-key", "test-reader-key", "test-secret-never-shown"
BUCKET = "frames"
_STARTS_WITHIN = 60


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class S3Server:
    """A context manager. It has one bucket; `new_url` gives a place in it that nothing else uses."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def __enter__(self):
        if not (program := shutil.which("weed")):
            raise RuntimeError("SeaweedFS is not on PATH. Run `make services`, then `make test-scale`.")
        parts = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip(parts, free_ports(len(parts)), strict=True))
        self.port, self._ports = ports["s3.port"], ports.values()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        rights = {ACCESS_KEY: ["Admin", "Read", "Write", "List"], READ_ONLY_KEY: ["Read", "List"]}
        users = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in rights.items()
        ]
        users.append({"name": "anonymous", "actions": ["Read", "List"]})
        (self._folder / "users.json").write_text(json.dumps({"identities": users}))
        flags = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": ".",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "s3": "true",
            "s3.config": "users.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [program, "server", *(f"-{flag}={value}" for flag, value in flags.items())],
                cwd=self._folder,
                env={"HOME": str(self._folder), "PATH": os.environ["PATH"]},
                stdout=log,
                stderr=log,
            )
        try:
            self._make_bucket(ports["filer.port"])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    @property
    def environment(self):
        """With all of these set, a client asks no other address for a region or a key."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }

    def new_url(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def put(self, url, content):
        self._store.put(_key(url), content)

    def get(self, url):
        return bytes(self._store.get(_key(url)).bytes())

    def delete(self, url):
        self._store.delete(_key(url))

    def keys(self, url):
        """Those below `url`, from there."""
        return sorted(each["path"].removeprefix(f"{_key(url)}/") for each in self._store.list(_key(url)).collect())

    def upload(self, folder, url):
        store = self._store
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            store.put(f"{_key(url)}/{file.relative_to(folder).as_posix()}", file)
        return url

    def download(self, url, folder):
        store = self._store
        for key in self.keys(url):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(store.get(f"{_key(url)}/{key}").bytes())
        return folder

    @functools.cached_property
    def _store(self):
        """A client that shares nothing with gtpipe's, and goes round any proxy."""
        from obstore.store import S3Store

        return S3Store(
            BUCKET,
            endpoint=self.endpoint,
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
            retry_config={"max_retries": 2},
        )

    def _make_bucket(self, filer_port):
        from obstore.exceptions import BaseError

        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        folder = urllib.request.Request(f"http://127.0.0.1:{filer_port}/buckets/{BUCKET}/", method="POST")
        deadline, is_made = time.monotonic() + _STARTS_WITHIN, False
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(OSError, BaseError):
                if not is_made:
                    direct.open(folder, timeout=5).close()
                    is_made = True
                for _ in range(2):  # the second waits some 13 seconds for the server to warm up
                    self._store.put("ready", bytes(1 << 16))
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-2000:]}")


def _key(url):
    return url.removeprefix(f"s3://{BUCKET}/")
