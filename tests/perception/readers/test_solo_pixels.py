"""Pixels against independent decoders, and image files as other tools save them."""

import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import OpenEXR
import pytest
from opening import open_source
from PIL import Image

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception import Dataset
from gtpipe.perception.codecs import image_tensors
from gtpipe.perception.codecs.colors import colors_to_ids, unlisted_color
from gtpipe.perception.views.subset import Subset

INSTANCE, DEPTH = "InstanceSegmentationAnnotation", "DepthAnnotation"


def cell(root, column):
    return open_source(root).read([0], [column]).tensors[column][0]


def read_zip_exr(path, height, width):
    """The RGB of a ZIP scanline file of four float channels, from the format's specification."""
    data, at = path.read_bytes(), 8
    while data[at]:
        at = data.index(0, data.index(0, at) + 1) + 1
        at += 4 + struct.unpack_from("<i", data, at)[0]
    lines = b""
    for offset in struct.unpack_from(f"<{-(-height // 16)}Q", data, at + 1):
        top, length = struct.unpack_from("<ii", data, offset)
        block = data[offset + 8 : offset + 8 + length]
        if length < min(16, height - top) * width * 16:
            deltas = np.frombuffer(zlib.decompress(block), np.uint8).copy()
            deltas[1:] -= 128
            block = np.cumsum(deltas, dtype=np.uint8).reshape(2, -1).T.tobytes()
        lines += block
    return np.frombuffer(lines, "<f4").reshape(height, 4, width).transpose(0, 2, 1)[..., :0:-1]


def write_exr(path, compression=OpenEXR.ZIP_COMPRESSION, **channels):
    OpenEXR.File({"compression": compression, "type": OpenEXR.scanlineimage}, channels).write(str(path))


def assert_equal_to_other_decoders(root):
    source = open_source(root)
    captures = source.read(range(len(source)), list(source.schema))
    for name, cells in captures.tensors.items():
        for found in filter(None, cells):
            if name in ("rgb", "alpha"):
                bgra = cv2.imdecode(np.fromfile(found.path, np.uint8), cv2.IMREAD_UNCHANGED)
                expected = bgra[..., 2::-1] if name == "rgb" else bgra[..., 3]
            elif found.path.suffix == ".exr":
                rgb = read_zip_exr(found.path, *found.shape[:2])
                expected = rgb if len(found.shape) == 3 else rgb[..., 0]
            else:
                continue
            assert found.shape == expected.shape
            assert found.read().tobytes() == expected.tobytes()


def test_sample_pixels_equal_other_decoders(sample):
    assert_equal_to_other_decoders(sample)


@pytest.mark.parametrize("name", ["solo-groceries", "solo-0.10", "solo-multistep"])
def test_unitys_pixels_equal_other_decoders(real_data, name):
    assert_equal_to_other_decoders(real_data / name)


def test_groceries_masks_give_unitys_boxes_and_pixel_counts(real_data):
    for row in gtpipe.open(real_data / "solo-groceries"):
        ids = row["instance"].numpy()
        counts = {found["instance_id"]: found["visible_pixels"] for found in row["instances"]}
        assert set(np.unique(ids)) - {0} == set(counts) == {box["instance_id"] for box in row["boxes2d"]}
        for box in row["boxes2d"]:
            mask = (ids == box["instance_id"]).view(np.uint8)
            assert cv2.boundingRect(mask) == (box["x"], box["y"], box["width"], box["height"])
            assert cv2.countNonZero(mask) == counts[box["instance_id"]]


def test_semantic_ids_follow_the_label_table_and_the_palette(sample):
    source = open_source(sample)
    column, mask = source.schema["semantic"], cell(sample, "semantic")
    assert column.labels == {1: "crate", 2: "ball", 5: "carton", 9: "gift box", 12: "globe", 20: "pallet"}
    colors = np.array([column.details["palette"].get(column.labels.get(id_), [0, 0, 0, 255]) for id_ in range(21)])
    assert np.array_equal(colors[mask.read()], Image.open(mask.path))


