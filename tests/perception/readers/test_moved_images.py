"""Unity runs whose owner has moved the images to another folder."""

import pytest
from rows import rows_of
from small_runs import write_legacy, write_solo
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app
from gtpipe.errors import ArgumentError


def move(run, folder, keeps_folders):
    for file in list(run.rglob("*.png")):
        target = folder / (file.relative_to(run) if keeps_folders else file.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
    return folder


@pytest.mark.parametrize(
    ("write", "options", "keeps_folders"),
    [(write_solo, {}, True), (write_solo, {"sequences": 1, "steps": 3}, False), (write_legacy, {}, False)],
)
def test_a_run_reads_as_before_once_its_images_are_named(tmp_path, write, options, keeps_folders):
    run = write(tmp_path / "run", ["boxes", "instance", "semantic"], **options)
    expected, images = rows_of(run), move(run, tmp_path / "pictures", keeps_folders)
    assert gtpipe.open(run)[0]["rgb"] is None
    assert rows_of(gtpipe.open(run, images=images)) == expected
    assert (
        CliRunner().invoke(app, ["convert", str(run), str(tmp_path / "data"), "--images", str(images)]).exit_code == 0
    )
    assert rows_of(tmp_path / "data") == expected
    assert CliRunner().invoke(app, ["validate", str(run), "--images", str(images)]).exit_code == 0


def test_an_image_that_could_be_either_of_two_frames_is_refused(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes"], sequences=2)
    with pytest.raises(ArgumentError, match=r"could be sequence\.0/step0\.camera\.png or sequence\.1/"):
        gtpipe.open(run, images=move(run, tmp_path / "pictures", keeps_folders=False))


def test_one_folder_of_images_serves_one_run(tmp_path):
    runs = [write_solo(tmp_path / name, ["boxes"], sequences=1) for name in "ab"]
    with pytest.raises(ArgumentError, match="one source"):
        gtpipe.open(runs, images=move(runs[0], tmp_path / "pictures", keeps_folders=True))
