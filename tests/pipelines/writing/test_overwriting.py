"""What `--overwrite` must not lose, and what an output must not give away."""

import json
import os
import stat

import pytest
from small_runs import write_legacy, write_solo

import gtpipe
from gtpipe.errors import ArgumentError, DestinationExistsError
from gtpipe.perception.io.relative_paths import RelativePaths, without_folders
from gtpipe.pipelines.inspect.preview import preview

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs modes and owners")
root_only = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a folder away")


@pytest.fixture
def run(tmp_path):
    return write_solo(tmp_path / "my renders" / "solo")


@pytest.fixture
def export(run, tmp_path):
    return gtpipe.convert(run, tmp_path / "out", to="yolo").destination


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def correct_a_label(export):
    """Another class number, which leaves the file's size as it was."""
    file = min(export.glob("labels/**/*.txt"))
    file.write_bytes(b"9" + file.read_bytes()[1:])
    return file


def while_writing(action):
    return lambda doing, done, total: doing == "Writing" and done == total and action()


@pytest.mark.parametrize("to", ["yolo", "arrow"])
def test_an_edited_file_is_not_deleted(run, export, to):
    written = min(export.glob("labels/**/*.txt")).stat()
    file = correct_a_label(export)
    os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    before = contents(export)
    with pytest.raises(DestinationExistsError, match=f"{file.name}, edited since"):
        gtpipe.convert(run, export, to=to, overwrite=True, progress=while_writing(pytest.fail))
    assert contents(export) == before
    file.unlink()
    gtpipe.convert(run, export, to=to, overwrite=True)


@pytest.mark.parametrize("to", ["yolo", "arrow"])
def test_a_file_edited_during_the_run_is_not_deleted(run, export, to):
    with pytest.raises(DestinationExistsError, match="edited since"):
        gtpipe.convert(run, export, to=to, overwrite=True, progress=while_writing(lambda: correct_a_label(export)))
    assert min(export.glob("labels/**/*.txt")).read_bytes().startswith(b"9")


def test_a_file_that_was_only_touched_is_not_edited(run, export):
    before = contents(export)
    for file in export.rglob("*.txt"):
        os.utime(file, (2e9, 2e9))
    gtpipe.convert(run, export, to="yolo", overwrite=True)
    assert contents(export) == before


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_export_listed_without_checksums_is_judged_by_its_times(run, export, is_edited):
    listing = export / ".gtpipe-export"
    listing.write_text("".join(json.dumps(json.loads(line)[0]) + "\n" for line in listing.read_text().splitlines()))
    for file in export.rglob("*"):
        os.utime(file, (1e9, 1e9))
    if is_edited:
        correct_a_label(export)
        with pytest.raises(DestinationExistsError, match="edited since"):
            gtpipe.convert(run, export, to="yolo", overwrite=True)
    else:
        assert gtpipe.convert(run, export, to="yolo", overwrite=True).written


@pytest.mark.parametrize("to", ["yolo", "arrow"])
def test_a_trainers_caches_go_with_the_export_but_a_users_arrays_do_not(run, export, to):
    image = min(export.glob("images/**/*.png"))
    caches, own = [export / "labels" / "val.cache", image.with_suffix(".npy")], image.with_name("features.npy")
    for file in (*caches, own):
        file.write_bytes(b"0")
    with pytest.raises(DestinationExistsError, match=r"features\.npy, which gtpipe did not write"):
        gtpipe.convert(run, export, to=to, overwrite=True)
    own.unlink()
    gtpipe.convert(run, export, to=to, overwrite=True)
    assert not any(file.exists() for file in caches)


@pytest.mark.parametrize("old", ["arrow", "npz"])
@pytest.mark.parametrize("new", ["arrow", "npz"])
def test_an_empty_result_replaces_nothing(run, tmp_path, old, new):
    before = contents(out := gtpipe.convert(run, tmp_path / "out", to=old).destination)
    nothing = [{"use": "filter_frames", "min_objects": 99}]
    with pytest.raises(DestinationExistsError, match="no rows"):
        gtpipe.process(run, out, nothing, to=new, overwrite=True, backend="cpu")
    assert contents(out) == before and not list(tmp_path.glob(".out*"))


NO_OBJECTS = [{"use": "filter_objects", "min_pixels": 10**6}]
ONLY_MASKS = {"keep": ["rgb", "instance"]}


@pytest.mark.parametrize(
    ("to", "keep"),
    [("arrow", {}), ("yolo", {}), ("coco", {}), ("voc", {}), ("solo", {}), ("arrow", ONLY_MASKS), ("npz", ONLY_MASKS)],
)
def test_a_result_without_objects_replaces_only_another_such(run, tmp_path, to, keep):
    def write(steps, name):
        return gtpipe.process(run, tmp_path / name, {"step": steps, **keep}, to=to, overwrite=True, backend="cpu")

    before = contents(write([], "out").destination)
    with pytest.raises(DestinationExistsError, match="no objects"):
        write(NO_OBJECTS, "out")
    assert contents(tmp_path / "out") == before and not list(tmp_path.glob(".out*"))
    # Frames that show only background are a dataset too.
    assert write(NO_OBJECTS, "background").written == write(NO_OBJECTS, "background").written > 0


