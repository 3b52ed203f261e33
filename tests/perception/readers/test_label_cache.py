"""An export reads the labels that the scan kept, and gets what the frames' JSON gives."""

import collections
import os
import subprocess
import sys
import tempfile

import pytest
from law_sources import family_scene, legacy, solo
from rows import plain

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.dataset import Dataset, find_sources
from gtpipe.perception.readers.solo import label_cache
from gtpipe.perception.readers.solo.runs import SoloRun

LIDAR = {"@type": "Lidar", "id": "lidar", "annotations": []}


@pytest.fixture
def parses(monkeypatch):
    """How often each frame file was parsed."""
    counts, read = collections.Counter(), SoloRun.read
    monkeypatch.setattr(SoloRun, "read", lambda run, file: counts.update([(run.name, file)]) or read(run, file))
    return counts


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.glob("[ila]*/**/*.*")}


def assert_cached_rows_are_the_same(run, folder, **options):
    parsed, cached = (Dataset(find_sources(run).open(cache_folder=each, **options)) for each in (None, folder))
    names = [name for name in parsed.schema if label_cache.has_columns(parsed.schema.select([name]))]
    assert list(folder.iterdir()) and {"camera", "rgb"} <= set(names)
    for ours, theirs in zip(gtpipe.open(cached, columns=names), parsed, strict=True):
        assert {name: plain(ours[name]) for name in names} == {name: plain(theirs[name]) for name in names}


@pytest.mark.parametrize("write", [solo, legacy])
def test_cached_rows_equal_parsed_ones(write, tmp_path, temporary):
    assert_cached_rows_are_the_same(write(tmp_path / "run", scene=family_scene), temporary)


@pytest.mark.parametrize("name", ["solo-0.10", "solo-custom-type", "solo-groceries", "solo-multistep", "legacy-people"])
def test_cached_rows_of_unitys_runs(real_data, name, temporary):
    assert_cached_rows_are_the_same(real_data / name, temporary)


@pytest.mark.parametrize("to", ["yolo", "coco", "voc"])
def test_an_export_parses_each_frame_once_and_leaves_nothing(to, tmp_path, temporary, parses):
    gtpipe.convert([solo(tmp_path / name, sequences=7) for name in "ab"], tmp_path / "out", to=to)
    # Three frames of each run are also read whole, to tell its scenes from those of other runs.
    assert sorted(parses.values()) == [1] * 8 + [2] * 6
    assert not list(temporary.iterdir())


def test_without_room_frames_are_parsed_again(tmp_path, monkeypatch, parses):
    run = solo(tmp_path / "run")
    cached = gtpipe.convert(run, tmp_path / "cached", to="yolo").destination
    monkeypatch.setattr(label_cache, "_MOST_BYTES", 0)
    parses.clear()
    parsed = gtpipe.convert(run, tmp_path / "parsed", to="yolo").destination
    assert min(parses.values()) >= 2
    assert files_in(cached) == files_in(parsed) != {}


def test_skipped_frames_several_cameras_and_missing_files(tmp_path, temporary):
    def edit(frame):
        frame.captures[:0] = [LIDAR, frame.captures[0] | {"id": "rear", "annotations": []}]

    run = solo(tmp_path / "run", sequences=5, edit=edit)
    next(run.glob("sequence.1/*.json")).write_text("[]")
    next(run.glob("sequence.2/*instance*.png")).unlink()
    assert_cached_rows_are_the_same(run, temporary, skip_damaged=True)


def test_damage_that_only_reading_finds_is_named_at_its_place_in_the_file(tmp_path, temporary):
    def edit(frame):
        frame.captures[:] = [LIDAR, frame.captures[0] | {"position": "here"}]

    cached = Dataset(find_sources(solo(tmp_path / "run", edit=edit)).open(cache_folder=temporary))
    with pytest.raises(DataError, match=r"captures\[1\].position should be"):
        gtpipe.open(cached, columns=["camera"])[0]["camera"]


def test_a_damaged_cache_is_not_used(tmp_path, temporary):
    run = solo(tmp_path / "run")
    cached = gtpipe.open(Dataset(find_sources(run).open(cache_folder=temporary)), columns=["boxes2d"])
    (file,) = temporary.iterdir()
    file.write_bytes(file.read_bytes()[:100] + bytes(50))
    assert [row["boxes2d"] for row in cached] == [row["boxes2d"] for row in gtpipe.open(run)]


@pytest.mark.slow
def test_the_folder_of_a_killed_job_is_removed(tmp_path, temporary):
    ended = int(subprocess.check_output([sys.executable, "-c", "import os; print(os.getpid())"]))
    for name in f"gtpipe-job-{ended}-a", f"gtpipe-job-{os.getpid()}-b":
        (temporary / name).mkdir()
    gtpipe.convert(solo(tmp_path / "run"), tmp_path / "out", to="yolo")
    assert [folder.name for folder in temporary.iterdir()] == [f"gtpipe-job-{os.getpid()}-b"]
