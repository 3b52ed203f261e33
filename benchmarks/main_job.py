"""Convert, process and the training feed, each against its peer in the same run. Outputs are checked equal.

Peak memory is read from /proc, so that part needs Linux.
"""

import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import frames
import numpy as np
import opencv_peer as peer
import OpenEXR
from frames import CORES, FEED, epoch, rate, report

import gtpipe

RESIZE = [{"use": "resize", "width": peer.WIDTH, "height": peer.HEIGHT}]
PARTS = "convert", "feed", "process", "memory", "start"
_CHECKED = 32


def box_rows(boxes: list[dict[str, Any]]) -> list[list[float]]:
    return sorted([box[key] for key in ("instance_id", "x", "y", "width", "height")] for box in boxes)


def check_feed(data: Path, files: list[Path], backend: str) -> None:
    batch = next(gtpipe.batches(data, FEED, _CHECKED, backend=backend))
    images, masks = batch["image"].numpy(), batch["instance"].numpy()
    for row, (image, ids, boxes) in enumerate(map(peer.feed_frame, files[:_CHECKED])):
        np.testing.assert_allclose(images[row], image, atol=1e-5, rtol=0)
        np.testing.assert_array_equal(masks[row], ids)
        assert box_rows(batch["boxes2d"][row]) == sorted(boxes.tolist())


def check_process(ours: Path, theirs: Path) -> None:
    for capture, file in zip(gtpipe.open(ours)[:_CHECKED], peer.frame_files(theirs), strict=False):
        _, camera, annotations = peer.read_frame(file)
        masks, depth = annotations["InstanceSegmentationAnnotation"], annotations["DepthAnnotation"]
        ids, _ = peer.ids_and_boxes(cv2.imread(file.parent / masks["filename"], -1), masks["instances"])
        np.testing.assert_array_equal(capture["rgb"], cv2.imread(file.parent / camera["filename"])[..., ::-1])
        np.testing.assert_array_equal(capture["instance"], ids)
        np.testing.assert_array_equal(
            capture["range"], OpenEXR.File(str(file.parent / depth["filename"])).channels()["R"].pixels
        )
        boxes = annotations["BoundingBox2DAnnotation"]["values"]
        assert box_rows(capture["boxes2d"]) == sorted([b["instanceId"], *b["origin"], *b["dimension"]] for b in boxes)


