import base64
import datetime
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from rows import plain, rows_of

import gtpipe
from gtpipe.errors import ArgumentError, DataError, GtpipeError, PipelineError
from gtpipe.perception import Column, ElementType, Tensor
from gtpipe.perception.model import kinds

HALVE = [{"use": "resize", "width": 3, "height": 2}]
STACK = np.arange(5 * 4 * 6, dtype="f4").reshape(5, 4, 6)


def values(source, name):
    return [plain(row[name]) for row in gtpipe.open(source)]


def each_of(arrays):
    return [None if each is None else (each.dtype.name, each.shape, each.tobytes()) for each in arrays]


@pytest.mark.parametrize("options", [{"layout": "packed"}, {"layout": "plain"}, {"to": "npz"}], ids=str)
def test_every_element_type_and_single_value_comes_back(tmp_path, options):
    random = np.random.default_rng(0)
    rows = [
        {str(each): random.integers(0, 2, (row + 1, 3)).astype(each.dtype) for each in ElementType}
        | {"name": f"椅子 {row}", "count": 2**40 + row, "share": row / 3, "ok": row > 0, "a/b": {"tags": [row]}}
        | ({"late": Tensor("Long", ()), "empty": np.zeros((0, 4), "f4")} if row == 2 else {})
        for row in range(3)
    ]
    assert gtpipe.write(tmp_path / "mine", iter(rows), **options).written == 3
    for number, (found, row) in enumerate(zip(rows_of(tmp_path / "mine"), rows, strict=True)):
        given = {k: each_of([v])[0] if isinstance(v, np.ndarray) else plain(v) for k, v in row.items()}
        assert (
            found == {"run": "mine", "sequence": number, "step": 0, "sensor": "", "late": None, "empty": None} | given
        )


def test_a_generator_may_fill_one_array_again_and_again(tmp_path):
    def rows(array, tags):
        for row in (2, 0, 1):
            array[:], tags[:] = row, [row]
            yield {"sequence": np.int64(row), "x": array[::2], "tags": tags}

    gtpipe.write(tmp_path / "mine", rows(np.zeros(4, ">i2"), []))
    assert values(tmp_path / "mine", "x") == each_of(np.full(2, row, "i4") for row in range(3))
    assert values(tmp_path / "mine", "tags") == [[0], [1], [2]]


def test_the_rows_of_a_dataset_can_be_written_again(sample, tmp_path):
    dataset = gtpipe.open(sample)
    gtpipe.write(tmp_path / "a", dataset)
    gtpipe.write(tmp_path / "b", map(dict, dataset), kinds=dataset.schema)
    gtpipe.write(tmp_path / "c", map(dict, dataset))
    assert rows_of(tmp_path / "a") == rows_of(tmp_path / "b") == rows_of(tmp_path / "c") == rows_of(sample)
    assert gtpipe.open(tmp_path / "a").schema == gtpipe.open(tmp_path / "b").schema == dataset.schema
    assert gtpipe.open(tmp_path / "c").labels("boxes2d").items() <= dataset.labels("boxes2d").items()


def test_a_declared_kind_lets_steps_move_a_column(tmp_path):
    box = {"instance_id": 1, "label_id": 4, "label": "cup", "x": 2, "y": 0, "width": 4, "height": 2}
    row = {"photo": np.full((3, 4, 6), 9, "u1"), "ids": np.arange(24).reshape(4, 6), "found": [box], "weight": 2}
    gtpipe.write(tmp_path / "plain", [row])
    with pytest.raises(PipelineError):
        gtpipe.process(tmp_path / "plain", tmp_path / "small", HALVE, backend="cpu")
    declared = {"photo": "RGB:chw", "ids": "semantic", "found": "boxes2d"}
    gtpipe.write(tmp_path / "mine", [row], kinds=declared, labels={"ids": {7: "road"}})
    gtpipe.process(tmp_path / "mine", tmp_path / "small", HALVE, backend="cpu")
    small = gtpipe.open(tmp_path / "small")
    assert small[0]["ids"].numpy().tolist() == [[7, 9, 11], [19, 21, 23]]
    assert small[0]["photo"].numpy().tolist() == np.full((3, 2, 3), 9).tolist()
    assert small[0]["found"] == [box | {"x": 1, "width": 2, "height": 1}]
    assert (small[0]["weight"], small.labels("ids"), small.labels("found")) == (2, {7: "road"}, {4: "cup"})


