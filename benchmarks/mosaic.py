"""examples/mosaic.toml against Ultralytics' own loader on the exported folder, on the same cores. It needs Linux.

Both give shuffled batches of 32 float images of 640x640, from 0 to 1, with their boxes as tensors. Ultralytics runs
with its default settings, under which it decodes one image for each mosaic and takes the other three from memory.
"""

import itertools
import os
import tempfile
import tomllib
import warnings
from pathlib import Path
from typing import Any

import frames
import numpy as np
import torch
from frames import CORES, rate, report
from torch_peers import BATCH_SIZE, wait_for

import gtpipe.torch

# Before it is imported: Ultralytics must not reach the network, or change the user's settings.
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())

from ultralytics.cfg import get_cfg
from ultralytics.data import build_dataloader, build_yolo_dataset

TIGHT = tomllib.loads((frames.ROOT / "examples" / "mosaic.toml").read_text())
"""Boxes are tight on what is left of the instance mask."""
CLIPPED = TIGHT | {"step": [{"use": "drop", "input": ["instance", "semantic"]}, *TIGHT["step"]]}
"""Boxes are clipped to the frame, which is all that Ultralytics does."""
GPU_WORKERS = 16
_CHECKED = 4

warnings.simplefilter("ignore", gtpipe.GtpipeWarning)  # Unity's groceries sample lacks some files


def exported(data: Path, jpeg: bool) -> Path:
    folder = data.with_suffix(".yolo-jpeg" if jpeg else ".yolo")
    if not folder.exists():
        gtpipe.convert(data, folder, to="yolo", split="train=1", jpeg=jpeg)
    return folder


def their_dataset(folder: Path, **settings: Any) -> Any:
    names = gtpipe.open(folder / "data.yaml").labels("boxes2d").values()
    about = {"names": dict(enumerate(names)), "nc": len(names), "channels": 3}
    return build_yolo_dataset(get_cfg(overrides=settings), str(folder / "images" / "train"), BATCH_SIZE, about)


def their_rate(folder: Path, device: str, workers: int, seconds: float) -> tuple[float, float]:
    """Frames a second once the workers have started, and the mean number of boxes in a frame."""
    loader, counts = build_dataloader(their_dataset(folder), BATCH_SIZE, workers, device=device), []
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def one_from_each_worker() -> None:
        for batch in itertools.islice(batches, workers):
            # As Ultralytics' trainer does.
            moved = {name: batch[name].to(device, non_blocking=True) for name in ("img", "cls", "bboxes", "batch_idx")}
            counts.append(len(moved["cls"]) / len(moved["img"].float().div_(255)))
        wait_for(device)

    one_from_each_worker()
    return rate(workers * BATCH_SIZE, one_from_each_worker, seconds), float(np.mean(counts))


def our_rate(data: Path, pipeline: dict[str, Any], backend: str, seconds: float) -> tuple[float, float]:
    counts = []

    def epoch() -> None:
        for batch in gtpipe.torch.batches(data, pipeline, BATCH_SIZE, shuffle=True, backend=backend):
            counts.append(sum(len(each["boxes"]) for each in batch.targets()) / len(batch["image"]))
        wait_for("cuda" if backend == "gpu" else "cpu")

    epoch()
    return rate(len(gtpipe.open(data)), epoch, seconds), float(np.mean(counts))


def check(data: Path, folder: Path, backend: str) -> None:
    """Raise unless both give the same mosaic and boxes, where nothing is left to chance.

    No two libraries draw alike, so all four tiles show one capture, at scale 1, and meet in the middle.
    """
    still = dict.fromkeys(("hsv_h", "hsv_s", "hsv_v", "translate", "scale", "fliplr"), 0.0)
    theirs = their_dataset(folder, **still)
    mosaic = theirs.transforms.transforms[0].transforms[0]
    mosaic.border = (-640, -640)  # which leaves it one centre to draw
    drop, tiles, _, small, _, normalize = CLIPPED["step"]
    steps = [drop, tiles | {"scale": 1.0, "center": 0.5}, small, normalize]
    for row in range(_CHECKED):
        mosaic.get_indexes = lambda row=row: [row] * 3
        expected, key = theirs[row], gtpipe.open(folder / "data.yaml").metadata().to_pylist()
        name = Path(expected["im_file"]).name
        (own,) = (each for each in key if each["file"].endswith(name))
        capture = gtpipe.open(data).where(f"sequence = {own['sequence']} AND step = {own['step']}")
        (batch,) = gtpipe.torch.batches(capture, CLIPPED | {"step": steps}, 1, backend=backend)
        levels = (batch["image"][0].cpu() * 255 - expected["img"]).abs().mean()
        centres, sizes = (expected["bboxes"] * 640).split(2, dim=1)
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
        distances = torch.cdist(corners, batch.targets()[0]["boxes"].cpu(), p=float("inf")).min(dim=1).values
        if levels > 2.5 or not len(corners) or distances.max() > 1:
            raise ValueError(f"gtpipe and Ultralytics differ by {levels:.1f} levels and {distances.max():.1f} px")


def main() -> None:
    parser = frames.parser(__doc__)
    parser.add_argument("--run", type=Path, help="repeat this SOLO run's frames, instead of generating distinct ones")
    parser.add_argument("--seconds", type=float, default=8, help="the least time for each rate")
    options = parser.parse_args()
    if options.run:
        solo = frames.repeated(options.run, options.work / f"{options.run.name}-{options.frames}", options.frames)
    else:
        solo = frames.solo_folder(options.work, options.frames)
    data, folders = frames.dataset(solo), {}
    for name in ("PNG", "JPEG"):
        folders[name] = exported(data, jpeg=name == "JPEG")
    print(f"{options.frames} frames of {solo.name}, warm page cache, {frames.machine(options.gpu)}", flush=True)
    for backend, device, workers in [("cpu", "cpu", CORES), ("gpu", "cuda", GPU_WORKERS)][: 1 + options.gpu]:
        check(data, folders["PNG"], backend)
        peers = {name: their_rate(folder, device, workers, options.seconds) for name, folder in folders.items()}
        for title, pipeline in ("boxes tight on the mask", TIGHT), ("boxes clipped", CLIPPED):
            ours, boxes = our_rate(data, pipeline, backend, options.seconds)
            for name, (theirs, _) in peers.items():
                report(f"Mosaic, {backend.upper()}, {title}, against {name}s", ours, theirs)
            print(f"  ({boxes:.0f} boxes a frame, Ultralytics {peers['PNG'][1]:.0f})", flush=True)


if __name__ == "__main__":
    main()