def test_colours_become_ids_as_a_dictionary_would_have_it():
    rng = np.random.default_rng(0)
    colors = np.unique(rng.integers([1, 0, 0, 129], 256, (300, 4)), axis=0).tolist()
    colors += [[0, 0, 0, 0], [9, 9, 9, 0]]
    listed = {tuple(color): 2**31 - 1 - n for n, color in enumerate(colors[::2])}
    pixels = np.array([*colors, [0, 0, 0, 255]], np.uint8)[rng.integers(0, len(colors) + 1, (40, 50))]
    ids = np.empty((40, 50), np.int32)
    colors_to_ids(pixels, listed, list(listed.values()), ids)
    listed[0, 0, 0, 255] = 0
    for color, found in zip(map(tuple, pixels.reshape(-1, 4).tolist()), ids.ravel().tolist(), strict=True):
        assert found == listed[color] if color in listed else found < 0 and unlisted_color(found) == color


def test_a_mask_with_no_list_has_only_negative_ids(solo_run):
    before = cell(solo_run.root, "instance").read()
    del solo_run.record(INSTANCE)["instances"]
    row = gtpipe.open(solo_run.save())[0]
    assert row["instances"] == []
    assert np.array_equal(row["instance"].numpy() < 0, before != 0)


def test_a_mask_without_alpha_is_refused_only_where_alpha_told_objects_apart():
    pixels, ids = np.array([[[0, 0, 1], [0, 0, 0]]], np.uint8), np.empty((1, 2), np.int32)
    colors_to_ids(pixels, [[0, 0, 1, 254]], [1025], ids)
    assert ids.tolist() == [[1025, 0]]
    with pytest.raises(Exception, match="differ in alpha alone"):
        colors_to_ids(pixels, [[0, 0, 1, 254], [0, 0, 1, 255]], [1025, 1], ids)


@pytest.mark.parametrize("order", [("rgb", "alpha"), ("alpha", "rgb")])
def test_rgb_and_alpha_share_one_decode(solo_run, monkeypatch, order):
    rgba = np.array(Image.open(solo_run.file()))
    rgba[5, 7, 3] = 9
    Image.fromarray(rgba).save(solo_run.file())
    source = open_source(solo_run.root)
    assert "alpha" in Dataset(Subset.of(source)).columns

    decodes, decode = [], image_tensors.decode_colors
    monkeypatch.setattr(image_tensors, "decode_colors", lambda *args: decodes.append(1) or decode(*args))
    cells = source.read([0], order).tensors
    with ThreadPoolExecutor(2) as pool:
        found = dict(zip(order, pool.map(lambda name: cells[name][0].read(), order), strict=True))
    assert len(decodes) == 1
    assert np.array_equal(np.dstack([found["rgb"], found["alpha"]]), rgba)
    assert np.array_equal(cells["alpha"][0].read(), rgba[..., 3])


@pytest.mark.parametrize("column", ["rgb", "instance", "depth", "normal"])
def test_a_tensor_fills_the_array_it_is_given(sample, column):
    found = cell(sample, column)
    expected = found.read()
    for out in (np.empty_like(expected), np.empty_like(expected, order="F")):
        assert found.read(out) is out
        assert np.array_equal(out, expected)


@pytest.mark.parametrize(
    ("mode", "file_format"), [*((mode, "PNG") for mode in ("RGB", "P", "L", "LA", "1")), ("RGB", "JPEG")]
)
def test_images_saved_by_other_tools(solo_run, mode, file_format):
    Image.open(solo_run.file()).convert("RGB").convert(mode).save(solo_run.file(), file_format)
    expected = Image.open(solo_run.file()).convert("RGB")
    assert np.array_equal(cell(solo_run.root, "rgb").read(), expected)
    assert (cell(solo_run.root, "alpha").read() == 255).all()


