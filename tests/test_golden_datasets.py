"""Datasets of each format version and layout, which every later release must open. Never write them again.

`packed` and `plain` are of version 1. They all hold the first frame of sample_data/solo.
The digests are of the values read from that SOLO folder.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import gtpipe
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.store.packed_column import TiledColumn, ZstdColumn

GOLDEN = Path(__file__).parent / "golden"


def digest(value):
    if isinstance(value, dict) and "fx" in value:  # these cameras were stored without the field
        assert value.pop("distortion") is None
    if hasattr(value, "buffer"):
        value = [str(value.element_type), value.shape, value.buffer.hex()]
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digests(path):
    dataset = gtpipe.open(path)
    return {name: digest([dataset.labels(name), *(digest(row[name]) for row in dataset)]) for name in dataset.columns}


@pytest.mark.parametrize(
    ("layout", "columns"), [("packed", 19), ("plain", 15), ("2-packed", 19), ("2-compact", 15), ("2-plain", 15)]
)
def test_it_opens_with_the_values_it_was_given(layout, columns):
    found = digests(GOLDEN / layout)
    assert len(found) == columns and found.items() <= json.loads((GOLDEN / "digests.json").read_bytes()).items()
    assert gtpipe.validate(GOLDEN / layout).findings == []


def test_it_can_still_be_processed_and_exported(feed, tmp_path):
    assert gtpipe.process(GOLDEN / "packed", tmp_path / "small", feed, backend="cpu").written == 2
    gtpipe.convert(GOLDEN / "packed", tmp_path / "solo", to="solo")
    assert digests(tmp_path / "solo") == digests(GOLDEN / "packed")


def test_a_manifest_survives_windows_line_ends(tmp_path):
    [manifest] = shutil.copytree(GOLDEN / "plain", tmp_path / "data").glob("manifest/*")
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert digests(tmp_path / "data") == digests(GOLDEN / "plain")


def images_in(path):
    source = find_sources(path).open().source
    return source.read(range(len(source)), ["rgb"]).tensors["rgb"]


@pytest.mark.parametrize(
    ("old", "layout", "kind"), [("packed", "packed", TiledColumn), ("2-packed", "compact", ZstdColumn)]
)
def test_converting_encodes_it_anew_for_the_layout(tmp_path, old, layout, kind):
    gtpipe.convert(GOLDEN / old, tmp_path / "new", layout=layout)
    assert type(images_in(tmp_path / "new")) is kind is not type(images_in(GOLDEN / old))
    assert digests(tmp_path / "new") == digests(GOLDEN / old)
    assert gtpipe.info(tmp_path / "new").items() >= {"format_version": 2, "layout": layout}.items()


def test_tiles_are_copied_without_being_encoded(tmp_path, monkeypatch):
    monkeypatch.delattr("gtpipe.perception.codecs.tiles.encode")
    gtpipe.convert(GOLDEN / "2-packed", tmp_path / "new")
    assert digests(tmp_path / "new") == digests(GOLDEN / "2-packed")


def test_datasets_of_both_versions_are_read_together_and_decode_together_once_merged(tmp_path):
    sources = [
        GOLDEN / "packed",
        gtpipe.process(GOLDEN / "packed", tmp_path / "new", [{"use": "flip"}], backend="cpu").destination,
    ]
    expected = [row["rgb"].numpy().tobytes() for each in sources for row in gtpipe.open(each)]
    [batch] = gtpipe.batches(sources, batch_size=4, columns=["rgb"], backend="cpu")
    assert sorted(image.tobytes() for image in batch["rgb"].numpy()) == sorted(expected)
    merged = images_in(gtpipe.convert(sources, tmp_path / "merged").destination)
    assert type(merged) is TiledColumn and sorted(image.read().tobytes() for image in merged) == sorted(expected)
