import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.models import detection

import gtpipe
from gtpipe.torch import Detection

UNTRAINED = {"weights": None, "weights_backbone": None, "num_classes": 7, "min_size": 144, "max_size": 192}
FEW = {"box_batch_size_per_image": 16}


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (lambda: detection.maskrcnn_resnet50_fpn(**UNTRAINED, **FEW), "loss_mask"),
        (lambda: detection.keypointrcnn_resnet50_fpn(**UNTRAINED, **FEW, num_keypoints=8), "loss_keypoint"),
    ],
)
def test_its_detectors_train_on_the_targets(build, loss, stored):
    images, targets = next(iter(DataLoader(Detection(stored, masks=True, keypoints=True), 2)))
    with torch.no_grad():
        losses = build().train()(images, targets)
    assert losses[loss] > 0 and all(each.isfinite() for each in losses.values())


def test_its_datasets_read_voc_and_coco(sample, tmp_path):
    gtpipe.convert(sample, tmp_path / "VOCdevkit/VOC2012", to="voc", jpeg=True)
    coco = gtpipe.convert(sample, tmp_path / "coco", to="coco").destination
    readers = (
        datasets.VOCDetection(tmp_path),
        datasets.VOCSegmentation(tmp_path),
        datasets.CocoDetection(coco / "images/train", coco / "annotations/instances_train.json"),
    )
    for row, source in enumerate(gtpipe.open(sample)):
        (image, boxes), (_, mask), (_, objects) = (reader[row] for reader in readers)
        assert [each["name"] for each in boxes["annotation"]["object"]] == [each["label"] for each in source["boxes2d"]]
        assert image.size == mask.size == (192, 144) and len(objects) == len(source["boxes2d"])
