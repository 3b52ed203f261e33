"""What a run's scan remembers: the iteration that each sequence shows, and which files were there."""

import json
import shutil

import pytest
from opening import open_source
from small_runs import write_legacy, write_solo

import gtpipe
from gtpipe.errors import StorageError


def iterations(run):
    """For each row."""
    stretches = open_source(run).provenance[0].get("iterations", [[0, 0]])
    found = []
    for sequence in gtpipe.open(run, columns=[]).table()["sequence"].to_pylist():
        first, iteration = max(each for each in stretches if each[0] <= sequence)
        found.append(iteration + sequence - first)
    return found


def test_a_renumbered_sequence_keeps_its_iteration(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes"], sequences=5, steps=2)
    assert "iterations" not in open_source(run).provenance[0]
    (run / "sequence.1").rename(run / "sequence.9")
    (run / "sequence.2").rename(run / "sequence.10")
    assert open_source(run).provenance[0]["iterations"] == [[0, 0], [9, 1]]


def test_solos_iteration_metric_counts_where_there_is_one(tmp_path):
    def start_at_50_after_a_stray_capture(frame):
        if frame.number in (2, 6):
            frame.metrics.append(
                {"@type": "GenericMetric", "id": "scenario_iteration", "value": 49 + frame.number // 2}
            )

    run = write_solo(tmp_path, ["boxes"], sequences=4, steps=2, edit=start_at_50_after_a_stray_capture)
    assert iterations(run)[::2] == [49, 50, 51, 52]


@pytest.mark.parametrize("has_metric", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("lost", [[], [0], [1], [0, 2]])
def test_a_legacy_run_that_loses_chunks_keeps_its_iterations(tmp_path, has_metric, steps, lost):
    run = write_legacy(tmp_path, ["boxes"], sequences=14, steps=steps, chunk_size=4, iteration_metric=has_metric)
    for chunk in lost:
        (run / f"Dataset/captures_{chunk:03}.json").unlink()
        (run / f"Dataset/metrics_{chunk + 1:03}.json").unlink(missing_ok=True)
    assert iterations(run) == [frame // steps for frame in range(14 * steps) if frame // 4 not in lost]


def test_the_iteration_metric_counts_for_sequences_that_have_lost_it(tmp_path):
    def start_at_500(frame):
        frame.record("iteration")["values"] = [500 + frame.number]

    run = write_legacy(tmp_path, ["boxes"], sequences=6, chunk_size=2, iteration_metric=True, edit=start_at_500)
    (run / "Dataset/metrics_000.json").unlink()
    (run / "Dataset/captures_001.json").unlink()
    assert iterations(run) == [500, 501, 504, 505]


def test_file_names_that_count_no_frames_leave_the_sequence_numbers(tmp_path):
    run = write_legacy(tmp_path, ["boxes"], edit=lambda frame: frame.captures[0].update(filename="RGB/rgb_2.png"))
    assert iterations(run) == [0, 1, 2]


def test_unitys_frame_numbers_give_the_iterations_that_its_metric_states(real_data, tmp_path):
    [folder] = (real_data / "legacy-people").glob("Dataset*")
    content = json.loads((folder / "captures_000.json").read_bytes())
    (tmp_path / "captures_001.json").write_text(json.dumps(content | {"captures": content["captures"][40:]}))
    assert iterations(tmp_path) == list(range(40, 100))
    assert iterations(real_data / "legacy-people") == list(range(100))


@pytest.mark.parametrize(
    ("write", "pattern", "column"),
    [
        (write_solo, "sequence.1/*camera.png", "rgb"),
        (write_solo, "sequence.1/*instance.png", "instance"),
        (write_solo, "sequence.1/notes.txt", "files"),
        (write_legacy, "RGB/rgb_3.png", "rgb"),
        (write_legacy, "RGB/rgb_3.png", "camera"),
    ],
)
def test_a_file_that_goes_after_the_scan_is_an_error_and_one_that_was_missing_is_null(tmp_path, write, pattern, column):
    def add_notes(frame):
        (frame.folder / "notes.txt").write_text("dusk")
        frame.captures[0]["annotations"].append({"@type": "Notes", "id": "notes", "filename": "notes.txt"})

    run = write(tmp_path / "run", ["instance", "semantic"], edit=add_notes)
    for mask in [*run.glob("sequence.*/*semantic.png"), *run.glob("Semantic*/*")]:
        mask.unlink()
    dataset = gtpipe.open(run, columns=[column, "semantic"])
    assert dataset[1]["semantic"] is None
    [path] = run.glob(pattern)
    path.unlink()
    with pytest.raises(StorageError, match=path.name):
        dataset[1][column]


def test_a_link_that_leads_nowhere_is_a_missing_file(tmp_path):
    image = write_solo(tmp_path, ["boxes"]) / "sequence.1/step0.camera.png"
    image.unlink()
    image.symlink_to("not fetched")
    with pytest.warns(gtpipe.GtpipeWarning, match="looked for sequence.1/step0.camera.png"):
        assert gtpipe.open(tmp_path)[1]["rgb"] is None


def test_warnings_and_skipped_files_are_named_from_the_run(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes"], sequences=4, top_files=False)
    (run / "sequence.0/step0.camera.png").unlink()
    (run / "sequence.1/step0.frame_data.json").write_text("[]")
    (run / "sequence.3/step0.frame_data.json").write_text('{"step": ')
    source = open_source(run, skip_damaged=True)
    assert [each.what for each in source.skipped] == [f"sequence.{n}/step0.frame_data.json" for n in (1, 3)]
    assert len(source.warnings) == 3
    assert tmp_path.name not in str(source.warnings)

    shutil.copy(run / "sequence.1/step0.frame_data.json", run / "metadata.json")
    assert open_source(run / "sequence.2", skip_damaged=True).skipped[0].what == "../metadata.json"
