"""What the command line says: options as flags, and a message in place of a traceback."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gtpipe.cli.flags import flag_for, with_flags
from gtpipe.pipelines.writing.options import ProcessOptions

FLAGS = set(map(flag_for, inspect.signature(ProcessOptions).parameters))

# Ctrl-C arrives while a module loads. NumPy's and Arrow's compiled modules then raise an ImportError instead.
INTERRUPTED = """
import signal, sys

class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[-1]:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                if name == "numpy":
                    raise ImportError("failed to import") from None
                raise

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
from gtpipe.cli import main
main()
"""


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("Pass `overwrite=True`, or `classes=`.", "Pass --overwrite, or --classes."),
        ("`split_by='time'` `depth_scale=14`", "--split-by time --depth-scale 14"),
        ("`split='train=0.8,val=0.2'`", "--split train=0.8,val=0.2"),
        ("`kinds={'photo': 'rgb'}`", "--kind photo=rgb"),
        ("`pick='bounding box'`", '--pick "bounding box"'),
        ("`gtpipe info`, `size=3` and `to=be or not`", "`gtpipe info`, `size=3` and `to=be or not`"),
    ],
)
def test_a_keyword_is_printed_as_its_flag(written, printed):
    assert with_flags(written) == printed


def test_no_message_of_the_library_names_a_flag():
    root, found = Path(__file__).parents[2], []
    for file in (file for package in ("perception", "pipelines", "sentis") for file in root.glob(f"{package}/**/*.py")):
        if "--" in (source := file.read_text("utf-8")):
            nodes = list(ast.walk(ast.parse(source)))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
            flags = re.findall(r"(?<![\w-])--[a-z][a-z-]+", " ".join(texts))
            found += [(file.name, flag) for flag in flags if flag in FLAGS]
    assert not found, "Write these as keywords in backticks: see cli/flags.py."


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_an_import(module):
    ended = subprocess.run([sys.executable, "-c", INTERRUPTED, "info", module], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.strip()) == (130, "error: Interrupted.")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is always full.")
@pytest.mark.parametrize("command", ["--version", "steps"])
def test_output_to_a_full_disk(command):
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run([sys.executable, "-m", "gtpipe", command], stdout=full, stderr=subprocess.PIPE)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1 and line.startswith(b"error: ") and b"No space left" in line
