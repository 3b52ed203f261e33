"""Runs that are damaged, and runs that are only untidy."""

import json
import math
import os
import random
import shutil

import pytest
from opening import open_source

import gtpipe
from gtpipe.errors import DataError, MissingPathError
from gtpipe.perception import Dataset
from gtpipe.perception.io import source_files
from gtpipe.perception.views.subset import Subset

BOXES = "BoundingBox2DAnnotation"


def read_all(root, **options):
    source = open_source(root, **options)
    return source.read(range(len(source)), list(source.schema))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b'{\n "step": 0,\n "captures": [{"id": "ca', "line 3, column 22"),
        (b"[]", "the top value should be an object"),
        (b'{"name": "package"}', "not a SOLO frame"),
        (b'{"step": "\xe9"}', "is not UTF-8 text"),
        (b'{"step": ' + b"9" * 5000 + b"}", "thousands of digits"),
        (b"[" * 100_000, "nested deeper"),
        (b'{"captures": [{"@type": 3}]}', r"captures\[0\].@type should be a string, but is 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_frame_stops_the_scan_or_is_skipped(solo_run, content, cause):
    solo_run.path.write_bytes(content)
    with pytest.raises(DataError, match=f"step0.frame_data.json: .*{cause}.*`on_error='skip'`"):
        open_source(solo_run.root)
    source = open_source(solo_run.root, skip_damaged=True)
    assert [skipped.what for skipped in source.skipped] == ["sequence.0/step0.frame_data.json"]
    assert set(Dataset(Subset.of(source)).table()["step"].to_pylist()) == {1}


def test_a_damaged_top_file_stops_the_scan_or_is_skipped(solo_run):
    (solo_run.root / "annotation_definitions.json").write_text('{"annotationDefinitions": [')
    with pytest.raises(DataError, match=r"annotation_definitions\.json"):
        open_source(solo_run.root)
    assert len(open_source(solo_run.root, skip_damaged=True).skipped) == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [("origin", [1.0]), ("origin", [1, "2"]), ("instanceId", 1.5), ("instanceId", -1), ("labelId", 2**31)],
)
def test_a_wrong_value_is_named_by_its_path(solo_run, key, value):
    solo_run.record(BOXES)["values"][1][key] = value
    with pytest.raises(DataError, match=rf"captures\[\d\].annotations\[\d\].values\[1\].{key} should be"):
        read_all(solo_run.save())


def test_limits(solo_run, monkeypatch):
    solo_run.frame["mine"] = json.loads("[" * 200 + "]" * 200)
    with pytest.raises(DataError, match="limit of 100 levels"):
        read_all(solo_run.save())
    solo_run.capture["dimension"] = [100_000, 100_000]
    with pytest.raises(DataError, match="dimension is 100000x100000"):
        open_source(solo_run.save())
    monkeypatch.setattr(source_files, "MAX_JSON_BYTES", 100)
    with pytest.raises(DataError, match="more than the limit of 100"):
        open_source(solo_run.root)


def slots(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 11)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key][:2] if key == "keypoints" else value[key])


@pytest.mark.parametrize("name", ["sequence.0/step0.frame_data.json", "annotation_definitions.json"])
def test_any_malformed_value_is_read_or_is_a_data_error(solo_run, name):
    (solo_run.folder / "step1.frame_data.json").unlink()
    for image in solo_run.folder.glob("*.camera*.png"):
        image.write_bytes(b"")  # Cells are made but not decoded, which keeps this quick.
    path, rng = solo_run.root / name, random.Random(0)
    value = json.loads(path.read_bytes())
    odd = [None, True, -1, 0, 1.5, 10**400, math.inf, "NaN", "", "\ud800", "a\0", [], [[]], [{}], {}, {"a": 1}]
    by_key = {}
    for parent, key in slots(value):
        by_key.setdefault(key, []).append(parent)
    for key in list(by_key) * 2:
        parent = rng.choice(by_key[key])
        before = parent[key]
        parent[key] = rng.choice(odd)
        if isinstance(parent, dict) and rng.random() < 0.2:
            del parent[key]
        path.write_text(json.dumps(value))
        parent[key] = before
        try:
            read_all(solo_run.root)
        except DataError as error:
            assert name.split("/")[-1] in str(error) or (key == "dimension" and ".png" in str(error))


