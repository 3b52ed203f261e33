"""URLs as arguments. Nothing here makes a request; tests/scale has those tests."""

import pickle
import sys
from pathlib import Path

import pytest

import gtpipe
from gtpipe.errors import ArgumentError, StorageError
from gtpipe.perception.io.locations import as_location


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("s3://frames", "s3://frames"),
        ("GS://frames/día 1/", "gs://frames/día 1"),
        (" az://frames//a/./b/../c%20#?", "az://frames/a/c%20#?"),
        ("s3:\\frames\\a\\b", "s3://frames/a/b"),
        (Path("s3://frames/a"), "s3://frames/a"),
    ],
)
def test_a_url_names_one_place_however_it_is_written(given, meant):
    assert str(pickle.loads(pickle.dumps(as_location(given, "src")))) == meant


@pytest.mark.parametrize("given", ["C://data", "C:\\data", "runs/s3://x", "take:/2", "s3"])
def test_other_paths_stay_on_the_disk(given):
    assert as_location(given, "src") == Path(given)


@pytest.mark.parametrize(
    "given",
    ["s3://me:hush@frames/a", "s3://me:hush/hush@frames", "az://frames/a?sv=1&sig=hush", "https://x/?hush", "s3://"],
)
def test_a_bad_url_is_refused_and_not_repeated(given):
    with pytest.raises(ArgumentError, match=r"s3://|az://") as raised:
        as_location(given, "dst")
    assert "hush" not in str(raised.value)


def test_a_file_url_makes_no_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ArgumentError, match="starts with file://, but must be a path"):
        gtpipe.write("file:///data", [{"n": 1}])
    assert not list(tmp_path.iterdir())


def test_a_pipeline_file_in_a_bucket(sample, tmp_path):
    with pytest.raises(ArgumentError, match=r"s3://frames/feed\.toml is in a bucket.* Download it"):
        gtpipe.process(sample, tmp_path / "out", Path("s3://frames/feed.toml"))


@pytest.mark.parametrize("address", ["local", "http://127.0.0.1:8265", " 127.0.0.1:6379", "127.0.0.1 :6379"])
def test_auto_blames_the_variable_that_it_follows(sample, tmp_path, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ArgumentError, match=f"RAY_ADDRESS, and '{address}' is no HOST:PORT"):
        gtpipe.convert(sample, tmp_path / "out", ray_address="auto")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_without_the_extra_the_remedy_is_named(monkeypatch, scheme):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(StorageError, match=r"pip install '\.\[cloud\]'"):
        gtpipe.open(f"{scheme}://frames/a")
