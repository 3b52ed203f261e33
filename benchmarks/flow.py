"""`optical_flow` against the same work in NumPy and OpenCV, on one core. The results are compared."""

import functools
import itertools
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import frames
import numpy as np

import gtpipe

STEPS = 8
RESULTS = ["flow", "scene_flow", "flow_occluded", "flow_valid"]
Row = dict[str, Any]


def video(work: Path) -> Path:
    """A dataset of one sequence, like the benchmarks' other frames."""
    folder = work / f"video-{STEPS}"
    if not (folder / "metadata.json").exists():
        generate = [sys.executable, frames.ROOT / "sample_data" / "generate.py", folder, "--like-groceries"]
        subprocess.run([*generate, "--sequences", "1", "--steps", str(STEPS)], check=True)
    return frames.dataset(folder)


def pose(position: list[float], quaternion: list[float]) -> np.ndarray:
    sine, matrix = np.linalg.norm(quaternion[:3]), np.eye(4)
    matrix[:3, :3] = cv2.Rodrigues(np.multiply(quaternion[:3], 2 * np.arctan2(sine, quaternion[3]) / (sine or 1)))[0]
    matrix[:3, 3] = position
    return matrix


@functools.cache
def grid(width: int, height: int, fx: float, fy: float, cx: float, cy: float) -> tuple[np.ndarray, ...]:
    """Each pixel's u and v, and the x, y and z of its unit ray."""
    v, u = np.indices((height, width), np.float32) + 0.5
    rays = np.array([(u - cx) / fx, (cy - v) / fy, np.ones_like(u)])
    return u, v, *(rays / np.linalg.norm(rays, axis=0))


def peer(now: Row, then: Row) -> list[np.ndarray]:
    later = {each["instance_id"]: each for each in then["boxes3d"]}
    table = np.full((now["instance"].max() + 1, 4, 4), np.nan, np.float32)
    start, end = (pose(each["camera"]["position"], each["camera"]["rotation"]) for each in (now, then))
    table[0] = np.linalg.inv(end) @ start
    for box in now["boxes3d"]:
        if (other := later.get(box["instance_id"])) and box["instance_id"] < len(table):
            start, end = (pose(each["translation"], each["rotation"]) for each in (box, other))
            table[box["instance_id"]] = end @ np.linalg.inv(start)
    width, height, fx, fy, cx, cy = (now["camera"][name] for name in ("width", "height", "fx", "fy", "cx", "cy"))
    from_u, from_v, *rays = grid(width, height, fx, fy, cx, cy)
    starts, ids = [each * now["range"] for each in rays], now["instance"].astype(np.intp)
    x, y, z = ends = [
        sum((starts[at] * table[:, row, at].take(ids) for at in range(3)), table[:, row, 3].take(ids))
        for row in range(3)
    ]
    u, v, distance = cx + fx * x / z, cy - fy * y / z, cv2.magnitude(cv2.magnitude(x, y), z)
    # Without gtpipe's allowance for slopes, and its check for surfaces that have gone.
    seen = cv2.remap(then["range"], u - 0.5, v - 0.5, cv2.INTER_NEAREST, borderValue=-1)
    valid = (now["range"] > 0) & (z > 0)
    occluded = valid & (seen != 0) & (distance * 0.99 > seen)
    vectors = cv2.merge([u - from_u, v - from_v]), cv2.merge([a - b for a, b in zip(ends, starts, strict=True)])
    return [*(cv2.copyTo(each, valid.view(np.uint8)) for each in vectors), occluded, valid]


def rate(job: Callable[[], object], clock: Callable[[], float]) -> float:
    """Frames a second, at the best of three passes."""
    seconds = []
    for _ in range(3):
        started = clock()
        job()
        seconds.append(clock() - started)
    return (STEPS - 1) / min(seconds)


def main() -> None:
    asked = frames.parser(__doc__).parse_args()
    cv2.setNumThreads(1)
    print(frames.machine(asked.gpu))
    data = gtpipe.open(video(asked.work))

    def ours(backend: str) -> list[np.ndarray]:
        options = {"columns": RESULTS, "backend": backend, "workers": 1 if backend == "cpu" else None}
        for batch in gtpipe.batches(data[:-1], [{"use": "optical_flow"}], 1, **options):  # noqa: B007
            pass
        return [batch[name].numpy()[0] for name in RESULTS]

    def theirs() -> list[np.ndarray]:
        tensors, records = ("range", "instance"), ("boxes3d", "camera")
        rows = ({name: row[name].numpy() for name in tensors} | {name: row[name] for name in records} for row in data)
        with np.errstate(all="ignore"):
            for pair in itertools.pairwise(rows):
                results = peer(*pair)
        return results

    for backend in ("cpu", "gpu") if asked.gpu else ("cpu",):
        (flow, scene, occluded, valid), expected = ours(backend), theirs()
        assert np.abs(flow - expected[0])[valid].max() < 0.01 and np.abs(scene - expected[1])[valid].max() < 1e-4
        assert (occluded == expected[2]).mean() > 0.98 and (valid == expected[3]).mean() > 0.99
        own = rate(functools.partial(ours, backend), time.process_time if backend == "cpu" else time.perf_counter)
        frames.report(f"optical_flow, {backend}", own, rate(theirs, time.process_time))


if __name__ == "__main__":
    main()
