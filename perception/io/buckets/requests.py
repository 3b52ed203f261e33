"""Single requests through obstore. They take and return plain values, so that another process can make them."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from gtpipe.perception.io.storage import Stat

PAGE = 1000
"""The most objects that one request lists or deletes."""

WRITES = "put", "copy", "delete"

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

    def make(self, method: str, *arguments: Any, pages: int | None = None, **options: Any) -> Any:
        """Call that method of obstore's store, and read the answer, or only so many pages of it. Raises Failure."""
        try:
            store = self._store(_WRITE_TIMEOUT if method in WRITES else _READ_TIMEOUT)
            answer = getattr(store, method)(*arguments, **options)
            if method == "get":
                return answer.meta["size"], answer.attributes, answer.bytes()
            if method == "list":
                return stats_by_key(itertools.chain.from_iterable(itertools.islice(answer, pages)))
            return answer
        except (KeyboardInterrupt, SystemExit, MemoryError, Failure):
            raise
        except BaseException as error:  # obstore's panics are no Exception
            failure = _failure(error)
        raise failure  # outside the handler, so that no traceback shows the original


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


def stats_by_key(objects: Iterable[Any]) -> dict[str, Stat]:
    """Convert obstore's descriptions of objects."""
    return {each["path"]: as_stat(each) for each in objects}


def as_stat(found: Any) -> Stat:
    """Convert obstore's description of an object."""
    return Stat(found["size"], found["last_modified"].timestamp(), found["e_tag"] or str(found["last_modified"]))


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
