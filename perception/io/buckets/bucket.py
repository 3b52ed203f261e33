"""One bucket: requests that are tried again, and errors that say what to do."""

import errno
import importlib.util
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from gtpipe.errors import StorageError
from gtpipe.perception.io.buckets.forked import requests_to
from gtpipe.perception.io.buckets.requests import PAGE, Entry, Failure, Requests, is_set

# Seconds of trying again. A wrong address should be reported at once, but a long run should outlast a bad moment.
_PATIENCE_AT_FIRST = 3.0
_PATIENCE = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0
# A timeout, a conditional put that met another, and too many requests.
_PASSING = 408, 409, 429
_ENDPOINT = re.compile(r"https?://(?:[^/\s]*@)?(?P<host>[^/\s@?#]+)(?:[/?]\S*)?", re.IGNORECASE)


class _Store(NamedTuple):
    """The environment variables that a message names."""

    keys: str
    endpoints: Sequence[str]
    """The usual one first. The last that is set counts."""


STORES = {
    "s3": _Store(
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_ENDPOINT_URL_S3"]
    ),
    "gs": _Store("GOOGLE_APPLICATION_CREDENTIALS", ["GOOGLE_BASE_URL"]),
    "az": _Store("AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY", ["AZURE_STORAGE_ENDPOINT"]),
}
_S3_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
_S3_OTHER_WAYS_IN = (
    "AWS_SKIP_SIGNATURE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class BucketError(StorageError):
    """The bucket cannot be used, which says nothing about any file in it."""


class UnknownOutcomeError(BucketError):
    """The object may have been made, or may yet be."""


class Bucket:
    """Safe across threads and forks. It pickles as its name, so keys always come from the process's environment.

    A missing object raises FileNotFoundError, and every other failure BucketError.
    """

    def __init__(self, scheme: str, name: str) -> None:
        self.scheme, self.name = scheme, name
        # A forked process keeps its parent's too, which it could not close.
        self._requests: dict[int, Requests] = {}
        self._has_answered = False

    def __reduce__(self) -> tuple[type["Bucket"], tuple[str, str], dict[str, bool]]:
        # A store is likeliest to ask for a slower pace just when a cluster's workers all begin.
        return Bucket, (self.scheme, self.name), {"_has_answered": self._has_answered}

    def url(self, key: str = "") -> str:
        return f"{self.scheme}://{self.name}/{key}".removesuffix("/")

    @property
    def lists_from_anywhere(self) -> bool:
        """S3's directory buckets list in no order, and not every Azure account can start in the middle."""
        return self.scheme != "az" and not self.name.endswith("--x-s3")

    def get(self, key: str, span: tuple[int, int] | None = None) -> tuple[memoryview, int]:
        """The bytes, or those of the span that there are; and the size of the whole object."""
        try:
            if not span or span[0] < span[1]:
                content, size = self._ask("get", key, span, expected=[416])
                return memoryview(content), size
        except Failure:
            pass
        return memoryview(b""), self._ask("head", key).size

    def head(self, key: str) -> Entry | None:
        try:
            entry: Entry = self._ask("head", key)
        except FileNotFoundError:
            return None
        return entry

    def folder(self, key: str) -> tuple[dict[str, Entry], set[str]]:
        """The files and the folders directly inside, by name."""
        files, folders = self._ask("folder", key)
        return _below(key, files), {name.rpartition("/")[2] for name in folders}

    def page(self, key: str, after: str | None = None) -> tuple[dict[str, Entry], bool]:
        """The first files at any depth, by their path from `key`, and whether they are the last."""
        found = self._ask("page", key, after)
        return _below(key, found), len(found) < PAGE

    def walk(self, key: str) -> Iterator[tuple[str, Entry]]:
        """The files at any depth. A caller who stops early has not waited for a whole bucket to be listed."""
        first, is_all = self.page(key)
        yield from first.items()
        if not is_all:
            yield from (each for each in _below(key, self._ask("everything", key)).items() if each[0] not in first)

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        """The object appears whole or not at all."""
        self._ask("put", key, content)

    def create(self, key: str, content: bytes) -> bool:
        """Put the object unless there is one. Says whether the one that is now there is this one."""
        doubt: Failure | None = None
        try:
            for _ in self._tries():
                try:
                    self._once("create", key, content)
                    return True
                except Failure as failure:
                    is_taken = failure.status in (304, 412) or failure.code == "BlobAlreadyExists"
                    if is_taken and not doubt:
                        return False
                    if not (is_taken or _may_pass(failure)):
                        raise self._error(failure, "create", key) from None
                    doubt = failure
                if self.head(key):
                    return self.get(key)[0] == content
            assert doubt
            raise self._error(doubt, "create", key)
        except OSError as error:
            if doubt:
                raise UnknownOutcomeError(f"{error} It is not known whether the commit arrived.") from None
            raise

    def copy(self, key: str, new_key: str) -> None:
        self._ask("copy", key, new_key)

    def delete(self, keys: Sequence[str]) -> None:
        try:
            self._ask("delete", keys)
        except FileNotFoundError:
            # Some stores stop at an object that is already gone.
            if half := len(keys) // 2:
                self.delete(keys[:half])
                self.delete(keys[half:])

    def _ask(self, request: str, key: Any, *arguments: Any, expected: Sequence[int] = ()) -> Any:
        for _ in self._tries():
            try:
                return self._once(request, key, *arguments)
            except Failure as failure:
                if failure.status in expected:
                    raise
                if not _may_pass(last := failure):
                    break
        raise self._error(last, request, key if isinstance(key, str) else key[0])

    def _tries(self) -> Iterator[None]:
        """Pauses between them."""
        started, pause = time.monotonic(), _FIRST_PAUSE
        yield
        # The first try may have been a long upload.
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < (deadline if self._has_answered else started + _PATIENCE_AT_FIRST):
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)
            yield
        self._has_answered = False  # or each request that is waiting would take as long

    def _once(self, request: str, *arguments: Any) -> Any:
        if (process := os.getpid()) not in self._requests:
            self._check_settings()
            self._requests.setdefault(process, requests_to(self.scheme, self.name))
        answer = self._requests[process].make(request, *arguments)
        self._has_answered = True
        return answer

    def _check_settings(self) -> None:
        """Those that the library would answer with a crash, or with a long wait."""
        if not importlib.util.find_spec("obstore"):
            raise BucketError(f"{self.url()} is in an object store, which needs: pip install 'gtpipe[cloud]'")
        for name in STORES[self.scheme].endpoints:
            if name in os.environ and not _ENDPOINT.fullmatch(os.environ[name]):
                raise BucketError(f"{name} must be an address that starts with https:// or http://, with no spaces.")
        if self.scheme != "s3":
            return
        for name in (*_S3_KEYS, "AWS_REGION", "AWS_DEFAULT_REGION"):
            if re.search(r"[^!-~]", os.environ.get(name, "")):
                raise BucketError(f"{name} holds a space, a line end or an unusual character. Set it again.")
        if is_set("AWS_EC2_METADATA_DISABLED") and not is_set(*_S3_KEYS, *_S3_OTHER_WAYS_IN):
            raise self._error(Failure(code="no key"), "get", "")

    def _error(self, failure: Failure, request: str, key: str) -> OSError:
        store, status, code = STORES[self.scheme], failure.status, failure.code
        is_listing, is_write = request in ("folder", "page", "everything"), request in ("put", "create")
        lacks_bucket = status == 404 and (is_listing or is_write or code in ("NoSuchBucket", "ContainerNotFound"))
        if status == 404 and not lacks_bucket:
            return FileNotFoundError(errno.ENOENT, "No such object", self.url(key))
        endpoint = next(filter(None, (_ENDPOINT.match(os.getenv(name, "")) for name in store.endpoints[::-1])), None)
        server, answer = endpoint["host"] if endpoint else "the store", f"{status} {code}".strip()
        if lacks_bucket:
            cause = f"{server} has no bucket '{self.name}'. Check the name, or create the bucket"
        elif code == "no key":
            cause = f"no key was found. Set {store.keys}"
        elif code == "settings":
            cause = f"the settings in the environment are incomplete or wrong. Check {store.keys}"
        elif code == "bad name":
            cause = "a key there has '//', a part that is '.' or '..', or a control character. Rename that object"
        elif code == "certificate":
            cause = f"the certificate of {server} is not trusted. Name its authority's file in SSL_CERT_FILE"
        elif status in (301, 307) or code == "AuthorizationHeaderMalformed":
            cause = "the bucket is in another region. Set AWS_REGION to its own"
        elif status in (401, 403) or "Token" in code:
            cause = f"{server} refused the key ({answer}). Check {store.keys}, and what that key may do"
        elif status == 501 and request == "create":
            cause = f"{server} has no conditional put, which a commit needs. Upgrade it, or write to a folder"
        elif status:
            cause = f"{server} answered {answer}" + ". Run the same command again later" * _may_pass(failure)
        else:
            cause = f"{server} cannot be reached. Check the network and {store.endpoints[0]}"
        doing = "write" if is_write or request in ("copy", "delete") else "read"
        return BucketError(f"Cannot {doing} {self.url(key)}: {cause}.")


def _may_pass(failure: Failure) -> bool:
    if failure.status is None:
        return failure.code in ("", "InternalError", "SlowDown")
    return failure.status in _PASSING or (failure.status >= 500 and failure.status != 501) or "Timeout" in failure.code


def _below(key: str, found: dict[str, Entry]) -> dict[str, Entry]:
    """By path from `key`, without the empty objects that consoles and mounts make to stand for folders."""
    start = len(key) + bool(key)
    folders = {name[:end] for name in {each.rpartition("/")[0] + "/" for each in found} for end in _slashes(name)}
    return {name[start:]: each for name, each in found.items() if name[start:] and (each.size or name not in folders)}


def _slashes(name: str) -> Iterator[int]:
    return (at for at, letter in enumerate(name) if letter == "/")
