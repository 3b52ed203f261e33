"""`to_camera` against `cv2.remap` with maps that are made beforehand, on the image, the instance mask and the range.

Both take their captures from the same dataset through gtpipe's loader, so only the resampling differs.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import frames
import numpy as np

import gtpipe

COLUMNS = ["rgb", "instance", "range"]
SIZE, BATCH, ROUNDS = (640, 480), 16, 5
K = np.array([[500.0, 0, 322.3], [0, 500.0, 236.8], [0, 0, 1]])
DISTORTION = np.array([-0.2, 0.05, 0.001, -0.002, 0.0])
STEPS = [{"use": "to_camera", "width": SIZE[0], "height": SIZE[1], "K": K, "distortion": DISTORTION}]

Captures = Iterator[list[np.ndarray]]

cv2.setNumThreads(1)  # captures run in parallel instead


def loaded(data: Path, steps: list[dict[str, object]], backend: str = "cpu") -> Iterator[Any]:
    return iter(gtpipe.batches(data, steps, BATCH, columns=COLUMNS, backend=backend))


def ours(data: Path, backend: str) -> Captures:
    """On the GPU, only the first capture comes back, for the check."""
    batches = loaded(data, STEPS, backend)
    first = next(batches)
    yield [first[name].numpy()[0] for name in COLUMNS]
    for batch in batches:
        [batch[name] for name in COLUMNS]


def opencv_maps(data: Path) -> list[tuple[np.ndarray, np.ndarray | None, int]]:
    """For each column, the maps in OpenCV's fixed-point form, which is its fastest, and the interpolation."""
    camera = gtpipe.open(data)[0]["camera"]
    source = np.array([[camera["fx"], 0, camera["cx"] - 0.5], [0, camera["fy"], camera["cy"] - 0.5], [0, 0, 1]])
    places, _ = cv2.initInverseRectificationMap(K, DISTORTION, None, source, SIZE, cv2.CV_32FC2)
    nearest = cv2.convertMaps(places, None, cv2.CV_16SC2, nninterpolation=True)[0], None, cv2.INTER_NEAREST
    return [(*cv2.convertMaps(places, None, cv2.CV_16SC2), cv2.INTER_LINEAR), nearest, nearest]


def peer(data: Path, maps: list[tuple[np.ndarray, np.ndarray | None, int]]) -> Captures:
    def remapped(*arrays: np.ndarray) -> list[np.ndarray]:
        return [cv2.remap(array, *own) for array, own in zip(arrays, maps, strict=True)]

    with ThreadPoolExecutor(frames.CORES) as pool:
        for batch in loaded(data, []):
            yield from pool.map(remapped, *(batch[name].numpy() for name in COLUMNS))


def check(mine: list[np.ndarray], theirs: list[np.ndarray]) -> None:
    """OpenCV has 32 places between two pixels and we have 256, so a few ties fall the other way."""
    if np.abs(mine[0].astype(int) - theirs[0]).mean() > 0.5 or any(
        (mine[at] != theirs[at]).mean() > 0.01 for at in (1, 2)
    ):
        raise ValueError("The two results differ")


def seconds(job: Callable[[], Captures]) -> tuple[float, float]:
    """By the clock, and of CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in job():
        pass
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    args = frames.parser(__doc__).parse_args()
    data = frames.dataset(frames.solo_folder(args.work, args.frames))
    print(frames.machine(args.gpu))
    theirs = functools.partial(peer, data, opencv_maps(data))
    for backend in ("cpu", "gpu") if args.gpu else ("cpu",):
        mine = functools.partial(ours, data, backend)
        check(next(mine()), next(theirs()))
        rounds = [[seconds(job) for job in (mine, theirs)] for _ in range(ROUNDS)]
        own, other = np.array(rounds).transpose(1, 2, 0)
        rates = (args.frames / statistics.median(each[0]) for each in (own, other))
        frames.report(f"to_camera, {backend.upper()}", *rates)
        print(f"    in CPU time, {statistics.median(other[1] / own[1]):.2f}x")


if __name__ == "__main__":
    main()
