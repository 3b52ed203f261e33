import json
import pickle
from collections import Counter

import duckdb
import pytest
from photo_sets import photo
from rows import rows_of
from scenes import stripes, written
from small_runs import write_solo

import gtpipe
from gtpipe.errors import DataError, UsageError
from gtpipe.perception.views.splits import parse_shares

HALVES = "train=0.5,val=0.5"


def splits(folder, runs=("a",), sequences=200, **options):
    rows = ({"run": r, "sequence": s, "step": t, "x": 1} for r in runs for s in range(sequences) for t in range(2))
    table = gtpipe.open(gtpipe.write(folder, rows, **options).destination).table().to_pylist()
    found = {(row["run"], row["sequence"]): row["split"] for row in table}
    assert all(found[row["run"], row["sequence"]] == row["split"] for row in table)
    return found


def test_whole_sequences_get_their_shares_and_stay_put_when_more_arrive(tmp_path):
    few = splits(tmp_path / "few", split="train=0.7,val=0.2,test=0.1")
    assert Counter(few.values()) == pytest.approx({"train": 140, "val": 40, "test": 20}, abs=2)
    more = splits(tmp_path / "more", ("0", "a"), 300, split={"test": 10, "val": 20, "train": 70})
    assert few.items() <= more.items()
    assert few != splits(tmp_path / "other", split="train=0.7,val=0.2,test=0.1", split_seed=1)


def test_every_release_splits_alike(tmp_path):
    found = splits(tmp_path / "data", sequences=20, split="train=0.8,val=0.2")
    assert [sequence for (_, sequence), split in found.items() if split == "val"] == [2, 7, 13, 15]


def test_runs_of_one_sequence_are_split_too(tmp_path):
    found = splits(tmp_path / "data", [f"run{number:03}" for number in range(100)], 1, split=HALVES)
    assert Counter(found.values()) == {"train": 50, "val": 50}


@pytest.mark.parametrize(
    "typed", ["train=0.8,val=0.2", " Train = .8 ; VAL = .2, ", "train=80%,val=20%", "train:80 val:20"]
)
def test_shares_as_people_type_them(typed):
    assert parse_shares(typed) == pytest.approx({"train": 0.8, "val": 0.2})


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("0.8,0.2", "names and shares"),
        ("train=0,8,val=0,2", "decimal point"),
        ("train=0.8", "add up to 0.8"),
        ("", "add up to 0"),
        ("train=0.5,Train=0.5", "twice"),
        ("train=1.2,val=-0.2", "from 0 to 1"),
        ("train=nan", "from 0 to 1"),
        ("../x=1", "cannot name a folder"),
        ("all=0.5,val=0.5", "stands for all"),
        (0.8, "names and shares"),
    ],
)
def test_bad_shares_are_explained(typed, message, sample, tmp_path):
    with pytest.raises(UsageError, match=message):
        gtpipe.convert(sample, tmp_path / "out", split=typed)


def test_a_dataset_remembers_its_split(sample, tmp_path):
    data = gtpipe.convert(sample, tmp_path / "data", split=HALVES).destination
    train, val = (gtpipe.open(data, split=name, columns=["rgb"]) for name in ("train", " VAL"))
    assert sorted([{row["sequence"] for row in part} for part in (train, val)], key=min) == [{0}, {1}]
    assert len(val) == 4 and pickle.loads(pickle.dumps(val))[1:][-1]["sequence"] == val[0]["sequence"]
    assert next(gtpipe.batches(data, split="val", columns="split", shuffle=True))["split"] == ["val"] * 4
    small = gtpipe.process(data, tmp_path / "small", {"keep": ["boxes2d"]}, seed=5, backend="cpu").destination
    assert gtpipe.open(small, split="val", columns=[]).table() == gtpipe.open(data, split="val", columns=[]).table()
    assert gtpipe.convert(small, tmp_path / "again", split="all=1", resplit=True).splits == {"all": 8}
    assert gtpipe.convert(data, tmp_path / "yolo", to="yolo").splits == {"train": 4, "val": 4}
    query = f"select count(*) from '{data.as_posix()}/captures/*.parquet' where split = 'val'"
    assert duckdb.sql(query).fetchall() == [(4,)]
    with pytest.raises(UsageError, match="Did you mean 'val'"):
        gtpipe.open(data, split="valid")


