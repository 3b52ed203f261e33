import functools
import itertools
import json
import pickle
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rows import rows_in
from scenes import by_id, capture, stripes, written
from small_runs import HEIGHT, WIDTH, truck_with_cargo, write_solo
from stepping import step

import gtpipe
from gtpipe.errors import DataError, UsageError

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info  # noqa: E402

from gtpipe.torch import Dataset, Detection, batches  # noqa: E402
from gtpipe.torch.batch import torch_batch  # noqa: E402

FLIP = [{"use": "random_flip"}]
CROPS = [{"use": "crop_objects", "width": 16, "height": 16}]
NUMBERS = {1: 1, 2: 2, 5: 3, 9: 4, 12: 5, 20: 6}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def check_target(target, source):
    boxes = source["boxes2d"]
    corners = [[box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]] for box in boxes]
    assert (target["boxes"].dtype, target["labels"].dtype) == (torch.float32, torch.int64)
    assert target["boxes"].tolist() == corners
    assert target["labels"].tolist() == [NUMBERS[box["label_id"]] for box in boxes]
    for box, mask, joints in zip(boxes, target["masks"].cpu(), target["keypoints"].cpu(), strict=True):
        assert mask.dtype == torch.uint8
        np.testing.assert_array_equal(mask, source["instance"].numpy() == box["instance_id"])
        points = by_id(source["keypoints"]).get(box["instance_id"], {"points": []})["points"]
        expected = [[point["x"], point["y"], point["state"]] for point in points] or np.zeros((8, 3))
        np.testing.assert_allclose(joints, expected, rtol=1e-6)


@pytest.mark.parametrize("context", torch.multiprocessing.get_all_start_methods()[:2])
def test_workers_give_what_batches_gives_in_every_epoch(context, stored):
    data = Dataset(stored, FLIP, columns=["rgb", "boxes2d"], seed=3)
    data[0]  # the parent has a job of its own
    loader = DataLoader(data, 3, num_workers=1, multiprocessing_context=context, persistent_workers=True)
    seen = []
    for epoch in (0, 1):
        data.set_epoch(epoch)
        expected = gtpipe.batches(stored, FLIP, 3, columns=["rgb", "boxes2d"], seed=3, epoch=epoch)
        for found, batch in zip(loader, expected, strict=True):
            np.testing.assert_array_equal(found["rgb"], batch["rgb"])
            assert (found["boxes2d"], found["sensor"]) == (list(batch["boxes2d"]), batch["sensor"])
            seen.append(found["boxes2d"])
    assert seen[:3] != seen[3:]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """24 frames of 64x48, each with a crate (class 1) at x = 4 to 13 and a cone (class 3)."""
    folder = tmp_path_factory.mktemp("scenes")
    run = write_solo(folder / "run", ["boxes", "instance"], sequences=24)
    return gtpipe.convert(run, folder / "data").destination


def flips(loader):
    return tuple(boxes[0]["x"] > 20 for batch in loader for boxes in batch["boxes2d"])


@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["none", "new", "persistent"],
)
def test_each_pass_and_each_repeat_of_a_row_draws_afresh_and_alike_in_every_run(workers, scenes, monkeypatch):
    def program():
        monkeypatch.setattr("gtpipe.pipelines.loader.epochs._passes", Counter())
        monkeypatch.setattr("multiprocessing.process._process_counter", itertools.count(1))
        loader = DataLoader(Dataset(scenes, FLIP, columns="boxes2d"), 16, sampler=[0] * 32, **workers)
        made_again = DataLoader(Dataset(scenes, FLIP, columns="boxes2d"), 16, sampler=[0] * 32)
        return [flips(loader), flips(loader), flips(made_again)]

    passes = program()
    halves = {each[at : at + 16] for each in passes for at in (0, 16)}
    assert len(halves) == 6 and all(0 < sum(half) < 16 for half in halves)
    assert program() == passes


