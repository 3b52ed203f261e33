"""Whole commands on the repeated frames of a run: against scripts, on one core against all, and on a few frames.

A command is timed from its start to its end. A script is not charged for its imports or for starting its processes, so
it can run for less time. Outputs are checked. Pinning a command to one core needs Linux.
"""

import argparse
import compileall
import contextlib
import functools
import json
import multiprocessing
import multiprocessing.pool
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import export_peer
import frames
import imagecodecs
import numpy as np
import opencv_peer
import OpenEXR
import psutil
from frames import CORES, ROOT

import gtpipe

Pool = multiprocessing.pool.Pool
Script = Callable[[list[Path], Path, Pool], object]
"""Takes frame files, the folder to write, and its processes."""

CLEAN = str(ROOT / "examples" / "clean.toml")
RESIZE = f'[[step]]\nuse = "resize"\nwidth = {opencv_peer.WIDTH}\nheight = {opencv_peer.HEIGHT}\n'
COMMANDS = {
    "yolo": "convert {out} --to yolo",
    "yolo-rgb": "convert {out} --to yolo",
    "coco": "convert {out} --to coco --masks rle",
    "coco-rgb": "convert {out} --to coco --masks rle",
    "convert": "convert {out}",
    "process": "process {out} --pipeline {resize} --backend cpu",
    "process-gpu": "process {out} --pipeline {resize} --backend gpu",
    "main": "process {out} --pipeline {clean} --to yolo --on-error skip --backend cpu",
    "validate": "validate --json",
    "report": "report {out}/report.html --pipeline {clean}",
}
SCALED, SMALL = ("main", "validate", "report"), ("yolo", "coco", "convert")
RUNS = "run1", "run2", "run3"
"""The last has RGB images."""
CHECKED = 8
PILOT = 6, 30
# All cores together are less than that many times as fast as one, and a command has its start too.
EFFICIENCY = 0.85


def arguments(job: str, sources: Sequence[Path], out: Path, scratch: Path) -> list[str]:
    name, *words = COMMANDS[job].split()
    return [
        name,
        *map(str, sources),
        *(word.format(out=out, clean=CLEAN, resize=scratch / "resize.toml") for word in words),
    ]


def timed(words: list[str], out: Path, core: int | None = None, package: Path = ROOT) -> float:
    """Run a command, and return its seconds. What it prints goes to a file beside `out`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package), os.environ.get("PYTHONPATH", "")])}
    pinning = [] if core is None else ["taskset", "--cpu-list", str(core)]
    out.parent.mkdir(parents=True, exist_ok=True)
    started = time.perf_counter()
    command = [*pinning, sys.executable, "-m", "gtpipe", *words]
    done = subprocess.run(command, capture_output=True, env=environment, cwd=out.parent)
    seconds = time.perf_counter() - started
    if done.returncode and not (words[0] == "validate" and done.stdout):  # its findings are no failure here
        raise RuntimeError(done.stderr.decode())
    out.with_suffix(".printed").write_bytes(done.stdout)
    return seconds


def remove(folder: Path, pool: Pool) -> None:
    """Delete a folder of many files, on all cores."""
    pool.map(os.remove, [str(Path(parent, name)) for parent, _, names in os.walk(folder) for name in names], 256)
    shutil.rmtree(folder, ignore_errors=True)


class Run:
    """A `frames.repeated` run whose length can change. Sequences that it is too short for wait in another folder."""

    def __init__(self, rendered: Path, folder: Path, pool: Pool) -> None:
        self._rendered, self._folder, self._spare, self._pool = rendered, folder, folder.with_suffix(".spare"), pool
        self._length = self._made = 0
        self._spare.mkdir(parents=True)

    def of(self, length: int) -> Path:
        for sequence in range(min(length, self._length), min(max(length, self._length), self._made)):
            old, new = (self._folder, self._spare) if sequence >= length else (self._spare, self._folder)
            (old / f"sequence.{sequence}").rename(new / f"sequence.{sequence}")
        parts = [range(self._made + first, length, CORES) for first in range(CORES)]
        self._pool.map(functools.partial(frames.repeat_sequences, self._rendered, self._folder), parts)
        self._length, self._made = length, max(length, self._made)
        frames.write_top_files(self._rendered, self._folder, length)
        return self._folder


def without_alpha(rendered: Path, folder: Path) -> Path:
    """A copy of a run whose camera images are RGB."""
    for file in opencv_peer.frame_files(shutil.copytree(rendered, folder)):
        image = file.parent / opencv_peer.read_frame(file)[1]["filename"]
        image.write_bytes(imagecodecs.png_encode(imagecodecs.png_decode(image.read_bytes())[..., :3].copy()))
    return folder


class Cost(NamedTuple):
    """Of one frame."""

    seconds: float
    bytes: float


def pilot(job: str, scratch: Path) -> Cost:
    """Compile a job's kernels, and estimate what a further frame costs it."""
    from gtpipe.cli import main

    folder, costs = scratch / "pilots" / job, []
    for turn, count in enumerate([PILOT[0], *PILOT]):
        rendered = scratch / ("rgb" if job.endswith("-rgb") else "rgba")
        source, out = frames.repeated(rendered, folder / f"run{count}", count), folder / f"out{turn}"
        with warnings.catch_warnings(action="ignore"):
            source = frames.dataset(source) if job.startswith("process") else source
        # A report's gallery would hide what a further frame costs, which is mostly its validation.
        words = arguments("validate" if job == "report" and turn else job, [source], out, scratch)
        sys.argv, started = ["gtpipe", *words, "--workers", "1"], time.process_time()
        with (
            (folder / "printed").open("w") as printed,
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
            contextlib.suppress(SystemExit),
        ):
            main()
        costs.append([time.process_time() - started, frames.size_of(out)])
    return Cost(*np.subtract(costs[2], costs[1]) / (PILOT[1] - PILOT[0]))


