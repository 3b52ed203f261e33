"""What the tests on Ray share."""

import contextlib
import logging
import subprocess
import sys

from clusters import ray

CAPTURES = 136  # five shards
STEPS = [{"use": "random_flip"}, {"use": "ops.neg", "input": "depth"}]


@contextlib.contextmanager
def connected(cluster, **runtime_env):
    """As a program that uses Ray itself. Its runs share workers, which saves starting new ones for each."""
    ray.init(cluster.address, logging_level=logging.ERROR, runtime_env=runtime_env)
    try:
        yield cluster.address
    finally:
        ray.shutdown()


def command(*arguments):
    return [sys.executable, "-m", "gtpipe", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=120, **options)