def test_the_copies_that_spawned_workers_get_draw_differently_unless_an_epoch_is_given(scenes):
    def of_two_copies(**options):
        data = Dataset(scenes, FLIP, columns="boxes2d", **options)
        return [flips(DataLoader(pickle.loads(pickle.dumps(data)), 8)) for _ in range(2)]

    assert len(set(of_two_copies())) == 2
    assert of_two_copies(epoch=7) == [flips(gtpipe.batches(scenes, FLIP, columns="boxes2d", epoch=7))] * 2


class Stream(IterableDataset):
    """Each row's sequence and whether it was flipped, from a loader that each worker makes for itself."""

    def __init__(self, source, rank, world_size):
        self.source, self.rank, self.world_size = source, rank, world_size

    def __iter__(self):
        worker = get_worker_info()
        share = {"rank": self.rank * worker.num_workers + worker.id, "world_size": self.world_size * worker.num_workers}
        for batch in gtpipe.batches(self.source, FLIP, columns="boxes2d", shuffle=True, workers=1, **share):
            yield list(zip(batch["sequence"], flips([batch]), strict=True))


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (1, 2), (2, 1)])
def test_batches_made_in_new_workers_draw_afresh_and_give_each_row_once(ranks, workers, scenes):
    loaders = [DataLoader(Stream(scenes, rank, ranks), None, num_workers=workers) for rank in range(ranks)]
    passes = [[tuple(row) for loader in loaders for rows in loader for row in rows] for _ in range(2)]
    orders = [[sequence for sequence, _ in rows] for rows in passes]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(24))
    assert orders[0] != orders[1] and sorted(passes[0]) != sorted(passes[1])


