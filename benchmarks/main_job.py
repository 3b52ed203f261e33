"""Convert, process and the loader, each against its peer in the same run. Outputs are checked equal.

Peak memory is read from /proc, so that part needs Linux.
"""

import compileall
import functools
import multiprocessing
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import cpu_loader
import cv2
import frames
import gpu_loader
import numpy as np
import opencv_peer as peer
import OpenEXR
from frames import CORES, FEED, in_new_process, rate, report

import gtpipe

RESIZE = [{"use": "resize", "width": peer.WIDTH, "height": peer.HEIGHT}]
COPIES = 6
PARTS = "convert", "batches", "stages", "process", "memory", "start", "kernels"


def check_process(ours: Path, theirs: Path) -> None:
    for capture, file in zip(gtpipe.open(ours)[: cpu_loader.CHECKED], peer.frame_files(theirs), strict=False):
        _, camera, annotations = peer.read_frame(file)
        masks, depth = annotations["InstanceSegmentationAnnotation"], annotations["DepthAnnotation"]
        ids, _ = peer.ids_and_boxes(cv2.imread(file.parent / masks["filename"], -1), masks["instances"])
        np.testing.assert_array_equal(capture["rgb"], cv2.imread(file.parent / camera["filename"])[..., ::-1])
        np.testing.assert_array_equal(capture["instance"], ids)
        np.testing.assert_array_equal(
            capture["range"], OpenEXR.File(str(file.parent / depth["filename"])).channels()["R"].pixels
        )
        boxes = annotations["BoundingBox2DAnnotation"]["values"]
        expected = sorted([box["instanceId"], *box["origin"], *box["dimension"]] for box in boxes)
        assert cpu_loader.box_rows(capture["boxes2d"]) == expected


def write_rate(work: Path, count: int, job: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """The rate of `job(source, destination, ...)`, after a short run that compiles its kernels."""
    few = frames.solo_folder(work, frames.FEW)
    job(
        frames.dataset(few) if job is gtpipe.process else few, work / "warm", *arguments[2:], overwrite=True, **keywords
    )
    shutil.rmtree(str(arguments[1]), ignore_errors=True)
    return rate(count, lambda: job(*arguments, **keywords), 0)


def merged_rate(data: Path, out: Path, backend: str) -> float:
    """Of `process` on a longer run, since the GPU is through one dataset within two seconds of setting up."""
    shutil.rmtree(out)
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        copies = [shutil.copytree(data, Path(folder, str(each)), copy_function=os.link) for each in range(COPIES)]
        result = gtpipe.process(copies, out, RESIZE, backend=backend)
    return result.written / result.seconds


def measure_memory(work: Path, count: int) -> None:
    solo, data, out = (str(work / "memory" / name) for name in ("solo", "data", "out"))
    peaks: dict[str, list[float]] = {"convert": [], "process": [], "batches": []}
    for size in (count, 10 * count):
        frames.repeated(frames.solo_folder(work, frames.FEW), Path(solo), size)
        jobs = (
            f"gtpipe.convert({solo!r}, {data!r})",
            f"gtpipe.process({data!r}, {out!r}, {RESIZE!r}, backend='cpu')",
            f"for batch in gtpipe.batches({data!r}, {str(FEED)!r}, shuffle=True): pass",
        )
        for name, code in zip(peaks, jobs, strict=True):
            peaks[name].append(in_new_process(code)[1])
        shutil.rmtree(work / "memory")
    for name, (few, many) in peaks.items():
        print(
            f"Peak memory, {name}: {few:.0f} MB at {count} frames, {many:.0f} MB at ten times ({many / few - 1:+.0%})"
        )


def measure_start(data: Path, backend: str) -> None:
    for package in ("gtpipe", "perception", "pipelines", "sentis"):
        compileall.compile_dir(frames.ROOT / package, quiet=1)  # as pip does when it installs
    with tempfile.TemporaryDirectory() as cache:
        code = f"feed = gtpipe.batches({str(data)!r}, {str(FEED)!r}, backend={backend!r})\nnext(feed)"
        cold, *later = (in_new_process(code, GTPIPE_CACHE_DIR=cache, CUPY_CACHE_DIR=cache)[0] for _ in range(4))
    warm = statistics.median(later)
    print(f"First batch from starting Python, {backend}: {cold:.1f} s with a cold kernel cache, {warm:.1f} s warm")


def main() -> None:
    parser = frames.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    work, count, backends = options.work, options.frames, ["cpu", "gpu"][: 1 + options.gpu]
    solo, out = frames.solo_folder(work, count), work / "out"
    data, files = solo.with_suffix(".data"), peer.frame_files(solo)
    for folder in (out, work / "peer", work / "memory"):
        shutil.rmtree(folder, ignore_errors=True)
    print(f"{count} frames, warm page cache, {frames.machine(options.gpu)}")
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:

        def peer_rate(job: Callable[[Path], None]) -> float:
            """With its processes already started, on enough frames to keep each busy for seconds."""
            some = files[: 96 * max(CORES, 4)]
            pool.map(job, files[: 2 * CORES], 1)
            return rate(len(some), lambda: pool.map(job, some, 2), 0)

        if "convert" in options.only:
            converting = write_rate(work, count, gtpipe.convert, solo, data)
            slowness = peer_rate(peer.decode_only) / converting
            print(f"convert: {converting:.0f} frames/s, {slowness:.2f}x the time of only decoding")
            print(f"Packed size: {frames.size_of(data) / frames.size_of(solo):.3f} of the source")
        frames.dataset(solo)
        if "batches" in options.only:
            theirs = peer_rate(peer.feed_and_discard)
            saved = 1 / theirs - 1 / cpu_loader.on_cpu(data, files, theirs)
            if "convert" in options.only:
                print(f"convert has paid for itself after {1 / converting / saved:.1f} epochs on the CPU")
            if options.gpu:
                gpu_loader.compare(data, files, work)
        if "stages" in options.only:
            cpu_loader.stages(data)
        if "process" in options.only:
            theirs = peer_rate(functools.partial(peer.resize_and_write, out=work / "peer"))
            for backend in backends:
                ours = write_rate(work, count, gtpipe.process, data, out, RESIZE, backend=backend)
                check_process(out, work / "peer")
                report(f"process, {backend.upper()}", ours, theirs)
            if options.gpu:
                report(f"  the same, {COPIES} copies merged", merged_rate(data, out, "gpu"), theirs)
            shutil.rmtree(out)
    if "memory" in options.only and options.gpu:
        gpu_loader.long_run(data)
    elif "memory" in options.only:
        measure_memory(work, 200)
    if "start" in options.only:
        for backend in backends:
            measure_start(data, backend)
    if "kernels" in options.only and options.gpu:
        gpu_loader.kernel_times(data)  # last, since the profiler slows all that follows


if __name__ == "__main__":
    main()
