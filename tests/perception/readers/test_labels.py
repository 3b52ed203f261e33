"""Label tables, objects that lack a label or an id, and hierarchies, as the SOLO and legacy readers give them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from opening import open_source
from pycocotools.coco import COCO
from small_runs import LABELS, Rectangle, crate_and_cone, truck_with_cargo, write_legacy, write_solo

import gtpipe
from gtpipe.perception.model.schema import LabelTable

GAPS = {"crate": 9, "barrel": 4, "cone": 6, "truck": 20}
CRATE_PIXEL, CONE_PIXEL = (8, 15), (25, 45)
both_formats = pytest.mark.parametrize("write", [write_solo, write_legacy])


def only_the_cone(number):
    return crate_and_cone(number)[1:]


def by_id(labels):
    return {id_: name for name, id_ in labels.items()}


def change_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


@both_formats
@pytest.mark.parametrize("scene", [crate_and_cone, only_the_cone])
def test_semantic_ids_are_the_declared_ones_whatever_is_shown(tmp_path, write, scene):
    run = write(tmp_path, ["boxes", "semantic"], scene=scene, labels=GAPS)
    dataset = gtpipe.open(run)
    assert dataset.labels("semantic") == by_id(GAPS)
    assert dataset.schema["semantic"].label_table is dataset.schema["boxes2d"].label_table is LabelTable.DECLARED
    assert dataset[0]["semantic"].numpy()[CONE_PIXEL] == 6
    assert not open_source(run).notes


def test_the_last_frame_of_groceries_alone_has_the_ids_of_its_boxes(real_data):
    run = real_data / "solo-groceries"
    last = gtpipe.open(run / "sequence.1")
    assert last.labels("semantic") == gtpipe.open(run).labels("semantic") == last.labels("boxes2d")
    instance, semantic = last[0]["instance"].numpy(), last[0]["semantic"].numpy()
    large = [box for box in last[0]["boxes2d"] if (instance == box["instance_id"]).sum() > 500]
    assert len(large) > 50
    for box in large:
        assert np.median(semantic[instance == box["instance_id"]]) == box["label_id"]


def test_a_class_that_no_table_has_goes_last_with_a_note(tmp_path):
    run = write_solo(tmp_path, ["boxes", "semantic"], labels={"cone": 3, "truck": 7})
    source = open_source(run)
    assert source.schema["semantic"].labels == {3: "cone", 7: "truck", 8: "crate"}
    [note] = source.notes
    assert "'crate'" in note and "`classes=`" in note


def test_a_class_with_the_id_0_is_not_background(tmp_path):
    dataset = gtpipe.open(write_solo(tmp_path, ["boxes", "semantic"], labels={"crate": 0, "cone": 1}))
    assert dataset.labels("semantic")[dataset[0]["semantic"].numpy()[CRATE_PIXEL]] == "crate"
    assert dataset.labels("semantic") == {1: "cone", 2: "crate"}


@pytest.mark.parametrize("order", [1, -1])
def test_tables_that_clash_give_each_class_one_id_in_any_order(tmp_path, order):
    def add_a_labeler(content):
        spec = [{"label_id": 1, "label_name": "cone"}, {"label_id": 5, "label_name": "dog"}]
        definitions = content["annotationDefinitions"]
        content["annotationDefinitions"] = [*definitions, definitions[0] | {"id": "other", "spec": spec}][::order]

    run = write_solo(tmp_path, ["boxes", "semantic"], labels={"crate": 1, "barrel": 2, "truck": 3})
    change_json(run / "annotation_definitions.json", add_a_labeler)
    assert gtpipe.open(run).labels("semantic") == {1: "crate", 2: "barrel", 3: "truck", 5: "dog", 6: "cone"}


def test_a_run_that_declares_nothing_is_numbered_by_the_names_seen(tmp_path):
    source = open_source(write_solo(tmp_path, ["semantic"]))
    assert source.schema["semantic"].labels == {1: "cone", 2: "crate"}
    assert source.schema["semantic"].label_table is LabelTable.SEEN
    assert "`classes=`" in source.notes[0]


def test_a_killed_run_keeps_unitys_ids_and_says_that_it_has_only_seen_them(tmp_path):
    labelers = ["boxes", "instance", "semantic", "keypoints"]
    source = open_source(write_solo(tmp_path, labelers, scene=only_the_cone, labels=GAPS, top_files=False))
    for name in ("boxes2d", "instance", "instances", "semantic", "keypoints"):
        assert (source.schema[name].labels, source.schema[name].label_table) == ({6: "cone"}, LabelTable.SEEN)
    assert not source.notes


@both_formats
def test_an_object_count_declares_the_table_of_a_killed_run(tmp_path, write):
    column = gtpipe.open(write(tmp_path, ["boxes", "count"], labels=GAPS, top_files=False)).schema["boxes2d"]
    assert (column.labels, column.label_table) == (by_id(GAPS), LabelTable.DECLARED)


def test_keypoints_have_the_runs_whole_table_or_else_their_ids_as_names(tmp_path):
    assert gtpipe.open(write_solo(tmp_path / "a", ["boxes", "keypoints"])).labels("keypoints") == by_id(LABELS)
    column = gtpipe.open(write_solo(tmp_path / "b", ["keypoints"])).schema["keypoints"]
    assert (column.labels, column.label_table) == ({1: "class_1", 3: "class_3"}, LabelTable.SEEN)


@pytest.mark.parametrize("top_files", [True, False])
@pytest.mark.parametrize("keep", [["semantic"], ["keypoints"], ["semantic", "boxes2d", "keypoints"]])
def test_a_solo_export_reads_back_with_the_same_tables(tmp_path, top_files, keep):
    run = write_solo(tmp_path / "run", ["boxes", "semantic", "keypoints"], labels=GAPS, top_files=top_files)
    gtpipe.process(run, tmp_path / "back", {"keep": ["rgb", "camera", *keep]}, to="solo", backend="cpu")
    before, after = gtpipe.open(run).schema, gtpipe.open(tmp_path / "back").schema
    for name in keep:
        assert (after[name].labels, after[name].label_table) == (before[name].labels, before[name].label_table)


@pytest.mark.parametrize("top_files", [True, False])
def test_a_legacy_mask_takes_its_labels_from_the_object_info(tmp_path, top_files):
    run = write_legacy(tmp_path / "run", ["instance", "info"], top_files=top_files)
    gtpipe.convert(run, tmp_path / "coco", to="coco")
    coco = COCO(next((tmp_path / "coco").rglob("instances*.json")))
    found = [(coco.cats[each["category_id"]]["name"], each["area"]) for each in coco.anns.values()]
    crate, cone = ("crate", "cone") if top_files else ("class_1", "class_3")
    assert sorted(found) == sorted([(crate, 20 * 12), (cone, 10 * 18)] * 3)


def test_an_unmatched_object_is_of_no_class_even_where_one_has_the_id_0(tmp_path):
    def add_unmatched(frame):
        boxes = frame.record("boxes")["values"]
        boxes.append(boxes[0] | {"instance_id": 7, "label_id": 0, "label_name": None, "y": 30})

    run = write_legacy(tmp_path / "run", ["boxes"], labels={"crate": 0, "cone": 1}, edit=add_unmatched)
    report = gtpipe.convert(run, tmp_path / "coco", to="coco")
    assert len(COCO(next((tmp_path / "coco").rglob("instances*.json"))).anns) == 6
    assert any("3 boxes have a null label name" in note for note in report.notes)
    gtpipe.convert(run, tmp_path / "solo", to="solo")
    for source in (run, tmp_path / "solo"):
        labels = [(box["label_id"], box["label"]) for box in gtpipe.open(source)[0]["boxes2d"]]
        assert labels == [(0, "crate"), (1, "cone"), (None, None)]


@pytest.mark.parametrize(("write", "key"), [(write_solo, "instanceId"), (write_legacy, "instance_id")])
def test_an_object_with_no_id_gets_one_that_matches_no_other(tmp_path, write, key):
    def lose_ids(frame):
        frame.record("boxes")["values"][0].pop(key)
        frame.record("boxes")["values"][1][key] = 2**31 - 1
        frame.record("info")["values"][1][key] = None

    run = write(tmp_path, ["boxes", "info"], edit=lose_ids)
    row = gtpipe.open(run)[1]
    assert len({each["instance_id"] for each in row["boxes2d"] + row["instances"]}) == 4
    assert gtpipe.open(run, columns=["instances"])[1]["instances"] == row["instances"]
    assert "6 objects had no instance id" in open_source(run).notes[0]


def test_objects_whose_values_are_unknown_are_not_exported_as_an_empty_list(sample, tmp_path):
    crop = {"use": "crop", "x": 40, "y": 30, "width": 100, "height": 100}
    pipeline = {"step": [crop], "keep": ["camera", "occlusion", "metrics", "extras"]}
    gtpipe.process(sample, tmp_path / "solo", pipeline, to="solo", backend="cpu")
    assert "occlusion" not in gtpipe.open(tmp_path / "solo").columns


def test_the_hierarchy_has_each_parents_children(tmp_path):
    def scene(number):
        hidden = Rectangle(4, "barrel", (30, 24, 2, 2), depth=9.0, parent=1)
        return (
            [*truck_with_cargo(0), hidden, Rectangle(5, "cone", (1, 1, 4, 4), parent=4)]
            if number
            else crate_and_cone(0)
        )

    run = write_solo(tmp_path / "run", scene=scene, edit=lambda frame: frame.number == 2 and frame.metrics.clear())
    dataset = gtpipe.open(run)
    family = [{"instance_id": 1, "children": [2, 3, 4]}, {"instance_id": 4, "children": [5]}]
    assert [row["hierarchy"] for row in dataset] == [[], family, None]
    assert not dataset.schema["boxes2d"].tight
    objects = dataset[1:2].objects().to_pydict()
    assert dict(zip(objects["instance_id"], objects["children"], strict=True)) == {
        1: [2, 3, 4],
        2: None,
        3: None,
        5: None,
    }

    keep = ["rgb", "camera", "instance", "instances", "boxes2d", "hierarchy"]
    gtpipe.process(run, tmp_path / "back", {"keep": keep}, to="solo", backend="cpu")
    assert gtpipe.open(tmp_path / "back")[1]["hierarchy"] == family


def hide_an_id_from_the_mask(frame):
    frame.record("instance")["instances"].pop()


@pytest.mark.parametrize(
    ("labelers", "options", "is_tight"),
    [
        (["info"], {}, True),
        ([], {}, False),
        ([], {"version": "0.11.2-preview.2"}, True),
        (["info"], {"edit": hide_an_id_from_the_mask}, False),
        (["info"], {"edit": lambda frame: frame.number == 1 and frame.record("info")["values"].pop()}, False),
    ],
)
def test_boxes_are_tight_only_where_the_run_proves_it(tmp_path, labelers, options, is_tight):
    schema = gtpipe.open(write_solo(tmp_path, ["boxes", "instance", *labelers], **options)).schema
    assert schema["boxes2d"].tight is is_tight
    assert "hierarchy" not in schema


def test_with_two_masks_a_list_goes_with_the_one_that_has_its_classes(tmp_path):
    def add_a_mask_of_cones(frame):
        mask = frame.record("instance")
        frame.captures[0]["annotations"].append(mask | {"id": "cones", "instances": mask["instances"][1:]})

    schema = gtpipe.open(write_solo(tmp_path, top_files=False, edit=add_a_mask_of_cones)).schema
    assert schema["boxes2d"].mask == "instance_instance"
    assert schema["instances_cones"].mask == "instance_cones"


def test_a_generated_parents_box_spans_the_pixels_of_its_descendants(sample, tmp_path):
    options = "--parents 4 --sequences 1 --steps 1 --annotations boxes2d,instance,info"
    subprocess.run([sys.executable, sample.parent / "generate.py", tmp_path, *options.split()], check=True)
    wider = 0
    for row, plain in zip(gtpipe.open(tmp_path), gtpipe.open(sample)[:2], strict=True):
        children = {each["instance_id"]: each["children"] for each in row["hierarchy"]}
        for box, own in zip(row["boxes2d"], plain["boxes2d"], strict=True):
            family = [box["instance_id"]]
            for member in family:
                family += children.get(member, [])
            rows, columns = np.nonzero(np.isin(row["instance"].numpy(), family))
            assert (box["x"], box["y"]) == (columns.min(), rows.min())
            assert (box["x"] + box["width"], box["y"] + box["height"]) == (columns.max() + 1, rows.max() + 1)
            wider += box != own
    assert wider >= 4
