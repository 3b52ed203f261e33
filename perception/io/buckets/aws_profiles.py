"""Credentials from a profile in `~/.aws`, which obstore does not read. boto3 reads it, and renews what expires."""

import functools
import os
from datetime import timedelta
from typing import Any

KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
ENDPOINTS = "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_ENDPOINT_URL_S3"
NO_KEYS = "The AWS profile gave no keys"
"""Stands for boto3's error, whose text can hold what a credential process printed."""

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# boto3 hands out keys until 10 minutes before they expire, and obstore would by default keep them for 30.
_KEYS_KEPT = timedelta(minutes=1)


def is_set(variable: str) -> bool:
    """Whether an environment variable has a value other than false."""
    return os.environ.get(variable, "").casefold() not in ("", "false", "0")


def uses_profile() -> bool:
    """Whether there may be a profile, and the environment has no keys, which come first as in Amazon's own tools."""
    if any(map(is_set, (*KEYS, "AWS_SKIP_SIGNATURE"))):
        return False
    files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _FILES.items())  # noqa: PTH111
    return is_set("AWS_PROFILE") or any(map(os.path.isfile, files))


def store_options() -> dict[str, Any]:
    """Return the options of an `S3Store` that uses the profile's keys, region and endpoint."""
    return _store_options(os.getpid(), frozenset(os.environ.items()))


@functools.lru_cache(1)  # by process and environment, so that a profile signs in once for all buckets
def _store_options(process: int, environment: object) -> dict[str, Any]:
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    provider = Boto3CredentialProvider(session, ttl=_KEYS_KEPT)

    def keys() -> Any:
        try:
            return provider()
        except Exception:
            raise RuntimeError(NO_KEYS) from None

    options: dict[str, Any] = {"credential_provider": keys, **provider.config}
    if not any(map(is_set, ENDPOINTS)) and ".amazonaws." not in (endpoint := session.client("s3").meta.endpoint_url):
        options["endpoint"] = endpoint
    return options
