"""The training feed's part of main_job.py."""

import functools
import tempfile
import time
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
from gtpipe.perception.store.bands import TABLE_ENTRY

CHECKED = 32
_FEED = tomllib.loads(FEED.read_text())
_RESIZE, _BOXES, _NORMALIZE = _FEED["step"]
_CLIP = {"use": "ops.clip", "input": "image", "min": -2, "max": 2}
_VARIANTS = {"normalize first": [_NORMALIZE, _RESIZE, _BOXES], "ops.clip added": [*_FEED["step"], _CLIP]}
_READ = ["rgb", "instance"]


def box_rows(boxes: list[dict[str, Any]]) -> list[list[float]]:
    return sorted([box[key] for key in ("instance_id", "x", "y", "width", "height")] for box in boxes)


def _check(data: Path, files: list[Path], backend: str) -> None:
    batch = next(gtpipe.batches(gtpipe.open(data)[-CHECKED:], FEED, CHECKED, backend=backend))
    images, masks = batch["image"].numpy(), batch["instance"].numpy()
    for row, (image, ids, boxes) in enumerate(map(peer.feed_frame, files[-CHECKED:])):
        np.testing.assert_allclose(images[row], image, atol=1e-5, rtol=0)
        np.testing.assert_array_equal(masks[row], ids)
        assert box_rows(batch["boxes2d"][row]) == sorted(boxes.tolist())


def on_cpu(data: Path, files: list[Path], theirs: float) -> float:
    _check(data, files, "cpu")
    ours = feed_rate(data, FEED)
    report("Training feed, CPU", ours, theirs, "targets 7x and 9x")
    for name, steps in _VARIANTS.items():
        report(f"  the same, {name}", feed_rate(data, _FEED | {"step": steps}, seconds=2), theirs)
    return ours


def _loader_rate(frames: peer.Frames, batch_size: int) -> float:
    import torch

    loader = torch.utils.data.DataLoader(
        frames, batch_size, shuffle=True, num_workers=CORES, pin_memory=True, persistent_workers=True
    )
    scale, shift = (
        torch.tensor(each).float().cuda()[:, None, None] for each in (1 / 255 / peer.STD, -peer.MEAN / peer.STD)
    )

    def run() -> None:
        for batch in loader:
            rgb, _, _ = (each.cuda(non_blocking=True) for each in batch)
            torch.addcmul(shift, rgb.permute(0, 3, 1, 2).contiguous(), scale)
        torch.cuda.synchronize()

    run()  # starts the workers
    return rate(len(frames), run)


def on_gpu(data: Path, files: list[Path], work: Path) -> None:
    """The DataLoader has batches of 32 against both sizes, since larger ones leave its workers idle at the end."""
    _check(data, files, "gpu")
    theirs = _loader_rate(peer.Frames(files[: 64 * CORES]), 32)
    ours = {size: feed_rate(data, FEED, size, backend="gpu") for size in (32, 128)}
    for size, target in ((32, "targets 10x and 30x"), (128, "target 50x")):
        report(f"Training feed, GPU, batches of {size}, against a DataLoader", ours[size], theirs, target)
    for name, steps in _VARIANTS.items():
        report(f"  the same, {name}", feed_rate(data, _FEED | {"step": steps}, 128, 2, backend="gpu"), theirs)
    with tempfile.TemporaryDirectory(dir=work) as folder, ThreadPoolExecutor(CORES) as pool:
        raw, opened = peer.RawFrames(files, Path(folder)), gtpipe.open(data, columns=[*_READ, "instances"])

        def store(index: int) -> None:
            row = opened[index]
            raw.store(index, *(row[name].numpy() for name in _READ), [each["instance_id"] for each in row["instances"]])

        list(pool.map(store, range(len(files))))
        for mine, other in zip(raw.resized(len(files) - 1), peer.resized_frame(files[-1]), strict=True):
            np.testing.assert_array_equal(np.sort(mine, axis=0), np.sort(other, axis=0))
        report("  the same, against one on raw memory-mapped arrays", ours[128], _loader_rate(raw, 32), "target 2x")


def stages(data: Path, gpu: bool) -> None:
    """Where the time goes: the rates of parts of the feed, each alone on all cores."""
    opened = gtpipe.open(data)
    cells = list(zip(*opened._source.read(range(len(opened)), _READ).tensors.values(), strict=True))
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
                table = -(-size // cell.entry.packing.band_size) * TABLE_ENTRY.itemsize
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
    if gpu:
        rates["reading and decoding, GPU"] = feed_rate(data, {"keep": _READ}, 32, 1.5, backend="gpu", gpu_memory=8)
        rates["the whole feed, GPU"] = feed_rate(data, FEED, 128, 1.5, backend="gpu")
    for name, value in rates.items():
        print(f"  {name:<34}{value:>8,.0f} frames/s, {1e6 / value:>6,.0f} us a frame")


def long_run(data: Path, frames: int = 100_000) -> None:
    """Host and GPU memory along a run of many passes."""
    import cupy

    def used() -> tuple[float, float]:
        resident = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmRSS" in line)
        free, total = cupy.cuda.runtime.memGetInfo()
        return int(resident.split()[1]) * 1024 / 1e6, (total - free) / 1e6

    feed, done, started = gtpipe.batches(data, FEED, 128, backend="gpu", shuffle=True), 0, time.perf_counter()
    before, peaks = used(), {}
    for mark in (frames // 10, frames):
        seen = []
        while done < mark:
            done += sum(batch.size for batch in feed)
            seen.append(used())
        peaks[done] = np.max(seen, axis=0) - before
    for count, (host, device) in peaks.items():
        print(f"Up to {count:,} frames on the GPU: {host:,.0f} MB more on the host, {device:,.0f} MB on the GPU")
    print(f"  at {done / (time.perf_counter() - started):,.0f} frames/s")
