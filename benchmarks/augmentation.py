"""Random resized crop, flip, colour jitter and normalise, over RGB, the instance mask and boxes.

The peers read the SOLO files with OpenCV, a process for each core, and are not charged for sending or stacking
their results. Draws differ between libraries, so outputs are checked equal with the window and the amounts fixed.
"""

import functools
import multiprocessing
import os
import tomllib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import frames
import gpu_loader
import numpy as np
import opencv_peer as peer
from frames import CORES, FEED, loader_rate, rate, report

import gtpipe

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or it asks the internet for its latest version

RANDOM = {"area": (0.08, 1.0), "ratio": (3 / 4, 4 / 3), "flip": 0.5}
JITTER = {"brightness": (0.6, 1.4), "contrast": (0.6, 1.4), "saturation": (0.6, 1.4), "hue": (-0.1, 0.1)}
FIXED = {"area": (1.0, 1.0), "ratio": (4 / 3, 4 / 3), "flip": 1.0}
FIXED_JITTER = {"brightness": (0.9, 0.9), "contrast": (0.8, 0.8), "saturation": (0.8, 0.8), "hue": (0.05, 0.05)}

Sample = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The image, the ids, and rows of x, y, width, height."""


def pipeline(fixed: bool) -> dict[str, Any]:
    window, jitter = (FIXED, FIXED_JITTER) if fixed else (RANDOM, JITTER)
    feed = tomllib.loads(FEED.read_text())
    resize, boxes, normalize = feed["step"]
    crop = resize | {"use": "random_resized_crop", "area": window["area"], "ratio": window["ratio"]}
    flip = {"use": "random_flip", "probability": window["flip"]}
    return feed | {"step": [crop, flip, {"use": "color_jitter", **jitter}, boxes, normalize]}


def read(file: Path) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
    """Colours become ids after the crop, where there are fewer pixels, and the boxes come from the same pass."""
    _, capture, annotations = peer.read_frame(file)
    masks = annotations["InstanceSegmentationAnnotation"]
    rgb = cv2.imread(file.parent / capture["filename"], cv2.IMREAD_COLOR_RGB)
    return rgb, cv2.imread(file.parent / masks["filename"], cv2.IMREAD_UNCHANGED), masks["instances"]


@functools.cache
def _albumentations(fixed: bool) -> Any:
    import albumentations as a

    window, jitter = (FIXED, FIXED_JITTER) if fixed else (RANDOM, JITTER)
    crop = a.RandomResizedCrop((peer.HEIGHT, peer.WIDTH), window["area"], window["ratio"])
    steps = [crop, a.HorizontalFlip(p=window["flip"]), a.ColorJitter(**jitter, p=1), a.Normalize(peer.MEAN, peer.STD)]
    return a.Compose(steps, mask_interpolation=cv2.INTER_NEAREST_EXACT)


def albumentations(file: Path, fixed: bool = False) -> Sample:
    rgb, colors, instances = read(file)
    result = _albumentations(fixed)(image=rgb, mask=colors)
    return result["image"].transpose(2, 0, 1), *peer.ids_and_boxes(np.ascontiguousarray(result["mask"]), instances)


@functools.cache
def _torchvision(fixed: bool) -> Any:
    import torch
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    window, jitter = (FIXED, FIXED_JITTER) if fixed else (RANDOM, JITTER)
    crop = v2.RandomResizedCrop((peer.HEIGHT, peer.WIDTH), window["area"], window["ratio"], antialias=False)
    floats = v2.ToDtype({torch.Tensor: torch.float32, "others": None}, scale=True)
    steps = [crop, v2.RandomHorizontalFlip(window["flip"]), v2.ColorJitter(**jitter), floats]
    return v2.Compose([*steps, v2.Normalize(peer.MEAN.tolist(), peer.STD.tolist())])


def torchvision(file: Path, fixed: bool = False) -> Sample:
    import torch
    from torchvision import tv_tensors

    rgb, colors, instances = read(file)
    packed = tv_tensors.Mask(torch.from_numpy(colors.view(np.int32)[..., 0]))
    image, mask = _torchvision(fixed)(torch.from_numpy(rgb).permute(2, 0, 1), packed)
    return image.numpy(), *peer.ids_and_boxes(mask.contiguous().numpy()[..., None].view(np.uint8), instances)


def discarding(job: Callable[[Path], Sample], file: Path) -> None:
    job(file)


def check(data: Path, files: list[Path], job: Callable[..., Sample], backend: str) -> None:
    batch = next(gtpipe.batches(data, pipeline(fixed=True), 4, backend=backend))
    for row, file in enumerate(files[:4]):
        image, ids, _ = job(file, fixed=True)
        # The peers round to bytes after each change, and make the changes in a random order.
        assert np.abs(batch["image"].numpy()[row] - image).mean() * 255 * peer.STD.mean() < 3
        # torchvision takes a mask's pixel from a corner, not from under the centre.
        assert (batch["instance"].numpy()[row] == ids).mean() > (0.96 if job is torchvision else 0.9999)


def main() -> None:
    options = frames.parser(__doc__).parse_args()
    if not (peers := [job for job in (albumentations, torchvision) if find_spec(job.__name__)]):
        raise SystemExit("There is no peer. Install albumentations or torchvision.")
    solo, count = frames.solo_folder(options.work, options.frames), options.frames
    data, files = frames.dataset(solo), peer.frame_files(solo)
    print(f"{count} frames, warm page cache, {frames.machine(options.gpu)}")
    some = files[: 64 * CORES]
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        for job in peers:
            check(data, files, job, "cpu")
            run = functools.partial(pool.map, functools.partial(discarding, job))
            run(files[: 4 * CORES], 1)
            theirs = rate(len(some), functools.partial(run, some, 2), 0)
            ours = loader_rate(data, pipeline(fixed=False))
            report(f"Augmented batches, CPU, against {job.__name__}", ours, theirs)
    if options.gpu:
        check(data, files, peers[0], "gpu")
        plain, augmented = (gpu_loader.long_rate(data, each) for each in (FEED, pipeline(fixed=False)))
        cost = plain / augmented - 1
        print(f"GPU: {plain:,.0f} frames/s plain, {augmented:,.0f} augmented: {cost:+.0%} of time")


if __name__ == "__main__":
    main()
