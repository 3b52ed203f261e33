"""Clips and stereo pairs against as many single captures, with the same steps and as many captures in a batch."""

import functools
import math
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import frames
import numpy as np

import gtpipe.torch

CAPTURES_A_BATCH, STEPS, ROUNDS = 32, 16, 5
VIEWS = ["left", "right"]
JOBS: list[tuple[str, dict[str, Any]]] = [
    ("stereo", {"views": VIEWS}),
    ("video", {"clip": 8, "stride": 2}),
    ("video", {"clip": 4, "views": VIEWS}),
]


def rig(work: Path, captures: int) -> Path:
    """A dataset of stereo videos. It is kept for the next time."""
    solo = work / f"stereo-{captures}"
    if not (solo / "metadata.json").exists():
        shutil.rmtree(solo, ignore_errors=True)
        sequences = max(captures // (2 * STEPS), 1)
        options = f"--like-groceries --baseline 0.1 --steps {STEPS} --sequences {sequences}".split()
        subprocess.run([sys.executable, frames.ROOT / "sample_data" / "generate.py", solo, *options], check=True)
    return frames.dataset(solo)


def check(data: Path, pipeline: Path, sample: dict[str, Any], backend: str) -> None:
    """Raise unless a sample's first capture is what the loader of single captures makes of it."""
    load = functools.partial(gtpipe.batches, data, pipeline, 1, epoch=0, backend=backend)
    single, several = next(load()), next(load(**sample))
    place = np.ravel(several["sensor"]).tolist().index(single["sensor"][0])
    ours, theirs = several["image"].numpy().reshape(-1, *single["image"].shape)[place], single["image"].numpy()
    if not np.array_equal(ours, theirs):
        raise ValueError("A sample's capture differs from the single capture")


def seconds_a_capture(data: Path, pipeline: Path, sample: dict[str, Any], backend: str) -> tuple[float, float]:
    """By the clock, and of CPU time."""
    each = math.prod([sample.get("clip", 1), len(sample.get("views", [None]))])
    wall, cpu, captures = time.perf_counter(), time.process_time(), 0
    while time.perf_counter() - wall < 1:
        size = CAPTURES_A_BATCH // each
        for batch in gtpipe.torch.batches(data, pipeline, size, shuffle=True, backend=backend, **sample):
            batch["image"]
            if "boxes2d" in batch:
                batch.targets()
            captures += batch.size * each
    return (time.perf_counter() - wall) / captures, (time.process_time() - cpu) / captures


def main() -> None:
    args = frames.parser(__doc__).parse_args()
    data = rig(args.work, args.frames)
    print(frames.machine(args.gpu))
    for backend in ("cpu", "gpu") if args.gpu else ("cpu",):
        for name, sample in JOBS:
            pipeline = frames.ROOT / "examples" / f"{name}.toml"
            check(data, pipeline, sample, backend)
            rounds = [
                [seconds_a_capture(data, pipeline, each, backend) for each in ({}, sample)] for _ in range(ROUNDS)
            ]
            single, several = np.array(rounds).transpose(1, 2, 0)
            wall, cpu = (statistics.median(ratios) for ratios in several / single)
            rate, title = 1 / statistics.median(several[0]), f"{name}.toml, {sample}, {backend.upper()}"
            print(f"{title:<62}{rate:>7,.0f} captures/s: {wall:.2f}x the time, {cpu:.2f}x the CPU time", flush=True)


if __name__ == "__main__":
    main()
