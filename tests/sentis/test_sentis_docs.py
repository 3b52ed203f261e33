import re
import runpy
import tomllib

import pytest

import gtpipe


@pytest.fixture
def docs(pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    return pytestconfig.rootpath / "docs"


def blocks(docs, language):
    found = re.findall(rf"```{language}\n(.*?)```", (docs / "sentis.md").read_text("utf-8"), re.DOTALL)
    assert found
    return found


def test_the_list_of_ops_is_current(docs):
    written = runpy.run_path(str(docs / "ops_page.py"))["page"]()
    assert (docs / "ops.md").read_text("utf-8") == written, "Run `make docs`."


def test_the_examples_run_and_their_assertions_hold(docs):
    for code in blocks(docs, "python"):
        exec(code, {})


def test_the_example_pipeline_runs(docs, stored):
    (text,) = blocks(docs, "toml")
    batch = next(gtpipe.batches(stored, tomllib.loads(text), batch_size=1))
    assert (batch["far"].numpy() >= batch["depth"].numpy()).all()
    assert (batch["background"].numpy() == (batch["far"].numpy() > 10)).all()
