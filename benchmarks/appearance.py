"""Steps that change the image, against OpenCV on one core. Both read one dataset, and the results are compared."""

import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import cv2
import frames
import numpy as np

import gtpipe

Rows = Mapping[str, np.ndarray]
GAMMA = np.round(255 * (np.arange(256) / 255) ** 1.5).astype(np.uint8)
LINE = np.eye(9, dtype=np.float32)[::-1] / 9
FOG = 204


def jpeg(row: Rows) -> np.ndarray:
    _, file = cv2.imencode(".jpg", cv2.cvtColor(row["rgb"], cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 75])
    return cv2.imdecode(file, cv2.IMREAD_COLOR_RGB)


def fog(row: Rows) -> np.ndarray:
    left = cv2.exp(row["range"] * np.float32(np.log(0.05) / 9)) * (row["range"] > 0)
    return cv2.blendLinear(row["rgb"], np.full_like(row["rgb"], FOG), left, 1 - left)


# OpenCV has nothing that blurs by depth, so defocus has no peer.
JOBS: list[tuple[dict[str, Any], Callable[[Rows], np.ndarray] | None]] = [
    ({"use": "gamma", "gamma": 1.5}, lambda row: cv2.LUT(row["rgb"], GAMMA)),
    ({"use": "jpeg", "quality": 75}, jpeg),
    ({"use": "motion_blur", "length": 9 * 2**0.5, "angle": 45}, lambda row: cv2.filter2D(row["rgb"], -1, LINE)),
    ({"use": "fog", "visibility": 9, "color": FOG}, fog),
    ({"use": "defocus", "radius": 4}, None),
]


def rate(count: int, job: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    """Frames a second, at the best of three passes."""
    seconds = []
    for _ in range(3):
        started = clock()
        job()
        seconds.append(clock() - started)
    return count / min(seconds)


def measure(data: gtpipe.Dataset, step: dict[str, Any], peer: Callable[[Rows], np.ndarray] | None, gpu: bool) -> None:
    def ours(backend: str) -> np.ndarray:
        workers = 1 if backend == "cpu" else None
        for batch in gtpipe.batches(data, [step], 4, columns=["rgb"], backend=backend, workers=workers):  # noqa: B007
            pass
        return batch["rgb"].numpy()[-1]

    def theirs() -> np.ndarray:
        for batch in gtpipe.batches(data, [], 4, columns=read, backend="cpu", workers=1):
            arrays = {name: batch[name].numpy() for name in read}
            results = [peer({name: each[at] for name, each in arrays.items()}) for at in range(batch.size)]
        return results[-1]

    read = ["rgb", "range"] if peer is fog else ["rgb"]
    for backend in ("cpu", "gpu") if gpu else ("cpu",):
        job, result = f"{step['use']}, {backend}", ours(backend)
        own = rate(len(data), lambda: ours(backend), time.process_time if backend == "cpu" else time.perf_counter)  # noqa: B023
        if peer is None:
            print(f"{job:<58}{own:>8,.0f} frames/s")
        else:
            assert np.abs(result.astype(int) - theirs()).mean() < 0.5
            frames.report(job, own, rate(len(data), theirs))


def main() -> None:
    options = frames.parser(__doc__)
    options.add_argument("--data", help="a dataset with rgb, range and a camera. By default, generated frames")
    asked = options.parse_args()
    warnings.simplefilter("ignore", gtpipe.GtpipeWarning)
    cv2.setNumThreads(1)
    print(frames.machine(asked.gpu))
    data = gtpipe.open(asked.data or frames.dataset(frames.solo_folder(asked.work, frames.FEW)))
    for step, peer in JOBS:
        measure(data, step, peer, asked.gpu)


if __name__ == "__main__":
    main()
