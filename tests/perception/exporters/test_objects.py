"""Where an export's objects come from, and that none that can be seen becomes background."""

import copy
import json

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_masks
from scenes import sources, stripes, summary, written
from small_runs import HEIGHT, LABELS, WIDTH, Rectangle, crate_and_cone, truck_with_cargo, write_legacy, write_solo

import gtpipe
from gtpipe.errors import DataError, UsageError
from gtpipe.perception.labels.id_maps import components

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

BOTH = pytest.mark.parametrize("to", ["yolo", "coco"])


def drawn(scene, number=0):
    return sorted((each.label, *each.box) for each in scene(number))


def record(frame, id_):
    return next(each for each in frame.captures[0]["annotations"] if each["id"] == id_)


def change_labels(run, labeler, labels):
    """Give a labeler's definition another table. It is added, as one of boxes, if there is none of that id."""
    path = run / "annotation_definitions.json"
    content = json.loads(path.read_text())
    definitions = {each["id"]: each for each in content["annotationDefinitions"]}
    spec = [{"label_id": id_, "label_name": name} for name, id_ in labels.items()]
    definitions[labeler] = (definitions.get(labeler) or definitions["boxes"]) | {"id": labeler, "spec": spec}
    path.write_text(json.dumps({"annotationDefinitions": list(definitions.values())}))


def coco_in(out):
    return json.loads((out / "annotations/instances_train.json").read_text())


def exported(source, out, to, pipeline=None, **options):
    """For each run and sequence, the class and the box of each object."""
    gtpipe.process(source, out, pipeline, to=to, split="train=1", backend="cpu", **options)
    found = {}
    for line in sources(out):
        if to == "coco":
            names = {each["id"]: each["name"] for each in coco_in(out)["categories"]}
            own = [each for each in coco_in(out)["annotations"] if each["image_id"] == line["id"]]
            objects = [(names[each["category_id"]], *each["bbox"]) for each in own]
        else:
            names, objects = yaml.safe_load((out / "data.yaml").read_bytes())["names"], []
            for row in (out / line["file"].replace("images", "labels")).with_suffix(".txt").read_text().splitlines():
                x, y, width, height = np.array(row.split()[1:5], float) * [WIDTH, HEIGHT, WIDTH, HEIGHT]
                objects.append(
                    (names[int(row.split()[0])], *np.round([x - width / 2, y - height / 2, width, height], 2))
                )
        found[line["run"], line["sequence"]] = sorted(objects)
    return found


def filled(annotation):
    """As the loaders of torchvision's references and DETR read a segmentation."""
    return coco_masks.decode(coco_masks.frPyObjects(annotation["segmentation"], HEIGHT, WIDTH)).any(axis=2)


def no_boxes_in_frame_1(frame):
    if frame.number == 1:
        record(frame, "boxes")["values"] = []


@BOTH
def test_an_object_with_no_box_gets_that_of_its_pixels(to, tmp_path):
    run = write_solo(tmp_path / "run", edit=no_boxes_in_frame_1)
    assert list(exported(run, tmp_path / "out", to).values()) == [drawn(crate_and_cone, n) for n in range(3)]
    steps = [{"use": "filter_objects", "exclude": "cone", "pixels": "keep"}]
    assert exported(run, tmp_path / "filtered", to, steps)["run", 1] == [("crate", 5, 5, 20, 12)]


@pytest.mark.parametrize("other", ["instance", "keypoints"])
def test_a_frame_is_left_out_if_an_object_has_no_box_and_no_pixels_are_known(other, tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", other], edit=no_boxes_in_frame_1)
    for path in run.glob("sequence.1/*instance*.png"):
        path.unlink()
    assert list(exported(run, tmp_path / "out", "yolo")) == [("run", 0), ("run", 2)]
    [skipped] = summary(tmp_path / "out")["skipped"]
    assert "its object 1 ('crate')" in skipped["reason"] and [each["id"] for each in sources(tmp_path / "out")] == [
        1,
        3,
    ]


@BOTH
@pytest.mark.parametrize("steps", [None, [{"use": "filter_objects", "min_pixels": 16, "unknown": "keep"}]])
def test_a_frame_with_blank_boxes_gets_those_of_its_semantic_mask(to, steps, tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "semantic"], edit=no_boxes_in_frame_1)
    found = exported(run, tmp_path / "out", to, steps, strict=True)
    assert list(found.values()) == [drawn(crate_and_cone, n) for n in range(3)]