def test_masks_saved_by_other_tools(solo_run):
    path, expected = solo_run.file(INSTANCE), cell(solo_run.root, "instance").read()
    rgb = Image.open(path).convert("RGB")
    wide = np.array(rgb)[..., ::-1].astype(np.uint16) * 257
    for save in (rgb.save, rgb.quantize().save, lambda to: cv2.imencode(".png", wide)[1].tofile(to)):
        save(path)
        assert np.array_equal(cell(solo_run.root, "instance").read(), expected)
    for save, cause in (
        (lambda to: rgb.save(to, "JPEG"), "is a JPEG"),
        (lambda to: rgb.save(to, "BMP"), "neither a PNG nor a JPEG"),
        (lambda to: cv2.imencode(".png", wide + 1)[1].tofile(to), "16 bits"),
        (lambda to: rgb.resize((10, 20)).save(to), "is 10x20, but its frame's JSON says"),
    ):
        save(path)
        with pytest.raises(DataError, match=cause):
            cell(solo_run.root, "instance").read()


def test_depth_saved_by_other_tools(solo_run):
    path, depth = solo_run.file(DEPTH), cell(solo_run.root, "depth").read()
    for channels in ({"R": depth.astype(np.float16)}, {"Z": depth}, {"Y": depth}):
        write_exr(path, OpenEXR.PIZ_COMPRESSION, **channels)
        assert np.array_equal(cell(solo_run.root, "depth").read(), *channels.values())
    for channels, cause in (
        ({"G": depth, "B": depth}, "has the channels B, G"),
        ({"R": depth.astype(np.uint32)}, "hold integers"),
        ({"R": depth[:5].copy()}, "but its frame's JSON says"),
    ):
        write_exr(path, **channels)
        with pytest.raises(DataError, match=cause):
            cell(solo_run.root, "depth").read()


@pytest.mark.parametrize(("column", "record"), [("rgb", None), ("instance", INSTANCE), ("depth", DEPTH)])
def test_a_cut_off_image_is_one_error_and_nothing_printed(solo_run, capfd, column, record):
    path = solo_run.file(record)
    whole = path.read_bytes()
    for length in (0, 3, 20, 200, 340, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        found = cell(solo_run.root, column)
        with pytest.raises(DataError, match="`on_error='skip'`") as error:
            found.read()
        assert str(path) in str(error.value)
    assert capfd.readouterr() == ("", "")


def test_a_cut_off_jpeg_and_a_damaged_exr_are_errors(solo_run):
    Image.open(solo_run.file()).convert("RGB").save(solo_run.file(), "JPEG")
    solo_run.file().write_bytes(solo_run.file().read_bytes()[:-500])
    exr = solo_run.file(DEPTH).read_bytes()
    solo_run.file(DEPTH).write_bytes(exr[:-40] + b"\xff" * 40)
    for column in ("rgb", "depth"):
        with pytest.raises(DataError, match="cut off or damaged"):
            cell(solo_run.root, column).read()


def test_a_header_that_claims_a_huge_image_is_refused(solo_run):
    png = solo_run.file().read_bytes()
    solo_run.file().write_bytes(png[:16] + struct.pack(">II", 10**6, 10**6) + png[24:])
    with pytest.raises(DataError, match="is 1000000x1000000"):
        cell(solo_run.root, "rgb").read()


def test_a_mask_of_the_cameras_size_outweighs_a_wrong_dimension(solo_run):
    expected = cell(solo_run.root, "instance").read()
    solo_run.record(INSTANCE)["dimension"] = [570.0, 931.0]
    source = open_source(solo_run.save())
    assert "not the one stated" in source.warnings[0]
    captures = source.read([0], ["instance", "extras"])
    assert np.array_equal(captures.tensors["instance"][0].read(), expected)
    stubs = json.loads(captures.records["extras"][0].as_py())["@capture"]["annotations"]
    assert [stub["dimension"] for stub in stubs if "dimension" in stub] == [[570, 931]]
