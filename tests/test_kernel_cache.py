import ast
import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gtpipe
from gtpipe import _jit, _kernel_cache
from gtpipe._jit import hashed_packages

KERNEL = """
from gtpipe._jit import kernel
from gtpipe.sentis.constant import VALUE

print(kernel("int64()")(lambda: VALUE)())
"""

WITH_PROGRESS = """
import time
from gtpipe import _jit
from gtpipe.cli.terminal import reporting

def one():
    return 1

with reporting() as progress, _jit.watching(lambda change: time.sleep(0.3)):  # long enough for the line to be drawn
    progress("Writing", 0, 1)
    _jit.compile_kernel(one, "int64()")
"""

# The main thread forks while another compiles an op, which the child then runs.
FORKING = """
import os, signal, threading
from gtpipe import _jit
from gtpipe.sentis import CPUOps, TensorFloat

ops, compiling = CPUOps(threads=1), threading.Event()
def run():
    return ops.neg(TensorFloat(2.0)).numpy() == -2

def fork():
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(0 if run() else 1)
    return child

with _jit.watching(lambda change: compiling.set()):
    threading.Thread(target=run).start()
    compiling.wait()
    print(os.waitpid(fork(), 0)[1])
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GTPIPE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def successor(number):
    return number + 1


def compiles():
    """Get a kernel as a new process would, check it, and say whether it had to be compiled."""
    changes = []
    with _jit.watching(changes.append):
        assert _jit.compile_kernel(successor, "int64(int64)")(41) == 42
    return bool(changes)


def refuse(error):
    def refused(*arguments, **options):
        raise OSError(error, os.strerror(error))

    return refused


@pytest.mark.parametrize(
    "damage",
    [lambda saved: b"", lambda saved: saved[:-1], lambda saved: saved[:1024] + bytes(1024) + saved[2048:]],
    ids=["empty", "cut", "zeros"],
)
def test_a_damaged_kernel_is_compiled_again_and_replaced(cache, damage):
    assert compiles()
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert compiles() and not compiles()


def test_a_kernel_that_numba_cannot_load_is_compiled_again(cache, monkeypatch):
    monkeypatch.setattr(_kernel_cache, "load", lambda key: b"no pickle")
    assert compiles()


def test_one_kernels_file_is_not_taken_for_another(cache):
    _kernel_cache.save("one", b"1")
    (first,) = cache.iterdir()
    _kernel_cache.save("two", b"2")
    (second,) = set(cache.iterdir()) - {first}
    shutil.copy(first, second)
    assert (_kernel_cache.load("one"), _kernel_cache.load("two")) == (b"1", None)


@pytest.mark.parametrize(("call", "error"), [("write_bytes", errno.ENOSPC), ("replace", errno.EACCES)])
def test_a_full_disk_or_a_file_that_another_process_holds_stops_nothing(cache, monkeypatch, call, error):
    monkeypatch.setattr(Path, call, refuse(error))
    assert compiles()
    assert not list(cache.iterdir())


def test_a_cache_that_cannot_be_made_stops_nothing(cache):
    cache.touch()
    assert compiles()


def test_a_warm_cache_is_used_where_nothing_can_be_written(cache, monkeypatch):
    assert compiles()
    os.utime(*cache.iterdir(), (0, 0))
    for owner, call in (Path, "write_bytes"), (Path, "mkdir"), (os, "utime"):  # permissions would not stop root
        monkeypatch.setattr(owner, call, refuse(errno.EROFS))
    assert not compiles()


def test_only_our_own_files_that_were_long_unused_are_deleted(cache):
    for key in "used", "unused":
        _kernel_cache.save(key, b"code")
    others = [cache / name for name in ("notes.txt", "gtpipe-mine.kernel", f"gtpipe-{'0' * 32}.kernel.bak")]
    left_by_a_kill = cache / f"gtpipe-{'0' * 32}.kernel.{'1' * 32}"
    for file in *others, left_by_a_kill:
        file.touch()
    for file in cache.iterdir():
        os.utime(file, (time.time() - 31 * 24 * 3600,) * 2)
    assert _kernel_cache.load("used") == b"code"
    subprocess.run([sys.executable, "-c", "from gtpipe._kernel_cache import save; save('new', b'code')"], check=True)
    assert [_kernel_cache.load(key) for key in ("used", "unused", "new")] == [b"code", None, b"code"]
    assert all(file.exists() for file in others) and not left_by_a_kill.exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork here.")
def test_a_child_that_is_forked_during_a_compile_can_run_the_same_op(cache):
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", FORKING], text=True).split() == ["0"]


def test_an_upgrade_that_changes_only_what_a_kernel_imports_compiles_it_again(tmp_path):
    unwanted = shutil.ignore_patterns("__pycache__", "cli", "perception", "pipelines", "sentis")
    package = shutil.copytree(Path(gtpipe.__file__).parent, tmp_path / "gtpipe", ignore=unwanted)
    for name in "sentis", "perception", "perception/codecs":
        (package / name).mkdir()
        (package / name / "__init__.py").touch()
    (package / "sentis" / "kernel.py").write_text(KERNEL)
    for value in 1, 2:
        (package / "sentis" / "constant.py").write_text(f"VALUE = {value}")
        environment = os.environ | {"GTPIPE_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-B", "-m", "gtpipe.sentis.kernel"]
        assert int(subprocess.check_output(command, cwd=tmp_path, env=environment)) == value
    assert len(list((tmp_path / "cache").glob("*.kernel"))) == 2


def test_the_progress_line_says_when_a_kernel_compiles_and_not_when_it_is_loaded(tmp_path):
    (script := tmp_path / "script.py").write_text(WITH_PROGRESS)
    environment = os.environ | {"GTPIPE_CACHE_DIR": str(tmp_path), "FORCE_COLOR": "1", "TERM": "xterm"}
    first, second = (subprocess.run([sys.executable, script], env=environment, capture_output=True) for _ in range(2))
    assert b"compiling kernels" in first.stderr
    assert b"Writing" in second.stderr and b"compiling" not in second.stderr


def unhashed_imports(source, packages):
    """The names that a module's compiled functions take from files whose changes the cache would not notice."""
    tree, imported, defined, compiled = ast.parse(source), set(), {}, []
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gtpipe."):
            if not node.module.startswith(packages):
                imported |= {alias.asname or alias.name for alias in node.names}
        elif isinstance(node, ast.Assign):
            defined |= {name: [node.value] for name in names_in(node.targets)}
        elif isinstance(node, ast.FunctionDef):
            defined[node.name] = node.body
            if "kernel" in names_in(node.decorator_list):
                compiled.append(node.name)
    used = set()
    while compiled:
        used.add(name := compiled.pop())
        compiled += names_in(defined.get(name, [])) - used
    return used & imported


def names_in(nodes):
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def test_kernels_use_only_their_own_module_and_the_hashed_packages():
    stale = "from gtpipe.other import SIZE\n_TWICE = 2 * SIZE\n@kernel('int64()')\ndef twice(): return _TWICE"
    assert unhashed_imports(stale, ("gtpipe.sentis",)) == {"SIZE"}
    root, found = Path(__file__).parents[1], {}
    for file in (*root.glob("perception/**/*.py"), *root.glob("pipelines/**/*.py")):
        source, module = file.read_text("utf-8"), ".".join(["gtpipe", *file.relative_to(root).parts])
        packages = hashed_packages(module)
        if (
            "gtpipe._jit" in source
            and not module.startswith(packages)
            and (names := unhashed_imports(source, packages))
        ):
            found[module] = names
    assert not found, "Move what these kernels use into their own module, or into one of its `hashed_packages`."
