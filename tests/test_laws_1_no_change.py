"""Law 1: a step that changes nothing changes nothing."""

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_exports import FORMATS, formats_for, read_export
from law_sources import RENDERERS, SOURCES, family_scene, fresh, processed, seeded, solo
from law_steps import DERIVING, USES, dealt, idle, usable
from rows import rows_of

import gtpipe
from gtpipe.perception.exporters import registry as exporters
from gtpipe.perception.readers.registry import READERS
from gtpipe.pipelines.steps import STEPS

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")


def test_laws_know_every_step_exporter_and_reader():
    assert USES.keys() == STEPS.keys()
    assert FORMATS.keys() == exporters.FORMATS.keys()
    # Loose files of tensors have no labels until the user declares some, as the source "written" does.
    # A folder of photos has none at all.
    assert {*SOURCES, *RENDERERS} - {"written"} == READERS.keys() - {"tensors", "photos"}


@pytest.mark.parametrize("kind", SOURCES)
def test_idle_steps_keep_every_value_and_declaration(tmp_path, kind):
    source = SOURCES[kind](tmp_path / "run", scene=family_scene)
    schema, rows = gtpipe.open(source).schema, rows_of(source)
    for chain in dealt(seeded(1), USES, 4):
        # boxes_from_mask is idle only if the source says which objects are parts of which.
        names = [
            name for name in usable(chain, schema) if name != "boxes_from_mask" or kind in ("solo", "dataset", "npz")
        ]
        result = processed(source, tmp_path, idle(names))
        for before, after in zip(rows, rows_of(result), strict=True):
            for name in schema:
                assert after[name] == before[name], f"{name} was changed by {names}"
        assert [gtpipe.open(result).schema[name] for name in schema] == list(schema.values()), names


@pytest.mark.parametrize("column", ["points", "normal", "depth"])
def test_an_idle_op_changes_nothing_for_the_steps_after_it(tmp_path, column):
    source = solo(tmp_path / "run")
    first, clip, flip = (
        {"use": "points"},
        {"use": "ops.clip", "input": column, "min": -1e9, "max": 1e9},
        {"use": "flip"},
    )
    plain, clipped = (
        gtpipe.open(processed(source, tmp_path, {"keep": [column], "step": [first] * (column == "points") + steps}))
        for steps in ([flip], [clip, flip])
    )
    for expected, row in zip(plain, clipped, strict=True):
        np.testing.assert_array_equal(row[column].numpy(), expected[column].numpy())
    assert clipped.schema[column] == plain.schema[column]


@pytest.mark.parametrize("kind", SOURCES)
def test_idle_steps_change_no_export(tmp_path, kind):
    source, rng = SOURCES[kind](tmp_path / "run", scene=family_scene), seeded(kind)
    columns = gtpipe.open(source).columns
    names = usable([name for name in USES if name not in (*DERIVING, "boxes_from_mask")], columns)
    copies = [processed(source, tmp_path, idle(chain)) for chain in dealt(seeded(1), names, 2)]
    for format in formats_for(columns):
        plain, idled = (
            read_export(format, gtpipe.convert(each, fresh(tmp_path), to=format, split="train=1").destination)
            for each in (source, rng.choice(copies))
        )
        assert len(plain) == 3
        for expected, frame in zip(plain, idled, strict=True):
            np.testing.assert_equal(vars(frame), vars(expected), err_msg=format)
