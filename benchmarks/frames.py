"""Frames like those of Unity's groceries dataset, and the timing that the pipeline benchmarks share."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gtpipe

ROOT = Path(__file__).resolve().parents[1]
FEED = ROOT / "examples" / "feed.toml"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--frames", type=int, default=160 * CORES, help="frames in the dataset")
    options.add_argument("--distinct", type=int, default=32 * CORES, help="frames to render; the rest repeat them")
    options.add_argument("--gpu", action="store_true", help="also measure the GPU backend")
    options.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "gtpipe-benchmark")
    return options


def solo_folder(work: Path, frames: int, distinct: int) -> Path:
    """A SOLO run of that many frames, whose images are hard links to the rendered ones."""
    rendered, folder = work / f"rendered-{distinct}", work / f"solo-{frames}-of-{distinct}"
    if not (rendered / "metadata.json").exists():
        generate = [sys.executable, ROOT / "sample_data" / "generate.py", rendered, "--like-groceries"]
        subprocess.run([*generate, "--sequences", str(distinct), "--workers", str(CORES)], check=True)
    if not (folder / "metadata.json").exists():
        for sequence in range(frames):
            (copy := folder / f"sequence.{sequence}").mkdir(parents=True)
            for file in (rendered / f"sequence.{sequence % distinct}").iterdir():
                if file.suffix == ".json":
                    old, new = (f'"sequence": {number},' for number in (sequence % distinct, sequence))
                    (copy / file.name).write_text(file.read_text().replace(old, new, 1))
                else:
                    (copy / file.name).hardlink_to(file)
        for file in rendered.glob("*_definitions.json"):
            (folder / file.name).hardlink_to(file)
        metadata = json.loads((rendered / "metadata.json").read_text())
        (folder / "metadata.json").write_text(json.dumps(metadata | {"totalFrames": frames, "totalSequences": frames}))
    return folder


def dataset(solo: Path) -> Path:
    """The folder, converted."""
    data = solo.with_suffix(".data")
    return data if data.exists() else gtpipe.convert(solo, data).destination


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def rate(frames: int, job: Callable[[], object], least_seconds: float = 4) -> float:
    """Frames a second of a job that handles `frames`, repeated until it has run for long enough."""
    started, passes = time.perf_counter(), 0
    while not passes or time.perf_counter() - started < least_seconds:
        job()
        passes += 1
    return passes * frames / (time.perf_counter() - started)


def epoch(data: Path, pipeline: Any, backend: str) -> Callable[[], None]:
    def run() -> None:
        for _ in gtpipe.batches(data, pipeline, 32, backend=backend, shuffle=True):
            pass

    run()  # compiles, and sets up the buffers
    return run


def machine(gpu: bool) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    if not gpu:
        return f"{CORES} cores of {name}"
    import torch

    return f"{CORES} cores of {name}, {torch.cuda.get_device_name()}"


def report(job: str, ours: float, peer: float, target: str = "") -> None:
    print(f"{job:<58}{ours:>8,.0f} frames/s, peer {peer:>6,.0f}: {ours / peer:5.2f}x  {target}", flush=True)