class WholeBatches(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(gtpipe.batches(self.source, FLIP, 24, columns=["rgb", "boxes2d"], shuffle=True, workers=1))


def test_a_worker_can_yield_whole_batches(scenes):
    [batch] = DataLoader(WholeBatches(scenes), None, num_workers=1)
    source = gtpipe.open(scenes)
    for image, sequence, is_flipped in zip(batch["rgb"], batch["sequence"], flips([batch]), strict=True):
        np.testing.assert_array_equal(image, source[sequence]["rgb"].numpy()[:, :: -1 if is_flipped else 1])


def test_the_length_is_constant_or_the_dataset_is_refused(scenes):
    data = Dataset(scenes, [*FLIP, *CROPS], columns=[])
    samplers = [DistributedSampler(data, 2, rank) for rank in range(2)]
    for epoch in range(2):
        items = [data[index] for sampler in samplers for index in sampler]
        assert len(data) == len({(item["sequence"], item["object"]) for item in items}) == 48
        data.set_epoch(epoch + 9)
    with pytest.raises(UsageError, match="length would change"):
        Dataset(scenes, [step("random_crop", width=12, height=12), step("filter_frames", min_objects=1)])


def test_an_item_that_a_rare_draw_drops_is_still_given(scenes):
    steps = [step("random_flip", probability=0.05), step("crop", width=30, height=48)]
    steps += [step("filter_frames", classes="crate")]  # which a flip takes out of the crop
    data = gtpipe.open(scenes)[:1]
    epoch = next(epoch for epoch in range(999) if not len(gtpipe.batches(data, steps, columns=[], epoch=epoch)))
    assert Dataset(data, steps, columns="boxes2d", epoch=epoch)[0]["boxes2d"][0]["x"] == 4


@pytest.mark.parametrize(
    ("steps", "factor"),
    [
        ([step("colorize", input="instance")], 1),
        ([step("colorize", input="instance"), step("normalize", input="instance_color", output="shown")], 1),
        ([step("ops.mul", input="rgb", b=0.5)], 0.5),
        ([step("ops.mul", input="rgb", b=0.5, output="dim")], 0.5),
        ([step("ops.mul", input="rgb", b=2.0)], 2),
        ([step("ops.reduce_mean", input="rgb", axes=[2], keepdim=True, output="gray")], 1),
        ([step("ops.div", input="rgb", b=255.0)], 1),
    ],
)
def test_detection_gives_the_cameras_image_from_0_to_1(steps, factor, scenes):
    expected = gtpipe.open(scenes)[0]["rgb"].numpy().transpose(2, 0, 1) / 255 * factor
    np.testing.assert_allclose(Detection(scenes, steps)[0][0], expected.clip(max=1), atol=1e-6)


def test_detection_never_takes_a_coloured_mask_for_the_image(scenes):
    with pytest.raises(UsageError, match="camera's image"):
        Detection(scenes, {"keep": ["instance_color", "boxes2d"], "step": [step("colorize", input="instance")]})


@pytest.mark.parametrize("steps", [[], CROPS])
def test_image_ids_are_those_of_the_coco_export(steps, scenes, tmp_path):
    data = gtpipe.convert(scenes, tmp_path / "data", split="train=0.75,val=0.25").destination
    gtpipe.process(data, tmp_path / "coco", steps, to="coco")
    annotations = json.loads((tmp_path / "coco/annotations/instances_val.json").read_text())["annotations"]
    exported = {(each["image_id"], each["instance_id"]): each["bbox"][:2] for each in annotations}
    targets = [target for _, target in Detection(data, steps, split="val")]
    pairs = [(each, *pair) for each in targets for pair in zip(each["instance_ids"], each["boxes"], strict=True)]
    assert {(each["image_id"], int(id_)): box[:2].tolist() for each, id_, box in pairs} == exported != {}
    assert Detection(gtpipe.open(data, split="val")[::-1], steps)[-1][1]["image_id"] in {id_ for id_, _ in exported}
    for kind in (Dataset, Detection, batches):
        with pytest.raises(UsageError, match='split="all"'):
            kind(data)


@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ({"classes": ["cone", "absent", "crate", "barrel", "truck"]}, {3: "crate", 1: "cone"}),
        (
            {"pipeline": [step("remap_labels", ids={"crate": 9, "cone": 2, "barrel": 5, "truck": 6})]},
            {9: "crate", 2: "cone"},
        ),
    ],
)
def test_targets_keep_the_class_numbers_that_were_asked_for(options, classes, scenes):
    data, loader = Detection(scenes, **options), batches(scenes, **options)
    assert data[0][1]["labels"].tolist() == next(loader).targets()[0]["labels"].tolist() == list(classes)
    assert data.classes == loader.classes() and classes.items() < data.classes.items()


def test_a_painted_object_with_no_box_gets_one_from_the_mask(tmp_path):
    whole = stripes(labels := {1: "a", 5: "b"})
    rows = [whole | {"boxes2d": whole["boxes2d"][1:]}, whole, whole | {"boxes2d": [], "instance": None}]
    data = Detection(path := written(tmp_path / "data", rows, labels))
    for target in (data[0][1], next(batches(path, None, 2)).targets()[0]):
        assert (target["boxes"].tolist(), target["labels"].tolist()) == ([[5, 4, 8, 20], [1, 4, 4, 20]], [2, 1])
    with pytest.raises(DataError, match="lack an object and no mask shows"):
        data[2]


def a_labeler_for_each_class(tmp_path):
    def edit(frame):
        boxes = frame.record("boxes")
        frame.captures[0]["annotations"].append(boxes | {"id": "cones", "values": [boxes["values"].pop()]})

    run = write_solo(tmp_path, ["boxes"], edit=edit)
    definitions = json.loads((path := run / "annotation_definitions.json").read_text())
    boxes = definitions["annotationDefinitions"][0]
    definitions["annotationDefinitions"][1:] = [boxes | {"id": "cones", "spec": [boxes["spec"].pop(2)]}]
    path.write_text(json.dumps(definitions))
    return run


