"""Real detectors and encoders as ONNX. Set GTPIPE_TEST_MODELS to a folder to export each only once."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from checkpoints import CHECKPOINTS, exported
from PIL import Image
from stepping import step

import gtpipe
from gtpipe.sentis import ModelLoader, WorkerFactory

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(os.environ.get("GTPIPE_TEST_MODELS") or tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize("name", ["dinov2-small", "detr"])
def test_it_agrees_with_onnxruntime(backend, folder, name):
    model = ModelLoader.load(path := exported(name, folder))
    worker, session = WorkerFactory.create_worker(backend, model), onnxruntime.InferenceSession(path)
    for batch in 1, 2:
        images = np.random.default_rng(batch).standard_normal((batch, *CHECKPOINTS[name].shape), np.float32)
        worker.execute(images)
        for output, wanted in zip(model.outputs, session.run(None, {"image": images}), strict=True):
            np.testing.assert_allclose(worker.peek_output(output).numpy(), wanted, rtol=0, atol=1e-3)


def test_detr_finds_unitys_people(backend, folder, real_data, tmp_path):
    steps = [
        step("resize", height=480),
        step("normalize", mean=MEAN, std=STD),
        step("model", path=exported("detr", folder)),
        step("detections", format="detr", classes={"person": 1}),
    ]
    source = real_data / "legacy-people"
    result = gtpipe.process(source, tmp_path / "found", {"keep": ["detections"], "step": steps}, backend=backend)
    assert result.written == 4
    assert gtpipe.evaluate(source, result.destination).summary["ap50"] > 0.6


def test_yolo_gives_ultralytics_own_boxes(backend, tmp_path, monkeypatch):
    """With random weights, since none can be downloaded. They give hundreds of boxes that overlap."""
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils import nms, ops

    torch.manual_seed(0)
    module, image = DetectionModel("yolov8n.yaml", nc=3, verbose=False), np.zeros((96, 160, 3), np.uint8)
    image[:] = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)).resize(
        (160, 96)
    )
    pixels = (
        torch.from_numpy(np.pad(image, [(32, 32), (0, 0), (0, 0)], constant_values=114)).permute(2, 0, 1)[None] / 255
    )
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1  # so that one pass sets its statistics, and the signal survives
        module.train()(pixels)
        module.eval().model[-1].export, module.model[-1].format = True, "onnx"
        torch.onnx.export(module, (pixels,), tmp_path / "yolo.onnx", opset_version=17, dynamo=False)
        [wanted] = nms.non_max_suppression(module(pixels), 0.002, 0.5, max_time_img=60)
    wanted[:, :4] = ops.scale_boxes((160, 160), wanted[:, :4], (96, 160))
    wanted = wanted[(wanted[:, 2:4] > wanted[:, :2]).all(1)].numpy()
    steps = [
        step("letterbox", width=160, height=160, fill=114),
        step("normalize"),
        step("model", path=tmp_path / "yolo.onnx"),
        step("detections", format="yolo", min_score=0.002, iou=0.5),
    ]
    source = gtpipe.write(tmp_path / "data", [{"rgb": image}]).destination
    [batch] = gtpipe.batches(source, steps, 1, columns=["detections"], backend=backend)
    found = [
        (box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"], box["score"], box["label_id"])
        for box in batch["detections"][0]
    ]
    assert len(wanted) > 10
    np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=0.02)
