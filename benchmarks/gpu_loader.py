"""The loader on the GPU: a part of main_job.py."""

import gc
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cpu_loader
import numpy as np
import opencv_peer as peer
from frames import CORES, FEED, loader_rate, rate, report

import gtpipe
from gtpipe.perception.dataset import Dataset, find_sources
from gtpipe.perception.views.subset import Subset

LONG = 100_000
_BATCH_SIZES = 32, 128


def long_loader(data: Path, pipeline: Any, batch_size: int, length: int = LONG, **options: Any) -> Any:
    """Batches of a long dataset that takes no more disk: each row is read and decoded anew every time it comes."""
    source = find_sources(data).open().source
    cycled = Dataset(Subset(source, np.arange(length) % len(source)))
    return gtpipe.batches(cycled, pipeline, batch_size, backend="gpu", shuffle=True, **options)


def long_rate(data: Path, pipeline: Any, batch_size: int = 128, length: int = LONG // 2, **options: Any) -> float:
    """Of one whole epoch, setting up its buffers included. The kernels have been compiled."""
    next(iter(long_loader(data, pipeline, batch_size, 4 * batch_size, **options)))
    loader = long_loader(data, pipeline, batch_size, length, **options)
    return rate(length, lambda: sum(batch.size for batch in loader), 0)


def _dataloader_rate(frames: peer.Frames, cycles: int) -> float:
    """In batches of 32, since larger ones leave workers idle at the end. An epoch has each frame `cycles` times."""
    import torch

    order = list(range(min(32 * CORES, len(frames))))
    loader = torch.utils.data.DataLoader(
        frames, 32, sampler=order, num_workers=CORES, pin_memory=True, persistent_workers=True
    )
    scale, shift = (
        torch.tensor(each).float().cuda()[:, None, None] for each in (1 / 255 / peer.STD, -peer.MEAN / peer.STD)
    )

    def run() -> None:
        for batch in loader:
            rgb, _, _ = (each.cuda(non_blocking=True) for each in batch)
            torch.addcmul(shift, rgb.permute(0, 3, 1, 2).contiguous(), scale)
        torch.cuda.synchronize()

    run()  # starts the workers
    order[:] = np.random.default_rng(0).permutation(cycles * len(frames)) % len(frames)
    return rate(len(order), run, 0)


def compare(data: Path, files: list[Path], work: Path) -> None:
    cpu_loader.check(data, files, "gpu")
    theirs = _dataloader_rate(peer.Frames(files), 2)
    ours = {size: long_rate(data, FEED, size) for size in _BATCH_SIZES}
    for size in _BATCH_SIZES:
        report(f"Batches, GPU, batches of {size}, against a DataLoader", ours[size], theirs)
        report(f"  the same, in epochs of {len(files):,}", loader_rate(data, FEED, size, 2, backend="gpu"), theirs)
        report("  the same, gpu_memory=8", long_rate(data, FEED, size, gpu_memory=8), theirs)
    for name, pipeline in cpu_loader.VARIANTS.items():
        report(f"  the same, {name}", long_rate(data, pipeline), theirs)
    with tempfile.TemporaryDirectory(dir=work) as folder, ThreadPoolExecutor(CORES) as pool:
        raw, opened = peer.RawFrames(files, Path(folder)), gtpipe.open(data, columns=[*cpu_loader.READ, "instances"])

        def store(index: int) -> None:
            row = opened[index]
            listed = [each["instance_id"] for each in row["instances"]]
            raw.store(index, *(row[name].numpy() for name in cpu_loader.READ), listed)

        list(pool.map(store, range(len(files))))
        for mine, other in zip(raw.resized(len(files) - 1), peer.resized_frame(files[-1]), strict=True):
            np.testing.assert_array_equal(np.sort(mine, axis=0), np.sort(other, axis=0))
        report("  the same, against one on raw memory-mapped arrays", ours[128], _dataloader_rate(raw, 8))


def long_run(data: Path) -> None:
    """Host and GPU memory along one long epoch."""
    import cupy

    def used() -> tuple[float, float]:
        resident = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmRSS" in line)
        free, total = cupy.cuda.runtime.memGetInfo()
        return int(resident.split()[1]) * 1024 / 1e6, (total - free) / 1e6

    gc.collect()  # or earlier loaders' buffers would be freed on the way, and hide growth
    before = used()
    seen = np.array([used() for count, _ in enumerate(long_loader(data, FEED, 128)) if count % 8 == 0]) - before
    for name, part in (("first", seen[: len(seen) // 10]), ("last", seen[-len(seen) // 10 :])):
        host, device = part.max(axis=0)
        print(f"The {name} tenth of {LONG:,} frames: {host:,.0f} MB more on the host, {device:,.0f} MB on the GPU")


def kernel_times(data: Path, length: int = 16_384) -> None:
    """What the GPU spends on a frame. Copies overlap the kernels; the kernels' sum is the least that it could take."""
    from torch.profiler import ProfilerActivity, profile

    for gigabytes in (4, 8):
        loader, times = long_loader(data, FEED, 128, length, gpu_memory=gigabytes), Counter[str]()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            started = time.perf_counter()
            sum(batch.size for batch in loader)
            seconds = time.perf_counter() - started
        for event in profiler.key_averages():
            name = event.key.casefold()
            part = "copies" if "memcpy" in name else "nvCOMP" if "zstd" in name or "nvcomp" in name else "other kernels"
            times[part] += event.device_time_total / length
        parts = ", ".join(f"{part} {time:.1f}" for part, time in times.most_common())
        print(f"Microseconds a frame with gpu_memory={gigabytes}: {parts}; all, profiled, {1e6 * seconds / length:.1f}")
