import itertools
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import rows_of
from small_runs import truck_with_cargo, write_solo

import gtpipe
from gtpipe.errors import ArgumentError
from gtpipe.perception import Column, Schema
from gtpipe.perception.labels.classes import Classes
from gtpipe.perception.labels.skeletons import joint_names
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.schema import LabelTable
from gtpipe.perception.views.merged_schema import merge_schemas


def edited(sample, path, *replacements):
    for file in shutil.copytree(sample, path).rglob("*.json"):
        text = file.read_text()
        for old, new in replacements:
            text = text.replace(old, new)
        file.write_text(text)
    return path


def class_names(dataset, row):
    return np.vectorize((dataset.labels("semantic") | {0: ""}).get)(dataset[row]["semantic"].numpy()).tolist()


def test_labels_are_matched_by_name_and_clashing_ids_are_renumbered(sample, stored, tmp_path):
    ids = {name: id_ for id_, name in gtpipe.open(sample).labels("boxes2d").items()}
    first, second, third = list(ids)[:3]
    swaps = [(f'"{first}"', '"?"'), (f'"{second}"', f'"{first}"'), ('"?"', f'"{second}"'), (f'"{third}"', '"anvil"')]
    other = edited(sample, tmp_path / "other", *swaps)
    result = gtpipe.convert([stored, other], tmp_path / "all")
    merged, own = gtpipe.open(tmp_path / "all"), gtpipe.open(other)

    assert merged.table()["run"].to_pylist() == ["other"] * 8 + ["solo"] * 8
    assert rows_of(tmp_path / "all")[8:] == rows_of(sample)
    table = merged.labels("boxes2d")
    assert table == {id_: name for name, id_ in ids.items()} | {max(ids.values()) + 1: "anvil"}
    assert all(table[each["label_id"]] == each["label"] for each in merged.objects().to_pylist())
    assert merged[:8].objects()["label"] == own.objects()["label"]
    assert all(class_names(merged, row) == class_names(own, row) for row in range(8))
    counts = next(each for each in merged[0]["metrics"] if each["id"] == "ObjectCount")["values"]
    assert all(table[each["labelId"]] == each["labelName"] for each in counts)
    assert any(f"'anvil' {ids[third]} is now {max(table)}" in note for note in result.notes)

    gtpipe.convert(tmp_path / "all", tmp_path / "solo", to="solo")
    again = gtpipe.open(tmp_path / "solo")
    assert again.labels("boxes2d") == table
    assert all(class_names(again, row) == class_names(merged, row) for row in range(16))


def test_columns_that_a_source_lacks_are_null(sample, tmp_path):
    gtpipe.write(tmp_path / "mine", [{"rgb": np.ones((2, 3, 3), "u1"), "weight": 0.5}])
    dataset = gtpipe.open([sample, tmp_path / "mine"])
    assert [dataset[0][name] for name in ("weight", "boxes2d", "depth")] == [0.5, None, None]
    assert dataset[1]["weight"] is None and dataset.schema["rgb"].shape == (None, None, 3)
    assert "alpha" not in dataset.columns


def test_runs_of_one_name_are_told_apart(sample, stored, tmp_path):
    runs = [shutil.copytree(sample, tmp_path / day / "solo") for day in ("monday", "friday")]
    assert gtpipe.open([*runs, stored]).table()["run"].to_pylist()[::8] == ["data/solo", "friday/solo", "monday/solo"]
    with pytest.raises(ArgumentError, match="twice"):
        gtpipe.open([runs[0], tmp_path / "monday"])


def test_the_runs_of_merged_datasets_interleave(sample, tmp_path):
    a, b, c = (shutil.copytree(sample, tmp_path / name) for name in "abc")
    gtpipe.convert([c, a], tmp_path / "ac")
    assert rows_of([tmp_path / "ac", b]) == rows_of(a) + rows_of(b) + rows_of(c)


