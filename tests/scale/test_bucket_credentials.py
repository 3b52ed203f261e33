"""Regions, roles and profiles. Every service that hands out credentials is a mock on loopback."""

import json
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import gtpipe
from gtpipe.errors import StorageError
from gtpipe.perception.io.buckets import bucket as bucket_module
from gtpipe.perception.io.buckets import requests
from gtpipe.perception.io.buckets.bucket import Bucket

TOKEN, ROLES = "/latest/api/token", "/latest/meta-data/iam/security-credentials/"
DROP = None, b""


def role_keys():
    """Keys so near their end that the client asks for new ones at every chance."""
    end = datetime.now(UTC) + timedelta(seconds=60)
    return {"AccessKeyId": "role", "SecretAccessKey": "secret", "Token": "token", "Expiration": end.isoformat()}


class Handler(BaseHTTPRequestHandler):
    """An EC2 machine's metadata service, and a store in which every object holds the key that signed for it."""

    def do_GET(self):
        signer = self.headers.get("Authorization", "").partition("Credential=")[2].partition("/")[0]
        usual = {TOKEN: "token", ROLES: "trainer", f"{ROLES}trainer": json.dumps(role_keys())}.get(self.path, signer)
        status, body = self.server.rule(self.path) or (200, usual.encode())
        if status:
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("Last-Modified", self.date_time_string())
            self.end_headers()
            self.wfile.write(body)

    do_PUT = do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    """The mock, to which every address of the environment leads. Its `rule` may give a path another answer."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.rule, host = lambda path: None, f"127.0.0.1:{server.server_port}"
        server.url = f"http://{host}"
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name, raising=False)
        for name in "ENDPOINT_URL", "ENDPOINT_URL_STS", "METADATA_ENDPOINT", "EC2_METADATA_SERVICE_ENDPOINT":
            monkeypatch.setenv(f"AWS_{name}", server.url)
        for name in "HOST", "IP", "ROOT":
            monkeypatch.setenv(f"GCE_METADATA_{name}", host)
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setattr(bucket_module, "_RETRY_SECONDS", 0.5)
        monkeypatch.setattr(bucket_module, "_RETRY_SECONDS_AT_FIRST", 0.2)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def signer(bucket):
    time.sleep(0.15)  # obstore asks for new keys at most ten times a second
    return bytes(bucket.get("object")[0]).decode()


def test_a_bucket_in_another_region(cloud):
    cloud.rule = lambda path: (301, b"<Code>PermanentRedirect</Code>") if path.startswith("/far") else None
    with pytest.raises(StorageError, match=r"in another region. Set AWS_REGION"):
        gtpipe.open("s3://far/run")


@pytest.mark.parametrize(
    ("scheme", "service", "answer"),
    [("s3", ROLES, (404, b"")), ("s3", TOKEN, DROP), ("s3", "/task", (404, b"")), ("gs", "/compute", (404, b""))],
    ids=["no role", "no service", "no role for a container", "no service account"],
)
def test_a_machine_without_credentials(cloud, monkeypatch, tmp_path, scheme, service, answer):
    if service == "/task":
        (tmp_path / "token").write_text("token")
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{cloud.url}/task")
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    cloud.rule = lambda path: answer if path.startswith(service) else None
    with pytest.raises(StorageError, match="no credentials were found"):
        gtpipe.open(f"{scheme}://frames/run")


def test_an_object_that_is_named_like_the_metadata_service_is_only_missing(cloud):
    cloud.rule = lambda path: (404, b"") if path.startswith("/frames") else None
    assert Bucket("s3", "frames").head(f"copy{TOKEN}") is None


@pytest.mark.parametrize("service", [TOKEN, ROLES])
@pytest.mark.parametrize("fault", [(503, b""), DROP], ids=["busy", "dropped"])
def test_a_renewal_is_tried_again_and_an_outage_is_called_one(cloud, service, fault):
    bucket, faults = Bucket("s3", "frames"), [fault]
    assert signer(bucket) == signer(bucket) == "role"
    cloud.rule = lambda path: faults.pop() if path == service and faults else None
    assert signer(bucket) == "role" and not faults
    cloud.rule = lambda path: fault if path == service else None
    with pytest.raises(StorageError, match=r"service that gives the credentials.*again later"):
        signer(bucket)


@pytest.fixture
def profile(cloud, tmp_path, monkeypatch):
    """A profile whose keys come from a program, as with SSO. Returns a function that signs in with a new key."""
    (tmp_path / "program.py").write_text(f"print(open({str(tmp_path / 'keys')!r}).read())")
    (tmp_path / "config").write_text(
        f"[profile work]\nregion = eu-west-1\nendpoint_url = {cloud.url}/own\n"
        f"credential_process = {sys.executable} {tmp_path / 'program.py'}"
    )
    monkeypatch.setenv("AWS_PROFILE", "work")
    keys = role_keys() | {"Version": 1}
    return lambda key: (tmp_path / "keys").write_text(json.dumps(keys | {"AccessKeyId": key}))


def test_a_profiles_keys_are_renewed(profile, tmp_path):
    bucket = Bucket("s3", "frames")
    for key in "first", "second", "third":
        profile(key)
        assert signer(bucket) == key
    (tmp_path / "keys").unlink()
    with pytest.raises(StorageError, match=r"the AWS profile gave no credentials.*aws sso login"):
        signer(bucket)


def test_a_profile_that_does_not_exist(profile, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "wrok")
    with pytest.raises(StorageError, match="AWS_PROFILE"):
        gtpipe.open("s3://frames/run")


def test_the_environment_comes_before_the_profile(cloud, profile, monkeypatch):
    def settings():
        config = requests._new_store("s3", "frames", 1, 1).config  # which makes no request
        return config["region"], config.get("endpoint")

    profile("profile")
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL")
        assert settings() == ("eu-west-1", f"{cloud.url}/own")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert settings()[0] == "us-west-2" and settings()[1] != f"{cloud.url}/own"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "environment")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    assert signer(Bucket("s3", "frames")) == "environment"
