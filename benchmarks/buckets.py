"""The training feed from an S3 server, with and without 30 ms added to each request; and what each job asks of it.

After `make services`: PATH=.venv-services/bin:$PATH tests/scale/loopback-only python benchmarks/buckets.py
"""

import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter

import frames
import xxhash

import gtpipe

sys.path.insert(0, str(frames.ROOT / "tests" / "scale"))
from faulty_proxy import FaultyProxy
from s3_server import S3Server

DELAY = 0.030
ROUNDS = 5
COUNTED = 128
SHRINK = {"keep": ["rgb", "instance", "boxes2d"], "step": [{"use": "resize", "width": 160, "height": 120}]}


def serve(port, orders):
    """In a process of its own, so that it does not take the feed's GIL. Each order is a delay."""
    with FaultyProxy(port) as proxy, contextlib.suppress(EOFError):
        orders.send(proxy.endpoint)
        while True:
            delay = orders.recv()
            orders.send(Counter(map(sort_of, proxy.requests)))
            proxy.reset()
            proxy.delay = delay


def sort_of(request):
    if "list-type" in request.path:
        return "LIST"
    return "COPY" if "x-amz-copy-source" in request.headers else request.method


@contextlib.contextmanager
def proxy_to(server):
    """Gives a function that sets the delay, and returns the requests since it was last called."""
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(server.port, theirs), daemon=True).start()
    os.environ.update(server.environment, AWS_ENDPOINT_URL=ours.recv())
    yield lambda delay: ours.send(delay) or ours.recv()


def shuffled(src, pipeline, epoch=0):
    return gtpipe.batches(src, pipeline, 32, shuffle=True, epoch=epoch)


def digest(src, pipeline):
    hashed = xxhash.xxh3_128()
    for batch in shuffled(src, pipeline):
        for value in batch.values():
            hashed.update(value.numpy() if hasattr(value, "numpy") else repr(value).encode())
    return hashed.digest()


def epoch_rate(src, pipeline, epoch):
    started = time.perf_counter()
    return sum(batch.size for batch in shuffled(src, pipeline, epoch)) / (time.perf_counter() - started)


def compare(name, src, pipeline, set_delay):
    """By turns, so that both see the same machine."""
    rates = {0: [], DELAY: []}
    for epoch in range(ROUNDS):
        for delay, found in rates.items():
            set_delay(delay)
            found.append(epoch_rate(src, pipeline, epoch))
    near, far = map(statistics.median, rates.values())
    print(f"{name:<44}{near:>6,.0f} frames/s, with the delay {far:>6,.0f}: {far / near:4.0%}", flush=True)


def count_requests(server, solo, set_delay):
    top = server.new_url()
    run, data = server.upload(solo, f"{top}/solo"), f"{top}/data"
    jobs = {
        "open SOLO": lambda: gtpipe.open(run),
        "convert SOLO to a dataset": lambda: gtpipe.convert(run, data),
        "open the dataset": lambda: gtpipe.open(data),
        "process it with feed.toml": lambda: gtpipe.process(data, f"{top}/feed", frames.FEED, backend="cpu"),
        "export it as COCO": lambda: gtpipe.convert(data, f"{top}/coco", to="coco"),
        "open it and read one shuffled epoch": lambda: epoch_rate(data, frames.FEED, 0),
    }
    print(f"Requests for {COUNTED} frames")
    set_delay(0)
    for name, job in jobs.items():
        job()
        print(f"{name:<44}{dict(sorted(set_delay(0).items()))}", flush=True)


def main():
    options = frames.parser(__doc__).parse_args()
    local = frames.dataset(frames.solo_folder(options.work, options.frames))
    print(f"{options.frames:,} frames on {frames.machine(gpu=False)}, shared with the server and the proxy")
    with tempfile.TemporaryDirectory() as folder, S3Server(folder) as server, proxy_to(server) as set_delay:
        data = server.upload(local, server.new_url())
        assert digest(data, frames.FEED) == digest(local, frames.FEED), "the bucket gives other batches than the disk"
        compare("the training feed", gtpipe.open(data), frames.FEED, set_delay)
        compare("the same, opened anew for each epoch", data, frames.FEED, set_delay)
        # With next to nothing to compute, little can hide the delay.
        small = gtpipe.process(local, f"{folder}/small", SHRINK, backend="cpu").destination
        data = server.upload(small, server.new_url())
        assert digest(data, None) == digest(small, None), "the bucket gives other batches than the disk"
        compare("frames of 160 x 120, with no steps", gtpipe.open(data), None, set_delay)
        count_requests(server, frames.solo_folder(options.work, COUNTED), set_delay)


if __name__ == "__main__":
    main()