def test_keypoints_of_other_joints_get_a_column_of_their_own(sample, tmp_path):
    other = edited(sample, tmp_path / "other", ("left_top_front", "nose"))
    gtpipe.convert([sample, other], tmp_path / "solo2", to="solo")
    for source in ([sample, other], tmp_path / "solo2"):
        dataset = gtpipe.open(source)
        [name] = [each.name for each in dataset.schema.of_kind(kinds.KEYPOINTS) if "nose" in json.dumps(each.details)]
        assert dataset[0][name] == gtpipe.open(other)[0]["keypoints"] and dataset[8][name] is None


def test_columns_that_mean_different_things_are_not_merged(sample, tmp_path):
    gtpipe.write(tmp_path / "mine", [{"depth": np.ones((2, 3), "u2")}])
    with pytest.raises(ArgumentError, match="'depth' cannot be merged: its kind is depth in solo, but tensor in mine"):
        gtpipe.open([sample, tmp_path / "mine"])


TABLES = st.dictionaries(st.integers(0, 5), st.sampled_from("abcdef"))


@given(st.lists(st.tuples(TABLES, TABLES), min_size=2, max_size=4))
def test_every_id_keeps_its_name(tables):
    pair = kinds.BOXES2D, kinds.BOXES3D
    schemas = [Schema(Column(k.name, k, labels=t) for k, t in zip(pair, each, strict=True)) for each in tables]
    merged, fits, _ = merge_schemas(schemas, "wxyz"[: len(schemas)])
    assert not fits[0].label_ids
    for schema, fit in zip(schemas, fits, strict=True):
        for name, column in schema.items():
            ids = fit.label_ids.get(name, {})
            assert all(merged[name].labels[ids.get(id_, id_)] == label for id_, label in column.labels.items())


def labelled(path, values, table, **options):
    return gtpipe.write(path, [{"x": each} for each in values], labels={"x": table}, **options).destination


@pytest.mark.parametrize("make", [int, np.int64, lambda id_: np.full((2, 3), id_, np.uint8)])
def test_a_users_own_ids_follow_their_labels(tmp_path, make):
    first = labelled(tmp_path / "a", [make(0), make(1)], {0: "cat", 1: "dog"})
    second = labelled(tmp_path / "b", [make(0), None, make(1)], {0: "dog", 1: "eel"})
    gtpipe.convert([first, second], tmp_path / "all")
    merged = gtpipe.open(tmp_path / "all")
    ids = [np.unique(row["x"]).item() for row in merged]
    assert list(map(merged.labels("x").get, ids)) == ["cat", "dog", "dog", None, "eel"]


@pytest.mark.parametrize(
    ("value", "options"),
    [(1.0, {}), (np.ones((2, 3, 4), np.uint8), {"kinds": {"x": "map:chw"}}), (np.ones(2, np.uint8), {})],
    ids=["fraction", "one-hot", "no byte left"],
)
def test_values_that_cannot_follow_a_renumbering_are_refused(tmp_path, value, options):
    top = 255 if np.ndim(value) == 1 else 2
    sources = [labelled(tmp_path / name, [value], {1: name, top: "other"}, **options) for name in "ab"]
    with pytest.raises(ArgumentError, match="'b' would have to change from 1"):
        gtpipe.open(sources)


def test_an_id_without_a_name_is_not_given_one_in_silence(tmp_path):
    named = labelled(tmp_path / "a", [1], {1: "road"})
    result = gtpipe.convert([named, labelled(tmp_path / "b", [1], {})], tmp_path / "ab")
    assert result.notes == ["Only one of a and b names the ids of 'x'. Its names now apply to both."]
    with pytest.raises(gtpipe.GtpipeError, match="holds the id 1, which has no name"):
        gtpipe.convert([named, labelled(tmp_path / "c", [1, 2], {2: "road"})], tmp_path / "ac")


def test_a_run_is_not_merged_with_its_own_sequence(sample):
    with pytest.raises(ArgumentError, match="is a part of"):
        gtpipe.open([sample / "sequence.1", sample])