def test_without_a_split_all_is_train(sample, tmp_path):
    assert len(gtpipe.open(sample, split="train")) == 8
    with pytest.raises(UsageError, match="`split="):
        gtpipe.open(sample, split="val")
    data = gtpipe.convert(sample, tmp_path / "data", split=HALVES).destination
    assert len(gtpipe.open([sample, data], split="train")) == 8
    assert len(gtpipe.open(data, split="All")) == 8


def test_a_missing_class_is_warned_of(tmp_path):
    labels = {1: "common", 2: "rare"}
    data = written(tmp_path / "data", [stripes(labels), *[stripes({1: "common"})] * 9], labels)
    with pytest.warns(gtpipe.GtpipeWarning, match="has no object of: rare"):
        assert len(gtpipe.convert(data, tmp_path / "out", split=HALVES).warnings) == 1
    by_default = gtpipe.convert(data, tmp_path / "yolo", to="yolo", strict=True)
    assert by_default.splits == {"train": 8, "val": 2} and any("of: rare" in note for note in by_default.notes)
    with pytest.raises(DataError, match="`strict=True`"):
        gtpipe.convert(data, tmp_path / "strict", split=HALVES, strict=True)
    assert not (tmp_path / "strict").exists()


@pytest.mark.parametrize("to", ["solo", "npz"])
def test_other_formats_get_a_folder_for_each_split(to, sample, tmp_path):
    data = gtpipe.convert(sample, tmp_path / "data", split=HALVES).destination
    out = gtpipe.convert(sample, tmp_path / "out", to=to, split=HALVES).destination
    for name in ("train", "val"):
        expected = [row for row in rows_of(data) if row["split"] == name]
        for found, row in zip(rows_of(out / name), expected, strict=True):
            assert all(found[column] == row[column] for column in ("rgb", "instance", "boxes2d"))
        if to == "solo":
            frame = json.loads((out / name / "sequence.0/step0.frame_data.json").read_text())
            assert frame["origin"]["sequence"] == expected[0]["sequence"]


def test_the_splits_of_photos_do_not_divide_renders_nor_theirs_photos(tmp_path):
    def tally(src, **options):
        rows = gtpipe.open(src, **options).metadata().to_pylist()
        return Counter((row["run"].partition("/")[0], row["split"]) for row in rows)

    # The photos have the numbers of the run's iterations.
    for number in range(10):
        photo(tmp_path / "real" / ("val" if number % 2 else "train") / f"{number}.jpg")
        photo(tmp_path / "loose" / f"{number}.jpg")
    real, loose, run = tmp_path / "real", tmp_path / "loose", write_solo(tmp_path / "run", ["boxes"], sequences=10)
    expected = {("run", "train"): 10, ("real", "train"): 5, ("real", "val"): 5}
    assert tally([run, real]) == expected
    assert tally(gtpipe.convert([run, real], tmp_path / "both").destination) == expected
    assert tally(gtpipe.convert([run, real], tmp_path / "asked", split=HALVES).destination)["run", "val"] == 5
    later = write_solo(tmp_path / "later", ["boxes"], sequences=10, first_sequence=10)
    gtpipe.convert(later, tmp_path / "both", append=True)
    assert tally(tmp_path / "both") == expected | {("later", "train"): 10}
    # Copies of the photos still go where those are.
    assert tally([run, loose, real], split="val") == {("real", "val"): 5, ("loose", "val"): 5}

    stored = gtpipe.convert(loose, tmp_path / "stored", split=HALVES).destination
    [batch] = gtpipe.batches([run, gtpipe.open(stored, split="train")], columns="split", shares=[0.8, 0.2])
    assert Counter(batch["run"]) == {"run": 12, "loose": 3}

    rendered = gtpipe.convert(run, tmp_path / "rendered", split=HALVES).destination
    assert tally([rendered, loose]) == {("run", "train"): 5, ("run", "val"): 5, ("loose", "train"): 10}
    # An export is read as photos are, but may show a run's scenes.
    export = gtpipe.convert(rendered, tmp_path / "export", to="coco").destination
    assert tally([export, later])["later", "val"] == 5