@pytest.mark.parametrize(
    ("rows", "kinds", "message"),
    [
        ({"x": 1}, None, "a dict for each row"),
        ([[1]], None, "Row 0 is list"),
        ([{1: 1}], None, "name must be a string"),
        ([{"x": np.zeros(1, "c8")}], None, "no element type holds complex64"),
        ([{"x": np.broadcast_to(np.uint8(0), (2**16, 2**16))}], None, "2 GiB"),
        ([{"x": object()}], None, "cannot be stored"),
        ([{"x": np.zeros(1)}, {"x": np.zeros(1, "f4")}], None, r"float64 \(1,\) in row 0, but float32"),
        ([{"x": np.zeros(1)}, {"x": 1.0}], None, "but 1.0 in row 1"),
        ([{"sequence": 1}, {"sequence": 1}], None, "Several rows have the key"),
        ([{"step": "one"}], None, "must be an integer"),
        ([{"x": np.zeros((3, 4, 5), "u1")}], {"x": "rgb"}, "rgb:chw"),
        ([{"x": np.zeros((3, 4))}], {"x": "dpeth"}, "Did you mean 'depth'"),
        ([{"x": np.zeros((3, 4))}], {"y": "depth"}, "no column 'y'"),
        ([{"x": np.full((3, 4), 0.1)}], {"x": "depth"}, "values would change"),
        ([{"x": [{"instance_id": 1, "score": 1}]}], {"x": "boxes2d"}, "'score'"),
        ([{"x": [{"instance_id": 1.5}]}], {"x": "boxes2d"}, "not of kind boxes2d"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(tmp_path, rows, kinds, message):
    with pytest.raises(GtpipeError, match=message):
        gtpipe.write(tmp_path / "mine", rows, kinds=kinds)
    assert not list(tmp_path.iterdir())


def test_no_rows_make_an_empty_dataset(tmp_path):
    gtpipe.write(tmp_path / "mine", [])
    assert len(gtpipe.open(tmp_path / "mine")) == 0


@pytest.mark.parametrize("stack", [STACK, np.asfortranarray(STACK), STACK.astype(">f4"), STACK.astype("f2")])
def test_a_numpy_file_holds_its_rows_along_the_first_axis(tmp_path, stack):
    np.save(tmp_path / "heights.npy", stack)
    np.savez_compressed(tmp_path / "all.npz", heights=stack, name=list("abcde"), y=np.arange(5))
    for name in ("heights.npy", "all.npz"):
        gtpipe.convert(tmp_path / name, tmp_path / "data", overwrite=True, kinds={"heights": "depth"})
        assert values(tmp_path / "data", "heights") == each_of(STACK)
    assert values(tmp_path / "data", "name") == list("abcde")
    assert pickle.loads(pickle.dumps(gtpipe.open(tmp_path / "all.npz")))[3]["y"].numpy() == 3


def test_in_a_folder_each_file_is_a_row(tmp_path):
    for number in (10, 2, 1):
        np.savez(tmp_path / f"frame{number}.npz", x=STACK[:number])
    (tmp_path / "._frame1.npz").touch()
    assert values(tmp_path, "x") == each_of([STACK[:1], STACK[:2], STACK])
    assert values(tmp_path, "file") == ["frame1.npz", "frame2.npz", "frame10.npz"]


def test_npz_is_read_by_numpy_and_comes_back_whole(sample, tmp_path):
    gtpipe.convert(sample, tmp_path / "npz", to="npz")
    row = gtpipe.open(sample)[0]
    [file] = (tmp_path / "npz").glob("solo-000000-000-camera-*.npz")
    with np.load(file) as archive:
        assert (
            np.array_equal(archive["depth"], row["depth"]) and json.loads(archive["boxes2d"].item()) == row["boxes2d"]
        )
    assert rows_of(tmp_path / "npz") == rows_of(sample)
    assert gtpipe.open(tmp_path / "npz").schema == gtpipe.open(sample).schema


def test_a_header_that_claims_too_much_allocates_nothing(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**6)})
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
    np.save(tmp_path / "c.npy", np.array([{}]), allow_pickle=True)
    tracemalloc.start()
    for name, message in (("a.npy", "too short"), ("b.npz", "too short"), ("c.npy", "pickled")):
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            gtpipe.open(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "ipc"])
def test_arrow_and_parquet_files(tmp_path, suffix):
    table = pa.table(
        {
            "fixed": pa.FixedShapeTensorArray.from_numpy_ndarray(STACK),
            "turned": pa.FixedShapeTensorArray.from_numpy_ndarray(STACK.transpose(0, 2, 1)),
            "nested": pa.array([None, *(STACK[0, :n].tolist() for n in range(1, 5))], pa.list_(pa.list_(pa.float32()))),
            "label": ["a", "b", None, "d", "e"],
        }
    )
    path = tmp_path / f"mine.{suffix}"
    if suffix == "parquet":
        pq.write_table(table, path, row_group_size=2)
    else:
        with (pa.ipc.new_file if suffix == "arrow" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, 2)
    assert values(path, "fixed") == each_of(STACK)
    assert values(path, "turned") == each_of(STACK.transpose(0, 2, 1))
    assert values(path, "nested") == each_of([None, *(STACK[0, :n] for n in range(1, 5))])
    assert values(path, "label") == table["label"].to_pylist()


