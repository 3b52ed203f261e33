"""Pipeline files as people save them, and plans that fail before a frame is read."""

import shutil

import pytest

import gtpipe
from gtpipe.errors import PipelineError


def plan(stored, pipeline):
    return gtpipe.process(stored, stored.parent / "never", pipeline, backend="cpu", dry_run=True).plan


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"# déjà vu\n{text}".replace(" = ", "\t=\t").encode(),
        lambda text: (
            text.replace('"resize"', '" Resize "').replace("width", "Width").replace('"rgb"', '"RGB"').encode()
        ),
        lambda text: text.replace("512", "512.0").replace("[[step]]", "[[Step]]").encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_plan(stored, feed, save, tmp_path):
    (path := tmp_path / "mon essai é.TOML").write_bytes(save(feed.read_text()))
    assert plan(stored, path) == plan(stored, feed)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"resize"', '"rezise"', r"step 1 \(rezise\).*Did you mean 'resize'"),
        ("width", "widht", r"step 1 \(resize\).*Did you mean 'width'"),
        ('"rgb"', '"rbg"', r"step 3 \(normalize\).*Did you mean 'rgb'"),
        ('"camera"', '"camra"', "'keep'.*Did you mean 'camera'"),
        ("= 512", "= -512", "'width' must be at least 1"),
        ("= 512", '= "wide"', "'width'"),
        ("0.485, ", "", "'mean' has 2 numbers, but 'rgb' has 3 channels"),
        ('"rgb"', '"depth"', "takes an image"),
        ('"resize"', "resize", r"not valid TOML.*line \d"),
        ('use = "resize"', "", "step 1: It needs one setting 'use'"),
    ],
)
def test_a_wrong_pipeline_names_the_file_the_step_and_the_cause(stored, feed, old, new, words, tmp_path):
    (path := tmp_path / "feed.toml").write_text(feed.read_text().replace(old, new, 1))
    with pytest.raises(PipelineError, match=f"feed.toml.*{words}"):
        plan(stored, path)


def test_only_the_columns_that_are_needed_are_read(stored, feed, tmp_path):
    partial = shutil.copytree(stored, tmp_path / "data")
    for file in (file for name in ("normal", "depth", "semantic") for file in partial.glob(f"tensors/{name}/*")):
        file.write_bytes(bytes(file.stat().st_size))
    assert gtpipe.process(partial, tmp_path / "out", feed, backend="cpu").written == 8
    with pytest.raises(gtpipe.GtpipeError):
        gtpipe.convert(partial, tmp_path / "all")