@pytest.mark.parametrize("labelers", [None, ["semantic"], ["keypoints"], ["instance"]])
def test_targets_have_the_objects_of_the_coco_export(labelers, tmp_path):
    run = write_solo(tmp_path / "run", labelers) if labelers else a_labeler_for_each_class(tmp_path / "run")
    gtpipe.convert(run, tmp_path / "coco", to="coco", split="train=1")
    document = json.loads((tmp_path / "coco/annotations/instances_train.json").read_text())
    exported = [[each["image_id"], each["category_id"], *each["bbox"]] for each in document["annotations"]]
    data = Detection(run)
    assert data.classes == {each["id"]: each["name"] for each in document["categories"]} and len(exported) >= 3
    for targets in ([target for _, target in data], next(batches(run)).targets()):
        found = [
            [image_id, label, left, top, right - left, bottom - top]
            for image_id, target in enumerate(targets, start=1)
            for label, (left, top, right, bottom) in zip(target["labels"], target["boxes"].tolist(), strict=True)
        ]
        np.testing.assert_allclose(found, exported, atol=0.01)


def test_regions_of_a_semantic_mask_are_the_targets_masks(tmp_path):
    run = write_solo(tmp_path / "run", ["semantic"])
    for target in (Detection(run, masks=True)[0][1], next(batches(run)).targets(masks=True)[0]):
        assert target["masks"].sum((1, 2)).tolist() == [20 * 12, 10 * 18]


@pytest.mark.parametrize("steps", [[], [step("flip", direction="vertical")]])
def test_painted_objects_get_boxes_whichever_columns_are_asked_for(steps, tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "instance"], edit=lambda frame: frame.record("boxes")["values"].pop())
    narrow = gtpipe.open(run, columns=["rgb", "boxes2d"])
    loaders = batches(run, steps), batches(run, steps, columns=["rgb", "boxes2d"]), batches(narrow, steps)
    for target in [Detection(narrow, steps)[0][1], *(next(loader).targets()[0] for loader in loaders)]:
        assert target["labels"].tolist() == [1, 3] and target["boxes"][:, ::2].tolist() == [[4, 24], [42, 52]]


def test_keypoints_do_not_stand_in_for_boxes_that_were_left_out(stored):
    with pytest.raises(UsageError, match="needs 2D boxes"):
        next(batches(stored, columns=["rgb", "keypoints"])).targets()


def test_a_parents_mask_takes_in_its_children_as_its_box_does(tmp_path):
    run = write_solo(tmp_path / "run", scene=truck_with_cargo)
    narrow = next(batches(run, columns=["instance", "boxes2d"]))
    assert "hierarchy" not in narrow
    for target in (Detection(run, masks=True)[0][1], narrow.targets(masks=True)[0]):
        areas = dict(zip(target["instance_ids"].tolist(), target["masks"].sum((1, 2)).tolist(), strict=True))
        assert areas == {1: 16 * 10 + 10 * 10 + 8 * 14, 2: 10 * 10, 3: 8 * 14}


def test_what_a_capture_lacks_is_an_error_unless_it_is_skipped_or_zeros(tmp_path):
    whole = stripes(labels := {1: "a", 5: "b"})
    path = written(tmp_path / "data", [whole, whole | {"rgb": None}, whole | {"instance": None}], labels)
    batch = next(batches(path))
    for reading in (lambda: batch["rgb"], lambda: Detection(path)[1], lambda: Dataset(path, missing="error")[1]):
        with pytest.raises(DataError, match="has no 'rgb'"):
            reading()
    for reading in (lambda: batch.targets(masks=True), lambda: Detection(path, masks=True)[2]):
        with pytest.raises(DataError, match="has no 'instance'"):
            reading()
    assert [len(Detection(path, masks=masks, missing="skip")) for masks in (False, True)] == [2, 1]
    zeros = Detection(path, masks=True, missing="zeros")
    assert not zeros[1][0].any() and zeros[2][1]["masks"].shape == (2, 24, 32) and not zeros[2][1]["masks"].any()
    assert not next(batches(path, missing="zeros")).targets(masks=True)[2]["masks"].any()


