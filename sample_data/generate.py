"""Ray-cast a seeded dataset in Unity Perception's SOLO 1.0 format.

With no options, this makes sample_data/solo again.
"""

import argparse
import itertools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from scenes import Options
from solo_writer import LABELERS, write_frame, write_top_files

SAMPLE = Options(
    sequences=2,
    steps=2,
    width=192,
    height=144,
    objects=11,
    cameras=2,
    seed=7,
    annotations=tuple(LABELERS),
    like_groceries=False,
)
GROCERIES = Options(
    sequences=100,
    steps=1,
    width=1024,
    height=768,
    objects=92,
    cameras=1,
    seed=7,
    annotations=("boxes2d", "boxes3d", "instance", "semantic", "depth", "info", "occlusion"),
    like_groceries=True,
)
FRAMES_PER_WORKER = 8  # with fewer, a process takes longer to start than to work


def generate(out: Path, options: Options, workers: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write = partial(write_frame, out, options)
    first, *rest = itertools.product(range(options.sequences), range(options.steps))
    write(*first)  # fills numba's cache, so that the workers need not compile
    if workers == 1 or not rest:
        for frame in rest:
            write(*frame)
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(write, *zip(*rest, strict=True)))
    write_top_files(out, options)  # last, as in Unity: they mark a finished run


def integer(low: int, high: int = 2**32 - 1) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return int(text)

    return number


def annotation_list(text: str) -> tuple[str, ...]:
    names = {name.strip() for name in text.split(",")} - {""}
    if unknown := sorted(names - LABELERS.keys()):
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(LABELERS)}")
    return tuple(name for name in LABELERS if name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    for name, kind, meaning in (
        ("sequences", integer(1), "scenes"),
        ("steps", integer(1), "frames of each scene"),
        ("width", integer(1), "pixels"),
        ("height", integer(1), "pixels"),
        ("objects", integer(0), "objects in each scene"),
        ("parents", integer(0), "objects with two children, which their 2D boxes take in"),
        ("cameras", integer(1, 2), "1 or 2"),
        ("seed", integer(0), "random seed"),
    ):
        defaults = f"default {getattr(SAMPLE, name)}; like groceries {getattr(GROCERIES, name)}"
        parser.add_argument(f"--{name}", type=kind, metavar="N", help=f"{meaning} ({defaults})")
    parser.add_argument("--baseline", type=float, metavar="M", help="render a stereo pair, 'left' and 'right', M apart")
    parser.add_argument("--workers", type=integer(1), metavar="N", help="processes (default: up to one a core)")
    parser.add_argument(
        "--annotations",
        type=annotation_list,
        metavar="LIST",
        help=f"what to write beside RGB, separated by commas: {', '.join(LABELERS)}",
    )
    parser.add_argument(
        "--like-groceries",
        action="store_true",
        help="frames with the size and statistics of Unity's groceries sample, for benchmarks",
    )
    args = parser.parse_args()
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        parser.error(f"{args.out} exists and is not an empty folder")

    given = {name: value for name in asdict(SAMPLE) if (value := getattr(args, name)) is not None}
    options = replace(GROCERIES if args.like_groceries else SAMPLE, **given)
    if options.baseline:
        options = replace(options, cameras=2)
    frames = options.sequences * options.steps
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Windows allows a pool 61 processes.
    generate(args.out, options, args.workers or max(1, min(cores, 61, frames // FRAMES_PER_WORKER)))
    print(f"Wrote {frames * options.cameras} captures to {args.out}")


if __name__ == "__main__":
    main()