def loader_rate(files: list[Path]) -> float:
    import torch

    loader = torch.utils.data.DataLoader(
        peer.Frames(files), 32, shuffle=True, num_workers=CORES, pin_memory=True, persistent_workers=True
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
    return rate(len(files), run)


def in_new_process(code: str, **environment: str) -> tuple[float, float]:
    """Its seconds from start to end, and its peak resident memory in MB."""
    peak = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    started = time.perf_counter()
    command = [sys.executable, "-c", f"import gtpipe, os\n{code}\n{peak}\nos._exit(0)"]
    output = subprocess.check_output(command, env=os.environ | environment | {"PYTHONUNBUFFERED": "1"})
    return time.perf_counter() - started, int(output) * 1024 / 1e6


def measure_memory(work: Path, count: int, distinct: int) -> None:
    data, out = str(work / "memory"), str(work / "out")
    peaks: dict[str, list[float]] = {"convert": [], "process": [], "feed": []}
    for size in (count // 10, count):
        solo = str(frames.solo_folder(work, size, distinct))
        jobs = (
            f"gtpipe.convert({solo!r}, {data!r})",
            f"gtpipe.process({data!r}, {out!r}, {RESIZE!r}, backend='cpu')",
            f"for batch in gtpipe.batches({data!r}, {str(FEED)!r}, shuffle=True): pass",
        )
        for name, code in zip(peaks, jobs, strict=True):
            peaks[name].append(in_new_process(code)[1])
        for folder in (data, out):
            shutil.rmtree(folder)
    for name, (few, many) in peaks.items():
        growth = many / few - 1
        print(f"Peak memory, {name}: {few:.0f} MB at {count // 10} frames, {many:.0f} MB at {count} ({growth:+.0%})")


def measure_start(data: Path, backend: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        code = f"feed = gtpipe.batches({str(data)!r}, {str(FEED)!r}, backend={backend!r})\nnext(feed)"
        cold, warm = (in_new_process(code, GTPIPE_CACHE_DIR=cache, CUPY_CACHE_DIR=cache)[0] for _ in range(2))
    print(f"First batch from starting Python, {backend}: {cold:.1f} s with a cold kernel cache, {warm:.1f} s warm")


def main() -> None:
    parser = frames.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    work, count, backends = options.work, options.frames, ["cpu", "gpu"][: 1 + options.gpu]
    solo, out = frames.solo_folder(work, count, options.distinct), work / "out"
    data = solo.with_suffix(".data")
    files, few = peer.frame_files(solo), frames.solo_folder(work, _CHECKED, options.distinct)
    for folder in (data, out, work / "peer", work / "memory"):
        shutil.rmtree(folder, ignore_errors=True)

    def timed_write(job: Callable[..., object], *arguments: object, **keywords: object) -> float:
        """The rate of `job(source, destination, ...)`, after a short run that compiles its kernels."""
        job(few, work / "warm", *arguments[2:], overwrite=True, **keywords)
        shutil.rmtree(str(arguments[1]), ignore_errors=True)
        return rate(count, lambda: job(*arguments, **keywords), 0)

    with multiprocessing.get_context("spawn").Pool(CORES) as pool:

        def peer_rate(job: Callable[[Path], None]) -> float:
            pool.map(job, files[: 2 * CORES], 1)
            return rate(count, lambda: pool.map(job, files, 2), 0)

        print(f"{count} frames ({options.distinct} distinct), warm page cache, {frames.machine(options.gpu)}")
        converting = timed_write(gtpipe.convert, solo, data)
        if "convert" in options.only:
            decoding = peer_rate(peer.decode_only)
            slowness = decoding / converting
            print(f"convert: {converting:.0f} frames/s, {slowness:.2f}x the time of only decoding (target 1.6)")
            print(f"Packed size: {frames.size_of(data) / frames.size_of(solo):.3f} of the source (target 0.5)")
        if "feed" in options.only:
            check_feed(data, files, "cpu")
            theirs, ours = peer_rate(peer.feed_and_discard), rate(count, epoch(data, FEED, "cpu"))
            report("Training feed, CPU", ours, theirs, "target 7x")
            feed = tomllib.loads(FEED.read_text())
            resize, boxes, normalize = feed["step"]
            clip = {"use": "ops.clip", "input": "image", "min": -2, "max": 2}
            variants = {"normalize first": [normalize, resize, boxes], "ops.clip added": [*feed["step"], clip]}
            for name, steps in variants.items():
                report(f"  the same, {name}", rate(count, epoch(data, feed | {"step": steps}, "cpu")), theirs)
            print(f"convert has paid for itself after {1 / converting / (1 / theirs - 1 / ours):.1f} epochs on the CPU")
            if options.gpu:
                check_feed(data, files, "gpu")
                theirs = loader_rate(files)
                report(
                    "Training feed, GPU, against a DataLoader",
                    rate(count, epoch(data, FEED, "gpu")),
                    theirs,
                    "target 10x",
                )
                for name, steps in variants.items():
                    report(f"  the same, {name}", rate(count, epoch(data, feed | {"step": steps}, "gpu")), theirs)
        if "process" in options.only:
            theirs = peer_rate(functools.partial(peer.resize_and_write, out=work / "peer"))
            for source, backend in [*((data, backend) for backend in backends), (solo, "cpu")]:
                ours = timed_write(gtpipe.process, source, out, RESIZE, backend=backend)
                check_process(out, work / "peer")
                name = f"process, {backend.upper()}{', straight from SOLO' * (source == solo)}"
                report(name, ours, theirs, "target 4x" * (name == "process, CPU"))
            shutil.rmtree(out)
    if "memory" in options.only:
        measure_memory(work, count, options.distinct)
    if "start" in options.only:
        for backend in backends:
            measure_start(data, backend)


if __name__ == "__main__":
    main()
