"""Ray against the local runner on the same cores, and the figures that size a run of 100 million frames.

Start it through tests/scale/loopback-only. It needs Linux, and for `requests` SeaweedFS on PATH.
"""

import dataclasses
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import frames
import numpy as np
import scale

import gtpipe
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.io.locations import storage_at
from gtpipe.perception.store import names
from gtpipe.perception.store.manifest import load_manifest
from gtpipe.pipelines.runtime.runner import bytes_per_capture
from gtpipe.pipelines.writing.shards import shard_size

sys.path.append(str(frames.ROOT / "tests" / "scale"))
import clusters
from faulty_proxy import FaultyProxy
from s3_server import S3Server

PARTS = "convert", "process", "memory", "requests"
LARGE = 100_000_000
NODES = [{"num_cpus": (frames.CORES + odd) // 2} for odd in (1, 0)]
# Shards of 32 rows stand for those of thousands: the driver sees a record for each, whatever its size.
DRIVER = """
import json, sys, time, gtpipe
from gtpipe.pipelines.writing import shards
options = json.loads(sys.argv[1])
if options.pop("tiny_shards", False):
    shards.shard_size = lambda *_: 32
written = gtpipe.process(**{"pipeline": None, "backend": "cpu"} | options).written
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(json.dumps([time.process_time(), int(peak) * 1024 / 1e6, written]))
"""


class Cost(NamedTuple):
    seconds: float
    """Of the whole command, with its imports, joining the cluster and starting the workers."""
    cpu_seconds: float
    megabytes: float
    """Of the driver."""
    written: int


def run(src: object, dst: object, **options: Any) -> Cost:
    shutil.rmtree(str(dst), ignore_errors=True)
    arguments, started = json.dumps({"src": src, "dst": dst, **options}, default=str), time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", DRIVER, arguments])
    return Cost(time.perf_counter() - started, *json.loads(output.splitlines()[-1]))


def rate(job: str, source: Path, pipeline: Path | None, out: Path, address: str, rounds: int) -> None:
    costs: dict[str | None, list[Cost]] = {None: [], address: []}
    checksums = set()
    for _ in range(rounds):
        for where, own in costs.items():
            own.append(run(source, out, pipeline=pipeline, ray_address=where))
            shards = load_manifest(storage_at(out)).shards
            checksums.add(tuple(file.checksum for shard in shards for file in shard.files))
    assert len(checksums) == 1
    here, there = (statistics.median(cost.written / cost.seconds for cost in own) for own in costs.values())
    frames.report(f"{job} of {costs[None][0].written:,} frames on Ray", there, here)
    print(f"  seconds here and on Ray: {[[round(cost.seconds, 1) for cost in own] for own in costs.values()]}")
    print(f"  {frames.size_of(out) / costs[None][0].written / 1e6:.2f} MB written a frame")


def growth(job: str, sources: list[Path], out: Path, address: str, **options: Any) -> None:
    few, many = (run(source, out, ray_address=address, tiny_shards=True, **options) for source in sources)
    more = many.written - few.written
    print(
        f"{job}, {few.written // 32:,} and {many.written // 32:,} shards: driver {few.megabytes:.0f} and "
        f"{many.megabytes:.0f} MB; {1e6 * (many.cpu_seconds - few.cpu_seconds) / more:.0f} us of its CPU a capture",
        flush=True,
    )


def memory(work: Path, address: str) -> None:
    out, rendered = work / "out", work / "rendered"
    generate = [sys.executable, frames.ROOT / "sample_data" / "generate.py", rendered, *scale.SMALL]
    subprocess.run([*generate, "--annotations", scale.ANNOTATIONS, "--sequences", str(scale.DISTINCT)], check=True)
    runs = [frames.repeated(rendered, work / f"solo-{count}", count) for count in (3_200, 32_000)]
    growth("SOLO to a dataset", runs, out, address)
    growth("SOLO to COCO", runs, out, address, to="coco")
    # As a farm leaves them. Both jobs have 12 shards, so the difference is what captures alone cost.
    for count in (320, 3_200):
        for number in range(10):
            frames.repeated(rendered, work / f"farm-{count}" / f"run{number}", count)
    few, many = (run(farm, out, ray_address=address) for farm in sorted(work.glob("farm-*")))
    print(
        f"Ten runs to a dataset, {few.written:,} and {many.written:,} captures: driver {few.megabytes:.0f} and "
        f"{many.megabytes:.0f} MB, {few.cpu_seconds:.2f} and {many.cpu_seconds:.2f} s of its CPU"
    )
    for count in (64_000, 640_000):
        np.save(work / "x.npy", np.zeros((count, 1), "u1"))
        gtpipe.convert(work / "x.npy", work / f"data-{count}")
    growth("A dataset to a dataset", sorted(work.glob("data-*")), out, address)


def large_manifest(data: Path, folder: Path) -> None:
    """What a reader pays for the manifest of 100 million frames. The files that it names are not needed for that."""
    manifest, size = load_manifest(storage_at(data)), shard_size(LARGE, bytes_per_capture(gtpipe.open(data).schema))
    like = manifest.shards[0]._replace(rows=size)
    shards = [like._replace(name=names.new_shard(number, names.new_writer())) for number in range(LARGE // size)]
    (file := folder / names.manifest_file(1)).parent.mkdir(parents=True)
    file.write_bytes(dataclasses.replace(manifest, shards=shards).encode())
    small, large = (frames.in_new_process(f"gtpipe.open({str(each)!r})") for each in (data, folder))
    print(
        f"{len(shards):,} shards of {size:,} rows: a manifest of {file.stat().st_size / 1e6:.1f} MB, "
        f"which adds {large[0] - small[0]:.1f} s and {large[1] - small[1]:.0f} MB to `open`"
    )


def requests(solo: Path, work: Path) -> None:
    started = time.process_time()
    source = find_sources(solo).open().source
    print(f"Scanning: {1e3 * (time.process_time() - started) / len(source):.1f} ms of CPU a frame")
    print(f"A run: {len(pickle.dumps(source)):,} bytes to send, {len(json.dumps(source.provenance)):,} of provenance")
    with S3Server(work) as s3, FaultyProxy(s3.port) as proxy:
        os.environ.update(s3.environment, AWS_ENDPOINT_URL=proxy.endpoint)
        url = s3.upload(solo, f"{s3.new_url()}/solo")
        with clusters.started(*NODES) as cluster:
            for job, src, pipeline in (("convert", url, None), ("process", f"{url}-convert", frames.FEED)):
                proxy.reset()
                cost = run(src, f"{url}-{job}", pipeline=pipeline, ray_address=cluster.address)
                kinds = Counter("LIST" if "list-type" in each.path else each.method for each in proxy.requests)
                print(f"{job} of {cost.written:,} frames in a bucket: {cost.seconds:.0f} s, {dict(kinds)}")


def main() -> None:
    parser = frames.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the rates are the median of this many")
    parser.add_argument("--only", choices=PARTS)
    options = parser.parse_args()
    parts, solo = [options.only] if options.only else PARTS, frames.solo_folder(options.work, options.frames)
    print(frames.machine(gpu=False))
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        work = Path(folder)
        if parts != ["requests"]:
            with clusters.started(*NODES) as cluster:
                if "convert" in parts:
                    rate("convert", solo, None, work / "out", cluster.address, options.rounds)
                if "process" in parts:
                    rate("process", frames.dataset(solo), frames.FEED, work / "out", cluster.address, options.rounds)
                if "memory" in parts:
                    memory(work, cluster.address)
                    large_manifest(frames.dataset(solo), work / "large")
        if "requests" in parts:
            requests(solo, work)


if __name__ == "__main__":
    main()
