"""Choosing rows by number, by mask and by SQL, and the table of values that SQL sees."""

import json
import math
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from rows import rows_in, rows_of
from small_runs import UNITY, Rectangle, write_legacy, write_solo
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app
from gtpipe.errors import ArgumentError, ArgumentTypeError, DataError, GtpipeWarning, OutOfRangeError
from gtpipe.pipelines.writing import shards

GOLDEN = Path(__file__).parents[2] / "golden"


def scene(number):
    """Frame n has n % 3 crates."""
    return [Rectangle(1 + at, "crate", (2 + number % 9 + 14 * at, 5, 9, 9 + number // 9)) for at in range(number % 3)]


def randomizers(frame):
    def metric(id_, **payload):
        frame.metrics.append({"@type": UNITY + "GenericMetric", "id": id_, "sensorId": "", **payload})

    if frame.number % 4:
        metric("Sun Intensity", value=frame.number if frame.number < 4 else frame.number + 0.5)
    metric("isNight", value=frame.number % 2 == 1)
    tags = {"Weather": {"Values": ["rain" if frame.number < 5 else "sec à l'est"]}, "Lamp": {"Color": [9, 8, 7]}}
    metric("metadata", values=[tags | {"instances": [{"instanceId": "1", "size": 3}]}])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("selection") / "solo"
    return write_solo(root, ["boxes", "count"], sequences=10, steps=2, scene=scene, edit=randomizers)


@pytest.fixture(scope="module")
def data(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "shard_size", lambda *_: 4)
        return gtpipe.convert(run, run.with_name("data")).destination


def numbers(dataset):
    return [2 * key["sequence"] + key["step"] for key in dataset.table().to_pylist()]


@pytest.mark.parametrize("kind", [list, np.array, pa.array])
def test_row_numbers_and_masks(data, kind):
    dataset = gtpipe.open(data)
    assert numbers(dataset[kind([7, 0, -1, 7])]) == [7, 0, 19, 7]
    assert numbers(dataset[5:][kind([at % 7 == 0 for at in range(15)])][kind([2, 1])]) == [19, 12]
    assert numbers(dataset[kind(list(range(19, -1, -1)))]) == list(range(19, -1, -1))
    assert rows_of(pickle.loads(pickle.dumps(dataset[kind([3])]))) == rows_of(data)[3:4]
    assert len(dataset[[]]) == 0 and dataset[np.int64(3)]["step"] == 1


def test_a_null_in_a_mask_is_false(data):
    assert numbers(gtpipe.open(data)[:3][pa.array([None, True, False])]) == [1]


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        ([0, 20], OutOfRangeError, "no row 20"),
        ([-21], OutOfRangeError, "no row -21"),
        ([True, False], OutOfRangeError, "mask has 2 values, but the dataset has 20"),
        *((each, ArgumentTypeError, "row numbers") for each in ([0.5], ["rgb"], [[0]], (0, 1), "rgb", [0, None])),
    ],
)
def test_a_wrong_index(data, index, error, words):
    with pytest.raises(error, match=words):
        gtpipe.open(data)[index]


def test_a_repeated_row_is_fed_twice_but_not_written(data, tmp_path):
    chosen = gtpipe.open(data)[[*range(19), 3]]  # as many rows as the whole has
    assert [2 * row["sequence"] + row["step"] for row in rows_in(gtpipe.batches(chosen))] == [*range(19), 3]
    with pytest.raises(ArgumentError, match="several times: solo, sequence 1, step 1"):
        gtpipe.convert(chosen, tmp_path / "out")


@pytest.mark.parametrize("source", ["run", "data"])
def test_metadata_has_a_typed_column_for_each_value(source, request):
    table = gtpipe.open(request.getfixturevalue(source))[[6, 1, 4]].metadata()
    assert table.drop_columns(["run", "sequence", "step", "sensor"]).to_pydict() == {
        "boxes2d_count": [0, 1, 1],
        "count_crate": [0, 1, 1],
        **{f"count_{name}": [0, 0, 0] for name in ("barrel", "cone", "truck")},
        "sun_intensity": [6.5, 1.0, None],
        "is_night": [False, True, False],
        "weather": ["sec à l'est", "rain", "rain"],
        "lamp_color": [[9, 8, 7]] * 3,
    }
    assert [str(table[name].type) for name in ("count_crate", "sun_intensity")] == ["int64", "double"]


def test_values_of_any_form_keep_their_meaning_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "shard_size", lambda *_: 2)
    values = {
        "3D noise": [1, 2, [3, 4], None],
        "step": ["a", 1.0, True, 2**70],
        "far": [2**70, 1, "Infinity", "NaN"],
        "Größe": [{"x": 1}, {"x": None}, [{"x": 2}, {"x": 3}], {}],
    }
    rows = [{"metrics": [{"id": name, "value": own[row]} for name, own in values.items()]} for row in range(4)]
    found = gtpipe.open(gtpipe.write(tmp_path / "odd", rows).destination)
    table = found.metadata().to_pydict()
    assert table["metric_3d_noise"] == [[1], [2], [3, 4], None]
    assert table["metric_step"] == ["a", "1", "true", str(2**70)]
    assert table["far"][:3] == [2.0**70, 1, math.inf] and math.isnan(table["far"][3])
    assert table["größe_x"] == [[1], None, [2, 3], None]
    assert len(found.where("Größe_x[1] = 2 OR metric_step = 'a'")) == 2