@pytest.mark.parametrize("name", ["../../a.png", "..\\..\\a.png", "/a.png", "C:\\a.png", "\\\\pc\\d\\a.png"])
def test_a_filename_may_not_lead_outside(solo_run, name):
    solo_run.capture["filename"] = name
    with pytest.raises(DataError, match="leads outside"):
        open_source(solo_run.save())


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_custom_file_may_not_be_a_link_to_the_outside(solo_run, tmp_path):
    (tmp_path / "private.txt").write_text("mine")
    (solo_run.folder / "flow.raw").symlink_to(tmp_path / "private.txt")
    solo_run.capture["annotations"].append({"@type": "Flow", "id": "flow", "filename": "flow.raw"})
    with pytest.raises(DataError, match="link that leads outside"):
        open_source(solo_run.save())


def test_a_frame_that_changes_after_the_scan(solo_run):
    source = open_source(solo_run.root)
    solo_run.record(BOXES)["id"] = "new"
    solo_run.save()
    with pytest.raises(DataError, match="has changed"):
        source.read([0], ["boxes2d"])


def test_a_run_as_people_keep_it(solo_run):
    expected = dict(gtpipe.open(solo_run.root)[0])
    (solo_run.folder / "my images").mkdir()
    solo_run.file().rename(solo_run.folder / "my images" / "caméra.png")
    solo_run.capture.update(filename="my images\\caméra.png", imageFormat="PNG")
    solo_run.record("DepthAnnotation")["measurementStrategy"] = "depth"
    solo_run.record("BoundingBox3DAnnotation")["values"][0]["size"] = ["NaN", "-Infinity", math.inf]
    text = json.dumps(solo_run.frame, indent=2, ensure_ascii=False)
    solo_run.path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    (solo_run.root / "metadata").mkdir()
    for path in solo_run.root.glob("*.json"):
        path.rename(solo_run.root / "metadata" / path.name)
    for stray in ("__MACOSX/sequence.0/._x", "sequence.0/._step0.frame_data.json", "1f/Logs/a", "sequence.7"):
        (solo_run.root / stray).parent.mkdir(parents=True, exist_ok=True)
        (solo_run.root / stray).write_bytes(b"\0\5")

    source = open_source(solo_run.root.rename(solo_run.root.with_name("données 1")))
    row = Dataset(Subset.of(source))[0]
    assert (row["run"], list(source.warnings)) == ("données 1", [])
    assert str(row["boxes3d"][0]["size"]) == "[nan, -inf, inf]"
    for name in ("rgb", "depth"):
        assert row[name].buffer == expected[name].buffer


def test_sequences_sort_as_numbers_and_their_folders_win(solo_run):
    for name in ("sequence.10", "sequence.002", "sequence.0 - Copy"):
        shutil.copytree(solo_run.folder, solo_run.root / name)
    seen = []
    source = open_source(solo_run.root, progress=lambda _, done, total: seen.append((done, total)))
    assert Dataset(Subset.of(source)).table()["sequence"].to_pylist()[::4] == [0, 2, 10]
    assert seen[-1] == (6, 6)
    left_out, disagrees = source.warnings
    assert "sequence.0 - Copy" in left_out and "sequence.002/step0.frame_data.json says 0" in disagrees
    shutil.copytree(solo_run.folder, solo_run.root / "sequence.2")
    with pytest.raises(DataError, match="the same number"):
        open_source(solo_run.root)


def test_paths_that_are_not_datasets(solo_run, tmp_path, monkeypatch):
    with pytest.raises(MissingPathError, match=r"Did you mean '.*run'"):
        open_source(tmp_path / "runn")
    (tmp_path / "empty").mkdir()
    (tmp_path / "run.zip").touch()
    for path, advice in (
        (solo_run.path, "Give its folder"),
        (tmp_path / "run.zip", "Unpack it"),
        (tmp_path / "empty", "Looked for a gtpipe dataset .* a SOLO run .* a legacy run"),
    ):
        with pytest.raises(DataError, match=advice):
            open_source(path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert len(open_source("~/run")) == 4
