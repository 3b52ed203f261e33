"""The package as users install it. Dependencies are borrowed from this environment, so nothing is downloaded."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS = "cli", "perception", "pipelines", "sentis"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("gtpipe", *LAYERS):
        shutil.copytree(
            ROOT / name, folder / "source" / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, folder / "source"], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_and_only_gtpipe(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (file for layer in LAYERS for file in (ROOT / layer).rglob("*.*") if "__pycache__" not in file.parts)
    expected = {f"gtpipe/{file.relative_to(ROOT).as_posix()}" for file in files}
    own = (file for folder in ("gtpipe", "gtpipe/torch") for file in (ROOT / folder).glob("*.*"))
    assert names == expected | {file.relative_to(ROOT).as_posix() for file in own}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_runs_the_main_job(origin, wheel, sample, feed, tmp_path, monkeypatch):
    if origin == "git" and not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    requirement = wheel if origin == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement], check=True)
    monkeypatch.chdir(tmp_path)
    # -S leaves out the editable install, which a .pth file sets up.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), sysconfig.get_path("purelib")]))

    def python(*arguments):
        return subprocess.check_output([sys.executable, "-S", *arguments], text=True)

    assert Path(python("-c", "import gtpipe.sentis as s; print(s.__file__)").strip()).is_relative_to(site)
    python("-m", "gtpipe", "convert", sample, "data")
    python("-m", "gtpipe", "process", "data", "small", "--pipeline", feed, "--backend", "cpu")
    assert "images (4, 3, 384, 512)" in python(ROOT / "examples" / "read_back.py", "small")
