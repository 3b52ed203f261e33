"""Convert, process and feed, against OpenCV and NumPy."""

import tomllib

import cv2
import numpy as np
import pytest
from nvrtc_device import NvrtcDevice
from rows import boxes_by_id, extents, rows_in, rows_of

import gtpipe
from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.loader import batches as batches_module
from gtpipe.sentis.cpu.backend import CPUDevice

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
RESIZE = [{"use": "resize", "width": 100, "height": 90}]


def nearest(array, width, height):
    rows, columns = (
        (2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip((height, width), array.shape, strict=False)
    )
    return array[rows][:, columns]


def assert_is_the_feed_of(source, image, mask, boxes):
    resized = cv2.resize(source["rgb"].numpy().astype(np.float32), (512, 384))
    expected = ((resized / 255 - MEAN) / STD).transpose(2, 0, 1)
    # The resized image is rounded to bytes before it is normalised.
    np.testing.assert_allclose(image, expected, rtol=0, atol=0.51 / 255 / STD.min())
    np.testing.assert_array_equal(mask, nearest(source["instance"].numpy(), 512, 384))
    assert boxes_by_id(boxes) == extents(mask)


def test_the_feed_gives_opencvs_pixels_and_the_masks_boxes(stored, feed, backend):
    (batch,) = gtpipe.batches(stored, feed, 8, backend=backend)
    assert (batch["image"].shape, batch["image"].device) == ((8, 3, 384, 512), backend)
    assert list(batch) == ["run", "sequence", "step", "sensor", "image", "instance", "boxes2d", "camera"]
    for row, source in enumerate(gtpipe.open(stored)):
        assert_is_the_feed_of(
            source, batch["image"].numpy()[row], batch["instance"].numpy()[row], batch["boxes2d"][row]
        )


def test_the_feed_on_each_backend_is_the_cpus(stored, feed, backend):
    (ours,), (cpus,) = gtpipe.batches(stored, feed, 8, backend=backend), gtpipe.batches(stored, feed, 8, workers=1)
    np.testing.assert_allclose(ours["image"].numpy(), cpus["image"].numpy(), rtol=0, atol=1e-5)
    np.testing.assert_array_equal(ours["instance"].numpy(), cpus["instance"].numpy())
    assert ours["boxes2d"] == cpus["boxes2d"] and ours["camera"] == cpus["camera"]


def test_the_feed_on_unitys_frames(real_data, feed, backend, tmp_path):
    gtpipe.process(real_data / "solo-groceries", tmp_path / "out", feed, backend=backend)
    for source, result in zip(gtpipe.open(real_data / "solo-groceries"), gtpipe.open(tmp_path / "out"), strict=True):
        assert_is_the_feed_of(source, result["image"].numpy(), result["instance"].numpy(), result["boxes2d"])


def test_boxes_from_the_mask_are_unitys_own(real_data, backend):
    groceries = gtpipe.open(real_data / "solo-groceries")
    (batch,) = gtpipe.batches(groceries, [{"use": "boxes_from_mask"}], backend=backend, columns="boxes2d")
    assert sum(map(len, batch["boxes2d"])) > 150
    assert [boxes_by_id(boxes) for boxes in batch["boxes2d"]] == [boxes_by_id(row["boxes2d"]) for row in groceries]


@pytest.mark.parametrize("name", ["solo-groceries", "solo-0.10", "solo-custom-type"])
def test_unitys_datasets_convert_and_process(real_data, name, backend, tmp_path):
    gtpipe.convert(real_data / name, tmp_path / "data")
    assert rows_of(tmp_path / "data") == rows_of(real_data / name)
    result = gtpipe.process(tmp_path / "data", tmp_path / "small", RESIZE, backend=backend)
    small = gtpipe.open(tmp_path / "small")
    assert (result.backend, result.written, result.skipped) == (backend, len(gtpipe.open(real_data / name)), [])
    assert {(row["camera"]["width"], row["camera"]["height"]) for row in small} == {(100, 90)}
    assert {tuple(row["rgb"].shape) for row in small if row["rgb"] is not None} == {(90, 100, 3)}


def test_resize_moves_every_kind_of_column(stored, backend, tmp_path):
    gtpipe.process(stored, tmp_path / "small", RESIZE, backend=backend)
    x_scale, y_scale = 100 / 192, 90 / 144
    for old, new in zip(gtpipe.open(stored), gtpipe.open(tmp_path / "small"), strict=True):
        assert set(new) == set(old)
        exact = cv2.resize(old["rgb"].numpy().astype(np.float32), (100, 90))
        np.testing.assert_allclose(new["rgb"].numpy(), exact, rtol=0, atol=0.51)
        for name in ("instance", "semantic", "depth", "range", "normal", "position"):
            if old[name] is None:
                assert new[name] is None
            else:
                np.testing.assert_array_equal(new[name].numpy(), nearest(old[name].numpy(), 100, 90))
        scales = {"fx": x_scale, "cx": x_scale, "width": x_scale, "fy": y_scale, "cy": y_scale, "height": y_scale}
        assert {key: new["camera"][key] for key in scales} == pytest.approx(
            {key: old["camera"][key] * scale for key, scale in scales.items()}
        )
        assert new["boxes3d"] == old["boxes3d"]
        old_boxes = boxes_by_id(old["boxes2d"])
        for instance_id, box in boxes_by_id(new["boxes2d"]).items():
            assert box == pytest.approx(np.multiply(old_boxes[instance_id], [x_scale, y_scale] * 2))
        for was, now in zip(old["keypoints"], new["keypoints"], strict=True):
            seen = [(a, b) for a, b in zip(was["points"], now["points"], strict=True) if a["state"]]
            np.testing.assert_allclose(
                [(b["x"], b["y"]) for _, b in seen], [(a["x"] * x_scale, a["y"] * y_scale) for a, _ in seen]
            )
        for listed in new["instances"]:
            assert listed["visible_pixels"] == (new["instance"].numpy() == listed["instance_id"]).sum()


def test_process_and_batches_give_the_same_rows_from_any_source(sample, stored, feed, backend, tmp_path):
    expected = rows_in(gtpipe.batches(stored, feed, 8, backend=backend))
    for number, (source, layout) in enumerate([(sample, "packed"), (stored, "plain")]):
        gtpipe.process(source, tmp_path / str(number), feed, backend=backend, layout=layout, workers=1 + 2 * number)
        rows = rows_of(tmp_path / str(number))
        assert [{name: row[name] for name in expected[0]} for row in rows] == expected


@pytest.mark.parametrize(("size", "workers"), [(1, 3), (3, 1), (100, 2)])
def test_results_depend_on_neither_batch_size_nor_workers(stored, feed, backend, size, workers):
    expected = rows_in(gtpipe.batches(stored, feed, 4, backend=backend))
    assert rows_in(gtpipe.batches(stored, feed, size, backend=backend, workers=workers)) == expected


class CountingDevice(CPUDevice):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def compile(self, kernel):
        self.kernels.append(kernel)
        return super().compile(kernel)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 3, 1)])
