"""Single requests through obstore. They take and give plain values, so another process can make them."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import IO, Any, NamedTuple

PAGE = 1000

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000
_PARTS_AT_ONCE = 4
_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
# The library's text repeats the object's name, which may hold any words.
_ASKS_FOR_A_ROLE = re.compile(r"/latest/api/token|/computeMetadata/v1/|/metadata/identity/oauth2/token")
_SIGNS_WITHOUT_AN_ANSWER = {
    "bad name": re.compile(r"Could not parse path|invalid path", re.IGNORECASE),
    "certificate": re.compile(r"InvalidCertificate"),
}


class Entry(NamedTuple):
    """An object, as a listing shows it."""

    size: int
    version: str
    modified: float
    """In seconds since 1970."""


class Failure(Exception):
    """All that is kept of the library's error, whose text can hold keys and signed URLs."""

    def __init__(self, status: int | None = None, code: str = "") -> None:
        super().__init__(status, code)
        self.status, self.code = status, code


class Requests:
    """To one bucket, with the settings that the environment has at the first."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme, self._bucket = scheme, bucket
        self._store = functools.cache(self._new_store)

    def make(self, request: str, *arguments: Any) -> Any:
        """Call the method of that name. Raises Failure."""
        try:
            return getattr(self, request)(*arguments)
        except (KeyboardInterrupt, SystemExit, MemoryError, Failure):
            raise
        except BaseException as error:  # the library's panics are no Exception
            failure = _failure(error)
        raise failure  # outside the handler, so that no traceback shows the original

    def get(self, key: str, span: tuple[int, int] | None) -> tuple[Any, int]:
        """The bytes, and the size of the whole object."""
        result = self._reading.get(key, options={"range": span} if span else {})
        size = result.meta["size"]
        return result.bytes(), size

    def head(self, key: str) -> Entry:
        return _entry(self._reading.head(key))

    def folder(self, key: str) -> tuple[dict[str, Entry], list[str]]:
        """The objects and the folders directly inside."""
        found = self._reading.list_with_delimiter(key or None)
        return _entries(found["objects"]), list(found["common_prefixes"])

    def page(self, key: str, after: str | None) -> dict[str, Entry]:
        """The first objects at any depth."""
        return _entries(next(self._reading.list(key or None, offset=after, chunk_size=PAGE), ()))

    def everything(self, key: str) -> dict[str, Entry]:
        return _entries(each for page in self._reading.list(key or None, chunk_size=PAGE) for each in page)

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        size = len(content) if isinstance(content, bytes) else content.seek(0, os.SEEK_END)
        if not isinstance(content, bytes):
            content.seek(0)
        part = max(_PART_BYTES, size // _MOST_PARTS)
        self._store(patience=120, retries=4).put(key, content, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def create(self, key: str, content: bytes) -> None:
        # Never repeated here: a second try would find the first one's object, and take it for another writer's.
        self._store(patience=600, retries=0).put(key, content, mode="create")

    def copy(self, key: str, new_key: str) -> None:
        self._store(patience=600, retries=0).copy(key, new_key)

    def delete(self, keys: Sequence[str]) -> None:
        self._store(patience=120, retries=4).delete(keys)

    @property
    def _reading(self) -> Any:
        return self._store(patience=10, retries=0)

    def _new_store(self, patience: int, retries: int) -> Any:
        """`patience` is the seconds for which the server may stay silent."""
        from obstore import store

        kinds: dict[str, Callable[..., Any]] = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
        options = {
            "allow_http": True,  # only an endpoint that the user names can be plain HTTP
            "connect_timeout": timedelta(seconds=4),
            "read_timeout": timedelta(seconds=patience),
            "timeout": timedelta(hours=1),
        }
        try:
            return kinds[self._scheme](self._bucket, client_options=options, retry_config={"max_retries": retries})
        except Exception:
            pass
        raise Failure(code="settings")


def is_set(*variables: str) -> bool:
    return any(os.environ.get(name, "").casefold() not in ("", "false", "0") for name in variables)


def _entry(found: Any) -> Entry:
    return Entry(found["size"], found["e_tag"] or str(found["last_modified"]), found["last_modified"].timestamp())


def _entries(found: Iterable[Any]) -> dict[str, Entry]:
    return {each["path"]: _entry(each) for each in found}


def _failure(error: BaseException) -> Failure:
    text, kind = str(error), type(error).__name__
    if kind == "PanicException":
        return Failure(code="settings")
    if _ASKS_FOR_A_ROLE.search(text):
        return Failure(code="no key")
    status, code = _STATUS.search(text), _CODE.search(text)
    for sign, pattern in _SIGNS_WITHOUT_AN_ANSWER.items():
        if not status and pattern.search(text):
            return Failure(code=sign)
    by_kind = {"FileNotFoundError": 404, "AlreadyExistsError": 412}.get(kind)
    return Failure(int(status[1]) if status else by_kind, code[1] if code else "")
