"""The loader on the CPU, and its stages: a part of main_job.py."""

import functools
import itertools
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import opencv_peer as peer
from frames import CORES, FEED, loader_rate, rate, report

import gtpipe
from gtpipe._integers import ceil_div
from gtpipe.perception.codecs.bands import TABLE_ENTRY
from gtpipe.perception.dataset import find_sources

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
    ours = loader_rate(data, FEED)
    report("Batches, CPU", ours, theirs)
    for name, pipeline in VARIANTS.items():
        report(f"  the same, {name}", loader_rate(data, pipeline, seconds=2), theirs)
    return ours


def stages(data: Path) -> None:
    """Where the time goes: the rates of parts of the loader, each alone on all cores."""
    opened = gtpipe.open(data)
    columns = list(find_sources(data).open().source.read(range(len(opened)), READ).tensors.values())
    rows = range(len(opened))
    stored = [[column.packed_bytes(row).read()[0] for column in columns] for row in rows[: 16 * CORES]]
    megabytes = sum(column.entry(row).length for column in columns for row in rows) / 1e6
    print(f"The loader reads {megabytes / len(rows):.2f} MB a frame")

    def read(thread: int) -> None:
        out = np.empty(1 << 22, np.uint8)
        for row, column in itertools.product(rows[thread::CORES], columns):
            entry = column.entry(row)
            column.homes[row].read(entry, out[: entry.length])

    def zstd(thread: int, threads: int = CORES) -> None:
        out = np.empty(1 << 22, np.uint8)
        for contents in stored[thread::threads]:
            for column, content in zip(columns, contents, strict=True):
                table = ceil_div(column.size, column.band_size) * TABLE_ENTRY.itemsize
                imagecodecs.zstd_decode(content[table:], out=out[: column.size])

    with ThreadPoolExecutor(CORES) as pool:

        def threaded(count: int, job: Callable[[int], None]) -> float:
            return rate(count, lambda: list(pool.map(job, range(CORES))), 1.5)

        rates = {"reading and checksums": threaded(len(rows), read), "zstd": threaded(len(stored), zstd)}
    rates["zstd, one thread"] = rate(len(stored), functools.partial(zstd, 0, 1), 1)
    few = opened[:256]
    one = gtpipe.batches(few, FEED, shuffle=True, workers=1)
    rates["the whole loader, CPU, one thread"] = [rate(len(few), lambda: sum(1 for _ in one), 0) for _ in range(2)][1]
    rates["the whole loader, CPU"] = loader_rate(data, FEED, seconds=2)
    labels = {"keep": ["boxes2d", "instances", "camera"], "step": [{"use": "drop", "input": "instance"}, _RESIZE]}
    rates["labels with no pixels"] = loader_rate(data, labels, 128, 1)
    for name, value in rates.items():
        print(f"  {name:<34}{value:>8,.0f} frames/s, {1e6 / value:>6,.0f} us a frame")