def test_unknown_keypoints_masks_and_classes_are_not_taken_for_none(sample, tmp_path):
    other = write_solo(tmp_path / "other", ["boxes"])
    with pytest.raises(DataError, match="has no 'keypoints'"):
        list(Detection([sample, other], keypoints=True))
    assert len(Detection([sample, other], keypoints=True, missing="skip")) == 8
    whole = stripes(labels := {1: "a", 5: "b"})
    unlisted = whole | {"instances": whole["instances"][1:]}
    with pytest.raises(DataError, match="object 1 has a box, but is not in 'instance'"):
        Detection(written(tmp_path / "unlisted", [unlisted], labels), masks=True)[0]
    whole["boxes2d"][1] |= {"label_id": None, "label": None}
    whole["instances"][1] |= {"label_id": None, "label": None}
    with pytest.warns(gtpipe.GtpipeWarning, match="have no class"):
        assert Detection(written(tmp_path / "unclassed", [whole], labels))[0][1]["labels"].tolist() == [1]


def test_a_plain_loader_takes_every_column_of_a_run(sample):
    batch = next(iter(DataLoader(Dataset(sample), 2)))
    assert batch["rgb"].shape == (2, 144, 192, 3) and batch["depth"][1] is None and batch["camera"][0]["width"] == 192


@pytest.mark.parametrize("steps", [CROPS, [{"use": "filter_frames", "sensors": "camera_0"}]])
def test_steps_that_multiply_or_drop_rows_set_the_length(steps, stored):
    data = Dataset(gtpipe.open(stored)[1:4], steps, columns="rgb")
    expected = rows_in(gtpipe.batches(gtpipe.open(stored)[1:4], steps, columns="rgb"))
    assert [item["rgb"].numpy().tobytes() for item in data] == [row["rgb"][2] for row in expected]
    assert len(data) == len(expected) != 3 and torch.equal(data[-1]["rgb"], data[len(data) - 1]["rgb"])


def test_detection_pairs_have_torchvisions_shape(stored):
    data = Detection(stored, masks=True, keypoints=True)
    images, targets = next(iter(DataLoader(data, 8)))
    for row, (image, target, source) in enumerate(zip(images, targets, gtpipe.open(stored), strict=True)):
        np.testing.assert_allclose(image, source["rgb"].numpy().transpose(2, 0, 1) / 255, atol=1e-6)
        check_target(target, source)
        assert target["image_id"] == row + 1
    assert data.classes[3] == "carton" and Detection(stored, first_class=0).classes[2] == "carton"
    normalized = Detection(
        stored, [{"use": "normalize", "output": "image", "mean": 0.5}], transform=lambda x, y: (x, 0)
    )
    np.testing.assert_allclose(normalized[0][0], images[0] - 0.5, atol=1e-6)


def test_batches_share_their_memory_and_give_targets(stored, backend):
    batch = next(batches(stored, batch_size=8, backend=backend, columns=["instance", "boxes2d", "keypoints"]))
    plain = next(gtpipe.batches(stored, backend=backend, columns="instance"))
    torch_batch(plain, None)["instance"][0, 0, 0] = 77
    assert plain["instance"].numpy()[0, 0, 0] == 77
    targets, padded = batch.targets(masks=True, keypoints=True), batch.padded(12, keypoints=True)
    assert padded["boxes"].shape == (8, 12, 4) and padded["boxes"].device == batch["instance"].device
    for row, (target, source) in enumerate(zip(targets, gtpipe.open(stored), strict=True)):
        check_target(target, source)
        count = padded["counts"][row]
        assert all(torch.equal(padded[name][row, :count], target[name]) for name in ("boxes", "labels", "keypoints"))
        assert (padded["labels"][row, count:] == -1).all() and not padded["boxes"][row, count:].any()
    with pytest.raises(UsageError, match="has 11 objects"):
        batch.padded(5)


