"""Custom labelers' images, and sources' own keys and names, on their way through steps and back to SOLO."""

import json
import zipfile
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from small_runs import HEIGHT, WIDTH, save_image, write_solo

import gtpipe
from gtpipe.errors import GtpipeError

HEAT = np.random.default_rng(3).integers(0, 256, (HEIGHT, WIDTH, 4), np.uint8)
FLIP = {"step": [{"use": "flip"}]}


def with_image(pixels, suffix="png"):
    def edit(frame):
        for capture, record_id in zip(frame.captures, ("heat", "heat_0"), strict=False):
            save_image(frame.folder / f"{record_id}.{suffix}", pixels)
            record = {"@type": "Heat", "id": record_id, "sensorId": capture["id"], "filename": f"{record_id}.{suffix}"}
            capture["annotations"].append(record | {"values": [{"instanceId": 8, "kelvin": 300}]})

    return edit


def first_frame(run):
    return json.loads((run / "sequence.0/step0.frame_data.json").read_bytes())


def test_a_custom_image_is_a_column_that_follows_a_flip_and_is_written_back(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes"], sequences=1, cameras=("left", "right"), edit=with_image(HEAT))
    dataset = gtpipe.open(run)
    assert "files" not in dataset.columns
    assert all(np.array_equal(row["custom_heat"].numpy(), HEAT) for row in dataset)
    assert dataset.objects()["kelvin"].to_pylist() == [None, None, 300] * 2

    gtpipe.convert(run, tmp_path / "same", to="solo")
    assert first_frame(tmp_path / "same") == first_frame(run)
    assert np.array_equal(Image.open(tmp_path / "same/sequence.0/heat_0.png"), HEAT)

    gtpipe.process(run, tmp_path / "flipped", FLIP, to="solo", backend="cpu")
    for capture in first_frame(tmp_path / "flipped")["captures"]:
        written = Image.open(tmp_path / "flipped/sequence.0" / capture["annotations"][-1]["filename"])
        assert np.array_equal(written, HEAT[:, ::-1])


@pytest.mark.parametrize(
    ("pixels", "suffix"),
    [(HEAT.astype(np.float32), "exr"), (HEAT[::2, ::2], "png"), (HEAT[..., 0].astype(np.uint16), "png")],
    ids=["floats", "half size", "16 bits"],
)
def test_another_image_of_the_frame_stays_a_file_and_stops_a_flip(tmp_path, pixels, suffix):
    run = write_solo(tmp_path / "run", ["boxes"], sequences=1, edit=with_image(pixels, suffix))
    assert zipfile.ZipFile(BytesIO(gtpipe.open(run)[0]["files"].buffer)).namelist() == [f"sequence.0/heat.{suffix}"]
    with pytest.raises(GtpipeError, match="leave"):
        gtpipe.process(run, tmp_path / "flipped", FLIP, backend="cpu")


def test_keys_that_look_like_gtpipes_own_come_back(tmp_path):
    own = {key: [key] for key in ("@order", "@column", "@each", "@absent", "@capture", "@frames", "@sensors", "@@each")}

    def add_keys(frame):
        frame.metrics.append({"@type": "Mine", "id": "metric"})
        frame.captures[0]["annotations"].append({"@type": "Mine", "id": "annotation"})
        for record in (frame.fields, *frame.captures, *frame.captures[0]["annotations"], *frame.metrics):
            record |= own
        frame.record("boxes")["values"][0] |= own

    run = write_solo(tmp_path / "run", ["boxes", "boxes3d", "info"], sequences=1, cameras=("a", "b"), edit=add_keys)
    gtpipe.convert(run, tmp_path / "data")
    gtpipe.convert(tmp_path / "data", tmp_path / "back", to="solo")
    assert first_frame(tmp_path / "back") == first_frame(run)


@pytest.mark.parametrize("pipeline", [{}, {"keep": ["rgb", "camera", "semantic"]}])
def test_file_names_differ_in_more_than_case(tmp_path, pipeline):
    def add_notes(frame):
        for name in ("step0.note.txt", "step0.NOTE.txt"):
            (frame.folder / name).write_text(name)
            frame.captures[0]["annotations"].append({"@type": "Note", "id": name, "filename": name})

    run = write_solo(tmp_path / "run", ["semantic"], sequences=1, cameras=("camera", "CAMERA"), edit=add_notes)
    if len(list(run.glob("*/*.txt"))) == 1:
        pytest.skip("this file system cannot hold the source")
    gtpipe.process(run, tmp_path / "back", pipeline, to="solo", backend="cpu")
    names = [path.name for path in tmp_path.glob("back/sequence.0/*")]
    assert len({name.casefold() for name in names}) == len(names) == (5 if pipeline else 7)
    assert "step0.camera.png" in names
    for before, after in zip(gtpipe.open(run), gtpipe.open(tmp_path / "back"), strict=True):
        assert np.array_equal(before["rgb"].numpy(), after["rgb"].numpy())
