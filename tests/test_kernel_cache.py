import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gtpipe
from gtpipe._jit import HASHED_PACKAGES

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
    assert len(list((tmp_path / "cache").rglob("*.nbi"))) == 2


def test_the_progress_line_says_when_a_kernel_compiles_and_not_when_it_is_loaded(tmp_path):
    (script := tmp_path / "script.py").write_text(WITH_PROGRESS)
    environment = os.environ | {"GTPIPE_CACHE_DIR": str(tmp_path), "TTY_COMPATIBLE": "1", "TERM": "xterm"}
    first, second = (subprocess.run([sys.executable, script], env=environment, capture_output=True) for _ in range(2))
    assert b"compiling kernels" in first.stderr
    assert b"Writing" in second.stderr and b"compiling" not in second.stderr


def unhashed_imports(source):
    """The names that a module's compiled functions take from files whose changes the cache would not notice."""
    tree, imported, defined, compiled = ast.parse(source), set(), {}, []
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gtpipe."):
            if not node.module.startswith(HASHED_PACKAGES):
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
    assert unhashed_imports(stale) == {"SIZE"}
    root, found = Path(__file__).parents[1], {}
    for file in (*root.glob("perception/**/*.py"), *root.glob("pipelines/**/*.py")):
        source, module = file.read_text("utf-8"), ".".join(["gtpipe", *file.relative_to(root).parts])
        if "gtpipe._jit" in source and not module.startswith(HASHED_PACKAGES) and (names := unhashed_imports(source)):
            found[module] = names
    assert not found, f"Move these kernels, or what they use, into one of {HASHED_PACKAGES}."
