"""Runs on a cluster of two nodes, with local paths."""

import json
import shutil
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from clusters import ray
from outputs import exported
from ray_runs import CAPTURES, STEPS, cli, connected
from rows import rows_of
from scenes import holed_video

import gtpipe
from gtpipe.errors import ArgumentError, BackendError, ClusterError, DataError, PipelineError
from gtpipe.perception.exporters.registry import FORMATS
from gtpipe.pipelines.writing.executors.ray import tasks

STEP_FILE = """
FACTOR = 3

def scaled(ops, x):
    return ops.mul(x, FACTOR)
"""


def values(dataset):
    return np.array([row["x"] for row in gtpipe.open(dataset)])


class TestInAProgramThatUsesRay:
    @pytest.fixture(scope="class")
    @classmethod
    def address(cls, cluster):
        with connected(cluster) as address:
            yield address
            assert ray.is_initialized()

    def test_the_rows_and_the_result_are_those_of_a_local_run(self, address, long_run, tmp_path):
        options, told = {"seed": 5, "split": "train=0.7,val=0.3"}, []
        here = gtpipe.process(long_run, tmp_path / "here", STEPS, backend="cpu", **options)
        there = gtpipe.process(
            long_run, tmp_path / "there", STEPS, ray_address=address, progress=lambda *now: told.append(now), **options
        )
        assert rows_of(there.destination) == rows_of(here.destination)
        for name in ("read", "written", "splits", "warnings", "backend", "bytes_written", "plan"):
            assert getattr(there, name) == getattr(here, name)
        assert "2 at a time, on the Ray cluster that this program had joined" in there.notes[0]
        done = [done for doing, done, total in told if (doing, total) == ("Writing", CAPTURES)]
        assert done == sorted(set(done)) and len(done) == 6 and done[-1] == CAPTURES

    def test_partners_and_photos_are_those_of_a_local_run(self, address, long_run, sample, tmp_path):
        steps = [{"use": "background", "source": sample}, {"use": "mosaic", "width": 32, "height": 32}]
        pipeline, options = (
            {"keep": ["rgb", "boxes2d"], "step": steps},
            {"backend": "cpu", "split": "train=0.7,val=0.3"},
        )
        here = gtpipe.process(long_run, tmp_path / "here", pipeline, **options)
        there = gtpipe.process(long_run, tmp_path / "there", pipeline, ray_address=address, **options)
        assert rows_of(there.destination) == rows_of(here.destination)

    @pytest.mark.parametrize("to", FORMATS)
    def test_every_export_has_the_bytes_of_a_local_one(self, address, to, sample, tmp_path):
        options = {"to": to, "split": "train=0.5,val=0.5", "upright": to == "kitti"}
        results = [
            gtpipe.convert(sample, tmp_path / name, ray_address=where, **options)
            for name, where in (("here", None), ("there", address))
        ]
        assert exported(tmp_path / "there") == exported(tmp_path / "here")
        assert (results[1].warnings, results[1].notes[1:]) == (results[0].warnings, results[0].notes)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["here", "there"]

    def test_files_that_an_export_renames_at_its_end(self, address, tmp_path):
        data = holed_video(tmp_path / "data", [3, 35])
        for name, where in ("here", None), ("there", address):
            gtpipe.convert(data, tmp_path / name, to="mot", ray_address=where)
        assert exported(tmp_path / "there") == exported(tmp_path / "here")

    def test_damage_stops_the_run_or_is_skipped(self, address, long_run, tmp_path):
        run = shutil.copytree(long_run, tmp_path / "solo")
        (run / "sequence.9" / "step1.camera.png").write_bytes(b"no image")
        with pytest.raises(DataError, match=r"^\S*sequence\.9.step1\.camera\.png: .*`on_error='skip'`\.$"):
            gtpipe.convert(run, tmp_path / "out", ray_address=address)
        assert not (tmp_path / "out").exists()
        result = gtpipe.convert(run, tmp_path / "out", on_error="skip", ray_address=address)
        assert result.written == CAPTURES - 1 and "sequence 9, step 1" in result.skipped[0].what

    def test_strict_holds_on_the_workers(self, address, tmp_path):
        gtpipe.write(tmp_path / "data", [{"rgb": np.zeros((2, 2, 3), "u1")}, {"rgb": None}], kinds={"rgb": "rgb"})
        with pytest.raises(DataError, match=r"no image.*`strict=True`"):
            gtpipe.convert(tmp_path / "data", tmp_path / "out", to="images", strict=True, ray_address=address)

    def test_a_run_that_was_begun_here_resumes_there(self, address, numbers, tmp_path):
        def progress(doing, done, total):
            if doing == "Writing" and done == total:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            gtpipe.convert(numbers, tmp_path / "out", progress=progress, workers=1)
        assert 0 < gtpipe.convert(numbers, tmp_path / "out", ray_address=address).resumed < CAPTURES
        assert np.array_equal(values(tmp_path / "out"), np.load(numbers))

    def test_tasks_in_flight_are_bounded(self, address, tmp_path):
        np.save(tmp_path / "x.npy", np.zeros((12 * 32, 1)))
        ahead = []

        def progress(doing, done, total):
            if doing == "Writing" and done == 32:
                threading.Event().wait(1)  # time enough for the workers to write all twelve
                ahead.append(len(list((tmp_path / "out" / "captures").iterdir())))

        gtpipe.convert(tmp_path / "x.npy", tmp_path / "out", ray_address=address, progress=progress)
        assert ahead == [4]

    @pytest.mark.parametrize(("needs", "grace", "fate"), [(0.3, 60, "finished"), (60, 0.1, "cancelled")])
    def test_a_stop_cancels_only_tasks_that_go_on(self, address, needs, grace, fate, tmp_path, monkeypatch):
        monkeypatch.setattr(tasks, "_GRACE_SECONDS", grace)

        def task(is_first):
            if is_first:
                while not (tmp_path / "started").exists():
                    time.sleep(0.01)
                return
            try:
                (tmp_path / "started").touch()
                for _ in range(int(needs * 100)):
                    time.sleep(0.01)
            except KeyboardInterrupt:
                (tmp_path / "cancelled").touch()
                raise
            (tmp_path / "finished").touch()

        results = tasks.run_tasks(task, [(True, {}), (False, {})], lambda: 1, pytest.fail)
        next(results)
        results.close()
        assert {path.name for path in tmp_path.iterdir()} == {"started", fate}

    @pytest.mark.parametrize("use", ["my_steps.py:scaled", "my_steps:scaled"])
    def test_a_step_in_a_file_that_workers_lack(self, address, use, numbers, tmp_path, monkeypatch):
        (tmp_path / "my_steps.py").write_text(STEP_FILE)
        (tmp_path / "steps.toml").write_text(f'[[step]]\nuse = "{use}"\ninput = "x"')
        monkeypatch.syspath_prepend(tmp_path)

        def progress(*_):
            (tmp_path / "my_steps.py").unlink(missing_ok=True)

        gtpipe.process(numbers, tmp_path / "out", tmp_path / "steps.toml", ray_address=address, progress=progress)
        assert np.array_equal(values(tmp_path / "out"), 3 * np.load(numbers))

    def test_a_step_sees_what_the_program_has_set_in_its_modules(self, address, numbers, tmp_path, monkeypatch):
        (tmp_path / "my_settings.py").write_text("GAIN = 1")
        monkeypatch.syspath_prepend(tmp_path)
        settings = __import__("my_settings")
        settings.GAIN = 5
        steps = [{"use": lambda x: x * settings.GAIN, "numpy": True, "input": "x"}]
        gtpipe.process(numbers, tmp_path / "out", steps, ray_address=address)
        assert np.array_equal(values(tmp_path / "out"), 5 * np.load(numbers))

    def test_a_step_that_cannot_reach_the_workers(self, address, numbers, tmp_path, monkeypatch):
        (packages := tmp_path / "site-packages").mkdir()
        (packages / "my_helpers.py").write_text(STEP_FILE)
        monkeypatch.syspath_prepend(packages)
        helpers, lock = __import__("my_helpers"), threading.Lock()
        for function, error, words in (
            (lambda ops, x: helpers.scaled(ops, x), ClusterError, "No module named 'my_helpers'.*py_modules"),
            (lambda ops, x: lock and x, PipelineError, "cannot be sent.*lock"),
        ):
            with pytest.raises(error, match=words):
                gtpipe.process(numbers, tmp_path / "out", [{"use": function, "input": "x"}], ray_address=address)
        assert not (tmp_path / "out").exists()

    @pytest.mark.skipif(sys.platform != "linux", reason="needs a path that means something else in each process")
    def test_paths_that_workers_cannot_see(self, address, numbers, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(ClusterError, match=r"cannot see /proc/self/cwd/x\.npy\. Use a bucket"):
            gtpipe.convert("/proc/self/cwd/x.npy", "out", ray_address=address)
        # The workers have a folder of that name too, but it is another.
        with pytest.raises(ClusterError, match="cannot see /proc/self/cwd/out"):
            gtpipe.convert(numbers, "/proc/self/cwd/out", ray_address=address)
        assert list(tmp_path.iterdir()) == [numbers]
        assert gtpipe.convert("x.npy", "out", ray_address=address).written == CAPTURES

    def test_what_the_cluster_does_not_have(self, address, numbers, tmp_path):
        with pytest.raises(BackendError, match=r"no GPU in the Ray cluster.*`backend='cpu'`"):
            gtpipe.process(numbers, tmp_path / "out", None, backend="gpu", ray_address=address)
        with pytest.raises(ArgumentError, match="more than 1"):
            gtpipe.convert(numbers, tmp_path / "out", workers=2, ray_address=address)

    def test_a_gpu_is_asked_for_each_task(self, address, cluster, numbers, tmp_path):
        def arrive():
            from gtpipe.pipelines.backends import choice

            asked = ray.get_runtime_context().get_assigned_resources()
            (tmp_path / "asked.json").write_text(json.dumps(asked))
            choice.CUDABackend = lambda *_: choice.CPUBackend()
            return lambda ops, x: ops.neg(x)

        class OnTheCpuInstead:
            """A step that calls `arrive` on the worker that unpickles it."""

            def __call__(self, ops, x):
                return ops.neg(x)

            def __reduce__(self):
                return arrive, ()

        np.save(numbers, np.load(numbers)[:8])
        steps = [{"use": OnTheCpuInstead(), "input": "x"}]
        with cluster.one_more_node(num_cpus=2, num_gpus=1):  # only a number: no GPU is behind it
            result = gtpipe.process(numbers, tmp_path / "out", steps, backend="gpu", ray_address=address)
            with pytest.raises(BackendError, match=r"The Ray worker on .*`backend='cpu'`"):
                gtpipe.process(numbers, tmp_path / "none", None, backend="gpu", ray_address=address)
            chosen = gtpipe.process(numbers, tmp_path / "none", None, dry_run=True, ray_address=address)
        assert json.loads((tmp_path / "asked.json").read_text()) == {"CPU": 2, "GPU": 1}
        assert result.backend == "gpu" and np.array_equal(values(result.destination), -np.load(numbers))
        assert chosen.backend == "cpu" and "gpu-cu12 extra" in chosen.notes[0]


def test_a_step_of_the_main_script_and_a_connection_of_gtpipes_own(cluster, numbers, tmp_path):
    call = "gtpipe.process('x.npy', 'out', [{'use': scaled, 'input': 'x'}], ray_address=sys.argv[1])"
    (tmp_path / "job.py").write_text(f"import gtpipe, ray, sys\n{STEP_FILE}\n{call}\nprint(ray.is_initialized())")
    ended = subprocess.run([sys.executable, "job.py", cluster.address], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("False\n", "")
    assert np.array_equal(values(tmp_path / "out"), 3 * np.load(numbers))


@pytest.mark.parametrize(
    ("code", "words"),
    [("__version__ = '0.0.1'", "has gtpipe 0.0.1"), ("raise ModuleNotFoundError('gone')", "cannot import gtpipe")],
)
def test_workers_with_another_gtpipe_or_none(cluster, code, words, numbers, tmp_path):
    def install():
        import importlib.util

        class Finder:
            @staticmethod
            def find_spec(name, *_):
                return importlib.util.spec_from_file_location(name, other) if name == "gtpipe" else None

        sys.meta_path.insert(0, Finder)

    (other := tmp_path / "other.py").write_text(code)
    words += f".* Install gtpipe {gtpipe.__version__} on every machine"
    with connected(cluster, worker_process_setup_hook=install), pytest.raises(ClusterError, match=words):
        gtpipe.convert(numbers, tmp_path / "out", ray_address=cluster.address)
    assert not (tmp_path / "out").exists()


def test_an_address_where_there_is_no_cluster(numbers, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*silent.getsockname())
        ended = cli("convert", numbers, tmp_path / "out", "--ray-address", address)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1 and f"No Ray cluster answers at '{address}'" in line and "refused" in line


def test_a_port_that_is_another_programs(cluster, lasting_proxy, numbers, tmp_path):
    address = lasting_proxy.endpoint.removeprefix("http://")  # a web server, as Ray's dashboard is
    ended = cli("convert", numbers, tmp_path / "out", "--ray-address", address)  # which gives up after two minutes
    assert ended.returncode == 1 and "Check that the port is the head's" in ended.stderr.splitlines()[-1]


def test_a_driver_on_no_machine_of_the_cluster(cluster, numbers, tmp_path, monkeypatch):
    def init(*arguments, **options):
        raise RuntimeError("No node info found.")  # for which Ray itself takes a minute

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(ClusterError, match=f"No node info found.*ray start --address={cluster.address}"):
        gtpipe.convert(numbers, tmp_path / "out", ray_address=cluster.address)
