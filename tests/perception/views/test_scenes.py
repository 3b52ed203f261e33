"""A scene is in one split, however it is named, copied, processed or merged."""

import json
import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from small_runs import Rectangle, crate_and_cone, write_legacy, write_solo

import gtpipe
from gtpipe.errors import UsageError

USUAL = "train=0.8,val=0.2"
THREE = "train=0.6,val=0.2,test=0.2"
FLIP = [{"use": "flip"}]


def splits_by_image(source):
    found = defaultdict(set)
    for row in gtpipe.open(source):
        found[row["rgb"].numpy().tobytes()].add(row["split"])
    return dict(found)


def splits_by_key(source, *keys):
    rows = gtpipe.open(source).table().to_pylist()
    found = defaultdict(set)
    for row in rows:
        found[tuple(row[key] for key in keys)].add(row["split"])
    assert all(len(each) == 1 for each in found.values())
    return {key: each.pop() for key, each in found.items()}


def other_scenes(shift):
    return lambda number: [Rectangle(1, "crate", (2 + shift, 3 + number % 20, 9 + number // 20, 9))]


@pytest.fixture
def convert(tmp_path_factory):
    return lambda source, **options: gtpipe.convert(source, tmp_path_factory.mktemp("out"), **options).destination


@pytest.fixture
def run(tmp_path):
    return write_solo(tmp_path / "solo", ["boxes"], sequences=20)


@pytest.mark.parametrize("sequences", [2, 3, 7, 20])
def test_two_renders_of_one_scenario_are_split_alike(sequences, tmp_path, convert):
    first = write_solo(tmp_path / "solo", ["boxes"], sequences=sequences)
    second = write_solo(tmp_path / "solo_1", ["instance"], sequences=sequences, seed=5, top_files=False)
    found = splits_by_key(convert([first, second], split=USUAL), "sequence")
    assert Counter(found.values())["val"] in {max(sequences // 5, 1), -(-sequences // 5)}


def test_renaming_a_run_or_renumbering_its_folders_moves_nothing(run, convert):
    before = splits_by_image(convert(run, split=USUAL))
    city = run.rename(run.with_name("city"))
    for number in range(20):
        (city / f"sequence.{number}").rename(city / f"sequence.{number + 103}")
    assert splits_by_image(convert(city, split=USUAL)) == before


@pytest.mark.parametrize("iteration_metric", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_legacy_run_that_loses_its_first_chunk_keeps_its_splits(steps, iteration_metric, tmp_path, convert):
    run = write_legacy(
        tmp_path / "old", ["boxes"], sequences=20, steps=steps, chunk_size=7, iteration_metric=iteration_metric
    )
    before = splits_by_image(convert(run, split=USUAL))
    (run / "Dataset" / "captures_000.json").unlink()
    after = splits_by_image(convert(run, split=USUAL))
    assert len(after) == len(before) - 7 and all(before[picture] == split for picture, split in after.items())


@pytest.mark.parametrize("sequences", [1, 2])
def test_ten_short_runs_split_eight_to_two_and_their_copies_follow(sequences, tmp_path, convert):
    runs = [
        write_solo(tmp_path / str(n) / "solo", ["boxes"], sequences=sequences, steps=2, scene=other_scenes(n))
        for n in range(10)
    ]
    assert Counter(splits_by_key(convert(runs, split=USUAL), "run", "sequence").values()) == {
        "train": 8 * sequences,
        "val": 2 * sequences,
    }
    copies = [shutil.copytree(run, tmp_path / f"copy{n}") for n, run in enumerate(runs[:4])]
    assert all(len(each) == 1 for each in splits_by_image(convert([*runs, *copies], split=USUAL)).values())


def test_short_runs_that_were_copied_into_one_folder_are_still_told_apart(tmp_path, convert):
    for n in range(10):
        run = write_solo(tmp_path / str(n), ["boxes"], sequences=1, scene=other_scenes(n))
        shutil.copytree(run / "sequence.0", tmp_path / "all" / f"sequence.{n}")
    assert Counter(splits_by_key(convert(tmp_path / "all", split=USUAL), "sequence").values()) == {"train": 8, "val": 2}


@pytest.mark.parametrize("to", ["arrow", "solo", "npz"])
def test_a_processed_copy_goes_with_its_source(to, tmp_path, convert):
    runs = [write_solo(tmp_path / f"run{n}", ["boxes"], sequences=1, scene=other_scenes(n)) for n in range(5)]
    flipped = gtpipe.process(runs, tmp_path / "flipped", FLIP, to=to, backend="cpu").destination
    by_width = defaultdict(list)
    for row in gtpipe.open(convert([*runs, flipped], split=USUAL)):
        x = row["boxes2d"][0]["x"]
        by_width[min(x, 64 - 9 - x)].append(row["split"])
    assert sorted(by_width.values()) == [["train", "train"]] * 4 + [["val", "val"]]


def test_stored_splits_stay_and_new_scenes_get_the_stored_shares(run, tmp_path, convert):
    data = convert(run, split=THREE, split_seed=9)
    stored = splits_by_key(data, "run", "sequence")
    new = write_solo(tmp_path / "new", ["boxes"], sequences=40, scene=other_scenes(1))
    alone = splits_by_key(convert(new, split=THREE, split_seed=9), "run", "sequence")
    assert Counter(alone.values()) == {"train": 24, "val": 8, "test": 8}
    for merged in ([data, new], [new, data], convert([new, data])):
        assert splits_by_key(merged, "run", "sequence") == stored | alone

    again = gtpipe.convert([data, new], tmp_path / "again", split=USUAL, split_seed=1)
    assert stored.items() <= splits_by_key(again.destination, "run", "sequence").items()
    assert any("`resplit=True`" in note for note in again.notes)
    moved = splits_by_key(convert(data, split=USUAL, resplit=True), "run", "sequence")
    assert Counter(moved.values()) == {"train": 16, "val": 4}


def test_a_split_that_only_moving_scenes_could_fill_needs_resplit(run, convert):
    with pytest.raises(UsageError, match=r"'test' would be empty.*`resplit=True`"):
        convert(convert(run, split=USUAL), split=THREE)


def test_sources_that_store_a_scene_in_two_splits_need_resplit(run, convert):
    both = [convert(run, split=USUAL, split_seed=seed) for seed in (0, 1)]
    assert splits_by_key(both[0], "sequence") != splits_by_key(both[1], "sequence")
    for attempt in (lambda: convert(both), lambda: gtpipe.open(both, split="train")):
        with pytest.raises(UsageError, match=r"stored in two splits.*`resplit=True`"):
            attempt()
    assert len(splits_by_key(convert(both, resplit=True), "sequence")) == 20


def test_a_users_own_splits_stay_in_a_merge(run, tmp_path):
    rows = [{"x": 1, "split": split} for split in [None, "train", "train", "val"] * 5]
    merged = splits_by_key([gtpipe.write(tmp_path / "own", rows).destination, run], "run", "sequence")
    assert [split for (name, _), split in merged.items() if name == "own"] == ["train", "train", "train", "val"] * 5
    assert Counter(split for (name, _), split in merged.items() if name == "solo") == {"train": 15, "val": 5}


def test_the_split_survives_every_way_out_and_back(run, tmp_path, convert):
    data = convert(run, split=THREE, split_seed=4)
    expected = splits_by_image(data)
    solo, npz = convert(data, to="solo"), convert(data, to="npz")
    narrow = gtpipe.write(tmp_path / "narrow", gtpipe.open(data, columns=["rgb"])).destination
    for source in (solo, list(npz.glob("[tv]*")), narrow, [solo / "val", run], convert(convert(solo), to="solo")):
        assert splits_by_image(source) == expected


@pytest.mark.parametrize("sequences", range(3, 8))
def test_no_split_is_empty_while_there_are_enough_scenes(sequences, tmp_path):
    rows = [{"x": 1}] * sequences
    for seed in range(3):
        result = gtpipe.write(tmp_path / str(seed), rows, split="train=0.98,val=0.01,test=0.01", split_seed=seed)
        assert result.splits == {"train": sequences - 2, "val": 1, "test": 1}


def test_no_split_is_emptied_by_skipped_or_filtered_captures(run, tmp_path, convert):
    train = [key for (key,), split in splits_by_key(convert(run, split=USUAL), "sequence").items() if split == "train"]
    few = write_solo(tmp_path / "few", ["boxes"], sequences=20, scene=lambda n: crate_and_cone(n) * (n in train[:5]))
    with_objects = [{"use": "filter_frames", "min_objects": 1}]
    assert gtpipe.process(few, tmp_path / "a", with_objects, split=USUAL).splits == {"train": 4, "val": 1}
    for number in set(range(20)) - set(train[:5]):
        (run / f"sequence.{number}" / "step0.camera.png").unlink()
    assert gtpipe.convert(run, tmp_path / "b", to="yolo").splits == {"train": 4, "val": 1}


def test_one_sequence_is_split_by_time_or_not_at_all(tmp_path, convert):
    run = write_solo(tmp_path / "solo", ["boxes"], sequences=1, steps=20, cameras=("left", "right"))
    with pytest.raises(UsageError, match="`split_by='time'`"):
        gtpipe.convert(run, tmp_path / "out", split=USUAL)
    assert not (tmp_path / "out").exists()
    data = convert(run, split="val=0.2,train=0.8", split_by="time")
    assert list(splits_by_key(data, "step").values()) == ["train"] * 16 + ["val"] * 4
    assert splits_by_key([data, run], "step") == splits_by_key(data, "step")
    assert json.loads((convert(run, to="yolo") / "export.json").read_text())["splits"] == {"train": 40}


def test_a_large_source_is_split_as_its_first_rows_are(tmp_path):
    few, many = (
        splits_by_key(gtpipe.write(tmp_path / str(count), [{"x": 1}] * count, split=THREE).destination, "sequence")
        for count in (50, 5000)
    )
    assert few.items() <= many.items() and Counter(many.values()) == {"train": 3000, "val": 1000, "test": 1000}


@pytest.mark.parametrize("sequences", range(3, 7))
@pytest.mark.parametrize("seed", range(3))
def test_renders_with_nothing_in_common_still_share_their_iterations(sequences, seed, tmp_path, convert):
    runs = [
        write_solo(tmp_path / labeler, [labeler], sequences=sequences, seed=number)
        for number, labeler in enumerate(["boxes", "semantic", "keypoints", "boxes3d"])
    ]
    partial = write_solo(tmp_path / "partial", ["depth"], first_sequence=sequences - 1, sequences=1, seed=9)
    assert len(splits_by_key(convert([*runs, partial], split=THREE, split_seed=seed), "sequence")) == sequences
    stored = convert(runs[0], split=THREE, split_seed=seed)
    assert splits_by_key([stored, *runs[1:], partial], "sequence") == splits_by_key(stored, "sequence")


@pytest.mark.parametrize("first_sequence", [0, 8])
def test_renders_with_other_labelers_that_are_stored_in_two_splits_need_resplit(first_sequence, run, tmp_path, convert):
    again = write_solo(tmp_path / "again", ["semantic"], first_sequence=first_sequence, sequences=20)
    other = write_solo(tmp_path / "other", ["boxes"], sequences=20, scene=other_scenes(1))
    stored = convert(run, split=USUAL)
    flipped = gtpipe.process(again, tmp_path / "flipped", FLIP, split=USUAL, split_seed=1).destination
    with pytest.raises(UsageError, match="stored in two splits"):
        convert([stored, flipped, convert(again, split=USUAL, split_seed=1)])
    assert len(gtpipe.open(convert([stored, convert(other, split=USUAL, split_seed=1)]))) == 40


def test_a_held_out_set_takes_only_its_own_scenes(run, tmp_path, convert):
    test = convert(write_solo(tmp_path / "held", ["boxes"], sequences=5, scene=other_scenes(1)), split="test=1")
    again = write_solo(tmp_path / "again", ["semantic"], sequences=5, scene=other_scenes(1))
    found = splits_by_key([test, run, again], "run")
    assert found == {("held",): "test", ("again",): "test", ("solo",): "train"}

    data = convert(run, split=USUAL)
    new = write_solo(tmp_path / "new", ["boxes"], first_sequence=20, sequences=20)
    for sources in ([test, data, new], [new, data, test]):
        found = splits_by_key(sources, "run", "sequence")
        assert Counter(split for (name, _), split in found.items() if name == "new") == {"train": 16, "val": 4}


def test_videos_that_start_alike_are_different_scenes_and_their_cut_copies_follow(tmp_path, convert):
    def video(n):
        return lambda step: other_scenes(n if step else 0)(step)

    runs = [write_solo(tmp_path / f"v{n}", ["boxes"], sequences=1, steps=7, scene=video(n)) for n in range(10)]
    copies = [shutil.copytree(run, tmp_path / f"copy{n}") for n, run in enumerate(runs)]
    for n, copy in enumerate(copies):
        (copy / "sequence.0" / f"step{n % 2 * 6}.frame_data.json").unlink()
    found = splits_by_key(convert([*runs, *copies], split=USUAL), "run")
    assert Counter(found.values()) == {"train": 16, "val": 4}
    assert all(found[f"v{n}",] == found[f"copy{n}",] for n in range(10))

    stored, other = convert(runs, split=USUAL), write_solo(tmp_path / "other", ["boxes"], sequences=3)
    assert (
        splits_by_key(stored, "run", "sequence").items()
        <= splits_by_key(convert([stored, other]), "run", "sequence").items()
    )


@pytest.mark.parametrize("steps", [1, 3])
def test_a_render_that_was_stopped_early_goes_with_the_whole_one(steps, tmp_path, convert):
    runs = [
        write_solo(tmp_path / f"{name}{n}", ["boxes"], sequences=1, steps=length, scene=other_scenes(n))
        for name, length in (("whole", 18), ("stopped", steps))
        for n in range(5)
    ]
    for seed in range(2):
        found = splits_by_key(convert(runs, split="train=0.6,val=0.4", split_seed=seed), "run")
        assert [found[f"whole{n}",] for n in range(5)] == [found[f"stopped{n}",] for n in range(5)]


def test_own_runs_that_share_a_constant_tensor_are_different_scenes(tmp_path):
    rows = [{"run": f"r{n}", "sequence": 0, "grid": np.ones(3), "x": np.full(3, n)} for n in range(10)]
    assert gtpipe.write(tmp_path / "own", rows, split=USUAL).splits == {"train": 8, "val": 2}


def test_a_short_run_goes_with_its_render_at_another_resolution(tmp_path):
    images = [np.random.default_rng(n).integers(0, 256, (8, 8, 3), np.uint8) for n in range(10)]
    rows = [
        {"run": f"{scale}x{n}", "sequence": 0, "rgb": image.repeat(scale, 0).repeat(scale, 1)}
        for scale in (2, 3)
        for n, image in enumerate(images)
    ]
    found = splits_by_key(gtpipe.write(tmp_path / "own", rows, split=USUAL).destination, "run")
    assert Counter(found.values()) == {"train": 16, "val": 4}
    assert all(found[f"2x{n}",] == found[f"3x{n}",] for n in range(10))


@pytest.mark.parametrize("edit", [{"shares": [1]}, {"shares": {"train": "all"}}, {"seed": "x", "by": ["no"]}])
def test_an_exports_edited_rule_is_passed_over(edit, run, convert):
    export = convert(run, to="solo", split=USUAL)
    for path in export.glob("*/metadata.json"):
        metadata = json.loads(path.read_text())
        path.write_text(json.dumps(metadata | {"gtpipeSplit": metadata["gtpipeSplit"] | edit}))
    assert splits_by_image([export, run]) == splits_by_image(convert(run, split=USUAL))


def test_a_slice_of_a_long_run_goes_with_a_short_render_of_it(run, tmp_path, convert):
    again = write_solo(tmp_path / "again", ["semantic"], first_sequence=5, sequences=1, seed=1)
    others = [write_solo(tmp_path / f"r{n}", ["boxes"], sequences=1, scene=other_scenes(n)) for n in range(3)]
    for seed in range(4):
        merged = convert([gtpipe.open(run)[5:6], again, *others], split="a=25,b=25,c=25,d=25", split_seed=seed)
        found = splits_by_key(merged, "run")
        assert found["solo",] == found["again",]
