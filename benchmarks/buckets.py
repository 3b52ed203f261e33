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


def serve(port, orders):
    """In a process of its own, so that it does not take the feed's GIL. Each order is a delay."""
    with FaultyProxy(port) as proxy:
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


def shuffled(src, epoch=0):
    return gtpipe.batches(src, frames.FEED, 32, shuffle=True, epoch=epoch)


def digest(src):
    hashed = xxhash.xxh3_128()
    for batch in shuffled(src):
        hashed.update(batch["image"].numpy())
        hashed.update(batch["instance"].numpy())
        hashed.update(repr([batch["sequence"], batch["boxes2d"], batch["camera"]]).encode())
    return hashed.digest()


def epoch_rate(src, epoch):
    started = time.perf_counter()
    return sum(batch.size for batch in shuffled(src, epoch)) / (time.perf_counter() - started)


def compare(name, src, set_delay):
    """By turns, so that both see the same machine."""
    rates = {0: [], DELAY: []}
    for epoch in range(ROUNDS):
        for delay, found in rates.items():
            set_delay(delay)
            found.append(epoch_rate(src, epoch))
    near, far = map(statistics.median, rates.values())
    print(f"{name:<44}{near:>6,.0f} frames/s, with the delay {far:>6,.0f}: {far / near:4.0%}", flush=True)


def main():
    options = frames.parser(__doc__).parse_args()
    solo = frames.solo_folder(options.work, options.frames)
    print(f"{options.frames:,} frames on {frames.machine(gpu=False)}, shared with the server and the proxy")
    with (
        tempfile.TemporaryDirectory(dir=options.work) as folder,
        S3Server(folder) as server,
        proxy_to(server) as set_delay,
    ):
        top = server.new_url()
        run, data = server.upload(solo, f"{top}/{solo.name}"), f"{top}/data"
        jobs = {
            "open SOLO": lambda: gtpipe.open(run),
            "convert SOLO to a dataset": lambda: gtpipe.convert(run, data),
            "open the dataset": lambda: gtpipe.open(data),
            "process it with feed.toml": lambda: gtpipe.process(data, f"{top}/small", frames.FEED, backend="cpu"),
            "export it as COCO": lambda: gtpipe.convert(data, f"{top}/coco", to="coco"),
            "open it and read one shuffled epoch": lambda: epoch_rate(data, 0),
        }
        set_delay(DELAY)
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            seconds, requests = time.perf_counter() - started, set_delay(DELAY)
            print(f"{name:<44}{seconds:>6.1f} s with the delay; requests: {dict(sorted(requests.items()))}", flush=True)
        assert digest(data) == digest(frames.dataset(solo)), "the bucket gives other batches than the disk"
        compare("batches of an open dataset", gtpipe.open(data), set_delay)
        compare("batches, opening it for each epoch", data, set_delay)


if __name__ == "__main__":
    main()