def test_tensors_of_variable_shape_in_arrow(tmp_path):
    gtpipe.write(tmp_path / "mine", [{"x": STACK[:1]}, {"x": STACK}], layout="plain")
    [file] = tmp_path.rglob("*.arrow")
    assert values(file.rename(tmp_path / "x.arrow"), "tensor") == each_of([STACK[:1], STACK])


def test_a_tensor_that_solo_wrote_as_base64(solo_run, tmp_path):
    def text(array):
        return [base64.b64encode(array.tobytes()).decode()]

    objects = [{"instanceId": n, "joints": text(STACK[n, 0])} for n in (1, 2)]
    solo_run.capture["annotations"].append({"@type": "Mine", "id": "mine", "pose": text(STACK[0]), "values": objects})
    gtpipe.convert(solo_run.save(), tmp_path / "data", tensors=["mine.pose = float:4X6", "joints=Float:Nx6"])
    assert values(tmp_path / "data", "mine.pose") == each_of([STACK[0], None, None, None])
    assert values(tmp_path / "data", "joints")[0] == each_of([STACK[1:3, 0]])[0]
    for declaration, error, message in (
        ("pose=Float:4x4", DataError, "has 96 bytes, but Float:4x4 takes 64"),
        ("joints=Float:6", DataError, "occurs 2 times.*Float:Nx6"),
        ("poze=Float:4x6", ArgumentError, "No capture has"),
        ("pose=Flaot:4x6", ArgumentError, "Did you mean 'float'"),
        ("pose=Float:99999x99999", ArgumentError, "2 GiB"),
        ("pose", ArgumentError, "KEY=TYPE:SHAPE"),
    ):
        with pytest.raises(error, match=message):
            gtpipe.convert(solo_run.root, tmp_path / "other", tensors=[declaration])


def test_a_copy_of_a_dataset_still_gives_its_solo_back(sample, tmp_path):
    gtpipe.write(tmp_path / "copy", gtpipe.open(sample))
    gtpipe.convert(tmp_path / "copy", tmp_path / "solo", to="solo")
    for file in sample.rglob("*.json"):
        assert json.loads((tmp_path / "solo" / file.relative_to(sample)).read_text()) == json.loads(file.read_text())


def test_numpys_numbers_mix_with_pythons(tmp_path):
    rows = [{"mean": np.float32(0.5), "counts": {np.int64(3): 1}}, {"mean": 0.0}]
    gtpipe.write(tmp_path / "data", rows)
    assert values(tmp_path / "data", "mean") == [0.5, 0.0]
    assert values(tmp_path / "data", "counts") == [{"3": 1}, None]


@pytest.mark.parametrize(
    ("value", "kind", "cause"),
    [
        ({1: "a", "1": "b"}, "json", "two keys"),
        ([None], "boxes2d", "holds None"),
        ([{"instance_id": 1, "rotation": [0, 0, 1]}], "boxes3d", "rotation does not have 4"),
    ],
)
def test_values_that_would_be_lost_or_misread_are_refused(tmp_path, value, kind, cause):
    with pytest.raises(GtpipeError, match=cause):
        gtpipe.write(tmp_path / "data", [{"x": value}], kinds={"x": kind})


