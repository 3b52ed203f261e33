"""A whole training script: a small network learns to find the centre and the class of each object.

python examples/train.py sample_data/solo
"""

import sys

import torch
from torch import nn

import gtpipe.torch

SIDE, STRIDE, EPOCHS = 96, 8, 20
PIPELINE = [
    {"use": "letterbox", "width": SIDE, "height": SIDE},
    {"use": "random_flip"},
    {"use": "filter_objects", "min_width": 3, "min_height": 3},
    {"use": "normalize", "output": "image", "mean": 0.5, "std": 0.25},
]


def class_grid(objects: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return the training target: for each grid cell, the class of the object whose centre is in it, or 0."""
    is_real = objects["labels"] > 0  # padding has the label -1
    boxes = objects["boxes"][is_real]
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / (2 * STRIDE)).long().unbind(1)
    grid = torch.zeros(len(is_real), SIDE // STRIDE, SIDE // STRIDE, dtype=torch.long)
    grid[is_real.nonzero()[:, 0], y, x] = objects["labels"][is_real]
    return grid


def train(source: str) -> list[float]:
    """Train on the first captures of `source`, and return the loss of each batch."""
    torch.manual_seed(0)
    data = gtpipe.open(source, split="train")[:64]
    loader = gtpipe.torch.batches(data, PIPELINE, 8, columns=["image", "boxes2d"], shuffle=True)
    highest = max(loader.classes())  # class numbers may have gaps
    layers = (nn.Sequential(nn.Conv2d(width, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()) for width in (3, 32, 32))
    model = nn.Sequential(*layers, nn.Conv2d(32, 1 + highest, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    criterion = nn.CrossEntropyLoss(torch.tensor([0.1] + [1.0] * highest))  # most cells are background
    losses = []
    for epoch in range(EPOCHS):
        for batch in loader:
            loss = criterion(model(batch["image"]), class_grid(batch.padded()))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    train(sys.argv[1] if len(sys.argv) > 1 else "sample_data/solo")
