"""What a write says about the splits that it made."""

import pytest
from small_runs import crate_and_cone, write_solo

import gtpipe
from gtpipe.errors import DataError

USUAL = "train=0.8,val=0.2"
WITH_OBJECTS = [{"use": "filter_frames", "min_objects": 1}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_solo(tmp_path_factory.mktemp("run") / "solo", ["boxes"], sequences=10)


@pytest.fixture(scope="module")
def train_only_objects(run, tmp_path_factory):
    """A run whose objects are all in the scenes that the usual shares put in train."""
    folder = tmp_path_factory.mktemp("few")
    data = gtpipe.convert(run, folder / "data", split=USUAL).destination
    train = gtpipe.open(data, split="train").table()["sequence"].to_pylist()[:5]
    return write_solo(folder / "solo", ["boxes"], sequences=10, scene=lambda n: crate_and_cone(n) * (n in train))


@pytest.mark.parametrize("to", ["arrow", "coco", "solo"])
def test_a_split_that_the_source_lacks_is_no_fault(run, to, tmp_path):
    data = gtpipe.convert(run, tmp_path / "data", split=USUAL).destination
    gtpipe.convert(data, tmp_path / "export", to="solo")
    rewritten = gtpipe.write(tmp_path / "val", gtpipe.open(data, split="val"))
    assert not rewritten.warnings
    for number, part in enumerate([tmp_path / "export" / "val", rewritten.destination]):
        assert gtpipe.convert(part, tmp_path / str(number), to=to, strict=True).splits["val"] == 2


def test_a_stored_split_that_filters_empty_is_a_fault(train_only_objects, tmp_path):
    data = gtpipe.convert(train_only_objects, tmp_path / "data", split=USUAL).destination
    with pytest.raises(DataError, match=r"'val' is empty.*`strict=True`"):
        gtpipe.process(data, tmp_path / "out", WITH_OBJECTS, strict=True)


def test_a_note_says_when_the_captures_were_split_again(run, train_only_objects, tmp_path):
    result = gtpipe.process(train_only_objects, tmp_path / "again", WITH_OBJECTS, split=USUAL)
    assert result.splits == {"train": 4, "val": 1}
    assert any("'val' was skipped or filtered out" in note and "split again" in note for note in result.notes)
    assert not any("again" in note for note in gtpipe.process(run, tmp_path / "once", WITH_OBJECTS, split=USUAL).notes)
