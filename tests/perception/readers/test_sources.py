"""Paths, datasets and lists of them as sources, and the registry that tells what a path holds."""

import json

import numpy as np
import pytest
from opening import open_source
from rows import rows_of
from small_runs import save_image, write_solo

import gtpipe
from gtpipe.errors import ArgumentError, DataError, UnknownColumnError
from gtpipe.perception.codecs import image_tensors
from gtpipe.perception.readers import registry
from gtpipe.perception.readers.base import Reader
from gtpipe.perception.readers.common.records import RecordSource

ROTATE = [{"use": "affine", "angle": 30}]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return write_solo(folder / "a", sequences=5), write_solo(folder / "b", sequences=2, seed=1)


def keys(src):
    return [(row["run"], row["sequence"]) for row in gtpipe.open(src)]


def test_a_dataset_opens_as_the_rows_and_columns_that_it_shows(runs):
    data = gtpipe.open(runs[0], columns=["rgb", "boxes2d"])[::-2]
    assert rows_of(data) == rows_of(gtpipe.open(runs[0], columns=["rgb", "boxes2d"]))[::-2]
    assert gtpipe.open(data, columns="RGB").columns[4:] == ["rgb"]
    with pytest.raises(UnknownColumnError):
        gtpipe.open(data, columns="instance")


def test_a_converted_dataset_has_its_rows_in_key_order_and_keeps_their_splits(runs, tmp_path):
    whole = gtpipe.convert(runs[0], tmp_path / "whole", split="train=0.6,val=0.4").destination
    part = gtpipe.convert(gtpipe.open(whole, columns=["boxes2d"])[::-2], tmp_path / "part").destination
    assert rows_of(part) == rows_of(gtpipe.open(whole, columns=["boxes2d", "split"]))[::2]


def test_a_slice_is_split_as_its_source_is(runs, tmp_path):
    run = write_solo(tmp_path / "run", ["boxes"], sequences=12)
    whole, part = (
        gtpipe.open(gtpipe.convert(src, tmp_path / name, split="train=0.5,val=0.5").destination).table()["split"]
        for name, src in (("whole", run), ("part", gtpipe.open(run)[4:]))
    )
    assert part == whole[4:]


def test_datasets_and_paths_merge(runs):
    a, b = runs
    merged = gtpipe.open([gtpipe.open(a, columns=["rgb", "boxes2d"])[3:], b])
    assert keys(merged) == [("a", 3), ("a", 4), ("b", 0), ("b", 1)]
    assert [row["metrics"] is None for row in merged] == [True, True, False, False]
    assert merged[0]["boxes2d"] == gtpipe.open(a)[3]["boxes2d"]


def test_a_merge_of_chosen_columns_still_measures_boxes_by_the_mask(runs):
    def boxes(src):
        return [batch["boxes2d"][0] for batch in gtpipe.batches(src, ROTATE, columns=["boxes2d"], batch_size=1)]

    chosen = [gtpipe.open(run, columns=["rgb", "boxes2d"]) for run in runs]
    assert gtpipe.open(chosen).columns[4:] == ["rgb", "boxes2d"]
    assert boxes(chosen) == boxes([chosen[0], runs[1]]) == boxes(list(runs))


def test_a_merge_with_chosen_columns_keeps_transparency_that_opening_did_not_see(runs, tmp_path):
    glass = write_solo(tmp_path / "glass", sequences=3)
    pixels = np.full((48, 64, 4), 7, "u1")
    save_image(glass / "sequence.1" / "step0.camera.png", pixels)
    chosen = gtpipe.open(runs[0], columns=["rgb"])
    assert "alpha" not in gtpipe.open([chosen, glass]).columns
    kept = gtpipe.open(gtpipe.convert([chosen, glass], tmp_path / "kept").destination)
    assert np.array_equal(kept[-2]["alpha"], pixels[..., 3])
    assert "alpha" not in gtpipe.convert([chosen, runs[1]], tmp_path / "opaque").schema
    assert "alpha" in gtpipe.convert(gtpipe.open(runs[0], columns=["alpha"]), tmp_path / "asked").schema


def test_merges_that_leave_out_different_columns_do_not_resume_each_other(runs):
    one, other = (open_source([gtpipe.open(runs[0], columns=[name]), runs[1]]) for name in ("metrics", "extras"))
    assert one.fingerprint() != other.fingerprint()


def test_parts_of_one_source_keep_their_keys_and_may_not_overlap(runs):
    data = gtpipe.open(runs[0])
    assert keys([data[3:], gtpipe.open(runs[0])[:1]]) == [("a", 0), ("a", 3), ("a", 4)]
    for twice in ([data[:3], data[2:]], [data[:1], runs[0]]):
        with pytest.raises(ArgumentError, match="given twice"):
            gtpipe.open(twice)


def test_column_names_match_in_any_case(runs, tmp_path):
    data = gtpipe.open(runs[0], columns=[" Boxes2D", "RGB", "Camera"])
    row = data[0]
    assert row["RGB"] is row["rgb"] and "Rgb" in row and 0 not in row
    assert data.labels("BOXES2D") == data.labels("boxes2d") != {}

    rows = [{"photo": np.zeros((2, 2, 3), "u1"), "ids": np.ones((2, 2), "i4"), "a": row["camera"], "b": row["camera"]}]
    kinds = {"PHOTO": "rgb", "Ids": "semantic", "A": "camera", "B": "camera"}
    cameras = {"Photo": "B", "IDS": "b"}
    schema = gtpipe.write(tmp_path / "own", rows, kinds=kinds, labels={"IDS": {1: "road"}}, cameras=cameras).schema
    assert (schema["photo"].kind.name, schema["photo"].camera, schema["ids"].labels) == ("rgb", "b", {1: "road"})
    assert gtpipe.open(tmp_path / "own", kinds={"PHOTO": "image"}).schema["photo"].kind.name == "image"


class AlbumReader(Reader):
    """A toy format: album.json has each image's size, and the box of its cat."""

    looks_for = "an album (album.json)"

    def find(self, path):
        return [path] if (path / "album.json").is_file() else []

    def open(self, path, options):
        rows = [
            {"rgb": image_tensors.rgb(path / name, tuple(each["size"])), "boxes2d": [{"label": "cat", **each["box"]}]}
            for name, each in json.loads((path / "album.json").read_bytes()).items()
        ]
        return RecordSource("album", path.name, rows, {"rgb": "rgb"}, files=[path])


def test_a_reader_in_the_registry_is_all_that_a_format_needs(runs, tmp_path, monkeypatch):
    album, box = tmp_path / "albums" / "cats", {"x": 1, "y": 0, "width": 2, "height": 2}
    pixels = np.arange(2 * 4 * 3, dtype="u1").reshape(2, 4, 3)
    save_image(album / "0.png", pixels)
    (album / "album.json").write_text(json.dumps({"0.png": {"size": [2, 4], "box": box}}))
    with pytest.raises(DataError, match="is not a dataset"):
        gtpipe.open(album)

    known = registry.reader_named
    monkeypatch.setitem(registry.READERS, "album", "")
    monkeypatch.setattr(registry, "reader_named", lambda name: AlbumReader() if name == "album" else known(name))
    assert keys([album.parent, runs[1]]) == [("b", 0), ("b", 1), ("cats", 0)]
    assert open_source(album).fingerprint()
    [row] = gtpipe.open(gtpipe.convert(album, tmp_path / "data").destination)
    assert np.array_equal(row["rgb"], pixels)
    assert row["boxes2d"] == [{"instance_id": 1, "label_id": 1, "label": "cat", **box}]