def test_a_result_that_was_asked_to_have_no_labels_replaces_one_that_has(run, export):
    gtpipe.process(run, export, {"keep": ["rgb"]}, overwrite=True, backend="cpu")
    assert gtpipe.open(export).columns[4:] == ["rgb"]


def test_a_result_without_objects_replaces_a_dataset_without_labels(run, tmp_path):
    gtpipe.process(run, out := tmp_path / "out", {"keep": ["rgb"]}, backend="cpu")
    gtpipe.process(run, out, NO_OBJECTS, overwrite=True, backend="cpu")
    assert "boxes2d" in gtpipe.open(out).columns


@posix_only
@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_an_export_keeps_the_folders_mode_and_is_staged_as_privately(run, tmp_path, mode):
    (out := tmp_path / "out").mkdir()
    out.chmod(mode)
    staged = []

    def look():
        staged.extend(stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob(".out*"))

    for overwrite in (False, True):
        gtpipe.convert(run, out, to="yolo", overwrite=overwrite, progress=while_writing(look))
        assert stat.S_IMODE(out.stat().st_mode) == mode
    assert staged == [mode, mode]


@root_only
def test_an_export_keeps_the_folders_owner_and_group_or_is_refused(run, export, monkeypatch):
    os.chown(export, 1234, 5678)
    export.chmod(0o2775)
    gtpipe.convert(run, export, to="yolo", overwrite=True)
    assert (export.stat().st_uid, export.stat().st_gid) == (1234, 5678)
    assert {file.stat().st_gid for file in export.rglob("*")} == {5678}

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    with pytest.raises(ArgumentError, match="same owner"):
        gtpipe.convert(run, export, to="yolo", overwrite=True, progress=while_writing(pytest.fail))
    assert not list(export.parent.glob(".out*"))


@posix_only
def test_a_preview_keeps_its_files_mode(run, tmp_path):
    preview(gtpipe.open(run), file := tmp_path / "look.png").chmod(0o640)
    assert stat.S_IMODE(preview(gtpipe.open(run), file).stat().st_mode) == 0o640


@pytest.mark.parametrize("write", [write_solo, write_legacy])
def test_a_preview_or_a_report_replaces_only_one_of_its_own(tmp_path, write):
    run = write(tmp_path / "run")
    dataset = gtpipe.convert(run, tmp_path / "data").destination
    (page := run / "notes.html").write_text("mine")
    before, frame = contents(run), max(run.rglob("*.png"))
    for source in (run, dataset, *run.glob("sequence.0")):
        with pytest.raises(DestinationExistsError, match="is no preview"):
            preview(gtpipe.open(source), frame, overwrite=True)
        with pytest.raises(DestinationExistsError, match="is no report"):
            gtpipe.report(source, page, overwrite=True)
    assert contents(run) == before
    pictures = {preview(gtpipe.open(run), run / "look.png", row=row).read_bytes() for row in range(2)}
    assert len(pictures) == 2


def test_a_file_that_appears_while_a_report_is_made_is_not_replaced(run, tmp_path):
    page = tmp_path / "report.html"
    with pytest.raises(DestinationExistsError, match="is no report"):
        gtpipe.report(run, page, progress=lambda *_: page.write_text("mine"))
    assert page.read_text() == "mine"


@pytest.mark.parametrize("to", ["arrow", "coco", "solo", "npz", "report"])
def test_no_output_names_a_folder_above_the_source(tmp_path, to):
    run = write_solo(tmp_path / "my renders" / "solo", sequences=4)
    (run / "sequence.0" / "step0.frame_data.json").write_text("{]")
    for image in (run / "sequence.1").glob("*.png"):
        image.write_bytes(image.read_bytes()[:60])
    for image in (run / "sequence.2").glob("*.png"):
        image.unlink()
    (out := tmp_path / "out").mkdir()
    if to == "report":
        gtpipe.report(run, out / "report.html")
    else:
        assert len(gtpipe.convert(run, out, to=to, on_error="skip").skipped) >= 2
    written = b"".join(contents(out).values())
    assert b"my renders" not in written
    assert to in ("solo", "npz") or b"sequence.0/step0.frame_data.json" in written


@posix_only
def test_paths_from_the_source(tmp_path):
    day, night = tmp_path / "day" / "solo", tmp_path / "night" / "solo"
    assert RelativePaths([day])(f"looked for {day}/a b.png, and 2 more.") == "looked for a b.png, and 2 more."
    assert RelativePaths([day, night])(f"{night}/a.png: cut off") == "night/solo/a.png: cut off"
    assert RelativePaths([day / "x.npy"])(f"{day}/x.npy: cut off") == "x.npy: cut off"
    assert RelativePaths([day / "sequence.0"])(f"{day}/metadata.json") == "../metadata.json"
    # As an older version stored it, on another machine.
    assert RelativePaths([day])("/home/ann/solo/sequence.0/a.png: cut off") == "sequence.0/a.png: cut off"
    assert RelativePaths([day])(r"C:\Users\ann\solo\sequence.0\a.png") == r"sequence.0\a.png"
    step = {"table": str(tmp_path), "keep": ["/m/01g317"]}
    assert without_folders([{"pipeline": {"step": [step]}}]) == [
        {"pipeline": {"step": [step | {"table": tmp_path.name}]}}
    ]