def test_batches_that_were_computed_together_keep_their_own_targets_and_faults(tmp_path):
    labels = {1: "a", 5: "b"}
    rows = [stripes(labels) for _ in range(6)]
    for number, row in enumerate(rows):
        row["boxes2d"][0]["height"] = 1.0 + number
    sound = written(tmp_path / "sound", rows, labels)
    first, *others = batches(sound, batch_size=2, workers=1, columns="boxes2d")
    first.targets()[0]["boxes"].zero_()
    assert [each["boxes"][0, 3] for batch in (first, *others) for each in batch.targets()] == [5, 6, 7, 8, 9, 10]
    first, second, _ = batches(sound, batch_size=2, workers=1)
    assert [first.targets()[0]["labels"][0], second.targets(first_class=7)[0]["labels"][0]] == [1, 7]
    rows[3] |= {"boxes2d": None, "instance": None}
    first, second, third = batches(written(tmp_path / "faulty", rows, labels), batch_size=2, workers=1)
    assert [each["boxes"][0, 3] for batch in (first, third) for each in batch.targets()] == [5, 6, 9, 10]
    with pytest.raises(DataError, match="sequence 3"):
        second.targets()


def test_empty_flat_and_absent_boxes(tmp_path):
    flat = stripes(labels := {1: "a", 5: "b"})
    flat["boxes2d"][0]["width"] = 0.0
    rows = [capture(np.zeros((24, 32), int), {}, labels), flat, flat | {"boxes2d": None, "instance": None}]
    data = Detection(path := written(tmp_path / "data", rows, labels), masks=True)
    assert (data[0][1]["boxes"].shape, data[0][1]["masks"].shape) == ((0, 4), (0, 24, 32))
    assert data[1][1]["boxes"].tolist() == [[1, 4, 4, 20], [5, 4, 8, 20]]  # the flat one is measured on the mask
    with pytest.raises(DataError, match="filter_frames"):
        data[2]
    assert len(Detection(path, [{"use": "filter_frames", "has": "boxes2d"}])) == 2


def test_a_split_is_taken_and_a_plain_dataset_is_not_written_to(sample, tmp_path):
    path = gtpipe.convert(sample, tmp_path / "data", split="train=0.5,val=0.5", layout="plain").destination
    data = Dataset(path, split="val", columns=["rgb", "split"])
    data[0]["rgb"].zero_()
    assert [item["split"] for item in data] == ["val"] * 4 and data[0]["rgb"].any()


def test_the_examples_loss_falls(stored, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # its threads spin while other tests have the cores
    losses = runpy.run_path(Path(__file__).parents[1] / "examples" / "train.py")["train"](stored)
    assert losses[-1] < losses[0] / 4


def blank_boxes_in_frame_1(frame):
    if frame.number == 1:
        frame.record("boxes")["values"] = []


def test_blank_boxes_come_from_the_semantic_mask(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "semantic"], edit=blank_boxes_in_frame_1)
    from_batch = next(batches(run, columns=["rgb", "boxes2d"])).targets()[1]
    for target in from_batch, Detection(run)[1][1]:
        assert target["boxes"].tolist() == [[5, 5, 25, 17], [42, 14, 52, 32]]
        assert target["labels"].tolist() == [1, 3]


@pytest.mark.parametrize("other", ["keypoints", "boxes3d", None])
def test_a_capture_whose_objects_are_unknown_is_missing(other, tmp_path):
    def edit(frame):
        blank_boxes_in_frame_1(frame)
        if frame.number == 1 and not other:
            frame.captures[0]["annotations"] = []

    run = write_solo(tmp_path / "run", ["boxes", other] if other else ["boxes"], edit=edit)
    with pytest.raises(DataError, match="it has no 'boxes2d'"):
        Detection(run)[1]
    assert [target["image_id"] for _, target in Detection(run, missing="skip")] == [1, 3]
    assert [len(each["boxes"]) for each in next(batches(run, missing="skip")).targets()] == [2, 2]


