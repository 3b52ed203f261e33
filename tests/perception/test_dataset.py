import pickle

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

import gtpipe
from gtpipe.errors import ArgumentTypeError, DataError, GtpipeWarning, OutOfRangeError, UnknownColumnError
from gtpipe.perception import Tensor
from gtpipe.perception.dataset import open as open_dataset

KEYS = ["run", "sequence", "step", "sensor"]


def keys(rows):
    return [tuple(row[name] for name in KEYS) for row in rows]


def test_rows_slices_and_the_table_agree(sample):
    dataset = open_dataset(sample)
    expected = keys(dataset)
    assert expected == sorted(set(expected)) == keys(dataset.table().to_pylist())
    assert len(dataset) == len(expected)
    assert keys([dataset[-1]]) == expected[-1:]
    assert keys(dataset[::-1][1:6:2]) == expected[::-1][1:6:2]
    assert dataset[:0].table().schema == dataset.table().schema
    assert set(dataset[:0].objects().schema) < set(dataset.objects().schema)
    assert "alpha" not in dataset.columns
    assert "8 captures" in repr(dataset)


def test_a_row_decodes_only_what_is_asked_for(solo_run):
    solo_run.file().write_bytes(b"broken")
    row = open_dataset(solo_run.root)[0]
    assert "rgb" in row and row.get("colour") is None
    assert isinstance(row["depth"], Tensor)
    assert row["extras"]["frame"] == solo_run.frame["frame"]
    with pytest.raises(DataError):
        row["rgb"]
    with pytest.raises(TypeError):
        row["rgb"] = None


def test_datasets_and_rows_can_go_to_other_processes(sample):
    dataset = pickle.loads(pickle.dumps(open_dataset(sample, columns=["rgb", "camera"])[2:]))
    row = pickle.loads(pickle.dumps(dataset[0]))
    assert list(row) == [*KEYS, "rgb", "camera"]
    assert row["rgb"].buffer == open_dataset(sample)[2]["rgb"].buffer


def test_mistakes(sample):
    dataset = open_dataset(sample)
    with pytest.raises(OutOfRangeError):
        dataset[len(dataset)]
    with pytest.raises(ArgumentTypeError):
        dataset["rgb"]
    for call in (dataset.labels, dataset[0].__getitem__, lambda name: open_dataset(sample, columns=[name])):
        with pytest.raises(UnknownColumnError, match="Did you mean 'boxes2d'"):
            call("boxes2")


def test_open_issues_the_sources_warnings(solo_run):
    solo_run.file().unlink()
    with pytest.warns(GtpipeWarning, match="missing"):
        open_dataset(solo_run.root)


def test_objects_is_a_full_outer_join(solo_run):
    solo_run.record("BoundingBox3DAnnotation")["values"].reverse()
    solo_run.record("BoundingBox2DAnnotation")["values"].pop(0)
    solo_run.record("OcclusionMetric")["values"][0]["instanceId"] = 2**31 - 1
    dataset = open_dataset(solo_run.save())
    expected = {}
    for key, row in zip(keys(dataset), dataset, strict=True):
        for column in ("keypoints", "boxes2d", "boxes3d", "instances", "occlusion"):
            for found in row[column] or ():
                expected.setdefault((*key, found["instance_id"]), dict(zip(KEYS, key, strict=True))).update(found)
    objects = open_dataset(solo_run.root, columns=set(dataset.columns) - {"metrics", "extras"}).objects()
    assert dataset.objects().select(objects.column_names) == objects
    nulls = dict.fromkeys(objects.column_names)
    assert objects.to_pylist() == [nulls | expected[key] for key in sorted(expected)]
    assert open_dataset(solo_run.root, columns=["rgb"]).objects().column_names == [*KEYS, "instance_id"]


def test_objects_has_the_fields_of_custom_labelers(solo_run):
    first, second = solo_run.record("BoundingBox2DAnnotation")["values"][:2]
    first["price"], second["price"], second["label"] = 2.5, "NaN", "mine"
    own = [{"instanceId": first["instanceId"], "mass": 3, "x": {"a": 1}}, {"instanceId": 999, "mass": 4}]
    solo_run.capture["annotations"].append({"@type": "Scales", "id": "scales", "values": own})
    tags = [{"instanceId": str(first["instanceId"]), "tags": ["a", "b"]}, {"instanceId": "998", "tags": []}]
    solo_run.frame["metrics"].append({"id": "tags", "sensorId": "camera", "values": [{"instances": tags}]})
    objects = {each["instance_id"]: each for each in open_dataset(solo_run.save())[:1].objects().to_pylist()}
    found, other = objects[first["instanceId"]], objects[second["instanceId"]]
    assert [found[name] for name in ("price", "mass", "tags", "scales_x")] == [2.5, 3, ["a", "b"], '{"a": 1}']
    assert found["x"] == first["origin"][0]
    assert (str(other["price"]), other["label"], other["bounding box_label"]) == ("nan", second["labelName"], "mine")
    assert objects[999]["mass"] == 4 and 998 not in objects


def test_objects_keeps_clashing_fields_and_repeated_ids_apart(solo_run):
    boxes = solo_run.record("BoundingBox2DAnnotation")
    first = boxes["values"][0]
    mine = [first | {"labelName": "other", "origin": [x, 0.0]} for x in (-1.0, -2.0)]
    solo_run.capture["annotations"].append(boxes | {"id": "mine", "values": mine})
    objects = open_dataset(solo_run.save())[:1].objects().to_pylist()
    found = [
        (o["boxes2d_mine_x"], o["boxes2d_mine_label"], o["boxes2d_bounding box_label"])
        for o in objects
        if o["instance_id"] == first["instanceId"]
    ]
    assert found == [(-1, "other", first["labelName"]), (-2, "other", None)]


@pytest.mark.parametrize("name", ["plain", "packed", "x.npy", "x.npz", "x.arrow"])
def test_a_tensor_of_a_row_or_a_batch_can_be_changed_and_the_dataset_stays(tmp_path, name):
    values, path = np.arange(24, dtype=np.float32).reshape(2, 3, 4), tmp_path / name
    if name == "x.arrow":
        feather.write_feather(
            pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}), path, "uncompressed"
        )
    elif name == "x.npz":
        np.savez(path, x=values)
    elif name == "x.npy":
        np.save(path, values)
    else:
        gtpipe.write(path, [{"x": each} for each in values], layout=name)
    dataset = gtpipe.open(path)
    for tensor in dataset[0]["x"], *(batch["x"] for batch in gtpipe.batches(dataset, batch_size=1, backend="cpu")):
        tensor.numpy()[...] = -1  # PyTorch would write without asking, and crash on a read-only mapping
    assert np.array_equal([row["x"] for row in dataset], values)
