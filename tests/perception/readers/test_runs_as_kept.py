"""Runs that were killed, partly copied, renamed, or written by the oldest builds."""

import json
import re
import shutil

import pytest
from legacy_writer import LegacyRun
from opening import open_source
from PIL import Image
from rows import plain, rows_of

import gtpipe
from gtpipe.errors import ArgumentError, DataError, GtpipeWarning

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")


@pytest.fixture
def run(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "solo")


def column(source, name):
    return gtpipe.open(source).table()[name].to_pylist()


def but(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def test_a_sequence_that_is_not_on_disk_gives_one_warning(run):
    for sequence in (2, 4):
        for frame in shutil.copytree(run / "sequence.0", run / f"sequence.{sequence}").glob("*.json"):
            frame.write_text(json.dumps(json.loads(frame.read_bytes()) | {"sequence": sequence}))
    (run / "metadata.json").write_text(json.dumps({"totalSequences": 5, "totalFrames": 10}))
    assert sorted(set(column(run, "sequence"))) == [0, 1, 2, 4]
    [warning] = open_source(run).warnings
    assert "totalSequences is 5 but 4 found" in warning


def test_a_sequence_on_its_own(run, tmp_path):
    expected = but(rows_of(run)[4:], "run", "semantic")  # its classes are numbered from the frames given
    assert but(rows_of(run / "sequence.1"), "run", "semantic") == expected
    assert not open_source(run / "sequence.1").warnings
    moved = (run / "sequence.1").rename(tmp_path / "my kitchen")
    assert but(rows_of(moved), "run", "extras", "metrics", "semantic") == but(expected, "extras", "metrics", "semantic")
    assert set(column(moved, "run")) == {"my kitchen"}


def test_a_renamed_sequence_keeps_its_number_or_takes_a_free_one(run):
    expected = rows_of(run)
    (run / "sequence.1").rename(run / "kitchen")
    assert rows_of(run) == expected and not open_source(run).warnings
    for frame in (run / "kitchen").glob("*.json"):
        frame.write_text(frame.read_text().replace('"sequence": 1', '"sequence": 0'))
    assert column(run, "sequence") == [0] * 4 + [1] * 4
    assert "'kitchen' is 1" in open_source(run).warnings[0]


def test_the_folder_above_several_runs(sample, tmp_path):
    above = tmp_path / "runs"
    for name in ("solo", "solo_1", "download/solo_2", "__MACOSX/solo"):
        shutil.copytree(sample, above / name)
    LegacyRun(sample, above / "5f1c").save()
    (above / ".DS_Store").touch()
    (above / "mean.npy").touch()
    for to in ("arrow", "solo", "npz"):
        assert gtpipe.convert(above, above / "out", to=to, overwrite=True).written == 28
    assert list(dict.fromkeys(column(above, "run"))) == ["5f1c", "solo", "solo_1", "solo_2"]
    with pytest.raises(ArgumentError, match="holds the source"):
        gtpipe.convert(above, above / "solo_1", overwrite=True)


@pytest.mark.parametrize("size", [0, 1, 777, 4001, -2])
def test_a_killed_run_may_end_in_a_cut_off_file(run, size):
    for top in run.glob("*.json"):
        top.unlink()
    (run / "sequence.2").mkdir()
    last, other = run / "sequence.1/step1.frame_data.json", run / "sequence.0/step1.frame_data.json"
    last.write_bytes(last.read_bytes()[:size])
    with pytest.warns(GtpipeWarning, match="stopped in the middle.*step1"):
        assert len(gtpipe.open(run)) == 6
    other.write_bytes(other.read_bytes()[:size])
    with pytest.raises(DataError, match="`on_error='skip'`"):
        gtpipe.open(run)


def test_images_that_were_moved_are_not_guessed_at(run, tmp_path):
    (run / "images").mkdir()
    for path in run.glob("sequence.0/*.[pe][nx][gr]"):
        path.rename(run / "images" / path.name)
    shutil.rmtree(run / "sequence.1")
    with pytest.warns(GtpipeWarning, match=re.escape("looked for sequence.0/step0.camera")):
        gtpipe.convert(run, tmp_path / "data")
    row = gtpipe.open(tmp_path / "data")[0]
    assert row["rgb"] is row["instance"] is None and row["boxes2d"] and row["camera"]["width"] == 192


def test_two_cameras_of_different_sizes(solo_run, tmp_path):
    Image.new("RGB", (1200, 800)).save(solo_run.file())
    solo_run.capture |= {"dimension": [1200.0, 800.0], "matrix": [2.7778, 0, 0, 0, 4.1667, 0, 0, 0, -1.00002]}
    first, second = gtpipe.open(gtpipe.convert(solo_run.save(), tmp_path / "data").destination)[:2]
    assert (first["rgb"].shape, second["rgb"].shape) == ((800, 1200, 3), (144, 192, 3))
    assert [first["camera"][k] for k in ("fx", "fy", "cx", "cy")] == pytest.approx([1666.7, 1666.7, 600, 400], abs=0.05)


def test_the_oldest_solo_has_other_keys(run):
    expected = but(rows_of(run), "metrics", "extras")
    for top in run.glob("*.json"):
        top.unlink()
    (run / "metadata.json").write_text('{"perception_version": "0.8.0-preview.4", "annotators": ["bounding box"]}')
    for frame in run.glob("*/*.json"):
        text = frame.read_text().replace('"matrix"', '"intrinsic"').replace('"color"', '"rgba"')
        frame.write_text(re.sub(r'"(sensor|instance|label)Id"', r'"\1_id"', text))
    assert but(rows_of(run), "metrics", "extras") == expected


@pytest.mark.parametrize(
    "name", ["solo-0.10", "solo-custom-type", "solo-groceries", "solo-multistep", "legacy-cube-3d", ""]
)
def test_unitys_data_converts(real_data, name, tmp_path):
    assert gtpipe.convert(real_data / name, tmp_path / "data").written == len(gtpipe.open(real_data / name)) > 0
    for stored, read in zip(gtpipe.open(tmp_path / "data")[::5], gtpipe.open(real_data / name)[::5], strict=True):
        assert all(plain(stored[column]) == plain(read[column]) for column in read)


@pytest.mark.parametrize("above", [".", ".."])
def test_a_run_beside_the_folders_of_a_legacy_run_is_read_too(sample, tmp_path, above):
    old = LegacyRun(sample, tmp_path / "old").save()
    shutil.copytree(sample, old / "solo")
    assert column(old / above, "run") == ["old"] * 4 + ["solo"] * 8


def test_legacy_chunks_that_are_missing_or_misnamed_are_reported(sample, tmp_path):
    old = LegacyRun(sample, tmp_path / "old")
    before = open_source(old.save()).warnings
    chunks = sorted(old.folder.glob("captures_*.json"))
    chunks[-1].rename(chunks[-1].with_name("captures_009.json"))
    shutil.copy(old.folder / "captures_009.json", old.folder / "captures_010 (1).json")
    assert [each for each in open_source(old.root).warnings if each not in before] == [
        "old: left out what is not named as Unity names it: captures_010 (1).json.",
        f"old: chunks are missing from the numbering: {chunks[-1].name}.",
    ]
