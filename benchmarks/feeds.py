"""The training feed on the CPU, and its stages: a part of main_job.py."""

import functools
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import opencv_peer as peer
from frames import CORES, FEED, feed_rate, rate, report

import gtpipe
from gtpipe._integers import ceil_div
from gtpipe.perception.codecs.bands import TABLE_ENTRY

CHECKED = 32
_FEED = tomllib.loads(FEED.read_text())
_RESIZE, _BOXES, _NORMALIZE = _FEED["step"]
_CLIP = {"use": "ops.clip", "input": "image", "min": -2, "max": 2}
VARIANTS = {
    "normalize first": _FEED | {"step": [_NORMALIZE, _RESIZE, _BOXES]},
    "ops.clip added": _FEED | {"step": [*_FEED["step"], _CLIP]},
}
READ = ["rgb", "instance"]


def box_rows(boxes: list[dict[str, Any]]) -> list[list[float]]:
    return sorted([box[key] for key in ("instance_id", "x", "y", "width", "height")] for box in boxes)


def check(data: Path, files: list[Path], backend: str) -> None:
    batch = next(gtpipe.batches(gtpipe.open(data)[-CHECKED:], FEED, CHECKED, backend=backend))
    images, masks = batch["image"].numpy(), batch["instance"].numpy()
    for row, (image, ids, boxes) in enumerate(map(peer.feed_frame, files[-CHECKED:])):
        np.testing.assert_allclose(images[row], image, atol=1e-5, rtol=0)
        np.testing.assert_array_equal(masks[row], ids)
        assert box_rows(batch["boxes2d"][row]) == sorted(boxes.tolist())


def on_cpu(data: Path, files: list[Path], theirs: float) -> float:
    check(data, files, "cpu")
    ours = feed_rate(data, FEED)
    report("Training feed, CPU", ours, theirs, "targets 7x and 9x")
    for name, pipeline in VARIANTS.items():
        report(f"  the same, {name}", feed_rate(data, pipeline, seconds=2), theirs)
    return ours


def stages(data: Path) -> None:
    """Where the time goes: the rates of parts of the feed, each alone on all cores."""
    opened = gtpipe.open(data)
    cells = list(zip(*opened._source.read(range(len(opened)), READ).tensors.values(), strict=True))
    stored = [[cell.stored_bytes() for cell in row] for row in cells[: 16 * CORES]]
    print(f"The feed reads {sum(cell.entry.length for row in cells for cell in row) / len(cells) / 1e6:.2f} MB a frame")

    def read(thread: int) -> None:
        out = np.empty(1 << 22, np.uint8)
        for cell in (cell for row in cells[thread::CORES] for cell in row):
            cell.stored_bytes(out[: cell.entry.length])

    def zstd(thread: int, threads: int = CORES) -> None:
        out = np.empty(1 << 22, np.uint8)
        for contents in stored[thread::threads]:
            for cell, content in zip(cells[0], contents, strict=True):
                size = int(np.prod(cell.shape)) * cell.dtype.itemsize
                table = ceil_div(size, cell.entry.packing.band_size) * TABLE_ENTRY.itemsize
                imagecodecs.zstd_decode(content[table:], out=out[:size])

    with ThreadPoolExecutor(CORES) as pool:

        def threaded(count: int, job: Callable[[int], None]) -> float:
            return rate(count, lambda: list(pool.map(job, range(CORES))), 1.5)

        rates = {"reading and checksums": threaded(len(cells), read), "zstd": threaded(len(stored), zstd)}
    rates["zstd, one thread"] = rate(len(stored), functools.partial(zstd, 0, 1), 1)
    few = opened[:256]
    one = gtpipe.batches(few, FEED, shuffle=True, workers=1)
    rates["the whole feed, CPU, one thread"] = [rate(len(few), lambda: sum(1 for _ in one), 0) for _ in range(2)][1]
    rates["the whole feed, CPU"] = feed_rate(data, FEED, seconds=2)
    labels = {"keep": ["boxes2d", "instances", "camera"], "step": [{"use": "drop", "input": "instance"}, _RESIZE]}
    rates["labels with no pixels"] = feed_rate(data, labels, 128, 1)
    for name, value in rates.items():
        print(f"  {name:<34}{value:>8,.0f} frames/s, {1e6 / value:>6,.0f} us a frame")
