"""Frames like those of Unity's groceries dataset, and the timing that the pipeline benchmarks share."""

import argparse
import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import gtpipe

ROOT = Path(__file__).resolve().parents[1]
FEED = ROOT / "examples" / "feed.toml"
FEW = 32
_NUMBERS = re.compile(r'("sequence": |"scenario_iteration"[^}]*"value": )\d+')
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--frames", type=int, default=2048, help="frames in the dataset")
    options.add_argument("--gpu", action="store_true", help="also measure the GPU backend")
    options.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "gtpipe-benchmark")
    return options


def solo_folder(work: Path, frames: int) -> Path:
    """A SOLO run of that many frames, each a scene of its own. It is kept for the next benchmark."""
    folder = work / f"solo-{frames}"
    if not (folder / "metadata.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        generate = [sys.executable, ROOT / "sample_data" / "generate.py", folder, "--like-groceries"]
        subprocess.run([*generate, "--sequences", str(frames), "--workers", str(CORES)], check=True)
    return folder


def repeated(rendered: Path, folder: Path, captures: int) -> Path:
    """A run of one capture an iteration, Unity's usual shape. Its images are hard links to the rendered ones."""
    if not folder.exists():
        repeat_sequences(rendered, folder, range(captures))
        write_top_files(rendered, folder, captures)
    return folder


def repeat_sequences(rendered: Path, folder: Path, sequences: range) -> None:
    """Write these sequences of a `repeated` run. Each states an iteration of its own, so it is a scene of its own."""
    originals = [list(sequence.iterdir()) for sequence in sorted(rendered.glob("sequence.*"))]
    # The text around the two numbers.
    texts = {
        file: _NUMBERS.sub(r"\g<1>\0", file.read_text(), count=2).split("\0")
        for files in originals
        for file in files
        if file.suffix == ".json"
    }
    for sequence in sequences:
        (copy := folder / f"sequence.{sequence}").mkdir(parents=True)
        for file in originals[sequence % len(originals)]:
            if file in texts:
                (copy / file.name).write_text(str(sequence).join(texts[file]))
            else:
                (copy / file.name).hardlink_to(file)


def write_top_files(rendered: Path, folder: Path, captures: int) -> None:
    for file in rendered.glob("*_definitions.json"):
        shutil.copyfile(file, folder / file.name)
    metadata = json.loads((rendered / "metadata.json").read_text())
    (folder / "metadata.json").write_text(json.dumps(metadata | {"totalFrames": captures, "totalSequences": captures}))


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


def in_new_process(code: str, **environment: str) -> tuple[float, float]:
    """Its seconds from start to end, and its peak resident memory in MB with that of its workers. It needs Linux."""
    peak = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    started = time.perf_counter()
    command = [sys.executable, "-c", f"import gtpipe, os\n{code}\n{peak}\nos._exit(0)"]
    process = psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment | {"PYTHONUNBUFFERED": "1"})
    with_workers = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # a process may end at any moment
            with_workers = max(with_workers, sum(each.memory_info().rss for each in [process, *process.children()]))
        time.sleep(0.02)
    seconds, output = time.perf_counter() - started, process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, max(int(output) * 1024, with_workers) / 1e6


def machine(gpu: bool) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    if not gpu:
        return f"{CORES} cores of {name}"
    import torch

    return f"{CORES} cores of {name}, {torch.cuda.get_device_name()}"


def report(job: str, ours: float, peer: float) -> None:
    print(f"{job:<58}{ours:>8,.0f} frames/s, peer {peer:>6,.0f}: {ours / peer:5.2f}x", flush=True)
