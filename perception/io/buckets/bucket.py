"""One bucket: its objects by key, and errors that say what to do."""

import errno
import importlib.util
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from gtpipe.errors import StorageError
from gtpipe.perception.io.buckets import aws_profiles
from gtpipe.perception.io.buckets.aws_profiles import is_set
from gtpipe.perception.io.buckets.forked import requests_to
from gtpipe.perception.io.buckets.requests import (
    CONTAINER_SERVICES,
    PAGE,
    WRITES,
    Failure,
    Requests,
    as_stat,
    stats_by_key,
)
from gtpipe.perception.io.storage import Stat

# For how long obstore tries again. A wrong address should be reported soon, but a long job should outlast an outage.
_RETRY_SECONDS_AT_FIRST = 3.0
_RETRY_SECONDS = 30.0
_REPEATS = 4
_PART_BYTES = 8 << 20
_MOST_PARTS = 9000
_PARTS_AT_ONCE = 4
_ENDPOINT = re.compile(r"https?://(?:[^/\s]*@)?(?P<host>[^/\s@?#]+)(?:[/?]\S*)?", re.IGNORECASE)


class _Variables(NamedTuple):
    """The environment variables that a message names for one kind of store."""

    credentials: str
    endpoints: Sequence[str]
    """The usual one comes first. The last that is set counts."""


STORES = {
    "s3": _Variables("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE", aws_profiles.ENDPOINTS),
    "gs": _Variables("GOOGLE_APPLICATION_CREDENTIALS", ["GOOGLE_BASE_URL"]),
    "az": _Variables("AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY", ["AZURE_STORAGE_ENDPOINT"]),
}
_S3_WAYS_IN = *aws_profiles.KEYS, "AWS_SKIP_SIGNATURE", "AWS_WEB_IDENTITY_TOKEN_FILE", *CONTAINER_SERVICES


class BucketError(StorageError):
    """The bucket cannot be used, which says nothing about any file in it."""


class UnknownOutcomeError(BucketError):
    """The object may have been made, or may yet be."""


