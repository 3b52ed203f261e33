"""`gtpipe.steps`: the built-in steps as classes."""

import pickle
import re
from pathlib import Path

import pytest
from law_sources import seeded, written
from law_steps import USES, Frame
from stepping import run, step

import gtpipe
from gtpipe.errors import UsageError
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.steps import STEPS


@pytest.mark.parametrize("name", STEPS)
def test_every_step_is_a_class_that_equals_its_table(name):
    (public,) = (each for each in gtpipe.steps.__all__ if each.lower() == name.replace("_", ""))
    settings = USES[name].busy(seeded(name), Frame())
    typed = getattr(gtpipe.steps, public)(**settings)
    as_table = load_pipeline([step(name, **settings)]).to_json()
    assert load_pipeline([typed]).to_json() == load_pipeline(pickle.loads(pickle.dumps(typed))).to_json() == as_table


def test_classes_and_tables_mix_in_a_pipeline(tmp_path):
    source, tables = written(tmp_path / "data"), [step("flip"), step("filter_objects", exclude="cone")]
    typed = run(source, gtpipe.steps.Flip(direction="Horizontal"), tables[1], columns="boxes2d")
    assert typed == run(source, *tables, columns="boxes2d") != run(source, tables[1], columns="boxes2d")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda steps: steps.Resize(widht=512), "Did you mean 'width'"),
        (lambda steps: steps.Resize(width="wide"), "'width' must be an integer"),
        (lambda steps: steps.Resize(width=0), "at least 1"),
        (lambda steps: steps.Resize(512), "by its name"),
        (lambda steps: steps.Letterbox(width=8), "needs the setting 'height'"),
        (lambda steps: steps.ColorJitter(), "Give 'brightness'"),
        (lambda steps: load_pipeline([steps.Flip]), r"Write Flip\(\)"),
    ],
)
def test_a_wrong_setting_is_refused_where_it_is_written(make, words):
    with pytest.raises(UsageError, match=words):
        make(gtpipe.steps)


PROGRAM = """\
import gtpipe
from gtpipe.steps import Cast, Flip, Letterbox, Points

good = [gtpipe.steps.Resize(width=512), Cast(input="a", to="float"), Points(frame="world"), Flip(leave=["a"])]
gtpipe.steps.Resize(widht=512)  # call-arg
gtpipe.steps.Resize(width="512")  # arg-type
gtpipe.steps.Rezise(width=512)  # attr-defined
Letterbox(width=512)  # call-arg
Points(frame="wrold")  # arg-type
"""


def test_mypy_finds_a_mistyped_key(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    (tmp_path / "program.py").write_text(PROGRAM)
    # Following the steps' imports would take a minute, and the types of their settings need none.
    followed = "[mypy-gtpipe,gtpipe.steps,gtpipe.pipelines.steps.declaration]\nfollow_imports = silent"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n{followed}")
    monkeypatch.setenv("MYPYPATH", str(Path(gtpipe.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    report, *_ = api.run(["--no-site-packages", "program.py"])
    marked = [(str(at), line.split("# ")[1]) for at, line in enumerate(PROGRAM.splitlines(), 1) if "#" in line]
    assert re.findall(r"program.py:(\d+): error: .*\[(.*)\]", report) == marked