@given(st.lists(st.tuples(TABLES, st.sampled_from(LabelTable)), min_size=2, max_size=4))
def test_a_further_source_changes_no_number(tables):
    schemas = [Schema([Column("boxes2d", kinds.BOXES2D, labels=labels, label_table=how)]) for labels, how in tables]
    merges = [merge_schemas(schemas[:count], "wxyz"[:count])[0]["boxes2d"] for count in range(1, len(schemas) + 1)]
    for before, after in itertools.pairwise(merges):
        old, new = Classes(before, 0).numbers, Classes(after, 0).numbers
        assert old.items() <= new.items() and len(set(new.values())) == len(new)
        if before.label_table is LabelTable.DECLARED:
            assert list(new)[: len(old)] == list(old)


def test_a_new_class_with_a_free_low_id_goes_last(tmp_path):
    first = write_solo(tmp_path / "a", ["boxes"], labels={"crate": 5, "cone": 9})
    second = write_solo(tmp_path / "b", ["boxes"], labels={"barrel": 1, "cone": 2})
    assert gtpipe.open([first, second]).labels("boxes2d") == {5: "crate", 9: "cone", 10: "barrel"}


def test_parts_of_one_run_without_definitions_keep_their_ids(tmp_path):
    first = write_solo(tmp_path / "a", ["boxes"], top_files=False)
    second = write_solo(tmp_path / "b", ["boxes"], top_files=False, scene=truck_with_cargo)
    assert gtpipe.open([first, second]).labels("boxes2d") == {1: "crate", 2: "barrel", 3: "cone", 4: "truck"}


def test_images_with_different_means_are_not_merged():
    def normalized(mean):
        return Schema([Column("image", kinds.IMAGE, ElementType.FLOAT, details={"mean": [mean] * 3, "std": [1] * 3})])

    merge_schemas([normalized(0.5), normalized(0.5)], "ab")
    with pytest.raises(ArgumentError, match=r"its mean is \[0.5, 0.5, 0.5\] in a, but \[0.4, 0.4, 0.4\] in b"):
        merge_schemas([normalized(0.5), normalized(0.4)], "ab")


@pytest.mark.parametrize("order", [1, -1])
def test_the_merge_promises_only_what_every_source_does(order):
    sure = Column("boxes", kinds.BOXES2D, tight=True)
    unsure = Column("boxes", kinds.BOXES2D, superseded_by="other", details={"mirrored": True})
    assert merge_schemas([Schema([sure]), Schema([unsure])][::order], "ab")[0]["boxes"] == unsure


def person(path, names, named=True):
    """Each joint's x is the length of its name."""
    points = [{"index": at, "x": len(name), "y": 1, "state": 2} for at, name in enumerate(names)]
    rows = [{"keypoints": [{"instance_id": 1, "points": points}]}]
    return gtpipe.write(path, rows, joints={"keypoints": names} if named else None).destination


@pytest.mark.parametrize("order", [1, -1])
def test_joints_are_matched_by_name(tmp_path, order):
    sources = [person(tmp_path / "a", ["nose", "sternum", "left_eye"]), person(tmp_path / "b", ["Left Eye", "Nose"])]
    merged = gtpipe.open(sources[::order])
    names = [name.lower().replace(" ", "_") for name in joint_names(merged.schema["keypoints"]).values()]
    found = [
        {names[each["index"]]: (each["x"], each["state"]) for each in row["keypoints"][0]["points"]} for row in merged
    ]
    common = {"nose": (4, 2), "left_eye": (8, 2)}
    assert found == [common | {"sternum": (7, 2)}, common | {"sternum": (0, 0)}]


@pytest.mark.parametrize("order", [1, -1])
def test_joints_without_names_never_take_those_of_another_source(tmp_path, order):
    sources = [person(tmp_path / "a", ["nose", "neck", "eye"]), person(tmp_path / "b", ["nose", "eye"], named=False)]
    merged = gtpipe.open(sources[::order])
    columns = merged.schema.of_kind(kinds.KEYPOINTS)
    assert [[len(joint_names(each)) for each in columns if row[each.name]] for row in merged] == [[3], [0]]