@pytest.mark.parametrize("labelers", [["boxes", "keypoints"], ["boxes", "keypoints", "semantic"]])
def test_a_capture_in_which_an_object_has_only_joints_is_missing_as_in_exports(labelers, tmp_path):
    def edit(frame):
        if frame.number == 1:
            del frame.record("boxes")["values"][0]

    run = write_solo(tmp_path / "run", labelers, edit=edit)
    assert len(gtpipe.convert(run, tmp_path / "coco", to="coco", split="train=1").skipped) == 1
    with pytest.raises(DataError, match=r"sequence 1, .* lack an object"):
        next(batches(run, columns="boxes2d")).targets()
    assert [target["image_id"] for _, target in Detection(run, missing="skip")] == [1, 3]


@pytest.mark.parametrize(("labelers", "kept"), [([], 2), (["keypoints"], 5), (["boxes3d"], 2)])
def test_skipping_goes_by_the_labels_that_each_merged_run_has(labelers, kept, tmp_path):
    def edit(frame):
        if frame.number == 1:
            frame.captures[0]["annotations"] = []

    runs = [write_solo(tmp_path / "boxed", ["boxes"], edit=edit), write_solo(tmp_path / "other", labelers, seed=1)]
    assert [len(each["boxes"]) for each in next(batches(runs, missing="skip")).targets()] == [2] * kept
    assert [len(target["boxes"]) for _, target in Detection(runs, missing="skip")] == [2] * kept


def test_a_blank_semantic_mask_beside_boxes_is_no_empty_target(tmp_path):
    def edit(frame):
        if frame.number == 1:
            Image.new("RGBA", (WIDTH, HEIGHT), "black").save(frame.folder / frame.record("semantic")["filename"])

    run = write_solo(tmp_path / "run", ["boxes", "semantic"], edit=edit)
    items = Detection(run, pick="semantic")
    assert len(items[0][1]["boxes"]) == 2
    for fetch in (lambda: items[1], lambda: next(batches(run)).targets(pick="semantic")):
        with pytest.raises(DataError, match=r"sequence 1, .* semantic mask is blank, though 'boxes2d' has"):
            fetch()
    with pytest.raises(gtpipe.errors.UsageError, match="need 'boxes2d' too"):
        next(batches(run, columns="semantic")).targets(pick="semantic")
    without_boxes = next(batches(run, {"keep": "semantic"})).targets(pick="semantic")
    assert [len(each["boxes"]) for each in without_boxes] == [2, 0, 2]

    assert [len(target["boxes"]) for _, target in Detection(run, pick="semantic", missing="skip")] == [2, 2]
    for columns, left in (None, [0, 2]), ("semantic", [0, 2]), ("boxes2d", [0, 1, 2]):
        assert next(batches(run, columns=columns, missing="skip"))["sequence"] == left


def test_a_merged_run_gets_the_classes_that_only_others_box(tmp_path):
    some = write_solo(tmp_path / "some", ["boxes", "semantic"], sequences=1, labels={"crate": 1}, seed=1)
    runs = [write_solo(tmp_path / "all", ["boxes"], sequences=1), some]
    assert [target["labels"].tolist() for _, target in Detection(runs)] == [[1, 3], [1, 3]]


def test_image_ids_are_rows_of_the_whole_source(tmp_path):
    chosen = gtpipe.open(write_solo(tmp_path / "run", ["boxes"], sequences=5))[1::2]
    gtpipe.convert(chosen, tmp_path / "coco", to="coco")
    images = json.loads((tmp_path / "coco/annotations/instances_train.json").read_text())["images"]
    assert [each["id"] for each in images] == [target["image_id"] for _, target in Detection(chosen)] == [2, 4]


def test_a_class_is_filtered_out_of_a_semantic_mask_that_has_no_instance_mask(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "semantic"], sequences=1)
    batch = next(batches(run, [step("filter_objects", classes="crate")]))
    expected = np.zeros((48, 64))
    expected[5:17, 4:24] = 1
    np.testing.assert_array_equal(batch["semantic"][0], expected)
    assert batch.targets()[0]["labels"].tolist() == [1]