def test_legacy_metrics_have_the_names_of_solo(tmp_path):
    table = gtpipe.open(write_legacy(tmp_path / "old", ["boxes", "count"], iteration_metric=True)).metadata()
    assert table["scenario_iteration"].to_pylist() == [0, 1, 2] and table["count_cone"].to_pylist() == [1, 1, 1]


def test_the_randomizers_of_a_real_run(real_data):
    folder = real_data / "legacy-people"
    metrics = (each for file in folder.glob("Dataset*/metrics_*") for each in json.loads(file.read_bytes())["metrics"])
    values = (value for each in metrics for value in each["values"] if type(value) is dict)
    written = {value.get("CameraFieldOfView") for value in values}
    found = gtpipe.open(folder).metadata()["camera_field_of_view"].to_pylist()
    assert len(set(found)) == 100 and set(found) <= written - {None}


def test_what_a_merged_source_lacks_is_null(data, tmp_path):
    other = write_solo(tmp_path / "other", ["instance"], sequences=2, seed=1)
    merged = gtpipe.open([data, other])
    table = merged.metadata()
    assert table["boxes2d_count"].to_pylist()[:4] == [None, None, 0, 1] == table["count_crate"].to_pylist()[:4]
    assert table["instances_count"].to_pylist()[:3] == [2, 2, None]
    assert len(merged.where("boxes2d_count = 0")) == 7 and len(merged.where("boxes2d_count IS NULL")) == 2
    assert gtpipe.validate([data, other], where="is_night").captures == 10


def test_a_dataset_of_format_1_has_metadata():
    ours, theirs = gtpipe.open(GOLDEN / "packed").metadata(), gtpipe.open(GOLDEN / "2-packed").metadata()
    assert ours.equals(theirs) and ours["boxes2d_count"].to_pylist() == [
        len(r["boxes2d"]) for r in gtpipe.open(GOLDEN / "packed")
    ]


CONDITIONS = {
    "sensor = 'camera' AND step < 1": lambda n: n % 2 == 0,
    "Sun_Intensity < 6 -- not the unknown ones": lambda n: n < 6 and n % 4,
    "NOT sun_intensity < 6;": lambda n: n >= 6 and n % 4,
    "weather = 'sec à l''est' AND boxes2d_count = 2 AND ';)' != ''": lambda n: n >= 5 and n % 3 == 2,
    "\ufeffcount_crate\u00a0= 1\r\n AND lamp_color[2] = 8": lambda n: n % 3 == 1,
    "list_contains([box.label FOR box IN boxes2d], 'crate') AND camera.width = 64": lambda n: n % 3,
    "max(sun_intensity) OVER (PARTITION BY run, sequence) > 17": lambda n: n >= 16,
    "false": lambda n: False,
}


@pytest.mark.parametrize("sql", CONDITIONS)
def test_where(run, data, sql):
    expected = [number for number in range(20) if CONDITIONS[sql](number)]
    assert numbers(gtpipe.open(run).where(sql)) == expected
    assert numbers(gtpipe.open(data)[::-1].where(sql)) == expected[::-1]


