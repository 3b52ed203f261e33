"""Datasets that format version 1 wrote, which every later release must open. Never write them again.

They hold the first frame of sample_data/solo. The digests are of the values read from that SOLO folder.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import gtpipe
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.store.packed_column import PackedColumn

GOLDEN = Path(__file__).parent / "golden"


def digest(value):
    if hasattr(value, "buffer"):
        value = [str(value.element_type), value.shape, value.buffer.hex()]
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digests(path):
    dataset = gtpipe.open(path)
    return {name: digest([dataset.labels(name), *(digest(row[name]) for row in dataset)]) for name in dataset.columns}


@pytest.mark.parametrize(("layout", "columns"), [("packed", 19), ("plain", 15)])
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


def test_cells_that_are_cut_differently_decode_together_once_merged(tmp_path):
    old = GOLDEN / "packed"
    gtpipe.process(old, tmp_path / "new", [{"use": "flip"}], backend="cpu")
    merged = gtpipe.open(gtpipe.convert([old, tmp_path / "new"], tmp_path / "merged").destination)
    sources = [gtpipe.open(path) for path in (old, tmp_path / "new")]
    cuts = [find_sources(each).open().source.read([0], ["rgb"]).tensors["rgb"].band_size for each in sources]
    assert cuts[0] != cuts[1]
    assert isinstance(find_sources(merged).open().source.read(range(len(merged)), ["rgb"]).tensors["rgb"], PackedColumn)
    images = [row["rgb"].numpy().tobytes() for each in (merged, *sources) for row in each]
    assert sorted(images[: len(merged)]) == sorted(images[len(merged) :])
