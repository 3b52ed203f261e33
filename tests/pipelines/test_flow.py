"""The kind `flow`: how its vectors follow steps, and how it is stored and drawn."""

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from PIL import Image

import gtpipe
from gtpipe.errors import PipelineError
from gtpipe.perception.display.view import View

FLOW = np.tile(np.float32([3, 1]), (32, 48, 1))


@pytest.fixture
def source(tmp_path):
    image = np.zeros((32, 48, 3), np.uint8)
    rows = [{"rgb": image, "flow": FLOW}] * 6 + [{"rgb": image, "flow": None}]
    return gtpipe.open(gtpipe.write(tmp_path / "in", rows, kinds={"flow": "flow"}).destination)


def centre_after(source, steps, column="flow"):
    values = next(iter(gtpipe.batches(source[:1], steps, 1, columns=[column], epoch=0)))[column].numpy()[0]
    return values[len(values) // 2, values.shape[1] // 2]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([{"use": "flip"}], [-3, 1]),
        ([{"use": "flip", "direction": "vertical"}], [3, -1]),
        ([{"use": "crop", "x": 5, "y": 3, "width": 20, "height": 20}], [3, 1]),
        ([{"use": "resize", "width": 24, "height": 64}], [1.5, 2]),
        ([{"use": "rotate90"}, {"use": "resize", "width": 64, "height": 48}], [2, -3]),
        ([{"use": "ops.mul", "a": "flow", "b": 2.0}, {"use": "flip"}], [-6, 2]),
    ],
    ids=str,
)
def test_vectors_follow(source, steps, expected):
    assert centre_after(source, steps) == pytest.approx(expected)


def test_a_vector_joins_the_same_two_pixels_after_a_random_affine(tmp_path):
    ids = np.zeros((32, 48), np.int32)
    ids[13:17, 18:22], ids[17:21, 26:30] = 1, 2
    row = {"instance": ids, "flow": np.tile(np.float32([8, 4]), (32, 48, 1))}
    written = gtpipe.write(tmp_path / "in", [row] * 4, kinds={"flow": "flow"}).destination
    steps = [
        {"use": "random_flip"},
        {"use": "random_affine", "angle": 180},
        {"use": "resize", "width": 144, "height": 64},
    ]
    batch = next(iter(gtpipe.batches(written, steps, 4, epoch=0)))
    for moved, flow in zip(batch["instance"].numpy(), batch["flow"].numpy(), strict=True):
        start, end = (np.argwhere(moved == id_).mean(axis=0)[::-1] for id_ in (1, 2))
        np.testing.assert_allclose(flow[moved == 1] - (end - start), 0, atol=1)


def test_kernels_move_stored_flow(source, backend, monkeypatch):
    monkeypatch.undo()  # the references
    steps = [{"use": "random_flip"}, {"use": "resize", "width": 24, "height": 64}]
    batch = next(iter(gtpipe.batches(source[:6], steps, 6, columns=["flow"], backend=backend, epoch=0)))
    assert {tuple(each) for each in batch["flow"].numpy().reshape(-1, 2).tolist()} == {(1.5, 2), (-1.5, 2)}


def test_padding_is_still_and_a_null_stays_null(source, tmp_path):
    steps = [{"use": "flip"}, {"use": "pad", "width": 50, "height": 32, "left": 2, "top": 0}]
    rows = gtpipe.open(gtpipe.process(source, tmp_path / "out", steps, backend="cpu").destination)
    assert rows[0]["flow"].numpy()[0, :3].tolist() == [[0, 0], [0, 0], [-3, 1]] and rows[6]["flow"] is None


def test_channels_first(tmp_path):
    written = gtpipe.write(tmp_path / "in", [{"flow": FLOW.transpose(2, 0, 1)}], kinds={"flow": "flow:chw"})
    batch = next(iter(gtpipe.batches(written.destination, [{"use": "flip"}], 1, epoch=0)))
    assert batch["flow"].numpy()[0, :, 0, 0].tolist() == [-3, 1]


def test_a_part_of_flow_may_be_cropped_but_not_mirrored_or_scaled(source):
    dx = {"use": "ops.slice", "input": "flow", "starts": [0], "ends": [1], "axes": [2], "output": "dx"}
    assert centre_after(source, [dx, {"use": "center_crop", "width": 8, "height": 8}], "dx") == [3]
    for step in ({"use": "flip"}, {"use": "resize", "width": 8, "height": 8}):
        with pytest.raises(PipelineError, match="made of flow"):
            centre_after(source, [dx, step], "dx")


def test_the_name_alone_declares_no_flow(tmp_path):
    assert gtpipe.open(gtpipe.write(tmp_path / "in", [{"flow": FLOW}]).destination).schema["flow"].kind.name == "tensor"


def test_it_is_drawn_as_arrows_and_in_colours(source, tmp_path):
    view = View(source.schema, source[0])
    assert view.arrows()[0] == (0.5, 0.5, 3.5, 1.5) and view.flow()[0, 0].tolist() == [255, 76, 0]
    with_flow, without = (Image.open(gtpipe.preview(source, tmp_path / f"{row}.png", row=row)) for row in (0, 6))
    assert np.array(with_flow).any() and not np.array(without).any()