def test_a_name_that_the_chosen_rows_lack_is_null_in_them(data):
    assert len(gtpipe.open(data)[::4].where("sun_intensity IS NULL")) == 5


def test_where_on_a_dataset_reads_no_pixel_and_parses_no_json(data, tmp_path, monkeypatch):
    shutil.rmtree(shutil.copytree(data, tmp_path / "data") / "tensors")
    monkeypatch.delattr("gtpipe.perception.labels.capture_values.values_in")
    assert numbers(gtpipe.open(tmp_path / "data").where("sun_intensity = 2 AND count_crate = 2")) == [2]


def test_damaged_values_are_an_error(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    shard = json.loads(next(copy.glob("manifest/*")).read_bytes())["shards"][1]
    content = bytearray((file := copy / "captures" / f"{shard['name']}.parquet").read_bytes())
    content[shard["values"]["offset"] + 300] ^= 1
    file.write_bytes(content)
    with pytest.raises(DataError, match="capture values do not match"):
        gtpipe.open(copy).where("is_night")


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("sun_intensty > 1", 'column "sun_intensty" not found.*The columns are: sun_intensity,'),
        ('sensor = "camera2"', "straight single quotes"),
        ("step", "true or false for a capture, but is BIGINT"),
        ("", "must be an expression"),
        ("(step = 1", "not closed"),
        ("step = 1; SELECT 1", "one expression"),
        ("step = 1, step = 0", "one expression"),
        ("true) FROM captures UNION SELECT 1, (true", "one expression"),
        ("weather::INT = 1", "Could not convert"),
        ("step IN (SELECT n FROM local_table)", "local_table does not exist"),
        ("step IN (SELECT n FROM read_csv('{file}'))", "disabled"),
    ],
)
def test_bad_sql_is_one_error_that_names_the_columns(data, tmp_path, sql, words):
    (tmp_path / "steps.csv").write_text("n\n1\n")
    local_table = pa.table({"n": [1]})  # noqa: F841 - DuckDB can find a table among its caller's variables
    with pytest.raises(ArgumentError, match=words) as raised:
        gtpipe.open(data).where(sql.format(file=tmp_path / "steps.csv"))
    assert "boxes2d_count" in str(raised.value) and "is_night" in str(raised.value)


def test_duckdb_is_locked_in(data):
    off = "enable_external_access autoload_known_extensions autoinstall_known_extensions python_enable_replacements"
    sql = " AND ".join(["current_setting('lock_configuration')", *(f"NOT current_setting('{n}')" for n in off.split())])
    assert len(gtpipe.open(data).where(sql)) == 20


