"""Single requests through obstore. They take and return plain values, so that another process can make them."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import IO, Any

from gtpipe.perception.io.storage import Stat

PAGE = 1000
"""The most objects that one request lists or deletes."""

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000
_PARTS_AT_ONCE = 4
# The seconds for which a server may stay silent.
_READ_TIMEOUT, _WRITE_TIMEOUT = 10, 600

# obstore gives the cause only as text. That repeats the object's name, which may hold any words.
_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_ASKS_FOR_A_ROLE = re.compile(r"/latest/api/token|/computeMetadata/v1/|/metadata/identity/oauth2/token")
_CAUSES_WITHOUT_A_STATUS = {
    "bad name": re.compile(r"Could not parse path|invalid path", re.IGNORECASE),
    "certificate": re.compile(r"InvalidCertificate"),
}


class Failure(Exception):
    """All that is kept of obstore's error, whose text can hold credentials and signed URLs."""

    def __init__(self, status: int | None = None, code: str = "") -> None:
        super().__init__(status, code)
        self.status, self.code = status, code


class Requests:
    """The requests to one bucket. obstore tries each again for up to `retry_seconds`."""

    def __init__(self, scheme: str, bucket: str, retry_seconds: float) -> None:
        self._store = functools.cache(functools.partial(_new_store, scheme, bucket, retry_seconds))

    def make(self, request: str, *arguments: Any) -> Any:
        """Call the method of that name. Raises Failure."""
        try:
            return getattr(self, request)(*arguments)
        except (KeyboardInterrupt, SystemExit, MemoryError, Failure):
            raise
        except BaseException as error:  # obstore's panics are no Exception
            failure = _failure(error)
        raise failure  # outside the handler, so that no traceback shows the original

    def get(self, key: str, span: tuple[int, int] | None) -> tuple[Any, int]:
        """Fetch the bytes, and the size of the whole object."""
        result = self._store(_READ_TIMEOUT).get(key, options={"range": span} if span else {})
        size = result.meta["size"]
        return result.bytes(), size

    def head(self, key: str) -> Stat:
        """Describe an object."""
        return _stat(self._store(_READ_TIMEOUT).head(key))

    def folder(self, key: str) -> tuple[dict[str, Stat], list[str]]:
        """List the objects and the folders directly inside."""
        found = self._store(_READ_TIMEOUT).list_with_delimiter(key or None)
        return _stats(found["objects"]), list(found["common_prefixes"])

    def page(self, key: str, after: str | None) -> dict[str, Stat]:
        """List the first objects at any depth."""
        return _stats(next(self._store(_READ_TIMEOUT).list(key or None, offset=after, chunk_size=PAGE), ()))

    def everything(self, key: str) -> dict[str, Stat]:
        """List all objects at any depth."""
        return _stats(each for page in self._store(_READ_TIMEOUT).list(key or None, chunk_size=PAGE) for each in page)

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        """Upload an object, in parts if it is large."""
        if isinstance(content, bytes):
            size = len(content)
        else:
            size = content.seek(0, os.SEEK_END)
            content.seek(0)
        part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
        self._store(_WRITE_TIMEOUT).put(key, content, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

    def create(self, key: str, content: bytes, creator: str) -> None:
        """Upload an object unless there is one, with `creator` in its metadata."""
        self._store(_WRITE_TIMEOUT).put(key, content, mode="create", attributes={"creator": creator})

    def creator(self, key: str) -> str | None:
        """Fetch what `create` put in the object's metadata."""
        creator: str | None = self._store(_READ_TIMEOUT).get(key, options={"head": True}).attributes.get("creator")
        return creator

    def copy(self, key: str, new_key: str) -> None:
        """Have the store copy an object."""
        self._store(_WRITE_TIMEOUT).copy(key, new_key)

    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects."""
        self._store(_WRITE_TIMEOUT).delete(keys)


def _new_store(scheme: str, bucket: str, retry_seconds: float, timeout: int) -> Any:
    from obstore import store

    store_types: dict[str, Callable[..., Any]] = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
    options = {
        "allow_http": True,  # only an endpoint that the user names can be plain HTTP
        "connect_timeout": timedelta(seconds=4),
        "read_timeout": timedelta(seconds=timeout),
        "timeout": timedelta(hours=1),
    }
    retries = {
        "max_retries": 1000,  # the time is the limit
        "retry_timeout": timedelta(seconds=retry_seconds),
        "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=4)},
    }
    try:
        return store_types[scheme](bucket, client_options=options, retry_config=retries)
    except Exception:
        pass
    raise Failure(code="settings")  # outside the handler, as in `make`


def _stat(found: Any) -> Stat:
    return Stat(found["size"], found["last_modified"].timestamp(), found["e_tag"] or str(found["last_modified"]))


def _stats(found: Iterable[Any]) -> dict[str, Stat]:
    return {each["path"]: _stat(each) for each in found}


def _failure(error: BaseException) -> Failure:
    text, error_type = str(error), type(error).__name__
    if error_type == "PanicException":
        return Failure(code="settings")
    if _ASKS_FOR_A_ROLE.search(text):
        return Failure(code="no credentials")
    status, code = _STATUS.search(text), _CODE.search(text)
    for cause, pattern in _CAUSES_WITHOUT_A_STATUS.items():
        if not status and pattern.search(text):
            return Failure(code=cause)
    implied_status = {"FileNotFoundError": 404, "AlreadyExistsError": 412}.get(error_type)
    return Failure(int(status[1]) if status else implied_status, code[1] if code else "")