@pytest.mark.parametrize("test", [{"exclude": ["crate", "cone"]}, {"min_pixels": 1000, "unknown": "keep"}], ids=str)
def test_the_semantic_mask_does_not_bring_back_filtered_objects(test, tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "semantic"], sequences=1)
    assert exported(run, tmp_path / "out", "yolo", [{"use": "filter_objects", **test}]) == {("run", 0): []}


def test_a_frame_is_background_if_it_shows_only_classes_that_the_box_labeler_lacks(tmp_path):
    def crates_only(frame):
        del record(frame, "boxes")["values"][-1]

    labelers = "boxes", "semantic", "boxes3d"
    run = write_solo(tmp_path / "run", labelers, sequences=2, scene=lambda n: crate_and_cone(n)[n:], edit=crates_only)
    change_labels(run, "boxes", {"crate": 1})
    assert list(exported(run, tmp_path / "out", "yolo", strict=True).values()) == [[("crate", 4, 5, 20, 12)], []]


def test_a_frame_with_blank_boxes_is_left_out_if_a_3d_box_is_in_view(tmp_path):
    def edit(frame):
        if frame.number:
            record(frame, "boxes")["values"] = []
        if frame.number == 2:
            beside, behind = record(frame, "boxes3d")["values"]
            beside["translation"][0], behind["translation"][2] = 50.0, -3.0

    run = write_solo(tmp_path / "run", ["boxes", "boxes3d"], edit=edit)
    assert exported(run, tmp_path / "out", "yolo") == {("run", 0): drawn(crate_and_cone), ("run", 2): []}
    assert "has a 3D box in view" in summary(tmp_path / "out")["skipped"][0]["reason"]
    with pytest.raises(DataError, match="has a 3D box in view"):
        exported(run, tmp_path / "strict", "yolo", strict=True)


def test_a_box_labeler_that_is_blank_throughout_loses_no_object(tmp_path):
    def blank(frame):
        record(frame, "boxes")["values"] = []

    run = write_solo(tmp_path / "run", ["boxes", "semantic"], sequences=1, edit=blank)
    assert exported(run, tmp_path / "out", "yolo") == {("run", 0): drawn(crate_and_cone)}
    with pytest.raises(DataError, match="has a 3D box in view"):
        exported(write_solo(tmp_path / "run3d", ["boxes", "boxes3d"], edit=blank), tmp_path / "none", "yolo")


@pytest.mark.parametrize(
    ("to", "labelers"),
    [("coco", ["instance", "info"]), ("yolo", ["instance", "info"]), ("coco", ["instance"]), ("yolo", ["info"])],
)
def test_boxes_without_ids_are_the_listed_objects(to, labelers, tmp_path):
    def scene(number):
        return [Rectangle(7, "crate", (4, 5, 20, 12)), Rectangle(3, "crate", (10, 10, 20, 12), depth=3.0)]

    def strip_ids(frame):
        for box in record(frame, "boxes")["values"]:
            del box["instance_id"]

    run = write_legacy(tmp_path / "run", ["boxes", *labelers], sequences=1, scene=scene, edit=strip_ids)
    assert exported(run, tmp_path / "out", to) == {("run", 0): drawn(scene)}
    if to == "coco":
        annotations = coco_in(tmp_path / "out")["annotations"]
        assert [(each["instance_id"], filled(each).sum()) for each in annotations] == [(7, 240), (3, 240 - 14 * 7)]


@pytest.mark.parametrize(("to", "masks"), [("yolo-seg", None), ("yolo-obb", None), ("coco", "polygons")])
def test_boxes_beside_a_semantic_mask_do_not_keep_it_from_giving_outlines(to, masks, tmp_path):
    def labels(name, labelers):
        run = write_solo(tmp_path / name / "run", labelers, sequences=1)
        out = gtpipe.convert(
            run, tmp_path / name / "out", to=to, masks=masks, split="train=1", classes=list(LABELS)
        ).destination
        return coco_in(out)["annotations"] if to == "coco" else next(out.glob("labels/*/*")).read_text().splitlines()

    alone = labels("alone", ["semantic"])
    assert len(alone) == 2 and labels("both", ["boxes", "semantic"]) == alone