def test_duckdb_is_loaded_only_for_a_query(data):
    code = (
        "import gtpipe, sys; gtpipe.convert; gtpipe.open(sys.argv[1])[[1]].metadata(); print('duckdb' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, data], text=True).strip() == "False"


def test_every_command_takes_where(data, tmp_path):
    def command(*arguments, where="sequence >= 8 AND is_night"):
        return CliRunner().invoke(app, [*map(str, arguments), "--where", where], catch_exceptions=False)

    (pipeline := tmp_path / "steps.toml").write_text('keep = ["boxes2d"]')
    command("convert", data, tmp_path / "converted")
    command("process", data, tmp_path / "processed", "--pipeline", pipeline)
    assert numbers(gtpipe.open(tmp_path / "converted")) == numbers(gtpipe.open(tmp_path / "processed")) == [17, 19]
    assert [json.loads(command(name, data, "--json").stdout)["captures"] for name in ("info", "validate")] == [2, 2]
    command("preview", data, tmp_path / "chosen.png", "--row", 1)
    assert (tmp_path / "chosen.png").read_bytes() == gtpipe.preview(data, tmp_path / "19.png", row=19).read_bytes()
    command("report", data, tmp_path / "chosen.html")
    expected = gtpipe.report(gtpipe.open(data)[[17, 19]], tmp_path / "17 and 19.html")
    assert (tmp_path / "chosen.html").read_bytes() == expected.read_bytes()
    for where, words in ("stepp = 1", "--where cannot use"), ("step > 1", "None of the 20 captures"):
        result = command("convert", data, tmp_path / "none", where=where)
        assert result.exit_code == 2 and words in result.output and not (tmp_path / "none").exists()


def test_a_row_has_the_split_classes_and_draws_that_it_has_in_the_whole(run, tmp_path):
    steps = [{"use": "random_flip"}]
    options = {"split": "train=0.5,val=0.5", "seed": 3, "backend": "cpu"}
    whole = gtpipe.open(gtpipe.process(run, tmp_path / "whole", steps, **options).destination)
    val = [row for row, capture in enumerate(whole) if capture["split"] == "val"]
    # Split on their own, these two scenes would be one of each.
    with pytest.warns(GtpipeWarning, match="None of the chosen captures is in the split 'train'"):
        some = gtpipe.process(gtpipe.open(run)[val[3::-1]], tmp_path / "some", steps, **options)
    assert rows_of(some.destination) == rows_of(whole[val[:4]]) and some.schema["boxes2d"] == whole.schema["boxes2d"]
    by_sql = gtpipe.process(run, tmp_path / "sql", steps, where="split = 'val'", **options)
    assert rows_of(by_sql.destination) == rows_of(whole[val])
    anew = gtpipe.convert(whole[val[:4]], tmp_path / "anew", resplit=True)
    assert anew.splits == {"train": 2, "val": 2}


def test_packed_bytes_are_copied_and_fed_as_they_are(data, tmp_path, monkeypatch, backend):
    monkeypatch.delattr("gtpipe.perception.store.writer.encoded_cell")
    expected = rows_of(data)
    assert rows_of(gtpipe.convert(data, tmp_path / "out", where="step = 1").destination) == expected[1::2]
    dataset = gtpipe.open(data)
    for step in 0, 1, 0:  # selections of one size from one open dataset
        fed = rows_in(gtpipe.batches(dataset.where(f"step = {step}"), columns=["rgb"], backend=backend))
        assert [row["rgb"] for row in fed] == [row["rgb"] for row in expected[step::2]]


def test_only_the_same_selection_resumes(data, tmp_path, monkeypatch):
    def interrupt(doing, done, total):
        if doing == "Writing" and done == total:
            raise KeyboardInterrupt

    monkeypatch.setattr(shards, "shard_size", lambda *_: 2)
    for again, resumes in ("step = 0", True), ("step = 1", False):
        with pytest.raises(KeyboardInterrupt):
            gtpipe.convert(data, tmp_path / again, where="step = 0", progress=interrupt, workers=1)
        assert bool(gtpipe.convert(data, tmp_path / again, where=again).resumed) == resumes
        assert rows_of(tmp_path / again) == rows_of(data)[int(again[-1]) :: 2]


def test_a_selection_has_the_splits_of_the_whole_in_a_list_and_in_write(tmp_path):
    def splits(src):
        return {(row["run"], row["step"]): row["split"] for row in gtpipe.open(src).metadata().to_pylist()}

    # Split by time, a frame's split depends on which other frames there are.
    options = {"split": "train=0.5,val=0.5", "split_by": "time"}
    video = write_solo(tmp_path / "video", ["boxes"], sequences=1, steps=8)
    stored = gtpipe.convert(video, tmp_path / "stored", **options).destination
    whole, late = splits(stored), gtpipe.open(video)[2:]
    assert list(whole.values()) == ["train"] * 4 + ["val"] * 4
    expected = {key: split for key, split in whole.items() if key[1] >= 2}
    assert splits(gtpipe.write(tmp_path / "written", late, **options).destination) == expected
    other = write_solo(tmp_path / "other", ["boxes"], sequences=1, steps=8, first_sequence=1)
    assert expected.items() < splits(gtpipe.convert([late, other], tmp_path / "merged", **options).destination).items()

    # A copy of the held-out frames stays out of train, though the list does not have those.
    copy = shutil.copytree(video, tmp_path / "copy")
    mixed = gtpipe.open([gtpipe.open(stored, split="train"), gtpipe.open(copy)[2:]], split="train")
    assert list(splits(mixed)) == [("copy", 2), ("copy", 3), *(("video", step) for step in range(4))]
