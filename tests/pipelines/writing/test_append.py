"""Adding runs to a dataset: the result is that of a merge, and nothing that was there changes."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rows import rows_in, rows_of
from small_runs import Rectangle, write_solo

import gtpipe
from gtpipe.errors import ArgumentError, DataError, DestinationExistsError
from gtpipe.pipelines.runtime import processes
from gtpipe.pipelines.steps.declaration import BuiltInStep
from gtpipe.pipelines.writing import shards

GOLDEN = Path(__file__).parents[2] / "golden"
SPLIT = "train=0.7,val=0.3"
FLIP = [{"use": "flip"}]

# Appends, and kills itself just before the first change to the file system whose description has some text.
KILLED = """
import os, signal, sys, gtpipe
from gtpipe.pipelines.writing import shards
shards.shard_size = lambda *_: 3
source, data, moment = sys.argv[1:]
def hook(event, arguments):
    if event in ("os.link", "os.remove") and moment in f"{event} {os.path.basename(arguments[0])}":
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
gtpipe.convert(source, data, append=True)
"""


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(shards, "shard_size", lambda *_: 3)


def append(source, data, **options):
    return gtpipe.convert(source, data, append=True, **options)


def files(data):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in data.glob("[ct]*/**/*.*")}


def splits(source):
    return {tuple(row.values())[:4]: row["split"] for row in gtpipe.open(source).metadata().to_pylist()}


def pallets(number):
    return [Rectangle(1, "pallet", (3 + number, 4, 20, 9)), Rectangle(2, "cone", (40, 20, 8, 8))]


@pytest.fixture
def data(tmp_path):
    """A dataset of the run `m`."""
    return gtpipe.convert(write_solo(tmp_path / "m", sequences=4), tmp_path / "data").destination


def test_the_result_is_that_of_a_merge_and_no_file_changes(tmp_path):
    first = write_solo(tmp_path / "m", ["boxes", "semantic", "instance", "count"], sequences=10)
    other = {"scene": pallets, "labels": {"pallet": 1, "cone": 2}, "first_sequence": 8, "sequences": 7}
    before = write_solo(tmp_path / "a", ["boxes", "semantic", "depth", "boxes3d", "count"], **other)
    after = write_solo(tmp_path / "z", ["instance"], first_sequence=20, seed=2)
    data = gtpipe.convert(first, tmp_path / "data", split=SPLIT, split_seed=4).destination
    merged = gtpipe.convert([data, before, after], tmp_path / "merged").destination
    old, old_files, old_splits = gtpipe.open(data), files(data), splits(data)

    assert append(before, data).written == 7 and append([first, before, after], data).written == 3
    grown = gtpipe.open(data)
    assert rows_of(data) == rows_of(merged) and grown.metadata().equals(gtpipe.open(merged).metadata())
    assert dict(grown.schema) == dict(gtpipe.open(merged).schema)
    assert old_files.items() <= files(data).items() and old_splits.items() <= splits(data).items()
    assert grown.labels("boxes2d") == old.labels("boxes2d") | {5: "pallet"}
    assert [box["label_id"] for box in grown[0]["boxes2d"]] == [5, 3] and grown[7]["depth"] is None
    assert all(splits(data)["a", n, 0, "camera"] == old_splits["m", n, 0, "camera"] for n in (8, 9))
    assert gtpipe.validate(data).errors == gtpipe.validate(merged).errors
    for source in data, merged:
        gtpipe.convert(source, tmp_path / f"{source.name}.yolo", to="yolo")
    labels = [{f.name: f.read_bytes() for f in tmp_path.glob(f"{n}.yolo/labels/*/*")} for n in ("data", "merged")]
    assert len(labels[0]) == 20 and labels[0] == labels[1]


def test_a_run_that_has_grown_adds_only_its_new_captures(tmp_path):
    run, data = write_solo(tmp_path / "m", sequences=2, steps=2, top_files=False), tmp_path / "data"
    append(run, data, split="train=0.5,val=0.5")  # there is no dataset yet
    append(write_solo(tmp_path / "z", first_sequence=30, seed=1), data)
    old_splits = splits(data)
    write_solo(run, sequences=6, steps=2)
    result = append(run, data)
    assert result.written == 8 and "passed over: 4" in " ".join(result.notes)
    assert old_splits.items() <= splits(data).items()
    assert [row["rgb"] for row in rows_of(data)] == [row["rgb"] for row in rows_of([run, tmp_path / "z"])]
    manifests = list(data.glob("manifest/*"))
    moved = shutil.copytree(run, tmp_path / "elsewhere" / "renamed")
    assert append(run, data).written == append(moved, data).written == 0 and list(data.glob("manifest/*")) == manifests


def test_rows_between_stored_ones_take_their_place_and_their_scenes_split(tmp_path):
    run, data = write_solo(tmp_path / "m", sequences=10, steps=2), tmp_path / "data"
    gtpipe.convert(run, data, where="step = 1 AND sequence != 4", split=SPLIT)
    assert append(run, data, where="sequence < 5").written == 6 and append(run, data).written == 5
    whole = gtpipe.convert(run, tmp_path / "whole", split=SPLIT).destination
    assert rows_of(data) == rows_of(whole) and gtpipe.open(data).table().equals(gtpipe.open(whole).table())
    fed = (rows_in(gtpipe.batches(each, split="train", shuffle=True, columns=["rgb"])) for each in (data, whole))
    assert next(fed) == next(fed)


def test_another_run_of_the_same_name_is_added_under_another(data, tmp_path):
    other = write_solo(tmp_path / "week 2" / "m", sequences=4, seed=7)  # the same scenes, with other pixels
    result = append(other, data)
    assert result.written == 4 and "this one is 'week 2/m'" in " ".join(result.notes)
    assert [row["rgb"] for row in rows_of(gtpipe.open(data).where("run = 'week 2/m'"))] == [
        row["rgb"] for row in rows_of(other)
    ]
    assert append([other, tmp_path / "m"], data).written == 0
    write_solo(other, sequences=4, seed=8)  # rendered again into the same folder
    assert append(other, data).written == 4 and gtpipe.info(data)["runs"] == ["2/m", "m", "week 2/m"]


def test_a_run_that_was_changed_is_not_taken_for_either(data, tmp_path):
    write_solo(tmp_path / "m", first_sequence=3, sequences=2, seed=7)
    with pytest.raises(ArgumentError, match="in part like the dataset's 'm'"):
        append(tmp_path / "m", data)


def test_files_of_the_same_name_are_told_apart_by_their_values(tmp_path):
    for value, rows, written in (1, 3, 3), (2, 3, 3), (1, 4, 1):
        np.save(tmp_path / "x.npy", np.arange(rows * 4, dtype="f4").reshape(rows, 2, 2) + value)
        assert append(tmp_path / "x.npy", tmp_path / "data").written == written


def test_a_repaired_capture_is_added_and_no_longer_listed(tmp_path):
    run, data = write_solo(tmp_path / "m", sequences=5), tmp_path / "data"
    content = (image := run / "sequence.3" / "step0.camera.png").read_bytes()
    image.write_bytes(content[:-200])
    assert [append(run, data, on_error="skip").written for _ in range(2)] == [4, 0]
    assert len(gtpipe.info(data)["skipped"]) == 1
    image.write_bytes(content)
    assert append(run, data).written == 1 and rows_of(data) == rows_of(run) and not gtpipe.info(data)["skipped"]


def test_splits_follow_the_dataset(data, tmp_path):
    new = write_solo(tmp_path / "n", sequences=14, seed=1)
    append(new, data, split="train=0.5,val=0.5")
    found = splits(data)
    # The stored rows were all train, and so are other renders of their scenes.
    assert {found[run, n, 0, "camera"] for run in "mn" for n in range(4)} == {"train"} and "val" in found.values()
    held_out = gtpipe.convert(tmp_path / "m", tmp_path / "held out", split="test=1").destination
    assert append(new, held_out).splits == {"test": 14}
    again = gtpipe.convert(write_solo(tmp_path / "o", seed=2), tmp_path / "o.data", split="val=1").destination
    with pytest.raises(ArgumentError, match="One scene is stored in two splits"):
        append(again, data)


@pytest.mark.parametrize("layout", ["packed", "plain"])
def test_a_dataset_of_format_1(layout, tmp_path):
    data = shutil.copytree(GOLDEN / layout, tmp_path / "data")
    old, old_files = rows_of(data), files(data)
    new = write_solo(tmp_path / "a", ["boxes", "instance"], sequences=2)
    merged = gtpipe.convert([data, new], tmp_path / "merged").destination
    append(new, data)
    assert rows_of(data) == rows_of(merged) and old_files.items() <= files(data).items()
    assert [{name: row[name] for name in old[0]} for row in rows_of(data)[2:]] == old
    assert gtpipe.info(data)["layout"] == {"packed": "compact", "plain": "plain"}[layout]
    assert len(gtpipe.open(data).where("boxes2d_count = 2")) == 2


def test_processed_and_raw_rows_are_not_mixed(data, tmp_path):
    def process(source, dst, steps=FLIP, **options):
        return gtpipe.process(source, dst, steps, backend="cpu", **options)

    new, flipped = write_solo(tmp_path / "n", seed=1), process(tmp_path / "m", tmp_path / "flipped").destination
    with pytest.raises(ArgumentError, match="went through flip, but the new ones through no steps"):
        append(new, flipped)
    with pytest.raises(ArgumentError, match="went through no steps, but the new ones through flip"):
        append(flipped, data)
    write_solo(tmp_path / "m", sequences=5)
    assert process([tmp_path / "m", new], flipped, append=True).written == 4
    assert rows_of(flipped) == rows_of(process([tmp_path / "m", new], tmp_path / "both").destination)


def test_a_dataset_that_records_fewer_settings_has_the_same_steps(tmp_path, monkeypatch):
    source, data = write_solo(tmp_path / "m", sequences=2), tmp_path / "data"
    pipeline = {"keep": "camera", "step": [{"use": "random_affine", "shift": 0.1}]}
    settings, newer = BuiltInStep.settings, ("probability", "mask_fill")
    with monkeypatch.context() as patch:
        patch.setattr(BuiltInStep, "settings", lambda step: {k: v for k, v in settings(step).items() if k not in newer})
        gtpipe.process(source, data, pipeline, backend="cpu")
    write_solo(source, sequences=3)
    with pytest.raises(ArgumentError, match="those with other settings"):
        gtpipe.process(source, data, pipeline | {"step": [pipeline["step"][0] | {"mask_fill": -1}]}, append=True)
    assert gtpipe.process(source, data, pipeline, backend="cpu", append=True).written == 1


def test_pinned_classes_are_no_step(tmp_path):
    data = gtpipe.convert(write_solo(tmp_path / "m"), tmp_path / "data", classes="truck,cone,barrel,crate").destination
    append(write_solo(tmp_path / "n", scene=pallets, labels={"pallet": 1, "cone": 2}), data)
    assert gtpipe.open(data).labels("boxes2d") == {1: "truck", 2: "cone", 3: "barrel", 4: "crate", 5: "pallet"}


def test_what_would_change_stored_rows_is_refused(data, tmp_path):
    for options in {"to": "coco"}, {"overwrite": True}, {"resplit": True}, {"layout": "plain"}:
        with pytest.raises(ArgumentError, match=f"`{next(iter(options))}="):
            append(tmp_path / "m", data, **options)
    with pytest.raises(ArgumentError, match="holds an export"):
        append(data, gtpipe.convert(data, tmp_path / "npz", to="npz").destination)
    few = write_solo(tmp_path / "few", ["keypoints"], joints=("left_corner", "right_corner"), edit=two_joints)
    with pytest.raises(ArgumentError, match="has joints that"):
        append(write_solo(tmp_path / "n", ["keypoints"], seed=1), gtpipe.convert(few, tmp_path / "k").destination)


def two_joints(frame):
    for each in frame.record("keypoints")["values"]:
        del each["keypoints"][2]


def test_a_manifest_whose_order_loses_a_row_is_damaged(data, tmp_path, monkeypatch):
    monkeypatch.setattr("gtpipe.perception.store.appender._order", lambda *_: [(4, 3), (1, 4)])
    append(write_solo(tmp_path / "a", seed=1), data)
    with pytest.raises(DataError, match="each row once"):
        gtpipe.open(data)


def test_a_trainer_is_not_disturbed(data, tmp_path):
    expected, unread = rows_of(data), gtpipe.open(data)
    epoch = iter(gtpipe.batches(data, batch_size=1, columns=["rgb"]))
    first = next(epoch)
    append(write_solo(tmp_path / "a", seed=1), data)
    assert [row["rgb"] for row in rows_in([first, *epoch])] == [row["rgb"] for row in expected]
    assert rows_of(unread) == expected and len(rows_in(gtpipe.batches(data, columns=["rgb"]))) == 7
    # One that had just listed the manifests still finds the one that it saw.
    assert len(json.loads((data / "manifest" / "00000001.json").read_bytes())["shards"]) == 2


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("moment", "rows", "written"), [("os.link", 4, 3), ("os.remove unfinished-0", 7, 0)])
def test_a_kill_before_or_after_the_commit_loses_nothing(data, tmp_path, moment, rows, written):
    new = write_solo(tmp_path / "a", seed=1)
    expected = rows_of([data, new])
    assert subprocess.run([sys.executable, "-c", KILLED, new, data, moment]).returncode == -signal.SIGKILL
    assert rows_of(data) == expected[-rows:]
    result = append(new, data)
    assert result.written == result.resumed == written
    assert rows_of(data) == expected and gtpipe.validate(data).ok and not list(data.glob("unfinished*"))


@pytest.mark.parametrize("moment", ["Scanning", "Writing"])
def test_of_two_writers_one_is_told_and_nothing_is_lost(data, tmp_path, moment):
    runs, errors = [write_solo(tmp_path / name, seed=seed) for seed, name in enumerate("ab")], []
    expected, others = rows_of([data, *runs]), [runs[1]]

    def attempt(run, **options):
        try:
            append(run, data, workers=1, **options)
        except DestinationExistsError as error:
            errors.append((run, str(error)))

    def meanwhile(doing, done, total):
        if doing.startswith(moment) and others:
            attempt(others.pop())

    attempt(runs[0], progress=meanwhile)
    [(loser, message)] = errors
    assert "overwrite" not in message and len(gtpipe.open(data)) == 7
    append(loser, data)
    assert rows_of(data) == expected and gtpipe.validate(data).ok


def test_on_worker_processes(data, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_FEWEST_ROWS", 0)
    monkeypatch.setattr(processes, "_LEAST_WORK", 0)
    new = write_solo(tmp_path / "a", ["boxes", "count"], sequences=9, scene=pallets, labels={"pallet": 1, "cone": 2})
    expected = rows_of([data, gtpipe.open(new)[1:]])
    result = append(new, data, where="sequence > 0 AND count_pallet = 1", workers=2)
    assert rows_of(data) == expected and "Ran on threads" not in " ".join(result.notes)


def test_photos_that_were_put_into_a_folder(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (12, 24, 32, 3), np.uint8)
    for number, written in (5, 5), (12, 7), (12, 0):
        for at in range(number):
            Image.fromarray(pixels[at]).save(folder / f"IMG_{at}.jpg")
        assert append(folder, tmp_path / "data").written == written
    assert rows_of(tmp_path / "data") == rows_of(folder)


def test_a_run_without_splits_gets_its_shares_when_it_is_added_with_a_split_source(tmp_path):
    first, second, third = (
        write_solo(tmp_path / name, ["boxes"], sequences=10, first_sequence=10 * at) for at, name in enumerate("abc")
    )
    data = gtpipe.convert(first, tmp_path / "data", split=SPLIT).destination
    append([gtpipe.convert(second, tmp_path / "stored", split=SPLIT).destination, third], data)
    assert [split for key, split in splits(data).items() if key[0] == "c"].count("val") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_job_leaves_no_source_mapped_which_windows_could_not_replace(tmp_path):
    gc.disable()
    try:
        for value, rows in (1, 3), (2, 3), (1, 4):
            np.save(tmp_path / "x.npy", np.arange(rows * 4, dtype="f4").reshape(rows, 2, 2) + value)
            append(tmp_path / "x.npy", tmp_path / "data")
            assert str(tmp_path / "x.npy") not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