def test_coco_skips_a_frame_that_lacks_the_mask_of_its_run_unless_it_writes_boxes_alone(tmp_path):
    def no_mask_in_frame_1(frame):
        if frame.number == 1:
            frame.captures[0]["annotations"].remove(record(frame, "instance"))

    run = write_solo(tmp_path / "run", sequences=2, edit=no_mask_in_frame_1)
    assert exported(run, tmp_path / "out", "coco") == {("run", 0): drawn(crate_and_cone)}
    assert [filled(each).any() for each in coco_in(tmp_path / "out")["annotations"]] == [True, True]
    [skipped] = summary(tmp_path / "out")["skipped"]
    assert "sequence 1" in skipped["what"] and "`masks='none'`" in skipped["reason"]
    boxes = exported(run, tmp_path / "boxes", "coco", masks="none")
    assert list(boxes.values()) == [drawn(crate_and_cone, n) for n in range(2)]


def test_a_box_labeler_may_have_fewer_classes_than_the_mask_but_an_export_may_not_lose_all(tmp_path):
    def crates_only(frame):
        record(frame, "boxes")["values"] = [each for each in record(frame, "boxes")["values"] if each["labelId"] == 1]

    change_labels(run := write_solo(tmp_path / "run", sequences=1, edit=crates_only), "boxes", {"crate": 1})
    assert exported(run, tmp_path / "out", "yolo") == {("run", 0): [("crate", 4, 5, 20, 12)]}
    assert [each["name"] for each in summary(tmp_path / "out")["classes"]] == ["crate"]
    run = write_solo(tmp_path / "cones", scene=lambda number: crate_and_cone(number)[1:], edit=crates_only)
    change_labels(run, "boxes", {"crate": 1})
    with pytest.raises(DataError, match="would lose every object"):
        exported(run, tmp_path / "nothing", "yolo")
    assert not (tmp_path / "nothing").exists()


def test_a_frame_in_which_an_object_has_no_mask_gives_no_segmentation(tmp_path):
    def unlist_the_cone(frame):
        if frame.number == 1:
            record(frame, "instance")["instances"].pop()

    run = write_solo(tmp_path / "run", ["boxes", "instance"], edit=unlist_the_cone)
    for to in ("yolo-seg", "yolo-obb", "coco"):
        result = gtpipe.convert(run, tmp_path / to, to=to, split="train=1")
        assert [each["sequence"] for each in sources(tmp_path / to)] == [0, 2]
        assert "has a box but no mask" in result.skipped[0].reason
    assert len(exported(run, tmp_path / "boxes", "coco", masks="none")) == 3
    voc = gtpipe.convert(run, tmp_path / "voc", to="voc").destination
    assert [len(list(voc.glob(f"{folder}/*"))) for folder in ("Annotations", "SegmentationClass")] == [3, 2]


def test_a_listed_object_is_not_taken_for_hidden_in_a_blank_mask(tmp_path):
    run = write_solo(tmp_path / "run", ["instance"], sequences=2)
    [mask] = run.glob("sequence.1/*instance*.png")
    Image.new("RGBA", (WIDTH, HEIGHT), (0, 0, 0, 255)).save(mask)
    assert list(exported(run, tmp_path / "out", "yolo")) == [("run", 0)]
    assert gtpipe.convert(run, tmp_path / "masks", to="images").written == 1


def test_an_object_that_a_resize_leaves_no_pixel_does_not_cost_its_frame(tmp_path):
    row = stripes(labels := {1: "a", 2: "b"})
    row["instance"][row["instance"] == 2], row["instances"][1]["visible_pixels"] = 0, 0
    result = gtpipe.convert(written(tmp_path / "data", [row], labels), tmp_path / "out", to="coco")
    assert [each["instance_ids"] for each in sources(result.destination)] == [[1]]


def pieces(number):
    return [*crate_and_cone(0), Rectangle(3, "crate", (30, 40, 1, 1)), Rectangle(4, "cone", (24, 5, 2, 1))]


def test_each_region_of_a_semantic_mask_is_an_object_with_a_polygon(tmp_path):
    run = write_solo(tmp_path / "run", ["semantic"], sequences=1, scene=pieces)
    for to in ("yolo", "coco"):
        assert exported(run, tmp_path / to, to) == {("run", 0): drawn(pieces)}
    for each in coco_in(tmp_path / "coco")["annotations"]:
        x, y, width, height = map(int, each["bbox"])
        assert filled(each)[y : y + height, x : x + width].sum() == filled(each).sum() == width * height