def yolo_files(out: Path) -> dict[tuple[str, int], tuple[Path, Path]]:
    """The image and the label file of each run and sequence."""
    files = {}
    for each in map(json.loads, (out / "sources.jsonl").read_bytes().splitlines()):
        labels = out / each["file"].replace("images", "labels", 1)
        files[each["run"], each["sequence"]] = out / each["file"], labels.with_suffix(".txt")
    return files


def check_yolo(ours: Path, theirs: Path, count: int) -> None:
    files = list(yolo_files(ours).values())
    assert len(files) == count
    for sequence, (image, labels) in enumerate(files[:CHECKED]):
        expected = cv2.imread(theirs / "images" / f"{sequence}.png")
        np.testing.assert_array_equal(cv2.imread(image, cv2.IMREAD_UNCHANGED), expected)
        np.testing.assert_allclose(np.loadtxt(labels), np.loadtxt(theirs / "labels" / f"{sequence}.txt"), atol=2e-6)


def check_coco(ours: Path, theirs: Path, count: int) -> None:
    fields = "id", "image_id", "instance_id", "category_id", "bbox", "area", "segmentation"
    expected = json.loads((theirs / "instances.json").read_bytes())["annotations"]
    # An annotation is a line, so the document, which may have a gigabyte, need not be parsed whole.
    with (ours / "annotations" / "instances_train.json").open("rb") as lines:
        found = (json.loads(line.rstrip(b",]}\n") + b"}") for line in lines if b'"bbox"' in line)
        for one, other in zip(expected[: 100 * CHECKED], found, strict=False):
            assert [one[name] for name in fields] == [other[name] for name in fields]
    assert len(list((ours / "images" / "train").iterdir())) == count


def check_dataset(ours: Path, theirs: Path, count: int) -> None:
    """Compare a dataset's first rows with a run's files."""
    dataset = gtpipe.open(ours)
    assert len(dataset) == count
    for capture, file in zip(dataset[:CHECKED], opencv_peer.frame_files(theirs), strict=False):
        _, camera, annotations = opencv_peer.read_frame(file)
        masks, depth = annotations["InstanceSegmentationAnnotation"], annotations["DepthAnnotation"]
        ids, _ = opencv_peer.ids_and_boxes(cv2.imread(file.parent / masks["filename"], -1), masks["instances"])
        np.testing.assert_array_equal(capture["rgb"], cv2.imread(file.parent / camera["filename"])[..., ::-1])
        np.testing.assert_array_equal(capture["instance"], ids)
        planes = OpenEXR.File(str(file.parent / depth["filename"]), separate_channels=True).channels()
        np.testing.assert_array_equal(capture["range" if "range" in dataset.schema else "depth"], planes["R"].pixels)
        listed = annotations["BoundingBox2DAnnotation"]["values"]
        expected = sorted([box["instanceId"], *box["origin"], *box["dimension"]] for box in listed)
        keys = "instance_id", "x", "y", "width", "height"
        assert sorted([box[key] for key in keys] for box in capture["boxes2d"]) == expected