class Bucket:
    """A bucket, safe across threads and forks. It pickles without credentials, which come from the environment.

    A missing object raises FileNotFoundError, and every other failure BucketError.
    """

    def __init__(self, scheme: str, name: str, has_answered: bool = False) -> None:
        self.scheme, self.name, self._has_answered = scheme, name, has_answered
        # By process and by the seconds of retrying. A forked process keeps its parent's too, which it cannot close.
        self._requests: dict[tuple[int, float], Requests] = {}

    def __reduce__(self) -> tuple[type["Bucket"], tuple[str, str, bool]]:
        return Bucket, (self.scheme, self.name, self._has_answered)

    def url(self, key: str = "") -> str:
        """Return the URL of an object or a folder."""
        return f"{self.scheme}://{self.name}/{key}".removesuffix("/")

    @property
    def lists_from_anywhere(self) -> bool:
        """Whether listings are sorted and can start at any key. Some on Azure, and S3's directory buckets, cannot."""
        return self.scheme != "az" and not self.name.endswith("--x-s3")

    def get(self, key: str, span: tuple[int, int] | None = None) -> tuple[memoryview, int]:
        """Fetch the object, or as much of the span as there is. Also returns the size of the whole object."""
        if span is None or span[0] < span[1]:
            try:
                size, _, content = self._make("get", key, options={"range": span} if span else {})
                return memoryview(content), size
            except Failure as failure:
                if failure.status != 416:  # the span starts past the end
                    raise self._error(failure, "get", key) from None
        return memoryview(b""), self._ask("head", key)["size"]

    def head(self, key: str) -> Stat | None:
        """Describe an object. None if there is none."""
        try:
            return as_stat(self._ask("head", key)) if key else None
        except FileNotFoundError:
            return None

    def folder(self, key: str) -> tuple[dict[str, Stat], set[str]]:
        """List the files and the folders directly inside, by name."""
        found = self._ask("list_with_delimiter", key)
        folders = {name.rpartition("/")[2] for name in found["common_prefixes"]}
        return _below(key, stats_by_key(found["objects"])), folders

    def page(self, key: str, after: str | None = None) -> tuple[dict[str, Stat], bool]:
        """List the first files at any depth, by their path from `key`. Also returns whether they are the last."""
        found = self._ask("list", key, offset=after, chunk_size=PAGE, pages=1)
        return _below(key, found), len(found) < PAGE

    def walk(self, key: str) -> Iterator[tuple[str, Stat]]:
        """List the files at any depth. A caller who stops early has not waited for a whole bucket to be listed."""
        first, is_all = self.page(key)
        yield from first.items()
        if not is_all:
            everything = _below(key, self._ask("list", key, chunk_size=PAGE))
            yield from ((name, stat) for name, stat in everything.items() if name not in first)

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        """Upload an object, which appears whole or not at all."""
        size = len(content) if isinstance(content, bytes) else content.seek(0, os.SEEK_END)
        self._ask("put", key, content, chunk_size=max(_PART_BYTES, size // _MOST_PARTS), max_concurrency=_PARTS_AT_ONCE)

    def create(self, key: str, content: bytes) -> bool:
        """Upload an object unless there is one. Returns whether the one that is now there came from this call."""
        token = secrets.token_hex(8)
        try:
            self._make("put", key, content, mode="create", attributes={"creator": token})
            return True
        except Failure as failure:
            is_taken = failure.status in (304, 412) or failure.code == "BlobAlreadyExists"
            is_refused = not (is_taken or _is_transient(failure))
            error = self._error(failure, "create", key)
        if is_refused:
            raise error
        # A try whose answer was lost may have made the object, which the next try then found.
        try:
            _, attributes, _ = self._ask("get", key, options={"head": True})
            return bool(attributes.get("creator") == token)
        except FileNotFoundError:
            if is_taken:
                return False
        except BucketError as unreadable:
            error = unreadable
        raise UnknownOutcomeError(f"{error} It is not known whether the commit arrived.")

    def copy(self, key: str, new_key: str) -> None:
        """Have the store copy an object."""
        self._ask("copy", key, new_key)

    def delete(self, keys: Sequence[str]) -> None:
        """Delete those of the objects that exist."""
        try:
            self._ask("delete", keys)
        except FileNotFoundError:
            # Some stores stop at an object that is already gone.
            if half := len(keys) // 2:
                self.delete(keys[:half])
                self.delete(keys[half:])

    def _ask(self, method: str, key: str | Sequence[str], *arguments: Any, **options: Any) -> Any:
        """Make a request. Raises FileNotFoundError or BucketError."""
        try:
            return self._make(method, key, *arguments, **options)
        except Failure as failure:
            raise self._error(failure, method, key if isinstance(key, str) else key[0]) from None

    def _make(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Make a request. Raises Failure."""
        had_answered = self._has_answered
        seconds = _RETRY_SECONDS if had_answered else _RETRY_SECONDS_AT_FIRST
        client = os.getpid(), seconds
        if client not in self._requests:
            self._check_settings()
            self._requests.setdefault(client, requests_to(self.scheme, self.name, seconds))
        deadline, repeats = time.monotonic() + seconds, 0
        while True:
            if method == "put" and not isinstance(arguments[1], bytes):
                arguments[1].seek(0)
            try:
                answer = self._requests[client].make(method, *arguments, **options)
                self._has_answered = True
                return answer
            except Failure as failure:
                if not _is_transient(failure):
                    raise
                # obstore gives up at once when the connection drops within the answer to anything but a download.
                if time.monotonic() > deadline or repeats == _REPEATS:
                    self._has_answered = False  # or each request that is waiting would take as long
                    if failure.of_credentials and failure.status is None and not had_answered:
                        raise Failure(code="no credentials") from None  # as on any machine outside a cloud
                    raise
                repeats += 1

    def _check_settings(self) -> None:
        """Refuse the settings that obstore would answer with a crash, or with a long wait."""
        needed = ["obstore", "boto3"] if self.scheme == "s3" and aws_profiles.uses_profile() else ["obstore"]
        if not all(map(importlib.util.find_spec, needed)):
            raise BucketError(
                f"{self.url()} is in an object store. "
                "Install the cloud extra from your clone of gtpipe: pip install '.[cloud]'"
            )
        for name in STORES[self.scheme].endpoints:
            if name in os.environ and not _ENDPOINT.fullmatch(os.environ[name]):
                raise BucketError(f"{name} must be an address that starts with https:// or http://, with no spaces.")
        if self.scheme != "s3":
            return
        for name in (*aws_profiles.KEYS, "AWS_REGION", "AWS_DEFAULT_REGION"):
            if re.search(r"[^!-~]", os.environ.get(name, "")):
                raise BucketError(f"{name} holds a space, a line end or an unusual character. Set it again.")
        if is_set("AWS_EC2_METADATA_DISABLED") and not (any(map(is_set, _S3_WAYS_IN)) or aws_profiles.uses_profile()):
            raise self._error(Failure(code="no credentials"), "get", "")

    def _error(self, failure: Failure, method: str, key: str) -> OSError:
        variables, status, code = STORES[self.scheme], failure.status, failure.code
        needs_no_object = method in ("list", "list_with_delimiter", "put", "create")
        lacks_more = needs_no_object or failure.of_credentials or code in ("NoSuchBucket", "ContainerNotFound")
        if status == 404 and not lacks_more:
            return FileNotFoundError(errno.ENOENT, "No such object", self.url(key))
        hosts = [match["host"] for name in variables.endpoints if (match := _ENDPOINT.match(os.getenv(name, "")))]
        server, answer = hosts[-1] if hosts else "the store", f"{status} {code}".strip()
        if failure.of_credentials and _is_transient(failure):
            failed = f"answered {answer}" if status else "cannot be reached"
            cause = f"the service that gives the credentials {failed}. Run the same command again later"
        elif failure.of_credentials or code == "no credentials":
            cause = f"no credentials were found. Set {variables.credentials}"
        elif code == "profile":
            cause = "the AWS profile gave no credentials. Check AWS_PROFILE, or sign in again, as with `aws sso login`"
        elif status == 404:
            cause = f"{server} has no bucket '{self.name}'. Check the name, or create the bucket"
        elif code == "settings":
            cause = f"the settings in the environment are incomplete or wrong. Check {variables.credentials}"
        elif code == "bad name":
            cause = "a name there has '//', a part that is '.' or '..', or a control character. Rename that object"
        elif code == "certificate":
            cause = f"the certificate of {server} is not trusted. Name its authority's file in SSL_CERT_FILE"
        elif status in (301, 307) or code in ("region", "AuthorizationHeaderMalformed"):
            cause = "the bucket is in another region. Set AWS_REGION to its own"
        elif status in (401, 403) or "Token" in code:
            cause = f"{server} refused the credentials ({answer}). Check {variables.credentials}, and what they may do"
        elif status == 501 and method == "create":
            cause = f"{server} has no conditional put, which a commit needs. Upgrade it, or write to a folder"
        elif status and _is_transient(failure):
            cause = f"{server} answered {answer}. Run the same command again later"
        elif status:
            cause = f"{server} answered {answer}"
        else:
            cause = f"{server} cannot be reached. Check the network and {variables.endpoints[0]}"
        doing = "write" if method in (*WRITES, "create") else "read"
        return BucketError(f"Cannot {doing} {self.url(key)}: {cause}.")


def _is_transient(failure: Failure) -> bool:
    """Whether the same request could succeed later."""
    if failure.status is None:
        return failure.code in ("", "InternalError", "SlowDown")
    if failure.code == "BlobAlreadyExists":  # Azure's 409
        return False
    is_server_error = failure.status >= 500 and failure.status != 501
    # A timeout, a conditional put that met another, and too many requests.
    return is_server_error or failure.status in (408, 409, 429) or "Timeout" in failure.code


def _below(key: str, found: dict[str, Stat]) -> dict[str, Stat]:
    """Name the objects by their path from `key`, and drop the empty ones that consoles make to stand for folders."""
    folders = set()
    for name in found:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    start = len(key) + 1 if key else 0
    return {name[start:]: stat for name, stat in found.items() if name[start:] and (stat.size or name not in folders)}
