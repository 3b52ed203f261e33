"""The loader's peers that need PyTorch, and the trainer that the loader feeds."""

import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import opencv_loader
import opencv_peer as peer
import torch
from frames import CORES, rate
from torch.nn import functional

BATCH_SIZE = 32


def wait_for(device: str) -> None:
    getattr(torch, device).synchronize()


def _normalizing(device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that normalises (N, 3, H, W) values from 0 to 255."""
    factors = np.array([1 / 255 / peer.STD, -peer.MEAN / peer.STD], np.float32)
    scale, shift = torch.from_numpy(factors).to(device)[..., None, None]
    return lambda images: torch.addcmul(shift, images, scale)


def dataloader_rate(frames: opencv_loader.RunFrames, device: str, batches_each: int) -> float:
    """Of a DataLoader whose workers, one for each core, have started. Bytes go to the device to be normalised."""
    order, normalize = list(range(BATCH_SIZE * CORES)), _normalizing(device)
    loader = torch.utils.data.DataLoader(
        frames,
        BATCH_SIZE,
        sampler=order,
        num_workers=CORES,
        pin_memory=device == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )

    def epoch() -> None:
        for batch in loader:
            moved = {name: each.to(device, non_blocking=True) for name, each in batch.items()}
            normalize(moved["image"].permute(0, 3, 1, 2).contiguous())
        wait_for(device)

    epoch()
    order[:] = np.random.default_rng(0).permutation(batches_each * len(order)).tolist()
    return rate(len(order), epoch, 0)


class NvJpeg:
    """torchvision's nvJPEG decoder, then one warp, the colour jitter and normalising for a whole batch on the GPU."""

    def __init__(self, frames: opencv_loader.JpegFrames, device: str) -> None:
        self._frames, self._device, self._normalize = frames, device, _normalizing(device)
        self._steps, self._size = frames.pipeline["step"], frames.read(0).rgb.shape[1::-1]
        self._jitter = next(step for step in self._steps if step["use"] == "color_jitter")
        self._luma = torch.tensor(opencv_loader.LUMA, dtype=torch.float32, device=device)[:, None, None]

    def __len__(self) -> int:
        return len(self._frames) // BATCH_SIZE

    def __getitem__(self, number: int) -> dict[str, Any]:
        """The host's part of a batch, which a DataLoader's workers do ahead."""
        rng, start = np.random.default_rng(number), number % len(self) * BATCH_SIZE
        files, thetas, boxes = [], [], np.zeros((BATCH_SIZE, opencv_loader.MOST_OBJECTS, 5), np.float32)
        for row in range(BATCH_SIZE):
            files.append(np.fromfile(self._frames.files[start + row], np.uint8))
            matrix, size = opencv_loader.geometry(self._steps, self._size, rng)
            thetas.append((_to_unit(self._size) @ np.linalg.inv(_to_unit(size) @ matrix))[:2])
            moved = opencv_loader.moved_boxes(self._frames.boxes[start + row], matrix, size)
            boxes[row, : len(moved)] = moved
        amounts = np.float32([opencv_loader.jitter_amounts(self._jitter, rng) for _ in files])
        tensors = {"thetas": np.float32(thetas), "amounts": amounts, "boxes": boxes}
        return {"files": np.concatenate(files), "lengths": list(map(len, files)), "size": size, "tensors": tensors}

    def decode(self, batch: dict[str, Any]) -> dict[str, Any]:
        import torchvision  # which only the GPU's rows need

        files = list(torch.as_tensor(batch["files"]).split(batch["lengths"]))
        return batch | {"images": torch.stack(torchvision.io.decode_jpeg(files, device=self._device))}

    def augment(self, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """The images and the boxes."""
        thetas, amounts, boxes = (torch.as_tensor(each).to(self._device) for each in batch["tensors"].values())
        grid = functional.affine_grid(thetas, [BATCH_SIZE, 3, *batch["size"][::-1]], align_corners=False)
        images = functional.grid_sample(batch["images"].float(), grid, align_corners=False)
        brightness, contrast, saturation, _ = amounts.T[..., None, None, None]
        images = images.mul_(brightness).clamp_(0, 255)
        mean = (images.mean((2, 3), keepdim=True) * self._luma).sum(1, keepdim=True)
        images = torch.lerp(mean, images, contrast).clamp_(0, 255)
        images = torch.lerp((images * self._luma).sum(1, keepdim=True), images, saturation).clamp_(0, 255)
        return self._normalize(images), boxes

    def rate(self, batches: int) -> float:
        """Frames a second, with the next batch being decoded while one is augmented."""
        options = {"num_workers": min(CORES, 8), "multiprocessing_context": "fork"}
        loader = iter(torch.utils.data.DataLoader(self, None, sampler=range(batches + 9), **options))
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(self.decode, next(loader))

            def run(count: int) -> None:
                nonlocal ahead
                for batch in itertools.islice(loader, count):
                    decoded, ahead = ahead.result(), thread.submit(self.decode, batch)
                    self.augment(decoded)
                wait_for(self._device)

            run(8)
            return rate(batches * BATCH_SIZE, lambda: run(batches), 0)


def _to_unit(size: tuple[int, int]) -> np.ndarray:
    """The matrix from pixels to `grid_sample`'s coordinates."""
    return np.array([[2 / size[0], 0, -1], [0, 2 / size[1], -1], [0, 0, 1]])


class Trainer:
    """A ResNet-18 that trains in bfloat16. Its steps are short, so a loader has much to keep up with."""

    def __init__(self, device: str) -> None:
        import torchvision

        torch.backends.cudnn.benchmark = True
        self._device = device
        self._model = torchvision.models.resnet18().to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 1e-3, momentum=0.9)
        self._labels = torch.arange(BATCH_SIZE, device=device)

    def rate(self, batches: Iterable[torch.Tensor]) -> float:
        """Train on the batches of images, and return the frames a second."""
        wait_for(self._device)
        started, count = time.perf_counter(), 0
        for images in batches:
            with torch.autocast(self._device, torch.bfloat16):
                logits = self._model(images.contiguous(memory_format=torch.channels_last))
                loss = functional.cross_entropy(logits, self._labels[: len(images)])
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            count += len(images)
        wait_for(self._device)
        return count / (time.perf_counter() - started)
