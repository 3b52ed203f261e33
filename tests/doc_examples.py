"""Runs the code blocks of the manual's pages as they are printed. docs/contributing/docs.md has the conventions."""

import contextlib
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import photo_sets
import renderer_runs
import tiny_models
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]

NOT_RUN = {
    "python -m pip install ": "It would change the environment. A test checks the extras that it names.",
    "make ": "It makes an environment. CI runs `make test`, and a test runs the recipe of `make demo`.",
    "ray start ": "It needs several machines. tests/scale starts a cluster on loopback instead.",
    "yolo detect train ": "Ultralytics takes several GB. tests/consumers loads the exports with it.",
}
"""How each command starts that the tests leave out, and why."""


def _real_photos(root):
    categories = [{"id": 1, "name": "football"}, {"id": 3, "name": "wooden box"}]
    objects = [[photo_sets.rectangle(5, 5, 20, 15, category_id=id_)] for id_ in (1, 3)]
    photo_sets.coco(root, objects, categories=categories)


def _yolo(path):
    tiny_models.saved(path, tiny_models.BOX_FINDER, metadata={"names": "{0: 'crate', 1: 'cone'}"})


STAND_INS = {
    "yolo.onnx": _yolo,
    "kubric_out": lambda root: renderer_runs.kubric(root, sequences=5),
    "real_photos": _real_photos,
}
"""What writes each of the other sources that a page may name."""


class Block(NamedTuple):
    place: str
    language: str
    code: str

    @property
    def commands(self):
        return self.code.splitlines() if self.language == "sh" else []

    @property
    def needs_gpu(self):
        return "--backend gpu" in self.code or 'backend="gpu"' in self.code


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text("utf-8"))


def blocks_of(page):
    code = (token for token in tokens_of(page) if token.type in ("fence", "code_block"))
    return [Block(f"{page}:{token.map[0] + 1}", token.info, token.content) for token in code]


def needs_services(page):
    return any("s3://" in block.code or "--ray-address" in block.code for block in blocks_of(page))


def run_blocks(blocks, folder):
    """Runs the blocks in order, in an empty folder made to look like a clone, and returns their Python variables."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("sample_data/solo", "run1", "run2"):
        shutil.copytree(ROOT / "sample_data" / "solo", folder / name)
    for name, write in STAND_INS.items():
        if any(name in block.code for block in blocks):
            write(folder / name)
    variables, printed = {"__name__": "example"}, ""
    with contextlib.chdir(folder):
        for block in blocks:
            try:
                printed = _run_block(block, variables, printed)
            except Exception as error:
                error.add_note(f"In the example at {block.place}")
                raise
    return variables


def _run_block(block, variables, printed_before):
    """Returns what the block prints."""
    match block.language:
        case "sh":
            return "".join(_run_command(line) for line in block.commands if not line.startswith(tuple(NOT_RUN)))
        case "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(block.code, block.place, "exec"), variables)
            return printed.getvalue()
        case "toml":
            _run_pipeline(block.code)
        case "output":
            _check_output(block.code, printed_before)
        case "json":
            json.loads(block.code)
        case _:
            assert block.language == "text", "Give the block a language that the tests know."
    return ""


def _run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "gtpipe":
        result = CliRunner().invoke(app, arguments, env={"COLUMNS": "200"}, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        return result.output
    assert program == "python", f"The tests cannot run: {line}"
    script, *arguments = arguments
    # The clone's own script, beside which numba has cached the ray-caster.
    ended = subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, f"{line}\n{ended.stderr}"
    return ended.stdout


def _run_pipeline(code):
    if named := re.match(r"# (\S+\.toml)\n", code):
        Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(named[1]).write_text(code, "utf-8")
    batch = next(gtpipe.batches("sample_data/solo", tomllib.loads(code), batch_size=1))
    assert len(batch["run"]) == 1


def _check_output(shown, printed):
    def loosened(text):
        return [" ".join(re.sub(r"\d+\.\d+", "#", line).split()) for line in text.splitlines()]

    missing = set(loosened(shown)) - {"", "...", *loosened(printed)}
    assert not missing, f"The page shows {sorted(missing)}, but the example prints:\n{printed}"
