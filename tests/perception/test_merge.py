import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import rows_of

import gtpipe
from gtpipe.errors import ArgumentError
from gtpipe.perception import Column, Schema, kinds
from gtpipe.perception.merged_schema import merge_schemas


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
