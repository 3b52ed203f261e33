"""A dataset's size, the peak memory of the main jobs, and start-up. It reads /proc, so it needs Linux."""

import compileall
import shutil
import statistics
import tempfile
from pathlib import Path

import frames
import opencv_peer as peer
from frames import FEED, in_new_process

RESIZE = [{"use": "resize", "width": peer.WIDTH, "height": peer.HEIGHT}]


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
    parser.set_defaults(frames=200)
    options = parser.parse_args()
    print(frames.machine(options.gpu))
    solo = frames.solo_folder(options.work, frames.FEW)
    data = frames.dataset(solo)
    print(f"Packed size: {frames.size_of(data) / frames.size_of(solo):.3f} of the source")
    for backend in ["cpu", "gpu"][: 1 + options.gpu]:
        measure_start(data, backend)
    shutil.rmtree(options.work / "memory", ignore_errors=True)
    measure_memory(options.work, options.frames)


if __name__ == "__main__":
    main()
