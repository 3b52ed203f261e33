"""The options that `convert`, `process`, `write` and the command line share."""

import inspect
import re

import numpy as np
import pytest
from rows import rows_of
from small_runs import write_solo
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app

OF_ALL = "to split split_seed split_by resplit classes layout overwrite workers progress"
OF_CONVERT = f"{OF_ALL} pick masks jpeg depth_scale lidar upright on_error strict tensors kinds images ray_address"
OF_CONVERT += " where append"
DOCUMENTED = {
    "convert": ("src dst", OF_CONVERT),
    "process": ("src dst pipeline", f"{OF_CONVERT} backend device gpu_memory dry_run seed"),
    "write": ("dst rows", f"{OF_ALL} kinds labels joints cameras masks"),
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_each_parameter_is_in_the_signature_and_the_docstring(name):
    function, (positional, keywords) = getattr(gtpipe, name), map(str.split, DOCUMENTED[name])
    parameters = inspect.signature(function).parameters.values()
    assert [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == positional
    assert {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} == set(keywords)
    documented = function.__doc__.partition("Args:")[2].partition("Returns:")[0]
    assert set(re.findall(r"^    (\w+): \S", documented, re.MULTILINE)) == {*positional, *keywords}


@pytest.mark.parametrize("name", ["convert", "process"])
def test_the_command_has_every_option_of_the_function(name):
    help = CliRunner().invoke(app, [name, "--help"]).stdout
    flags = {"tensors": "tensor", "kinds": "kind", "progress": "help"}
    wanted = {flags.get(each, each.replace("_", "-")) for each in DOCUMENTED[name][1].split()}
    assert set(re.findall(r"^  (?:-h, )?--([\w-]+)", help, re.MULTILINE)) - {"pipeline"} == wanted
    assert "stop|skip" in help and "kitti" in help


def test_an_unknown_or_missing_parameter_is_named(sample, tmp_path):
    with pytest.raises(gtpipe.ArgumentTypeError, match=r"^convert\(\): .*'overwite'\. Did you mean 'overwrite'\?$"):
        gtpipe.convert(sample, tmp_path / "out", overwite=True)
    with pytest.raises(gtpipe.ArgumentTypeError, match=r"^write\(\): .*'strict'"):
        gtpipe.write(tmp_path / "out", [{"x": 1}], strict=True)
    with pytest.raises(gtpipe.ArgumentTypeError, match=r"^process\(\): missing .*'pipeline'"):
        gtpipe.process(src=sample, dst=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_dataset_is_a_source(stored, tmp_path):
    part = gtpipe.open(stored, columns=["rgb"])[2:6]
    result = gtpipe.process(part, tmp_path / "out", [{"use": "flip"}], split="train=0.5,val=0.5")
    written = gtpipe.open(result.destination)
    assert written.columns == [*part.columns, "split"] and result.splits == {"train": 2, "val": 2}
    assert all(np.array_equal(new["rgb"], np.fliplr(old["rgb"])) for new, old in zip(written, part, strict=True))


def test_a_list_of_datasets_is_a_source(stored, tmp_path):
    whole = gtpipe.open(stored)
    assert rows_of(gtpipe.convert([whole[:4], whole[4:]], tmp_path / "out").destination) == rows_of(stored)
    with pytest.raises(gtpipe.ArgumentError, match="holds the source"):
        gtpipe.convert(gtpipe.open(tmp_path / "out"), tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("declared", [{}, {"kinds": {"rgb": "image"}}, {"labels": {"boxes2d": {1: "a", 2: "b"}}}])
def test_writing_some_columns_of_a_dataset_keeps_the_objects_that_only_the_others_show(declared, tmp_path):
    def lose_boxes(frame):
        if frame.number:
            del frame.record("boxes")["values"]

    run = write_solo(tmp_path / "run", ["boxes", "instance"], edit=lose_boxes)
    result = gtpipe.write(tmp_path / "out", gtpipe.open(run, columns=["rgb", "boxes2d"]), **declared)
    assert "Boxes that 'boxes2d' lacked, and that the instance mask gave: 4." in result.notes
    assert result.schema["rgb"].kind.name == declared.get("kinds", {}).get("rgb", "rgb")
    assert "labels" not in declared or result.schema["boxes2d"].labels == {1: "a", 2: "b"}
    assert [len(row["boxes2d"]) for row in gtpipe.open(tmp_path / "out")] == [2, 2, 2]
    gtpipe.write(tmp_path / "out", gtpipe.open(tmp_path / "out", columns=["rgb"])[::-2], overwrite=True)
    assert rows_of(tmp_path / "out") == rows_of(
        gtpipe.write(tmp_path / "same", gtpipe.open(run, columns=["rgb"])[::2]).destination
    )
