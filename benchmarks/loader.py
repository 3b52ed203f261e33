"""The loader against its peers, and what it costs a trainer. Outputs are checked equal first. It needs Linux.

gtpipe runs the loop of docs/guides/pytorch.md: shuffled batches of 32, with `batches` called anew for each epoch.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import frames
import loader_jobs as jobs
import opencv_loader
import opencv_peer as peer
import torch
import torch_peers
from frames import CORES, rate, report
from loader_jobs import BY_CORNERS, EXAMPLES, ROTATED, VARIANTS
from opencv_loader import JpegFrames, Pipeline, ResizedFrames, RunFrames
from torch_peers import BATCH_SIZE

import gtpipe.torch

RESIZED_SIDE = 640
_ONE_CORE_FRAMES = 256

warnings.simplefilter("ignore", gtpipe.GtpipeWarning)  # Unity's groceries sample lacks some files


@dataclass(frozen=True)
class Setup:
    """The run, the copies that are made of it once, and how to measure."""

    solo: Path
    backends: tuple[str, ...]
    seconds: float

    @property
    def device(self) -> str:
        return "cuda" if "gpu" in self.backends else "cpu"

    @functools.cached_property
    def data(self) -> Path:
        return frames.dataset(self.solo)

    @functools.cached_property
    def files(self) -> list[Path]:
        return peer.frame_files(self.solo)

    def resized_data(self) -> Path:
        folder = self.solo.with_suffix(".resized")
        if not folder.exists():
            resize = {"keep": ["rgb", "boxes2d"], "step": [{"use": "resize", "longest_side": RESIZED_SIDE}]}
            gtpipe.process(self.data, folder, resize, backend="cpu")
        return folder

    def copies(self, suffix: str, save: Callable[[Path, Path], None]) -> list[Path]:
        """A file for each frame, which `save` makes if it is not there."""
        (folder := self.solo.with_suffix(suffix)).mkdir(exist_ok=True)
        targets = [folder / f"{number}{suffix}" for number in range(len(self.files))]
        if not all(map(Path.exists, targets)):
            with ThreadPoolExecutor(CORES) as pool:
                list(pool.map(save, self.files, targets))
        return targets

    def jpegs(self) -> JpegFrames:
        return JpegFrames(self.copies(".jpg", opencv_loader.save_jpeg), BY_CORNERS)


def epoch(data: Any, pipeline: Pipeline, **options: Any) -> Iterator[gtpipe.torch.Batch]:
    """The batches of a new loader. Those of a detector have their targets made."""
    for batch in gtpipe.torch.batches(data, pipeline, BATCH_SIZE, shuffle=True, **options):
        if pipeline["keep"] == ["image", "boxes2d"]:
            batch.targets()
        yield batch


def loader_rate(setup: Setup, data: Any, pipeline: Pipeline, **options: Any) -> float:
    """Frames a second, after an epoch that is not timed."""
    length = sum(batch.size for batch in epoch(data, pipeline, **options))

    def run() -> None:
        for batch in epoch(data, pipeline, **options):
            batch["image"]
        torch_peers.wait_for(setup.device)

    return rate(length, run, setup.seconds)


def compare(setup: Setup, title: str, data: Path, theirs: RunFrames, their_rate: float) -> None:
    for backend in setup.backends:
        jobs.check(data, theirs.pipeline, backend, theirs)
        report(f"{title}, {backend.upper()}", loader_rate(setup, data, theirs.pipeline, backend=backend), their_rate)


def gpu_memory(setup: Setup) -> None:
    """It runs first, while gtpipe holds no memory. Later pipelines count what earlier ones have left."""
    free, _ = torch.cuda.mem_get_info()
    for name, pipeline in EXAMPLES.items():
        least = min(torch.cuda.mem_get_info()[0] for _ in range(2) for _ in epoch(setup.data, pipeline, backend="gpu"))
        print(f"GPU memory, {name}.toml: {(free - least) / 1e9:.2f} GB", flush=True)


def example(name: str, setup: Setup) -> None:
    theirs = RunFrames(setup.files, EXAMPLES[name])
    their_rate = torch_peers.dataloader_rate(theirs, setup.device, 2)
    compare(setup, f"{name}.toml against a DataLoader", setup.data, theirs, their_rate)


def trainer(setup: Setup) -> None:
    model, device, backend = torch_peers.Trainer(setup.device), setup.device, setup.backends[-1]
    steps = 2 * len(setup.files) // BATCH_SIZE

    def share(title: str, name: str, use: Callable[[torch.Tensor], torch.Tensor], **options: Any) -> None:
        def epochs(count: int) -> Iterator[torch.Tensor]:
            return (use(batch["image"]) for _ in range(count) for batch in epoch(setup.data, EXAMPLES[name], **options))

        model.rate(epochs(1))
        before, fed, after = map(model.rate, ([held(name)] * (steps // 2), epochs(3), [held(name)] * (steps // 2)))
        alone = statistics.harmonic_mean([before, after])
        print(f"Trainer, {name}.toml, {title:<40}{fed:>8,.0f} frames/s of {alone:,.0f}: {fed / alone:.0%}", flush=True)

    @functools.cache
    def held(name: str) -> torch.Tensor:
        return next(epoch(setup.data, EXAMPLES[name]))["image"].to(device, copy=True)

    for name in ("feed", "detection"):
        share("GPU backend", name, lambda images: images, backend=backend)
    share("CPU backend, its batches unused", "feed", lambda images: held("feed"))
    share("CPU backend, .cuda(non_blocking=True)", "feed", lambda images: images.to(device, non_blocking=True))
    for name in ("feed", "detection"):
        share("CPU backend, to='cuda'", name, lambda images: images, to=device)


def one_core_rate(job: Callable[[], float]) -> float:
    """The rate of a job whose threads all share one core."""
    cores = os.sched_getaffinity(0)

    def confine(allowed: set[int]) -> None:
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), allowed)

    confine({max(cores)})
    try:
        return job()
    finally:
        confine(cores)


def gtpipe_on_one_core(setup: Setup, pipeline: Pipeline) -> float:
    few = gtpipe.open(setup.data)[:_ONE_CORE_FRAMES]
    return one_core_rate(lambda: loader_rate(setup, few, pipeline, workers=1))


def one_core(setup: Setup) -> None:
    """The peer is not charged for stacking its results."""

    def their_rate(theirs: RunFrames) -> float:
        rows = itertools.count()
        return rate(1, lambda: opencv_loader.normalized(theirs[next(rows)]["image"]), setup.seconds)

    jpegs = setup.jpegs()
    for title, pipeline, theirs in (
        ("feed.toml against PNGs", EXAMPLES["feed"], RunFrames(setup.files, EXAMPLES["feed"])),
        ("rotated against PNGs", ROTATED, RunFrames(setup.files, ROTATED)),
        ("rotated against JPEGs, boxes by corners", BY_CORNERS, jpegs),
        ("the same, gtpipe's boxes tight on the mask", ROTATED, jpegs),
    ):
        jobs.check(setup.data, theirs.pipeline, "cpu", theirs)
        ours = gtpipe_on_one_core(setup, pipeline)
        report(f"One core, {title}", ours, one_core_rate(functools.partial(their_rate, theirs)))


def variants(setup: Setup) -> None:
    """Other sizes, angles and orders of the rotated pipeline, against that pipeline itself."""
    for backend in setup.backends:
        usual = None
        for name, pipeline in ({"as it is": ROTATED} | VARIANTS).items():
            jobs.check(setup.data, pipeline, backend, RunFrames(setup.files, pipeline))
            ours = loader_rate(setup, setup.data, pipeline, backend=backend)
            usual = usual or ours
            print(f"{f'Rotated, {backend.upper()}, {name}':<58}{ours:>8,.0f} frames/s: {ours / usual:.0%}", flush=True)


def jpeg(setup: Setup) -> None:
    theirs = setup.jpegs()
    their_rate = torch_peers.dataloader_rate(theirs, setup.device, 6)
    compare(setup, "Rotated against a DataLoader on JPEGs", setup.data, theirs, their_rate)


def nvjpeg(setup: Setup) -> None:
    theirs, backend = setup.jpegs(), setup.backends[-1]
    checked = torch_peers.NvJpeg(JpegFrames(theirs.files, jobs.fixed(BY_CORNERS)), setup.device)
    images, boxes = (each.cpu().numpy() for each in checked.augment(checked.decode(checked[0])))
    batch = jobs.check_batch(setup.data, BY_CORNERS, backend)
    for row in range(batch.size):
        jobs.check_image(batch["image"][row].numpy(), images[row])
        jobs.check_boxes(batch["boxes2d"][row], boxes[row])
    their_rate = torch_peers.NvJpeg(theirs, setup.device).rate(2 * len(theirs) // BATCH_SIZE)
    ours = loader_rate(setup, setup.data, BY_CORNERS, backend=backend)
    report("Rotated against nvJPEG and torch, GPU", ours, their_rate)


def resized(setup: Setup) -> None:
    save = functools.partial(opencv_loader.save_resized, longest_side=RESIZED_SIDE)
    theirs = ResizedFrames(setup.copies(".npz", save), EXAMPLES["detection"])
    their_rate = torch_peers.dataloader_rate(theirs, setup.device, 8)
    compare(setup, "detection.toml, both resized beforehand", setup.resized_data(), theirs, their_rate)


ROWS: dict[str, tuple[Callable[[Setup], None], list[Pipeline]]] = {
    "memory": (gpu_memory, list(EXAMPLES.values())),
    **{name: (functools.partial(example, name), [pipeline]) for name, pipeline in EXAMPLES.items()},
    "trainer": (trainer, [EXAMPLES["feed"], EXAMPLES["detection"]]),
    "one-core": (one_core, [EXAMPLES["feed"], ROTATED, BY_CORNERS]),
    "jpeg": (jpeg, [BY_CORNERS]),
    "nvjpeg": (nvjpeg, [BY_CORNERS]),
    "resized": (resized, [EXAMPLES["detection"]]),
    "variants": (variants, [ROTATED, *VARIANTS.values()]),
}
"""What measures each row, and the pipelines that it runs."""
_GPU_ROWS = "memory", "trainer", "nvjpeg"


def compile_kernels(data: Path, pipeline: Pipeline, backend: str) -> None:
    jobs.check_batch(data, pipeline, backend)
    next(epoch(data, pipeline, backend=backend, workers=1))


def prepare(options: argparse.Namespace) -> Setup:
    """Make the frames, and fill the kernel cache on all cores."""
    if options.run:
        solo = frames.repeated(options.run, options.work / f"{options.run.name}-{options.frames}", options.frames)
    else:
        solo = frames.solo_folder(options.work, options.frames)
    setup = Setup(solo, ("cpu", "gpu")[: 1 + options.gpu], options.seconds)
    pipelines = {repr(each): each for name in options.rows for each in ROWS[name][1]}.values()
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        cases = itertools.product([setup.data], pipelines, setup.backends)
        wait([pool.submit(compile_kernels, *case) for case in cases])  # a failure shows in its own row
    return setup


def main() -> None:
    parser = frames.parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="by default, all that this machine can run")
    parser.add_argument("--run", type=Path, help="repeat this SOLO run's frames, instead of generating distinct ones")
    parser.add_argument("--seconds", type=float, default=1, help="the least time for each of gtpipe's rates")
    options = parser.parse_args()
    options.rows = options.rows or [name for name in ROWS if options.gpu or name not in _GPU_ROWS]
    setup, failed = prepare(options), []
    print(f"{options.frames} frames of {setup.solo.name}, warm page cache, {frames.machine(options.gpu)}", flush=True)
    # Rows run in another process, which is replaced after a failure, since a CUDA error outlasts its row.
    new_process = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    process = new_process()
    for name in options.rows:
        started = time.perf_counter()
        if error := process.submit(ROWS[name][0], setup).exception():
            traceback.print_exception(error)
            failed.append(name)
            process.shutdown()
            process = new_process()
        print(f"  ({name}: {time.perf_counter() - started:.0f} s)", flush=True)
    process.shutdown()
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
