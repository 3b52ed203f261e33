"""Choosing rows of a large dataset with SQL, and adding a few frames to one. Both results are checked."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import frames
import numpy as np
import pyarrow as pa

import gtpipe
from gtpipe.perception.dataset import Dataset, find_sources
from gtpipe.perception.model.captures import Captures, Source
from gtpipe.perception.views.subset import Subset

STEPS, SENSORS = 50, np.array(["left", "right"])
WEATHER = np.array(["clear", "rain", "fog"])
SPLIT = "train=0.8,val=0.2"
ADDED, REPEATS = 100, 3

# In a new process, so that nothing is cached. The clock includes opening the dataset and importing DuckDB.
WHERE = """
import sys, time
from gtpipe import open
started = time.perf_counter()
chosen = open(sys.argv[1]).where(sys.argv[2])
seconds = time.perf_counter() - started
print([seconds, len(chosen), chosen[-1]["sequence"]])
"""


def intensity(rows: np.ndarray) -> np.ndarray:
    return rows * 7919 % 1000 / 100


class Repeated(Source):
    """A long run that repeats the labels of a few frames, with randomizer values of its own. It has no pixels."""

    format = "solo"

    def __init__(self, rendered: Path, rows: int, steps: int = STEPS, sensors: int = 2) -> None:
        self._steps, self._sensors = steps, sensors
        few = find_sources(rendered).open()
        self.schema = few.schema.select(name for name, column in few.schema.items() if not column.is_tensor)
        self._rows, self._few = rows, few.records(self.schema).combine_chunks()
        self._metrics = [text[:-1] for text in self._few["metrics"].to_pylist()]

    def __len__(self) -> int:
        return self._rows

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        at = np.asarray(rows, np.int64)
        table = self._few.select(self.schema.select(columns).records_schema().names).take(at % len(self._few))
        values = dict(zip(table.column_names, table.columns, strict=True))
        frame, sensor = np.divmod(at, self._sensors)
        values |= {"sequence": frame // self._steps, "step": frame % self._steps, "sensor": SENSORS[sensor]}
        if "metrics" in values:
            values["metrics"] = [
                f'{self._metrics[row % len(self._few)]},{{"id":"Sun Intensity","value":{value}}},'
                f'{{"id":"Weather","value":"{weather}"}}]'
                for row, value, weather in zip(at.tolist(), intensity(at).tolist(), WEATHER[at % 3], strict=True)
            ]
        return Captures(pa.table(values, schema=table.schema), {})


def small_frames(folder: Path) -> Path:
    options = "--width 64 --height 48 --objects 6 --cameras 1 --steps 1 --sequences 10 --workers 1"
    generate = [sys.executable, frames.ROOT / "sample_data" / "generate.py", folder, *options.split()]
    subprocess.run([*generate, "--annotations", "boxes2d,instance,count"], check=True, stdout=subprocess.DEVNULL)
    return folder


def measure_where(rendered: Path, data: Path, count: int) -> None:
    gtpipe.convert(Dataset(Subset.of(Repeated(rendered, count))), data)
    rows = np.arange(count)
    boxes = np.array([len(row["boxes2d"]) for row in gtpipe.open(rendered)])
    on_keys = (rows % 2 == 0) & (rows // 2 % STEPS < 10)
    on_metrics = (intensity(rows) > 7.5) & (rows % 3 == 1)
    on_counts = boxes[rows % len(boxes)] >= boxes.max()
    conditions = {
        "sensor = 'left' AND step < 10": on_keys,
        "sun_intensity > 7.5 AND weather = 'rain'": on_metrics,
        f"step < 10 AND sun_intensity > 7.5 OR boxes2d_count >= {boxes.max()}": (
            (rows // 2 % STEPS < 10) & (intensity(rows) > 7.5) | on_counts
        ),
    }
    for sql, expected in conditions.items():
        runs = [json.loads(subprocess.check_output([sys.executable, "-c", WHERE, data, sql])) for _ in range(REPEATS)]
        if any(run[1:] != [expected.sum(), rows[expected][-1] // 2 // STEPS] for run in runs):
            raise SystemExit(f"Wrong rows for {sql}")
        print(f"where on {count:,} rows: {statistics.median(run[0] for run in runs):.2f} s for {sql}", flush=True)


def measure_append(rendered: Path, new: Path, work: Path, count: int) -> None:
    """Each stored frame is a scene. To be quick to write they have no pixels, which an append does not read."""
    frames_of_one_step = Dataset(Subset.of(Repeated(rendered, count, steps=1, sensors=1)))
    stored = gtpipe.convert(frames_of_one_step, work / "stored", split=SPLIT)
    files = {file: file.stat().st_mtime_ns for file in stored.destination.glob("[ct]*/**/*.*")}
    gtpipe.convert(new, work / "warm", split=SPLIT)
    alone, added = [], []
    for repeat in range(REPEATS):
        data = shutil.copytree(stored.destination, work / f"data-{repeat}", copy_function=_link)
        for times, dst, options in (alone, work / f"alone-{repeat}", {"split": SPLIT}), (added, data, {"append": True}):
            started = time.perf_counter()
            gtpipe.convert(new, dst, **options)
            times.append(time.perf_counter() - started)
    grown, own = gtpipe.open(data), gtpipe.open(work / "warm")
    last = grown.where(f"run = '{new.name}'")[-1]
    is_kept = all((data / file.relative_to(stored.destination)).stat().st_mtime_ns == at for file, at in files.items())
    if not (is_kept and len(grown) == count + len(own) and last["rgb"].buffer == own[-1]["rgb"].buffer):
        raise SystemExit("The appended dataset is wrong")
    ours, peer = statistics.median(added), statistics.median(alone)
    print(
        f"append {len(own)} frames to {count:,}: {ours:.2f} s; converting them alone {peer:.2f} s: {ours / peer:.2f}x"
    )


def _link(source: str, target: str) -> None:
    Path(target).hardlink_to(source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="for where; 0 leaves it out")
    parser.add_argument("--stored", type=int, default=100_000, help="frames that are appended to; 0 leaves it out")
    parser.add_argument("--run", type=Path, help="a SOLO run whose frames are appended; by default generated ones")
    options = parser.parse_args()
    print(frames.machine(gpu=False))
    with tempfile.TemporaryDirectory(prefix="gtpipe-rows-") as folder:
        work = Path(folder)
        rendered = small_frames(work / "rendered")
        if options.rows:
            measure_where(rendered, work / "rows", options.rows)
        if options.stored:
            run = shutil.copytree(options.run, work / "run") if options.run else frames.solo_folder(work, 4)
            measure_append(rendered, frames.repeated(run, work / "new", ADDED), work, options.stored)


if __name__ == "__main__":
    main()
