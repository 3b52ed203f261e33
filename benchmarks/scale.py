"""From 10,000 to 100,000 small captures: how time and memory grow, and how long one random row takes."""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import frames

DISTINCT = 100
SMALL = ["--width", "64", "--height", "48", "--objects", "6", "--cameras", "1", "--steps", "1"]
ANNOTATIONS = "boxes2d,instance,info"

# Each runs in a new process. The clock starts after the imports, and after the kernels have been loaded.
CONVERT = """
import resource, sys, time, gtpipe
warm, source, data = sys.argv[1:]
gtpipe.convert(warm, data)
started, cpu = time.perf_counter(), time.process_time()
result = gtpipe.convert(source, data, overwrite=True)
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
print([time.perf_counter() - started, time.process_time() - cpu, megabytes, result.written])
"""
ONE_ROW = """
import json, sys, time
started = time.perf_counter()
from gtpipe import open
imported = time.perf_counter()
row = dict(open(sys.argv[1])[int(sys.argv[2])])
print(json.dumps([time.perf_counter() - imported, imported - started, row["boxes2d"], row["rgb"].buffer.hex()]))
"""


def run(code: str, *arguments: object) -> list:
    return json.loads(subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)]))


def measure(rendered: Path, work: Path, captures: int) -> tuple[float, float]:
    source, data = frames.repeated(rendered, work / "solo", captures), work / "data"
    seconds, cpu_seconds, megabytes, written = run(CONVERT, rendered, source, data)
    assert written == captures
    opening, importing = [], []
    for row in random.Random(0).sample(range(captures), 5):
        row_seconds, import_seconds, *values = run(ONE_ROW, data, row)
        assert values == run(ONE_ROW, rendered, row % DISTINCT)[2:]
        opening.append(1000 * row_seconds)
        importing.append(1000 * import_seconds)
    print(
        f"{captures:>8,} captures: convert {seconds:.1f} s, {megabytes:.0f} MB at most; open and one "
        f"random row {statistics.median(opening):.0f} ms, after {statistics.median(importing):.0f} ms "
        "of imports",
        flush=True,
    )
    for folder in (source, data):
        shutil.rmtree(folder)
    return seconds, cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captures", type=int, default=100_000, help="in the larger run; the smaller has a tenth")
    captures = parser.parse_args().captures
    print(frames.machine(gpu=False))
    with tempfile.TemporaryDirectory(prefix="gtpipe-scale-") as work:
        rendered = Path(work) / "rendered"
        generate = [sys.executable, frames.ROOT / "sample_data" / "generate.py", rendered, *SMALL]
        subprocess.run([*generate, "--annotations", ANNOTATIONS, "--sequences", str(DISTINCT)], check=True)
        few, many = (measure(rendered, Path(work), count) for count in (captures // 10, captures))
    print(f"Ten times the captures: {many[0] / few[0]:.1f}x the time, {many[1] / few[1]:.1f}x the CPU time")


if __name__ == "__main__":
    main()