def test_wide_empty_tensors_come_back_from_npz(tmp_path):
    arrays = [np.zeros((0, 4096), "f4"), np.zeros((900, 0), "f4")]
    gtpipe.write(tmp_path / "data", [{"x": each} for each in arrays], to="npz")
    assert values(tmp_path / "data", "x") == each_of(arrays)


def test_a_further_key_that_a_merge_left_null_comes_back_from_npz(tmp_path):
    key = Column("object", kinds.NUMBER_KEY)
    gtpipe.write(tmp_path / "a", [{"object": 7}], kinds={"object": key})
    gtpipe.write(tmp_path / "b", [{}])
    gtpipe.convert([tmp_path / "a", tmp_path / "b"], tmp_path / "all", to="npz")
    assert values(tmp_path / "all", "object") == [7, None]


@pytest.mark.parametrize("save", [lambda table, path: pq.write_table(table, path, 1), feather.write_feather])
def test_table_columns_that_are_no_tensors_are_kept(tmp_path, save):
    columns = {
        "polygons": [[[1, 2], [3, 4]], [[1, 2], [3]]],
        "holes": [[1.0, 2.0], [None]],
        "when": [{"day": datetime.date(2020, 1, 2)}, None],
        "wait": pa.array([5, None], pa.duration("ms")),
        "image": [{"bytes": b"ab", "path": "a.png"}, None],
    }
    save(pa.table(columns), path := tmp_path / "table.parquet")
    assert values(path, "polygons") == columns["polygons"]
    assert values(path, "holes") == columns["holes"]
    assert values(path, "when") == [{"day": "2020-01-02"}, None]
    assert values(path, "wait") == ["5 ms", None]
    assert values(path, "image.path") == ["a.png", None]
    assert values(path, "image.bytes") == each_of([np.frombuffer(b"ab", "u1"), None])


def a_box(label, **fields):
    return {"label": label, "x": 1, "y": 1, "width": 4, "height": 2, **fields}


def ids_of(path, row, **options):
    [row] = gtpipe.open(gtpipe.write(path, [row], **options).destination)
    lists = (row[name] for name in ("boxes2d", "keypoints") if name in row)
    return [[(each["instance_id"], each["label_id"]) for each in records] for records in lists]


def test_records_are_given_the_ids_that_they_lack(tmp_path):
    boxes = [a_box("dog"), a_box("cat", instance_id=1), a_box("dog")]
    assert ids_of(tmp_path / "a", {"boxes2d": boxes}) == [[(2, 2), (1, 1), (3, 2)]]
    assert ids_of(tmp_path / "b", {"boxes2d": boxes}, labels={"boxes2d": {7: "cat", 0: "dog"}})[0][:2] == [
        (2, 0),
        (1, 7),
    ]
    assert "instance_id" not in boxes[0]


def test_only_lists_that_match_record_by_record_share_their_ids(tmp_path):
    boxes = [a_box("cat"), a_box("dog")]
    both = ids_of(tmp_path / "a", {"boxes2d": boxes, "keypoints": [{"label": "cat"}, {"label": "dog"}]})
    assert both == [[(1, 1), (2, 2)]] * 2
    assert ids_of(tmp_path / "b", {"boxes2d": boxes, "keypoints": [{"label": "dog"}]})[1] == [(3, 2)]


def test_a_record_is_not_given_the_pixels_of_a_guessed_id(tmp_path):
    with pytest.raises(gtpipe.GtpipeError, match="which pixels of 'instance'"):
        gtpipe.write(tmp_path / "a", [{"boxes2d": [a_box("cat")], "instance": np.ones((4, 6), np.int32)}])


@pytest.mark.parametrize(
    ("joints", "words"), [(["nose"], "has the index 1"), (["nose", "nose"], "one name"), ("nose", "must be a dict")]
)
def test_joint_names_must_fit_the_points(tmp_path, joints, words):
    rows = [{"keypoints": [{"points": [{"index": 0}, {"index": 1}]}]}]
    with pytest.raises(gtpipe.GtpipeError, match=words):
        gtpipe.write(tmp_path / "a", rows, joints={"keypoints": joints})
