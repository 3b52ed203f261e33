"""A command that stops in the middle of its job, for tests that interrupt or kill it."""


def pausing_after(shards):
    """A script with no `__main__` guard. It runs the command on processes, and waits for input after so many shards."""
    return f"""
from gtpipe.cli import main
from gtpipe.pipelines.runtime import processes
from gtpipe.pipelines.writing import shards
processes._FEWEST_ROWS = processes._LEAST_WORK = 0
add_shard = shards.Tracker.add_shard
def pausing(tracker, record):
    add_shard(tracker, record)
    if record.number == {shards - 1}:
        print("paused", flush=True)
        input()
shards.Tracker.add_shard = pausing
main()
"""