@given(
    arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.integers(-1, 2), fill=st.nothing())
)
def test_regions_are_those_of_opencv(classes):
    ids, owners = components(classes)
    found = {(owner, (ids == id_).tobytes()) for id_, owner in enumerate(owners, 1)}
    labelled = {own: cv2.connectedComponents((classes == own).astype(np.uint8)) for own in (1, 2)}
    assert found == {(own, (ids == id_).tobytes()) for own, (count, ids) in labelled.items() for id_ in range(1, count)}


@pytest.mark.parametrize("to", ["yolo", "yolo-pose", "coco"])
def test_keypoints_alone_give_the_box_of_the_visible_joints(to, tmp_path):
    def place(frame):
        joints = [[(10, 8, 2), (30, 20, 2), (50, 40, 1)], [(44, 30, 2), (0, 0, 0), (0, 0, 0)]]
        for each, places in zip(record(frame, "keypoints")["values"], joints, strict=True):
            for point, (x, y, state) in zip(each["keypoints"], places, strict=True):
                point |= {"location": [x, y], "state": state}

    run = write_solo(tmp_path / "run", ["keypoints"], sequences=1, edit=place)
    [objects] = exported(run, tmp_path / "out", to).values()
    assert sorted(each[1:] for each in objects) == [(10, 8, 20, 12), (43.5, 29.5, 1, 1)]


@BOTH
@pytest.mark.parametrize("classes", [None, ["crate", "cone"]])
def test_box_labelers_with_clashing_ids_share_the_classes(to, classes, tmp_path):
    def two_labelers(frame):
        crate, cone = (boxes := record(frame, "boxes"))["values"]
        boxes["values"] = [crate]
        values = [cone | {"labelId": 1}, crate | {"labelId": 2}]
        frame.captures[0]["annotations"].append(copy.deepcopy(boxes) | {"id": "more", "values": values})

    run = write_solo(tmp_path / "run", ["boxes"], sequences=1, edit=two_labelers)
    change_labels(run, "boxes", {"crate": 1})
    change_labels(run, "more", {"cone": 1, "crate": 2})
    assert exported(run, tmp_path / "out", to, classes=classes) == {("run", 0): drawn(crate_and_cone)}
    assert [each["name"] for each in summary(tmp_path / "out")["classes"]] == ["crate", "cone"]
    assert exported(run, tmp_path / "one", to, pick="boxes2d_boxes") == {("run", 0): [("crate", 4, 5, 20, 12)]}


@BOTH
def test_merged_runs_give_the_objects_that_they_give_alone(to, tmp_path):
    def scene_of(label):
        return lambda number: [Rectangle(1, label, (4, 5, 20, 12))]

    runs = [
        write_solo(tmp_path / labeler, [labeler], sequences=1, scene=scene_of(labeler), labels={labeler: 1}, seed=seed)
        for seed, labeler in enumerate(["semantic", "boxes", "keypoints", "instance"])
    ]
    alone = {key: own for run in runs for key, own in exported(run, tmp_path / f"{run.name}_out", to).items()}
    options = {"masks": "none"} if to == "coco" else {}
    assert all(alone.values()) and exported(runs, tmp_path / "merged", to, **options) == alone
    assert exported(gtpipe.convert(runs, tmp_path / "data").destination, tmp_path / "stored", to, **options) == alone


def test_coco_needs_a_choice_for_a_merge_of_runs_with_and_without_masks(tmp_path):
    boxes, masked, semantic = (
        write_solo(tmp_path / name, labelers, sequences=1, seed=len(name))
        for name, labelers in {"boxes": ["boxes"], "masked": ["boxes", "instance"], "semantic": ["semantic"]}.items()
    )
    with pytest.raises(gtpipe.UsageError, match=r"'boxes' has no masks.*masks='none'"):
        gtpipe.convert([boxes, masked], tmp_path / "out", to="coco")
    assert not (tmp_path / "out").exists()
    for runs, masks, expected in ([boxes, masked], "polygons", 2), ([masked, semantic], None, 4):
        out = gtpipe.convert(runs, tmp_path / f"out{expected}", to="coco", masks=masks).destination
        assert [bool(each["segmentation"]) for each in coco_in(out)["annotations"]] == [True] * expected


