import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
from rows import rows_in
from scenes import by_id, capture, stripes, written

import gtpipe
from gtpipe.errors import DataError, UsageError

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from gtpipe.torch import Dataset, Detection, batches  # noqa: E402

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
        assert target["image_id"] == row
    assert data.classes[3] == "carton" and Detection(stored, first_class=0).classes[2] == "carton"
    normalized = Detection(
        stored, [{"use": "normalize", "output": "image", "mean": 0.5}], transform=lambda x, y: (x, 0)
    )
    np.testing.assert_allclose(normalized[0][0], images[0] - 0.5, atol=1e-6)


def test_batches_share_their_memory_and_give_targets(stored, backend):
    batch = next(batches(stored, batch_size=8, backend=backend, columns=["instance", "boxes2d", "keypoints"]))
    batch["instance"][0, 0, 0] = 77
    assert batch._inner["instance"].numpy()[0, 0, 0] == 77
    batch["instance"][0, 0, 0] = 0
    targets, padded = batch.targets(masks=True, keypoints=True), batch.padded(12, keypoints=True)
    assert padded["boxes"].shape == (8, 12, 4) and padded["boxes"].device == batch["instance"].device
    for row, (target, source) in enumerate(zip(targets, gtpipe.open(stored), strict=True)):
        check_target(target, source)
        count = padded["counts"][row]
        assert all(torch.equal(padded[name][row, :count], target[name]) for name in ("boxes", "labels", "keypoints"))
        assert (padded["labels"][row, count:] == -1).all() and not padded["boxes"][row, count:].any()
    with pytest.raises(UsageError, match="has 11 objects"):
        batch.padded(5)


def test_empty_flat_and_absent_boxes(tmp_path):
    flat = stripes(labels := {1: "a", 5: "b"})
    flat["boxes2d"][0]["width"] = 0.0
    rows = [capture(np.zeros((24, 32), int), {}, labels), flat, flat | {"boxes2d": None}]
    data = Detection(path := written(tmp_path / "data", rows, labels), masks=True)
    assert (data[0][1]["boxes"].shape, data[0][1]["masks"].shape) == ((0, 4), (0, 24, 32))
    assert data[1][1]["labels"].tolist() == [2]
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