def test_the_steps_fuse_in_any_order(stored, feed, order, monkeypatch):
    # Halved, as in the benchmark. To enlarge, the fuser finds two passes cheaper than one.
    pipeline, device = tomllib.loads(feed.read_text().replace("512", "96").replace("384", "72")), CountingDevice()
    steps = [*pipeline["step"], {"use": "ops.clip", "input": "image", "min": -2, "max": 2}]
    monkeypatch.setattr(batches_module, "_cpu_backend", lambda: CPUBackend(device))
    (batch,) = gtpipe.batches(stored, pipeline | {"step": [steps[at] for at in order]}, 8, columns="image", workers=1)
    assert batch["image"].shape == (8, 3, 72, 96)
    assert sum(kernel.output.length >= 72 * 96 for kernel in device.kernels) == 1


def test_the_pipelines_cuda_kernels_compile(stored, feed, monkeypatch):
    device = NvrtcDevice()
    monkeypatch.setattr(batches_module, "_cpu_backend", lambda: CPUBackend(device))
    for pipeline in (feed, RESIZE):
        before = len(device.sources)
        next(
            gtpipe.batches(
                stored, pipeline, 1, workers=1, columns=["instance", "rgb" if pipeline is RESIZE else "image"]
            )
        )
        assert len(device.sources) > before
