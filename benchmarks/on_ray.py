"""Ray against the local runner on the same cores, and the driver's memory at ten times the shards.

Start it through tests/scale/loopback-only.
"""

import shutil
import statistics
import sys
from pathlib import Path

import frames

from gtpipe.perception.store.files import Files
from gtpipe.perception.store.manifest import load_manifest

sys.path.append(str(frames.ROOT / "tests" / "scale"))
import clusters

ROUNDS = 3
# A whole command: its imports, joining the cluster and starting the workers are all on the clock.
COMMAND = "gtpipe.process({source!r}, {out!r}, {pipeline!r}, backend='cpu', ray_address={address!r})"


def timed(source: Path, out: Path, pipeline: Path | None, address: str | None) -> tuple[float, float]:
    shutil.rmtree(out, ignore_errors=True)
    names = {"source": str(source), "out": str(out), "pipeline": pipeline and str(pipeline), "address": address}
    return frames.in_new_process(COMMAND.format(**names))


def checksums(data: Path) -> list[list[int]]:
    return [[file.checksum for file in shard.files] for shard in load_manifest(Files(data)).shards]


def rates(work: Path, count: int, address: str) -> None:
    solo, out = frames.solo_folder(work, count), work / "on-ray"
    for job, source, pipeline in (
        ("convert SOLO", solo, None),
        ("process the feed", frames.dataset(solo), frames.FEED),
    ):
        seconds: dict[str | None, list[float]] = {None: [], address: []}
        written = []
        for _ in range(ROUNDS):
            for where, own in seconds.items():
                own.append(timed(source, out, pipeline, where)[0])
                written.append(checksums(out))
        assert all(each == written[0] for each in written)
        here, there = (count / statistics.median(each) for each in seconds.values())
        frames.report(f"{job}, {count:,} frames, on Ray", there, here, "target 0.85")
    shutil.rmtree(out)


def main() -> None:
    parser = frames.parser(__doc__)
    parser.set_defaults(frames=3200 * frames.CORES)
    options = parser.parse_args()
    print(frames.machine(gpu=False))
    with clusters.started(*({"num_cpus": (frames.CORES + odd) // 2} for odd in (1, 0))) as cluster:
        rates(options.work, options.frames, cluster.address)


if __name__ == "__main__":
    main()
