"""Every export format's rate, how time and memory grow, and COCO against Unity's own tool. See also jobs.py.

Peak memory is read from /proc, so that part needs Linux.
"""

import json
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import frames
import numpy as np
from frames import CORES

import gtpipe
from gtpipe.perception import Column
from gtpipe.perception.model import kinds

PARTS = "formats", "growth", "memory"
FORMATS = "coco", "coco-panoptic", "yolo", "yolo-seg", "yolo-obb", "voc", "kitti", "bop", "ply", "images"


def seconds(job: Callable[[Path], object], out: Path, repeats: int) -> float:
    """The best of a few runs into a new folder. The last one's stays."""
    times = []
    for _ in range(repeats):
        shutil.rmtree(out, ignore_errors=True)
        started = time.perf_counter()
        job(out)
        times.append(time.perf_counter() - started)
    return min(times)


def exporting(source: Path, to: str, **options: object) -> Callable[[Path], object]:
    return lambda out: gtpipe.convert(source, out, to=to, **options)


def against_unity(command: str, solo: Path, count: int, ours: float, scratch: Path) -> None:
    """Its time has its start, which is measured alone and taken off. It also writes a semantic.json."""
    start = seconds(lambda _: subprocess.run([command], capture_output=True), scratch / "unity", 2)
    whole = seconds(lambda out: subprocess.run([command, solo, out], check=True), scratch / "unity", 1)
    theirs = json.loads((scratch / "unity/coco/instances.json").read_bytes())
    own = json.loads((scratch / "ours/annotations/instances_train.json").read_bytes())
    same_frames = [each["bbox"] for each in own["annotations"] if each["image_id"] <= count]
    assert sorted(each["bbox"] for each in theirs["annotations"]) == sorted(same_frames)
    rate = count / (whole - start)
    print(f"SOLO to COCO, against solo2coco at {rate:.3f} frames/s: {ours / rate:,.0f}x")


def tiled(folder: Path, count: int, side: int, tiles: int) -> Path:
    """A dataset of square frames, each cut into `tiles` by `tiles` objects."""
    places = np.arange(side, dtype=np.int32) * tiles // side
    listed = [{"instance_id": id_, "label_id": 1, "label": "tile"} for id_ in range(1, tiles * tiles + 1)]
    row = {"rgb": np.zeros((side, side, 3), np.uint8), "instance": places[:, None] * tiles + places + 1}
    columns = {
        "rgb": "rgb",
        "instance": Column.of_kind("instance", kinds.INSTANCE, objects="instances"),
        "instances": Column.of_kind("instances", kinds.INSTANCES, labels={1: "tile"}),
    }
    return gtpipe.write(folder, [row | {"instances": listed}] * count, kinds=columns, overwrite=True).destination


def growth(scratch: Path) -> None:
    count = 8 * CORES
    for side in (1024, 2048):
        for tiles in (3, 30):
            data = tiled(scratch / "tiles", count, side, tiles)
            times = {to: seconds(exporting(data, to), scratch / "out", 2) / count for to in ("coco", "yolo-seg")}
            listed = ", ".join(f"{to} {each * 1000:.0f} ms" for to, each in times.items())
            print(f"A frame of {side} x {side} with {tiles * tiles:>3} objects: {listed}")


def main() -> None:
    options = frames.parser(__doc__)
    options.add_argument("--run", type=Path, help="repeat the frames of this SOLO run, such as Unity's groceries")
    options.add_argument("--solo2coco", help="pysolotools' command, from an environment of its own")
    options.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    asked = options.parse_args()
    warnings.simplefilter("ignore", gtpipe.GtpipeWarning)
    print(frames.machine(gpu=False))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        run = shutil.copytree(asked.run or frames.solo_folder(asked.work, frames.FEW), scratch / "run")

        def solo(count: int) -> Path:
            return frames.repeated(run, scratch / f"solo-{count}", count)

        if asked.solo2coco:
            ours = asked.frames / seconds(exporting(solo(asked.frames), "coco", masks="rle"), scratch / "ours", 2)
            against_unity(asked.solo2coco, solo(2 * CORES), 2 * CORES, ours, scratch)
        for to in FORMATS if "formats" in asked.only else ():
            count = asked.frames // 10
            print(f"--to {to:<14}{count / seconds(exporting(solo(count), to), scratch / 'out', 2):>6,.0f} frames/s")
        if "growth" in asked.only:
            growth(scratch)
        for count in (asked.frames, 10 * asked.frames) if "memory" in asked.only else ():
            shutil.rmtree(scratch / "out", ignore_errors=True)
            code = f"gtpipe.convert({str(solo(count))!r}, {str(scratch / 'out')!r}, to='coco')"
            peak = frames.in_new_process(code, PYTHONWARNINGS="ignore")[1]
            print(f"Peak memory for {count:,} frames to COCO: {peak:,.0f} MB")


if __name__ == "__main__":
    main()
