"""Single requests through obstore. They take and return plain values, so that another process can make them."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from gtpipe.perception.io.buckets import aws_profiles
from gtpipe.perception.io.storage import Stat

PAGE = 1000
"""The most objects that one request lists or deletes."""

WRITES = "put", "copy", "delete"

# The seconds for which a server may stay silent.
_READ_TIMEOUT, _WRITE_TIMEOUT = 10, 600

# obstore gives the cause only as text. That repeats the object's name, which may hold any words.
_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_REQUESTED = re.compile(r"Error performing [A-Z]+ (https?://[^/\s]+(/\S*)?)")
_ASKS_FOR_A_TOKEN = re.compile(r"Generic \w+ error: Error performing token request")
_ASKS_FOR_A_ROLE = re.compile(r"/latest/api/token$|/latest/meta-data/iam/|/?\?Action=AssumeRole")
CONTAINER_SERVICES = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"
_CAUSES_WITHOUT_A_STATUS = {
    "bad name": re.compile(r"Could not parse path|invalid path", re.IGNORECASE),
    "certificate": re.compile(r"InvalidCertificate"),
    "region": re.compile(r"Received redirect without LOCATION"),
    "profile": re.compile(aws_profiles.NO_KEYS),
}


class Failure(Exception):
    """All that is kept of obstore's error, whose text can hold credentials and signed URLs."""

    def __init__(self, status: int | None = None, code: str = "", of_credentials: bool = False) -> None:
        """With `of_credentials`, what failed is not the store but the service that gives the credentials."""
        super().__init__(status, code, of_credentials)
        self.status, self.code, self.of_credentials = status, code, of_credentials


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
    uses_profile = scheme == "s3" and aws_profiles.uses_profile()
    try:
        from_profile = aws_profiles.store_options() if uses_profile else {}
        return store_types[scheme](bucket, client_options=options, retry_config=retries, **from_profile)
    except Exception:
        pass
    raise Failure(code="profile" if uses_profile else "settings")  # outside the handler, as in `make`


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
    status, code = _STATUS.search(text), _CODE.search(text)
    for cause, pattern in _CAUSES_WITHOUT_A_STATUS.items():
        if not status and pattern.search(text):
            return Failure(code=cause)
    implied_status = {"FileNotFoundError": 404, "AlreadyExistsError": 412}.get(error_type)
    return Failure(int(status[1]) if status else implied_status, code[1] if code else "", _asked_for_credentials(text))


def _asked_for_credentials(text: str) -> bool:
    """Whether an error is that of a request for credentials, whose 404 says nothing about the bucket."""
    if _ASKS_FOR_A_TOKEN.match(text):
        return True
    if not (requested := _REQUESTED.search(text)):
        return False
    url, path = requested.groups("")
    return bool(_ASKS_FOR_A_ROLE.match(path)) or any(os.environ.get(name) in (url, path) for name in CONTAINER_SERVICES)
