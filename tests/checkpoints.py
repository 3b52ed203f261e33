"""Real checkpoints from Hugging Face, as PyTorch modules and as the ONNX files that PyTorch exports of them.

ResNet-18 needs only torch, safetensors and huggingface_hub. The other two need transformers, and DETR timm.
"""

import warnings
from collections import namedtuple

import torch
from torch import nn

OPSET = 15
Checkpoint = namedtuple("Checkpoint", "load shape outputs")


class _Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shrinking = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shrinking) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class _ResNet18(nn.Module):
    """With timm's names for the weights."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
            self.add_module(f"layer{number}", nn.Sequential(_Block(inputs, outputs), _Block(outputs, outputs)))

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return [self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))]


class _Fields(nn.Module):
    """Gives some fields of a transformers model's result."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, x):
        result = self.model(x)
        return [result[name] for name in self.names]


def resnet18_weights():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", etag_timeout=10)


def _resnet18():
    from safetensors.torch import load_file

    with torch.device("meta"):
        module = _ResNet18()
    module.load_state_dict(load_file(resnet18_weights()), assign=True)
    return module


def _dinov2():
    from transformers import AutoModel

    return _Fields(AutoModel.from_pretrained("facebook/dinov2-small", use_kernels=False), "last_hidden_state")


def _detr():
    from transformers import DetrForObjectDetection

    return _Fields(
        DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", use_kernels=False), "logits", "pred_boxes"
    )


CHECKPOINTS = {
    "resnet18": Checkpoint(_resnet18, (3, 224, 224), ["logits"]),
    "dinov2-small": Checkpoint(_dinov2, (3, 224, 224), ["features"]),
    "detr": Checkpoint(_detr, (3, 480, 640), ["logits", "boxes"]),
}


def exported(name, folder):
    """The path of a checkpoint as ONNX, for any batch and size. It is exported unless the folder has it."""
    path, (load, _, outputs) = folder / f"{name}.onnx", CHECKPOINTS[name]
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        axes = {"image": {0: "batch", 2: "height", 3: "width"}, **{output: {0: "batch"} for output in outputs}}
        names = {"input_names": ["image"], "output_names": outputs, "dynamic_axes": axes}
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            example = (torch.zeros(2, 3, 70, 98),)
            torch.onnx.export(
                load().eval(), example, path.with_suffix(".tmp"), opset_version=OPSET, dynamo=False, **names
            )
        path.with_suffix(".tmp").replace(path)
    return path
