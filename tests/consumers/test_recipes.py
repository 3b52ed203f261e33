"""The commands and the code of the pages about training, run as they stand."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gtpipe.cli.commands import app

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_the_recipes_run(sample, tmp_path, monkeypatch):
    for name, folder in {"run1": sample, "run2": sample, "examples": ROOT / "examples"}.items():
        shutil.copytree(folder, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    text, names = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("recipes.md", "pytorch.md")), {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                result = CliRunner().invoke(app, shlex.split(line)[1:])
                assert result.exit_code == 0, result.output
    assert names["mask"].any() and len(names["cloud"]) and len(names["images"]) == len(names["targets"])
    assert all(Path(each).exists() for each in ("report.html", "yolo/data.yaml", "world/train"))
