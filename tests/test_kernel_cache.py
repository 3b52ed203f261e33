import os
import shutil
import subprocess
import sys
from pathlib import Path

import gtpipe

KERNEL = """
from gtpipe._jit import kernel
from gtpipe.sentis.constant import VALUE

print(kernel("int64()")(lambda: VALUE)())
"""


def test_an_upgrade_that_changes_only_what_a_kernel_imports_compiles_it_again(tmp_path):
    unwanted = shutil.ignore_patterns("__pycache__", "cli", "perception", "pipelines", "sentis")
    package = shutil.copytree(Path(gtpipe.__file__).parent, tmp_path / "gtpipe", ignore=unwanted)
    for name in "sentis", "perception", "perception/store":
        (package / name).mkdir()
        (package / name / "__init__.py").touch()
    (package / "sentis" / "kernel.py").write_text(KERNEL)
    for value in 1, 2:
        (package / "sentis" / "constant.py").write_text(f"VALUE = {value}")
        environment = os.environ | {"GTPIPE_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-B", "-m", "gtpipe.sentis.kernel"]
        assert int(subprocess.check_output(command, cwd=tmp_path, env=environment)) == value
    assert len(list((tmp_path / "cache").rglob("*.nbi"))) == 2
