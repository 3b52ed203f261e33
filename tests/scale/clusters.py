"""A Ray cluster of two nodes that reaches nothing but loopback. The benchmarks use it too.

Left to its defaults, Ray contacts cloud metadata addresses and a usage server, even with statistics off.
"""

import contextlib
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import psutil

# Ray reads some of these when it is imported, so take `ray` from this module.
if "ray" in sys.modules:
    raise RuntimeError("Ray was imported before the settings that keep it on loopback.")
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token")
ray = importlib.import_module("ray")


@contextlib.contextmanager
def started(*nodes, **environment):
    """Each node is its options for Ray. Meanwhile, this process and its children can join."""
    outward = [name for name, state in psutil.net_if_stats().items() if state.isup and name != "lo"]
    if outward and sys.platform == "linux":
        raise RuntimeError(f"{outward} could lead outside. Run this through tests/scale/loopback-only.")
    with tempfile.TemporaryDirectory(prefix="ray") as home, socket.socket() as reports:
        reports.bind(("127.0.0.1", 0))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # skips the metadata probes
        url = f"http://127.0.0.1:{reports.getsockname()[1]}"
        settings = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_REPORT_URL": url}
        # In a process of its own, so that this one joins as a user's would.
        command = [sys.executable, __file__]
        with (
            mock.patch.dict(os.environ, settings),
            subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | environment) as keeper,
        ):
            yield Running(keeper, nodes)


class Running:
    def __init__(self, keeper, nodes):
        self._keeper = keeper
        for node in nodes:
            self.address = self._ask(node)

    @contextlib.contextmanager
    def one_more_node(self, **options):
        self._ask(options)
        try:
            yield
        finally:
            self._ask(None)

    def _ask(self, node):
        print(json.dumps(node), file=self._keeper.stdin, flush=True)
        address = self._keeper.stdout.readline().strip()
        assert address, "Ray did not start"
        return address


def _keep():
    """Each line of stdin adds a node, or with null removes the newest. The cluster ends with stdin."""
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), []
    usual = {"include_dashboard": False, "num_gpus": 0, "object_store_memory": 80 << 20}
    try:
        for options in map(json.loads, sys.stdin):
            if options is None:
                cluster.remove_node(nodes.pop(), allow_graceful=True)
            else:
                nodes.append(cluster.add_node(**usual | options))
            print(cluster.address, flush=True)
    finally:
        rest = psutil.Process().children(recursive=True)
        for process in rest:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(rest, timeout=10)


if __name__ == "__main__":
    _keep()