def test_merged_runs_give_the_class_masks_that_they_give_alone(tmp_path):
    runs = [write_solo(tmp_path / name, [name], sequences=1, seed=len(name)) for name in ("semantic", "instance")]
    images, panoptic = (gtpipe.convert(runs, tmp_path / to, to=to).destination for to in ("images", "coco-panoptic"))
    one, other = (np.asarray(Image.open(path)) for path in images.glob("masks/train/*"))
    areas = {each["name"]: (one == each["id"]).sum() for each in summary(images)["classes"]}
    assert (one == other).all() and (areas["crate"], areas["cone"]) == (240, 180)
    names = {each["id"]: each["name"] for each in summary(panoptic)["classes"]}
    for each in json.loads((panoptic / "annotations/panoptic_train.json").read_text())["annotations"]:
        assert {names[part["category_id"]]: part["area"] for part in each["segments_info"]} == {
            "crate": 240,
            "cone": 180,
        }


@pytest.mark.parametrize("own_pixels", [160, 0])
def test_a_parent_is_exported_with_its_children(own_pixels, tmp_path):
    def hide_the_truck(frame):
        path = frame.folder / record(frame, "instance")["filename"]
        pixels = np.array(Image.open(path))
        pixels[22:32, 24:40] = 0, 0, 0, 255
        Image.fromarray(pixels).save(path)

    run = write_solo(tmp_path / "run", sequences=1, scene=truck_with_cargo, edit=None if own_pixels else hide_the_truck)
    assert ("truck", 12, 10, 38, 22) in exported(run, tmp_path / "out", "coco")["run", 0]
    assert [filled(each).sum() for each in coco_in(tmp_path / "out")["annotations"]] == [212 + own_pixels, 100, 112]


def test_pinned_classes_with_gaps_reach_every_format(tmp_path):
    run = write_solo(
        tmp_path / "run", ["boxes", "boxes3d", "instance", "semantic"], sequences=1, labels={"crate": 1, "cone": 2}
    )
    steps = [{"use": "remap_labels", "ids": {"crate": 7, "cone": 3}}]
    out = {
        to: gtpipe.process(run, tmp_path / to, steps, to=to, backend="cpu").destination
        for to in ("yolo", "images", "voc", "kitti")
    }
    settings = yaml.safe_load((out["yolo"] / "data.yaml").read_bytes())
    assert (settings["nc"], list(settings["names"]), settings["names"][7]) == (8, list(range(8)), "crate")
    for [path] in (out["images"].glob("masks/*/*"), out["voc"].glob("SegmentationClass/*")):
        assert np.bincount(np.ravel(Image.open(path)))[[7, 3]].tolist() == [240, 180]
    rows = (out["kitti"] / "training/label_2/000000.txt").read_text().splitlines()
    assert [row.split()[0] for row in rows] == ["crate", "cone"]


def test_labels_are_those_of_the_picked_images_camera(tmp_path):
    row = stripes(labels := {1: "a"})
    sides = {"left": 3.0, "right": 17.0}
    both = {}
    for side, x in sides.items():
        both |= {f"rgb_{side}": row["rgb"], f"boxes2d_{side}": [row["boxes2d"][0] | {"x": x}]}
        both[f"camera_{side}"] = row["camera"] | {"cx": x}
    data = written(tmp_path / "data", [both], labels)
    with pytest.raises(UsageError, match="`pick=` among"):
        gtpipe.convert(data, tmp_path / "out", to="coco")
    for side, x in sides.items():
        coco = coco_in(gtpipe.convert(data, tmp_path / side, to="coco", pick=f"rgb_{side}").destination)
        assert [each["bbox"][0] for each in coco["annotations"]] == [coco["images"][0]["camera"]["cx"]] == [x]


def without_cones(frame):
    record(frame, "boxes")["values"] = [
        each for each in record(frame, "boxes")["values"] if each["labelName"] != "cone"
    ]


def runs_that_box_other_classes(folder):
    """`all` boxes crates and cones. `some` boxes only crates, though its semantic mask paints both."""
    some = write_solo(folder / "some", ["boxes", "semantic"], sequences=1, seed=1, edit=without_cones)
    change_labels(some, "boxes", {"crate": 1})
    return write_solo(folder / "all", ["boxes", "semantic"], sequences=2, edit=cones_unboxed_in_frame_1), some


