"""Ultralytics' own checker and loader on each YOLO export."""

import os

import numpy as np
import pytest
from scenes import ODD_LABELS, capture, paired, sources, stripes, summary, written

import gtpipe

TASKS = {"yolo": "detect", "yolo-seg": "segment", "yolo-pose": "pose", "yolo-obb": "obb"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Offline: Ultralytics would otherwise look up hosts, install packages and fetch fonts."""
    config = tmp_path_factory.mktemp("config")
    (config / "Ultralytics").mkdir()
    for font in ("Arial.ttf", "Arial.Unicode.ttf"):
        (config / "Ultralytics" / font).touch()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(config))
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    def load(export):
        settings = check_det_dataset(str(export / "data.yaml"), autodownload=False)
        task, folders = TASKS[summary(export)["format"]], {settings["train"], settings["val"]}
        parts = [YOLODataset(img_path=folder, data=settings, task=task, augment=False) for folder in folders]
        # Its checker drops an image with a bad row, and merges equal rows.
        found = {each["im_file"]: each for part in parts for each in part.labels}
        assert {path: len(each["cls"]) for path, each in found.items()} == {
            str(export / line["file"]): len(line["instance_ids"]) for line in sources(export)
        }
        assert all(part[0]["img"].shape[0] == 3 for part in parts)
        return settings, found

    return load


@pytest.mark.parametrize("to", TASKS)
@pytest.mark.parametrize("steps", [None, [{"use": "random_affine", "angle": 30, "scale": [0.5, 2], "shift": 0.2}]])
def test_every_image_and_object_is_accepted(to, steps, load, sample, tmp_path):
    load(gtpipe.process(sample, tmp_path / "out", steps, to=to, split="train=0.5,val=0.5", backend="cpu").destination)
    gtpipe.convert(sample, tmp_path / "out", to=to, overwrite=True)


@pytest.mark.parametrize(
    ("name", "to"), [*(("solo-groceries", to) for to in TASKS if to != "yolo-pose"), ("legacy-people", "yolo-pose")]
)
def test_unitys_runs_are_accepted(name, to, load, real_data, tmp_path):
    load(gtpipe.convert(real_data / name, tmp_path / "out", to=to).destination)


def test_its_masks_are_those_of_groceries(load, real_data, tmp_path):
    out = gtpipe.convert(run := real_data / "solo-groceries", tmp_path / "out", to="yolo-seg").destination
    found, overlaps = load(out)[1], []
    from ultralytics.data.utils import polygon2mask

    for line, source in paired(out, run):
        for points, id_ in zip(found[str(out / line["file"])]["segments"], line["instance_ids"], strict=True):
            pixels = source["instance"].numpy() == id_
            drawn = polygon2mask(pixels.shape, [(points * pixels.shape[::-1]).ravel()]) > 0
            assert drawn[pixels].all()
            overlaps.append(pixels.sum() / drawn.sum())
    assert np.median(overlaps) == 1 and np.mean(overlaps) > 0.95


def test_odd_names_and_an_empty_frame(load, tmp_path):
    data = written(tmp_path / "data", [stripes(ODD_LABELS), capture(np.zeros((24, 32), int), {}, {})], ODD_LABELS)
    settings, _ = load(gtpipe.convert(data, tmp_path / "out", to="yolo").destination)
    assert settings["names"] == dict(enumerate(ODD_LABELS.values()))