def check_scaled(job: str, on_all: Path, on_one: Path, count: int) -> None:
    if job == "main":
        many, few = yolo_files(on_all), yolo_files(on_one)
        assert len(many) == count
        for key in list(few)[:CHECKED]:
            assert [file.read_bytes() for file in few[key]] == [file.read_bytes() for file in many[key]]
    elif job == "validate":
        assert json.loads(on_all.with_suffix(".printed").read_bytes())["captures"] == count
    else:
        assert f'"captures":{count},' in (on_all / "report.html").read_text("utf-8")


def decode_only(files: list[Path], out: Path, pool: Pool) -> None:
    pool.map(opencv_peer.decode_only, files, 2)


def resize_and_write(files: list[Path], out: Path, pool: Pool) -> None:
    pool.map(functools.partial(opencv_peer.resize_and_write, out=out), files, 2)


SCRIPTS: dict[str, list[tuple[str, Script]]] = {
    "yolo": [
        ("YOLO from RGBA; the script copies images", export_peer.to_yolo),
        ("YOLO from RGBA; the script writes RGB too", functools.partial(export_peer.to_yolo, drops_alpha=True)),
    ],
    "yolo-rgb": [("YOLO from RGB; the script copies images", export_peer.to_yolo)],
    "coco": [("COCO with RLE masks, from RGBA", export_peer.to_coco)],
    "coco-rgb": [("COCO with RLE masks, from RGB", export_peer.to_coco)],
    "convert": [("convert; the script only decodes", decode_only)],
    "process": [("process, resizing every column", resize_and_write)],
    "process-gpu": [("process on the GPU, resizing every column", resize_and_write)],
}
CHECKS = {"yolo": check_yolo, "coco": check_coco}


