"""`background`, `copy_paste` and `mosaic`, on scenes of rectangles whose ids say which scene they come from."""

import json

import cv2
import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_sources import family_scene, rectangle_of, scene_of, solo
from PIL import Image
from rows import boxes_by_id, extents, rows_of
from small_runs import HEIGHT, WIDTH, Rectangle
from stepping import by_id, run, step

import gtpipe
from gtpipe.errors import ArgumentError, DataError, PipelineError
from gtpipe.pipelines.loader.reuse import kept
from gtpipe.pipelines.plan.plan import Variant
from gtpipe.pipelines.runtime.compiled_graph import CompiledGraph
from gtpipe.pipelines.steps.composites import mosaic
from gtpipe.pipelines.writing import shards

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

SIZE = {"width": WIDTH, "height": HEIGHT}
FLAT = ["rgb", "instance", "instances", "semantic", "depth", "boxes2d", "keypoints"]
MOSAIC = step("mosaic", **SIZE)
# Each image fills a quarter of the frame, at its own size.
QUARTERS = step("mosaic", width=2 * WIDTH, height=2 * HEIGHT, scale=0.5, center=0.5)
TILES = [np.s_[top : top + HEIGHT, left : left + WIDTH] for top in (0, HEIGHT) for left in (0, WIDTH)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("composites")
    return gtpipe.convert(solo(folder / "run", sequences=10), folder / "data", split="train=0.7,val=0.3").destination


@pytest.fixture(scope="module")
def plain(data):
    return {row["sequence"]: row for row in run(data)}


def scenes_in(row):
    """The scene in each tile of `QUARTERS`."""
    return [scene_of(int(row["instance"][tile].max()) // 4) for tile in TILES]


def assert_lists_fit_the_mask(row):
    assert boxes_by_id(row["boxes2d"]) == extents(row["instance"])
    counts = {each["instance_id"]: each["visible_pixels"] for each in row["instances"]}
    assert counts == {id_: (row["instance"] == id_).sum() for id_ in extents(row["instance"])}
    assert by_id(row["keypoints"]).keys() == counts.keys()


def test_a_mosaic_has_the_capture_and_three_others_of_its_split(data, plain):
    rows = run(data, QUARTERS, columns=[*FLAT, "split"])
    for row in rows:
        own, *others = scenes = scenes_in(row)
        assert own == row["sequence"] and own not in others
        assert {plain[each]["split"] for each in others} == {row["split"]}
        assert_lists_fit_the_mask(row)
        for number, (tile, original) in enumerate(zip(TILES, map(plain.get, scenes), strict=True)):
            for name in ("rgb", "semantic", "depth"):
                np.testing.assert_array_equal(row[name][tile], original[name])
            ids = original["instance"]
            np.testing.assert_array_equal(row["instance"][tile], np.where(ids > 0, 4 * ids + number, 0))
            for each in original["keypoints"]:
                moved = by_id(row["keypoints"])[4 * each["instance_id"] + number]
                expected = [(point["x"] + tile[1].start, point["y"] + tile[0].start, None) for point in each["points"]]
                assert [(point["x"], point["y"], point["position"]) for point in moved["points"]] == expected
                assert moved["label"] == each["label"]
    assert len({tuple(scenes_in(row)[1:]) for row in rows}) > 5
    assert list(map(scenes_in, rows)) != list(map(scenes_in, run(data, QUARTERS, columns=FLAT, epoch=1)))


def test_a_mosaic_is_resized_as_by_opencv_and_padded(data, plain):
    for row in run(gtpipe.open(data)[:1], MOSAIC | {"scale": 0.375, "center": 0.5, "fill": 114}, columns=FLAT):
        small = cv2.resize(plain[row["sequence"]]["rgb"], (24, 18), interpolation=cv2.INTER_LINEAR)
        expected = np.pad(np.tile(small, (2, 2, 1)), [(6, 6), (8, 8), (0, 0)], constant_values=114)
        np.testing.assert_allclose(row["rgb"], expected, atol=1)


@pytest.mark.parametrize("before", [[], [step("random_affine", angle=20, scale=[0.8, 1.2])], [step("copy_paste")]])
def test_the_labels_of_a_cut_mosaic_fit_its_image(data, before):
    for row in run(gtpipe.open(data)[:6], *before, MOSAIC | {"center": [0, 1]}, step("random_flip"), columns=FLAT):
        assert_lists_fit_the_mask(row)
        inside, outside = (
            cv2.erode(np.uint8(each), np.ones((5, 5))) > 0 for each in (row["instance"] > 0, row["instance"] == 0)
        )
        assert (row["rgb"][inside, 1] > 100).all() and (row["rgb"][outside, 1] < 100).all()
        for id_ in extents(row["instance"]) if not before else ():
            assert (row["depth"][row["instance"] == id_] == rectangle_of(id_ // 4).depth).all()
            assert by_id(row["boxes2d"])[id_]["label"] == rectangle_of(id_ // 4).label


def test_measuring_the_mosaic_gives_what_measuring_each_tile_does(data, monkeypatch):
    steps = step("random_crop", width=50, height=40), MOSAIC | {"center": [0, 1], "probability": 0.7}
    assert gtpipe.open(data).schema["boxes2d"].tight
    rows = run(data, *steps, columns=FLAT)
    kept().clear()
    monkeypatch.setattr(mosaic, "_mask_of_tight_boxes", lambda flows: None)
    np.testing.assert_equal(run(data, *steps, columns=FLAT), rows)
    kept().clear()


def test_a_capture_that_is_passed_over_is_letterboxed(data):
    size = {"width": 80, "height": 80, "fill": 114}
    boxed = run(data, step("letterbox", **size), step("boxes_from_mask"), columns=FLAT)
    rows = run(data, step("mosaic", **size, probability=0.5), columns=FLAT)
    same = [(row, alone) for row, alone in zip(rows, boxed, strict=True) if np.array_equal(row["rgb"], alone["rgb"])]
    assert 1 < len(same) < len(rows) - 1
    for row, alone in same:
        assert np.array_equal(row["instance"], alone["instance"]) and row["boxes2d"] == alone["boxes2d"]


def test_partners_have_been_through_the_steps_before(data, plain):
    steps = step("filter_frames", classes="barrel"), step("remap_labels", rename={"truck": "lorry"}), step("flip")
    columns = ["rgb", "instance", "boxes2d"]
    (row,) = run(data, *steps, QUARTERS, columns=columns)
    assert scenes_in(row) == [0] * 4, "no other scene has a barrel"
    np.testing.assert_array_equal(row["rgb"], np.tile(plain[0]["rgb"][:, ::-1], (2, 2, 1)))
    for row in run(data, *steps[1:], QUARTERS, columns=columns):
        assert sum(each["label"] == "lorry" for each in row["boxes2d"]) >= 3
        np.testing.assert_array_equal(row["rgb"][TILES[3]], plain[scenes_in(row)[3]]["rgb"][:, ::-1])


def test_partners_come_from_the_chosen_rows_in_a_loader_and_in_process(data, tmp_path):
    chosen, pipeline = gtpipe.open(data).where("sequence < 6"), {"keep": FLAT, "step": [QUARTERS]}
    expected = run(chosen, QUARTERS, columns=FLAT, size=6, workers=1)
    assert max(max(scenes_in(row)) for row in expected) < 6
    shuffled = sorted(run(chosen[::-1], QUARTERS, columns=FLAT, size=1, shuffle=True), key=lambda row: row["sequence"])
    gtpipe.process(data, tmp_path / "out", pipeline, where="sequence < 6", backend="cpu")
    for rows in shuffled, run(tmp_path / "out", columns=FLAT):
        np.testing.assert_equal(rows, expected)


@pytest.mark.slow
def test_partners_come_from_the_chosen_rows_in_a_torch_dataset(data):
    torch = pytest.importorskip("gtpipe.torch")
    chosen, pipeline = gtpipe.open(data)[:6], {"keep": "rgb", "step": [QUARTERS]}
    expected = run(chosen, QUARTERS, columns=["rgb"])
    items = torch.Dataset(chosen, pipeline, split="all", epoch=0)
    np.testing.assert_equal([items[at]["rgb"].numpy() for at in range(6)], [row["rgb"] for row in expected])


IDS = {"keep": ["instance"], "step": [QUARTERS]}


def assert_no_leak(*datasets):
    """No scene shows in two splits."""
    shown = {}
    for row in (row for each in datasets for row in run(each)):
        shown.setdefault(row["split"], set()).update(scenes_in(row))
    assert shown.keys() == {"train", "val"} and not shown["train"] & shown["val"]


def test_partners_follow_the_splits_that_the_same_job_makes(tmp_path):
    first, later = (solo(tmp_path / f"run{at}", ["instance"], first_sequence=at, sequences=6) for at in (0, 6))
    options = {"split": "train=0.5,val=0.5", "backend": "cpu"}
    assert_no_leak(gtpipe.process([first, later], tmp_path / "some", IDS, where="sequence > 1", **options).destination)
    gtpipe.process(first, tmp_path / "out", IDS, **options)
    assert gtpipe.process(later, tmp_path / "out", IDS, append=True, backend="cpu").written == 6
    assert_no_leak(tmp_path / "out")
    assert_no_leak(gtpipe.convert(tmp_path / "out", tmp_path / "again", split="train=0.9,val=0.1").destination)
    with pytest.raises(ArgumentError, match="went through 'mosaic'"):
        gtpipe.convert(tmp_path / "out", tmp_path / "anew", resplit=True, split_seed=1)


@pytest.mark.parametrize("each", [MOSAIC, step("copy_paste")], ids=lambda each: each["use"])
def test_captures_that_show_several_scenes_are_not_split_afterwards(tmp_path, each):
    source, mixed = solo(tmp_path / "run", ["instance", "boxes"], sequences=6), tmp_path / "mixed"
    gtpipe.process(source, mixed, {"keep": ["rgb", "boxes2d"], "step": [each]}, backend="cpu")
    for options in {"to": "yolo"}, {"split": "train=0.5,val=0.5"}:
        with pytest.raises(ArgumentError, match=f"went through '{each['use']}'.*split='train=1'"):
            gtpipe.convert(mixed, tmp_path / "out", **options)
    assert gtpipe.convert(mixed, tmp_path / "out", to="yolo", split="train=1").splits == {"train": 6}


def test_a_mosaic_exports_to_yolo_though_it_has_no_camera(tmp_path):
    source = solo(tmp_path / "run", ["boxes"])
    assert "camera" in gtpipe.open(source).schema
    out = gtpipe.process(source, tmp_path / "out", [QUARTERS], to="yolo", split="train=1").destination
    expected = [len(row["boxes2d"]) for row in run(source, QUARTERS, columns=["rgb", "boxes2d"])]
    assert [len(row["boxes2d"]) for row in gtpipe.open(out)] == expected and min(expected) > 3


def test_the_frames_of_a_clip_have_one_mosaic(tmp_path):
    source = solo(tmp_path / "run", ["instance"], sequences=2, steps=2)
    for batch in gtpipe.batches(source, [MOSAIC | {"center": 0.5}], 1, columns=["rgb"], clip=2, epoch=0):
        ((first, second),) = batch["rgb"].numpy()
        assert np.array_equal(first[24:], second[24:]) and not np.array_equal(first[:24], second[:24])


def test_a_partner_has_the_labels_that_the_capture_has(tmp_path):
    labelled, other = solo(tmp_path / "run"), solo(tmp_path / "plain", ["boxes"], first_sequence=20, sequences=6)
    rows = run([labelled, other], QUARTERS, columns=["rgb", "instance", "boxes2d"])
    assert [row["instance"] is not None for row in rows] == [row["run"] == "run" for row in rows]
    assert all(len(row["boxes2d"]) == 12 for row in rows)
    boxes_alone = run([labelled, other], QUARTERS, columns=["boxes2d"])
    assert [row["boxes2d"] for row in boxes_alone] == [row["boxes2d"] for row in rows]


@pytest.mark.parametrize("each", [MOSAIC, step("copy_paste")], ids=lambda each: each["use"])
def test_a_missing_mask_stays_null_and_spreads_to_no_other_row(tmp_path, each):
    def lose_mask(frame):
        if frame.number == 1:
            (frame.folder / frame.record("instance")["filename"]).unlink()

    rows = run(solo(tmp_path / "run", edit=lose_mask), each, columns=FLAT)
    assert [row["instance"] is None for row in rows] == [False, True, False]
    assert all(row["rgb"] is not None and row["boxes2d"] for row in rows)


def test_a_partner_gets_the_boxes_that_its_labeler_missed(tmp_path):
    source = solo(tmp_path / "run", edit=lambda frame: frame.number == 1 and frame.record("boxes")["values"].pop())
    for row in run(source, QUARTERS, columns=FLAT):
        assert boxes_by_id(row["boxes2d"]) == extents(row["instance"])


def test_images_of_many_sizes_make_a_mosaic(tmp_path):
    sizes = {10: (40, 20), 20: (30, 60), 30: (200, 150), 40: (50, 50)}
    for level, size in sizes.items():
        Image.new("RGB", size, (level,) * 3).save(tmp_path / f"{level}.png")
    for row in run(tmp_path, step("mosaic", width=80, height=80, scale=0.5, center=0.5)):
        for tile in row["rgb"][39::-1, 39::-1], row["rgb"][39::-1, 40:], row["rgb"][40:, 39::-1], row["rgb"][40:, 40:]:
            width, height = np.multiply(size := sizes[tile[0, 0, 0]], 40) // max(size)
            assert (tile[:height, :width] == tile[0, 0]).all() and np.count_nonzero(tile) == 3 * width * height


def test_photos_of_many_sizes_are_computed_together_and_each_as_if_alone(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for name in "images", "labels":
        (tmp_path / name / "train").mkdir(parents=True)
    for number in range(8):
        pixels = random.integers(0, 256, (*random.integers(20, 60, 2), 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/train/{number}.jpg")
        (tmp_path / f"labels/train/{number}.txt").write_text("0 0.5 0.5 0.9 0.8")
    (source := tmp_path / "data.yaml").write_text("train: images/train\nnames: [a]")
    groups, evaluate = [], CompiledGraph.evaluate
    monkeypatch.setattr(CompiledGraph, "evaluate", lambda *args, **more: groups.append(1) or evaluate(*args, **more))
    steps, columns = (step("random_flip"), MOSAIC), ["rgb", "boxes2d"]
    together = run(source, *steps, columns=columns, size=8, workers=1)
    assert len(groups) == 1
    kept().clear()
    monkeypatch.setattr(Variant, "takes_any_sizes", lambda *_: False)
    np.testing.assert_equal(run(source, *steps, columns=columns), together)


def test_ids_that_would_overflow_are_refused(tmp_path):
    rows = [{"instance": np.int32([[5, 5 + 2**30]] * 2)}] * 2
    source = gtpipe.write(tmp_path / "data", rows, kinds={"instance": "instance"}).destination
    with pytest.raises(DataError, match="leaves no room"):
        run(source, QUARTERS)


def near_and_far(number):
    """Scene 0 has a wall with a small cone beside it. Scene 1 has one object behind the wall, and three elsewhere."""
    if number == 0:
        return [Rectangle(1, "crate", (10, 10, 20, 20), 3.0), Rectangle(2, "cone", (50, 36, 4, 4), 3.0)]
    return [
        Rectangle(1, "barrel", (12, 12, 6, 6), 4.0),
        Rectangle(2, "truck", (20, 20, 20, 6), 4.0),
        Rectangle(3, "cone", (4, 27, 30, 8), 2.0),
        Rectangle(4, "crate", (48, 34, 8, 8), 2.0),
    ]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    def with_occlusion(frame):
        shares = {"percentVisible": 0.4, "percentInFrame": 0.5, "visibilityInFrame": 0.8}
        values = [{"instanceId": each.instance_id, **shares} for each in near_and_far(frame.number)]
        metric = {"@type": "type.unity.com/unity.solo.OcclusionMetric", "id": "occlusion", "sensorId": "camera"}
        frame.metrics.append(metric | {"annotationId": "", "description": "", "values": values})

    return solo(tmp_path_factory.mktemp("pair") / "run", scene=near_and_far, sequences=2, edit=with_occlusion)


def test_the_nearer_surface_wins(pair):
    (own, other), row = run(pair), run(pair, step("copy_paste", share=1), columns=[*FLAT, "occlusion", "camera"])[0]
    is_pasted = (other["instance"] > 0) & ((own["depth"] == 0) | (other["depth"] < own["depth"]))
    for name in ("rgb", "semantic", "depth"):
        np.testing.assert_array_equal(row[name][is_pasted], other[name][is_pasted])
        np.testing.assert_array_equal(row[name][~is_pasted], own[name][~is_pasted])
    assert_lists_fit_the_mask(row)
    # The wall has lost its three lowest rows, and hides the barrel and half of the truck. The small cone is hidden.
    expected = {2: (10, 10, 20, 17), 5: (30, 20, 10, 6), 7: (4, 27, 30, 8), 9: (48, 34, 8, 8)}
    assert boxes_by_id(row["boxes2d"]) == expected and row["camera"] == own["camera"]
    assert [each["label"] for each in row["boxes2d"]] == ["crate", "truck", "cone", "crate"]
    shares = [list(each.values())[1:] for each in row["occlusion"]]
    np.testing.assert_allclose(shares, [[0.4 * left, 0.5, 0.8 * left] for left in (0.85, 0.5, 1, 1)])
    # The first joint is at an object's foot, and the next two are at its upper corners.
    states = [[point["state"] for point in each["points"][:3]] for each in row["keypoints"]]
    assert states == [[1, 2, 2], [2, 1, 2], [2, 2, 2], [2, 2, 2]]
    assert [each["points"][0]["position"] is None for each in row["keypoints"]] == [False, True, True, True]


@pytest.mark.parametrize("scale", [1, 2])
def test_an_object_without_a_mask_is_judged_by_its_box(tmp_path, scale):
    def polygon(x, y, width, height):
        return {"segmentation": [[x, y, x + width, y, x + width, y + height, x, y + height]]}

    pasted, painted = [0, 0, 20, 20], [40, 30, 8, 8]
    hidden, touched, clear = ([0, 0, 20, 20], [5, 6, 7, 8]), ([0, 0, 21, 20], [19, 19, 9, 9]), ([20, 0, 9, 9],)
    objects = [(1, box, {}) for box in (*hidden, *touched, *clear)]
    objects += [(1, painted, polygon(*painted)), (2, pasted, polygon(*pasted))]
    for number in 1, 2:
        Image.new("RGB", (WIDTH, HEIGHT), (number, 0, 0)).save(tmp_path / f"{'ab'[number - 1]}.png")
    content = {
        "images": [{"id": at, "file_name": f"{name}.png", **SIZE} for at, name in enumerate("ab", 1)],
        "annotations": [
            {"id": at, "image_id": image, "category_id": 1, "bbox": box, **mask}
            for at, (image, box, mask) in enumerate(objects, 1)
        ],
        "categories": [{"id": 1, "name": "crate"}],
    }
    (tmp_path / "instances.json").write_text(json.dumps(content))
    steps = step("resize", scale=scale), step("copy_paste", share=1)
    [row] = (each for each in run(tmp_path / "instances.json", *steps) if each["rgb"][-1, -1, 0] == 1)
    expected = np.multiply([*touched, *clear, painted, pasted], scale)
    np.testing.assert_array_equal(list(boxes_by_id(row["boxes2d"]).values()), expected)


def test_a_joint_just_beside_its_object_is_hidden_with_it(tmp_path):
    def scene(number):
        if number == 0:
            return [Rectangle(1, "crate", (10, 10, 10, 20), 2.0)]
        return [Rectangle(1, "truck", (12, 12, 20, 10), 4.0), Rectangle(2, "cone", (32, 12, 6, 6), 5.0)]

    def beside_the_corners(frame):
        annotations = frame.captures[0]["annotations"]
        if frame.number == 1:
            truck = next(each for each in annotations if "templateId" in each)["values"][0]
            truck["keypoints"][0]["location"], truck["keypoints"][1]["location"] = [11.9, 12.5], [32.1, 12.5]

    source = solo(tmp_path / "run", scene=scene, sequences=2, edit=beside_the_corners)
    row = run(source, step("copy_paste", share=1, classes="truck"), columns=["keypoints"])[0]
    # The left corner goes behind the crate. The right one touched the cone, which is not pasted.
    assert [point["state"] for point in row["keypoints"][1]["points"][:2]] == [1, 2]


@pytest.mark.parametrize("before", [[step("drop", input="depth")], []])
def test_pasted_objects_lie_in_front_without_depth(pair, before):
    paste = step("copy_paste", share=1, classes=["barrel", "truck"], order="depth" if before else "front")
    row = run(pair, *before, paste, columns=["boxes2d"])[0]
    assert boxes_by_id(row["boxes2d"]) == {
        2: (10, 10, 20, 20),
        4: (50, 36, 4, 4),
        3: (12, 12, 6, 6),
        5: (20, 20, 20, 6),
    }


def test_how_many_objects_are_pasted(data, plain):
    def pasted(**settings):
        rows = run(data, step("copy_paste", order="front", **settings), columns=["boxes2d"])
        own = [boxes_by_id(plain[row["sequence"]]["boxes2d"]).keys() for row in rows]
        found = [boxes_by_id(row["boxes2d"]).keys() for row in rows]
        return [0 if new == old else sum(id_ % 2 for id_ in new) for new, old in zip(found, own, strict=True)]

    assert set(pasted(share=1)) == {3} and set(pasted(share=1, max_objects=2)) == {2}
    assert set(pasted(share=1, probability=0.5)) == {0, 3} and 7 < sum(pasted(share=0.5)) < 23


def test_a_pasted_object_keeps_an_id_of_its_own_through_a_clip(tmp_path):
    def scene(number):
        """In the second frame of the first sequence, a cone with the next id appears."""
        cone = [Rectangle(2, "cone", (50, 36, 4, 4), 3.0)] * (number == 1)
        return [Rectangle(1, "crate" if number < 2 else "barrel", (10, 20 * (number // 2), 8, 8), 3.0), *cone]

    source = solo(tmp_path / "run", ["instance", "boxes"], scene=scene, sequences=2, steps=2)
    paste = step("copy_paste", share=1, classes="barrel", same_for="sequence")
    for seed in range(4):
        rows = run(source, paste, columns=["boxes2d"], seed=seed)[:2]
        tracks = {(box["instance_id"], box["label"]) for row in rows for box in row["boxes2d"]}
        if len(tracks) > 2:
            break
    assert tracks == {(2, "crate"), (3, "barrel"), (4, "cone")}


def test_parents_keep_their_children(tmp_path):
    source, columns = solo(tmp_path / "run", scene=family_scene), ["instance", "boxes2d", "hierarchy"]
    for each in step("copy_paste", share=1, order="front"), MOSAIC:
        for row in run(source, each, columns=columns):
            children = {each["instance_id"]: each["children"] for each in row["hierarchy"]}
            assert len([own for own in children.values() if own]) >= 2
            for id_, box in boxes_by_id(row["boxes2d"]).items():
                assert extents(np.isin(row["instance"], [id_, *children.get(id_, ())]).astype(int)) == {1: box}


def photos(folder, count=10, size=(90, 70)):
    """Each has its number in its blue."""
    folder.mkdir(parents=True)
    for number in range(count):
        Image.new("RGB", size, (1, 2, 10 * number)).save(folder / f"{number}.png")
    return folder


def test_a_photo_replaces_all_but_the_objects(data, plain, tmp_path):
    ramp = np.dstack([*np.meshgrid(np.arange(256), np.arange(192)), np.full((192, 256), 7)]).astype(np.uint8)
    for scale in 1, 4:
        (folder := tmp_path / str(scale)).mkdir()
        Image.fromarray(photo := ramp[: 36 * scale + 12, : 48 * scale + 16]).save(folder / "ramp.png")
        expected = cv2.resize(photo, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
        for row in run(gtpipe.open(data)[:2], step("background", source=folder, zoom=1)):
            original = plain[row["sequence"]]
            is_object = original["instance"] > 0
            np.testing.assert_array_equal(row["rgb"][is_object], original["rgb"][is_object])
            np.testing.assert_allclose(row["rgb"][~is_object], expected[~is_object], atol=1)
            np.testing.assert_equal(row | {"rgb": None}, original | {"rgb": None})


def test_no_photo_serves_training_and_validation(data, tmp_path):
    def used(source):
        found, steps = {"train": set(), "val": set()}, [step("background", source=source)]
        for row in (row for epoch in range(3) for row in run(data, *steps, columns=["rgb", "split"], epoch=epoch)):
            found[row["split"]].add(int(row["rgb"][0, 0, 2]) // 10)
        assert found["val"] and not found["train"] & found["val"]
        return found

    before = used(folder := photos(tmp_path / "unsplit"))
    assert len(before["train"]) > 4
    (folder / f"{min(before['train'])}.png").unlink()
    assert used(folder)["val"] == before["val"], "a photo's split does not depend on the others"
    for first in "train", "test":
        photos(tmp_path / first / first, 1)
        (photos(tmp_path / first / "val", 2) / "0.png").unlink()
    assert used(gtpipe.open(tmp_path / "train")) == {"train": {0}, "val": {1}}
    used(tmp_path / "test")


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_job_resumes_only_with_the_same_photos(data, tmp_path, monkeypatch, is_changed):
    def interrupt(doing, done, total):
        if doing == "Writing" and done == total:
            raise KeyboardInterrupt

    monkeypatch.setattr(shards, "shard_size", lambda *_: 5)
    pipeline = {"keep": "rgb", "step": [step("background", source=photos(tmp_path / "p", 1))]}
    with pytest.raises(KeyboardInterrupt):
        gtpipe.process(data, tmp_path / "out", pipeline, progress=interrupt, workers=1, backend="cpu")
    if is_changed:
        Image.new("RGB", (50, 50), (9, 9, 9)).save(tmp_path / "p" / "0.png")
    assert bool(gtpipe.process(data, tmp_path / "out", pipeline, backend="cpu").resumed) != is_changed
    assert {row["rgb"][0, 0, 0] for row in run(tmp_path / "out")} == {9 if is_changed else 1}


def test_what_was_behind_the_objects_becomes_unknown(stored, tmp_path):
    some = gtpipe.open(stored).where("sensor = 'camera'")[:2]
    for row, original in zip(run(some, step("background", source=photos(tmp_path / "p"))), run(some), strict=True):
        is_behind = original["instance"] == 0
        assert original["depth"][is_behind].any() and (row["rgb"][is_behind, :2] == (1, 2)).all()
        for name in ("depth", "normal", "semantic"):
            assert not row[name][is_behind].any() and np.array_equal(row[name][~is_behind], original[name][~is_behind])


def test_a_transparent_image_is_blended_with_the_photo(tmp_path):
    row = {"rgb": np.full((4, 6, 3), 201, np.uint8), "alpha": np.tile(np.uint8([0, 51, 255]), (4, 2))}
    source = gtpipe.write(tmp_path / "data", [row], kinds={"rgb": "rgb", "alpha": "alpha"}).destination
    (row,) = run(source, step("background", source=photos(tmp_path / "p", 1)))
    assert row["rgb"][0, :3, 0].tolist() == [1, 41, 201] and (row["alpha"] == 255).all()


def test_photos_are_found_beside_the_pipeline_file_and_never_overwritten(data, tmp_path):
    own = gtpipe.convert(photos(tmp_path / "files", 2), tmp_path / "my phötos").destination
    (file := tmp_path / "pipeline.toml").write_text('[[step]]\nuse = "background"\nsource = "my phötos"', "utf-8")
    result = gtpipe.process(data, tmp_path / "out", file, backend="cpu").destination
    assert gtpipe.open(result)[0]["rgb"].numpy()[0, 0, 0] == 1
    assert tmp_path.name not in (result / "manifest" / "00000001.json").read_text("utf-8")
    before = rows_of(own)
    with pytest.raises(gtpipe.UsageError, match="holds the source"):
        gtpipe.process(data, own, file, overwrite=True)
    assert rows_of(own) == before


@pytest.mark.parametrize(
    ("steps", "column", "words"),
    [
        *(([MOSAIC], name, f"makes '{name}' untrue") for name in ("camera", "boxes3d", "normal")),
        ([step("points"), MOSAIC], "points", "makes 'points' untrue"),
        ([MOSAIC, step("points")], "points", "No one camera sees a mosaic"),
        ([step("copy_paste")], "boxes3d", "makes 'boxes3d' untrue.*another camera"),
        ([step("one_hot"), step("copy_paste")], "one_hot", "Make it after this step"),
        ([step("instance_masks"), step("copy_paste")], "masks", "Make it after this step"),
        ([step("drop", input="instance"), step("copy_paste")], "rgb", "InstanceSegmentationLabeler"),
        ([step("crop_objects", **SIZE), MOSAIC], "rgb", "Put it before that"),
        ([MOSAIC] * 2, "rgb", "over 5 captures"),
    ],
)
def test_what_a_composite_makes_untrue_is_refused(data, steps, column, words, monkeypatch):
    monkeypatch.setattr("gtpipe.pipelines.trace.flow.MAX_PARTNERS", 5)
    with pytest.raises(PipelineError, match=words):
        run(data, *steps, columns=[column])


def test_one_error_names_every_column_that_must_be_left_out(data):
    with pytest.raises(PipelineError) as caught:
        gtpipe.batches(data, [MOSAIC], split="all")
    schema = gtpipe.open(data).schema
    assert {name for name in schema if f"'{name}'" in str(caught.value)} == {"camera", "boxes3d", "normal"}


@pytest.mark.parametrize(
    ("before", "image", "words"),
    [([step("normalize")], "rgb", "is normalized. Put it before"), ([], "depth", "Set 'input'")],
)
def test_only_an_rgb_image_gets_a_background(data, before, image, words):
    with pytest.raises(PipelineError, match=words):
        run(data, *before, step("background", source=data, input=image))
