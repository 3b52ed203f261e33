"""Clips, views, cameras and 3D targets in PyTorch."""

import cv2
import numpy as np
import pytest
from stepping import by_id, rotation, run, step

import gtpipe
from gtpipe.errors import DataError, UsageError

torch = pytest.importorskip("torch")
import gtpipe.torch  # noqa: E402

SAMPLE = {"views": ["camera", "camera_0"], "clip": 2, "epoch": 1}
STEPS = {"keep": ["rgb", "boxes2d", "boxes3d", "instance", "instances", "camera"], "step": [step("random_flip")]}


def assert_same(target, other):
    assert all(torch.equal(values, other[name]) for name, values in target.items())


def test_targets_are_nested_as_the_tensors_are(stored, backend):
    steps, asked = {"keep": STEPS["keep"]}, {"boxes3d": True, "masks": True}
    (singles,) = gtpipe.torch.batches(stored, steps, 8)
    expected = singles.targets(**asked)
    for n, batch in enumerate(gtpipe.torch.batches(stored, steps, 1, backend=backend, to="cpu", **SAMPLE)):
        assert torch.equal(batch["rgb"], singles["rgb"].view(2, 1, 2, 2, 144, 192, 3)[n])
        padded, plain, full = batch.padded(20, boxes3d=True), batch.targets(), batch.targets(**asked)
        assert padded["rotations"].shape == (1, 2, 2, 20, 3, 3) and batch.present("rgb").shape == (1, 2, 2)
        for t, v in np.ndindex(2, 2):
            own = expected[4 * n + 2 * t + v]
            assert_same(own, full[0][t][v])
            assert_same(plain[0][t][v], own)
            assert torch.equal(padded["sizes"][0, t, v, : padded["counts"][0, t, v]], own["sizes"])


def test_an_item_is_what_batches_gives(stored):
    (batch,) = gtpipe.torch.batches(stored, STEPS, **SAMPLE)
    items = next(iter(torch.utils.data.DataLoader(gtpipe.torch.Dataset(stored, STEPS, **SAMPLE), 2)))
    assert torch.equal(items["rgb"], batch["rgb"]) and items["sensor"] == batch["sensor"]
    assert batch["boxes2d"] == items["boxes2d"]
    images, targets = gtpipe.torch.Detection(stored, STEPS, boxes3d=True, **SAMPLE)[1]
    assert torch.equal(images, batch["rgb"][1].permute(0, 1, 4, 2, 3) / 255)
    assert_same(batch.targets(boxes3d=True)[1][1][0], targets[1][0])
    assert len({target["image_id"] for frame in targets for target in frame}) == 4


@pytest.mark.slow
def test_workers_and_checkpoints_keep_samples_whole(stored):
    def loader():
        return gtpipe.torch.batches(stored, STEPS, 1, views=SAMPLE["views"], shuffle=True, epoch=0)

    whole, resumed = [batch["rgb"] for batch in loader()], loader()
    resumed.load_state_dict({"epoch": 0, "batches": 3})
    assert torch.equal(torch.cat([batch["rgb"] for batch in resumed]), whole[3])
    workers = torch.utils.data.DataLoader(loader(), batch_size=None, num_workers=2)
    assert torch.equal(torch.cat([batch["rgb"] for batch in workers]), torch.cat(whole))


def test_cameras_and_3d_targets_are_in_the_axes_of_opencv(stored):
    steps, labels = [step("flip"), step("axes", to="opengl")], ["boxes2d", "boxes3d", "camera"]
    (batch,) = gtpipe.torch.batches(stored, steps, columns=labels)
    cameras, targets = batch.cameras(), batch.targets(boxes3d=True)
    assert torch.allclose(cameras["world_to_camera"] @ cameras["camera_to_world"], torch.eye(4), atol=1e-5)
    steps = step("flip"), step("axes", to="opencv"), step("points", frame="world")
    for n, row in enumerate(run(stored, *steps, columns=["points", "boxes3d"])):
        pose, has_surface = cameras["world_to_camera"][n].double().numpy(), row["points"].any(axis=2)
        points, matrix = row["points"][has_surface][::50].astype(float), cameras["K"][n].double().numpy()
        found = cv2.projectPoints(points, cv2.Rodrigues(pose[:3, :3])[0], pose[:3, 3], matrix, None)[0][:, 0]
        assert np.allclose(found, np.argwhere(has_surface)[::50, ::-1] + 0.5, atol=0.02)
        boxes = [by_id(row["boxes3d"])[id_] for id_ in targets[n]["instance_ids"].tolist()]
        assert boxes and np.allclose(targets[n]["translations"], [box["translation"] for box in boxes])
        assert np.allclose(targets[n]["sizes"], [box["size"] for box in boxes])
        assert np.allclose(targets[n]["rotations"], [rotation(box["rotation"]) for box in boxes], atol=1e-6)


def test_an_unknown_box_or_camera_is_never_zeros_unasked(solo_run):
    boxed = {each["instanceId"] for each in solo_run.record("BoundingBox2DAnnotation")["values"]}
    boxes = solo_run.record("BoundingBox3DAnnotation")["values"]
    boxes.remove(lost := next(each for each in boxes if each["instanceId"] in boxed))
    solo_run.capture["projection"] = "Isometric"
    data = gtpipe.open(solo_run.save())[:1]
    batch, zeros = (next(gtpipe.torch.batches(data, missing=missing)) for missing in ("error", "zeros"))
    with pytest.raises(DataError, match=f"object {lost['instanceId']} has no whole 3D box"):
        batch.targets(boxes3d=True)
    with pytest.raises(DataError, match="no matrix K"):
        batch.cameras()
    (target,) = zeros.targets(boxes3d=True)
    assert target["instance_ids"][~target["sizes"].any(dim=1)].tolist() == [lost["instanceId"]]
    assert not zeros.cameras()["K"].any()
    with pytest.raises(UsageError, match="needs the camera"):
        next(gtpipe.batches(data, columns="rgb")).cameras()