class Benchmark:
    """The rows. Each job gets the frames that should take it `seconds`, or as many as the disk holds."""

    def __init__(self, rendered: Path, scratch: Path, pool: Pool, seconds: float, jobs: Sequence[str]) -> None:
        self._scratch, self._pool, self._seconds = scratch, pool, seconds
        self._rgba = shutil.copytree(rendered, scratch / "rgba", copy_function=shutil.copyfile)
        rgb = without_alpha(self._rgba, scratch / "rgb")
        self._runs = {name: Run(rgb if name == "run3" else self._rgba, scratch / name, pool) for name in RUNS}
        (scratch / "resize.toml").write_text(RESIZE)
        costs = pool.map(functools.partial(pilot, scratch=scratch), jobs, 1)
        self._costs = dict(zip(jobs, costs, strict=True))

    def against_scripts(self, job: str) -> None:
        count, out = self._count(job, CORES * EFFICIENCY), self._scratch / job
        if job.startswith("process"):
            sources, count = self._copies_of_a_dataset(count)
            run = self._runs["run1"].of(count // len(sources))
        else:
            sources = [run := self._runs["run3" if job.endswith("-rgb") else "run1"].of(count)]
        seconds = timed(arguments(job, sources, out, self._scratch), out)
        files, theirs = opencv_peer.frame_files(run), self._scratch / "script"
        for _, script in SCRIPTS[job]:
            script(files[:CHECKED], theirs, self._pool)
            CHECKS.get(job.removesuffix("-rgb"), check_dataset)(out, run if job == "convert" else theirs, count)
            shutil.rmtree(theirs, ignore_errors=True)
        if job != "convert":  # `process` reads its dataset
            remove(out, self._pool)
        for title, script in SCRIPTS[job]:
            frames.report(f"{title}, {count:,} in {seconds:.0f} s", count / seconds, self._rate(script, files))

    def scaling(self, jobs: Sequence[str]) -> None:
        def on_one_core(job: str, core: int) -> float:
            count, folder = self._count(job, 1), self._scratch / "one" / job
            names = RUNS[: 2 if job == "main" else 1]
            sources = [frames.repeated(self._rgba, folder / name, count // len(names)) for name in names]
            return count / timed(arguments(job, sources, folder / "out", self._scratch), folder / "out", core)

        # Side by side, but not on neighbours, which may share a physical core.
        cores, rates = psutil.Process().cpu_affinity()[::2], []
        with ThreadPoolExecutor() as threads:
            for first in range(0, len(jobs), len(cores)):
                rates += threads.map(on_one_core, jobs[first:], cores)
        for job, one in zip(jobs, rates, strict=True):
            count, out = self._count(job, CORES * EFFICIENCY), self._scratch / job
            names = RUNS[: 2 if job == "main" else 1]
            sources = [self._runs[name].of(count // len(names)) for name in names]
            seconds = timed(arguments(job, sources, out, self._scratch), out)
            check_scaled(job, out, self._scratch / "one" / job / "out", count)
            remove(out, self._pool)
            frames.report(f"{job}; the peer is one core, {count:,} in {seconds:.0f} s", count / seconds, one)

    def small(self, packages: Sequence[Path]) -> None:
        for count in (10, 100):
            source, out = self._runs["run1"].of(count), self._scratch / "small"
            for job in SMALL:
                times: dict[Path, list[float]] = {package: [] for package in packages}
                for package in packages * len(packages):  # the best of two, if there is something to compare
                    times[package].append(timed(arguments(job, [source], out, self._scratch), out, package=package))
                    shutil.rmtree(out)
                print(f"{job} of {count} frames:", ", baseline ".join(f"{min(each):.2f} s" for each in times.values()))

    def _count(self, job: str, cores: float) -> int:
        """An even number of frames."""
        json_bytes = next(self._rgba.glob("*/*.json")).stat().st_size
        fitting = 0.8 * shutil.disk_usage(self._scratch).free / (self._costs[job].bytes + json_bytes)
        return max(int(min(self._seconds * cores / self._costs[job].seconds, fitting)) // 2 * 2, 2 * CHECKED)

    def _copies_of_a_dataset(self, count: int) -> tuple[list[Path], int]:
        """Hard links to a converted run that have about `count` rows together, and that number."""
        if not (data := self._scratch / "convert").exists():
            timed(arguments("convert", [self._runs["run1"].of(min(count, 64 * CORES))], data, self._scratch), data)
        rows = len(gtpipe.open(data))
        folders = [self._scratch / "copies" / str(copy) for copy in range(max(count // rows, 1))]
        return [shutil.copytree(data, folder, copy_function=os.link) for folder in folders], rows * len(folders)

    def _rate(self, script: Script, files: list[Path]) -> float:
        """A script's best frames a second: on a few frames, and then on those that take it a third of the time."""
        rates, count, out = [], 16 * CORES, self._scratch / "script"
        for _ in range(2):
            some, started = files[:count], time.perf_counter()
            script(some, out, self._pool)
            rates.append(len(some) / (time.perf_counter() - started))
            count = max(int(rates[0] * self._seconds / 3), count)
            remove(out, self._pool)
        return max(rates)


def main() -> None:
    options, jobs = argparse.ArgumentParser(description=__doc__), [*COMMANDS, "small"]
    options.add_argument("--run", type=Path, help="the SOLO run to repeat, such as Unity's groceries")
    options.add_argument("--seconds", type=float, default=20, help="about how long each command should take")
    options.add_argument("--only", nargs="+", choices=jobs, default=[job for job in jobs if job != "process-gpu"])
    options.add_argument("--baseline", type=Path, help="another checkout, for the jobs of 10 and 100 frames")
    options.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "gtpipe-benchmark")
    asked = options.parse_args()
    print(frames.machine(gpu="process-gpu" in asked.only), flush=True)
    for package in ("gtpipe", "cli", "perception", "pipelines", "sentis"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as pip does when it installs
    jobs = [job for job in COMMANDS if job in asked.only or ("small" in asked.only and job in SMALL)]
    rendered = asked.run or frames.solo_folder(asked.work, frames.FEW)
    asked.work.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=asked.work) as folder,
        multiprocessing.get_context("spawn").Pool(CORES) as pool,
    ):
        benchmark = Benchmark(rendered, Path(folder).absolute(), pool, asked.seconds, jobs)
        if "small" in asked.only:
            benchmark.small([ROOT, *([asked.baseline.absolute()] if asked.baseline else [])])
        if scaled := [job for job in SCALED if job in asked.only]:
            benchmark.scaling(scaled)
        for job in SCRIPTS:
            if job in asked.only:
                benchmark.against_scripts(job)
        for name in ("run1", "run3", "convert"):
            remove(Path(folder, name), pool)


if __name__ == "__main__":
    main()