def cones_unboxed_in_frame_1(frame):
    if frame.number == 1:
        without_cones(frame)


@pytest.mark.parametrize("steps", [None, [{"use": "remap_labels", "rename": {"truck": "lorry"}}]])
def test_a_merged_run_gets_the_classes_that_only_others_box_from_its_semantic_mask(steps, tmp_path):
    everything, some = runs_that_box_other_classes(tmp_path)
    crate, cone = ("crate", 4, 5, 20, 12), ("cone", 42, 14, 10, 18)
    assert exported(some, tmp_path / "alone", "yolo") == {("some", 0): [crate]}
    # The other run's labeler has the class, so its word stands, as it does alone.
    expected = {("all", 0): [cone, crate], ("all", 1): [("crate", 5, 5, 20, 12)], ("some", 0): [cone, crate]}
    assert exported([everything, some], tmp_path / "merged", "yolo", steps) == expected


@pytest.mark.parametrize("to", ["images", "coco-panoptic", "yolo-seg"])
@pytest.mark.parametrize("kind", ["instance", "semantic"])
def test_a_blank_mask_is_background_only_if_the_frame_has_no_box(kind, to, tmp_path):
    def blank_frame_1(frame):
        if frame.number == 1:
            Image.new("RGBA", (WIDTH, HEIGHT), "black").save(frame.folder / record(frame, kind)["filename"])
            record(frame, kind)["instances"] = []

    def scene(number):
        return crate_and_cone(number) if number < 2 else []

    run = write_solo(tmp_path / "run", ["boxes", kind], scene=scene, edit=blank_frame_1)
    result = gtpipe.convert(run, tmp_path / "out", to=to, split="train=1")
    assert [each["sequence"] for each in sources(tmp_path / "out")] == [0, 2]
    assert len(result.skipped) == 1 and "mask" in result.skipped[0].reason


@pytest.mark.parametrize(("to", "first"), [("images", 1), ("voc", 1), ("coco-panoptic", 1), ("yolo-seg", 0)])
def test_a_class_with_the_id_0_is_first_in_every_format(to, first, tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "semantic"], sequences=1, labels={"crate": 0, "cone": 1})
    gtpipe.convert(run, tmp_path / "out", to=to, split="train=1")
    numbers = {each["name"]: each["id"] for each in summary(tmp_path / "out")["classes"]}
    assert numbers == {"crate": first, "cone": first + 1}
    for path in (tmp_path / "out").glob("masks/*/*"):
        assert np.array(Image.open(path))[[10, 20], [10, 45]].tolist() == [1, 2]


@pytest.mark.parametrize("to", ["yolo", "coco-panoptic"])
def test_a_first_source_with_only_a_semantic_mask_keeps_its_numbers(to, tmp_path):
    first = write_solo(tmp_path / "z", ["semantic"], sequences=1)
    second = write_solo(tmp_path / "a", ["boxes", "instance"], sequences=1, seed=1)
    gtpipe.convert([first, second], tmp_path / "out", to=to, split="train=1")
    assert [each["name"] for each in summary(tmp_path / "out")["classes"]] == ["cone", "crate", "barrel", "truck"]


def test_a_split_does_not_lack_the_classes_that_a_mask_gave(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "semantic"], sequences=2, edit=no_boxes_in_frame_1)
    result = gtpipe.convert(run, tmp_path / "out", to="yolo", split="train=0.5,val=0.5", strict=True)
    assert result.splits == {"train": 1, "val": 1} and not result.warnings


def test_pinning_joins_classes_that_differ_in_letter_case(tmp_path):
    def scene(number):
        return [Rectangle(1, "Crate", (4, 5, 20, 12))]

    upper = write_solo(tmp_path / "upper", ["boxes"], sequences=1, scene=scene, labels={"Crate": 1}, seed=1)
    lower = write_solo(tmp_path / "lower", ["boxes"], sequences=1, labels={"crate": 1, "cone": 2})
    found = exported([lower, upper], tmp_path / "out", "yolo", classes="cone,crate")
    assert found == {("lower", 0): drawn(crate_and_cone), ("upper", 0): [("crate", 4, 5, 20, 12)]}
