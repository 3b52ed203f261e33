"""The images of an export, and the names of its files."""

import shutil

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from scenes import sources, stripes, written
from small_runs import write_solo

import gtpipe
from gtpipe.perception.codecs.png_files import as_rgb_png


def names(export):
    return {line["file"].rpartition("/")[2].casefold() for line in sources(export)}


@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_image_has_three_channels(tmp_path):
    forms = [
        ("RGBA", "PNG"),
        ("L", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("RGB", "PNG"),
        ("CMYK", "JPEG"),
    ]
    run, expected = write_solo(tmp_path / "run", ["boxes"], sequences=len(forms)), []
    for number, (mode, format) in enumerate(forms):
        path = run / f"sequence.{number}/step0.camera.png"
        Image.open(path).convert(mode).save(path, format, **({"transparency": (1, 2, 3)} if mode == "RGB" else {}))
        expected.append(np.asarray(Image.open(path).convert("RGB")))
    out = gtpipe.convert(run, tmp_path / "out", to="coco").destination
    for line, pixels in zip(sources(out), expected, strict=True):
        np.testing.assert_array_equal(cv2.imread(out / line["file"], cv2.IMREAD_UNCHANGED)[..., ::-1], pixels)


@pytest.mark.parametrize("filter", ["NONE", "SUB", "UP", "AVG", "PAETH"])
def test_alpha_is_dropped_from_lines_of_every_filter(filter):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 7, 4), np.uint8)
    content = cv2.imencode(".png", pixels, [cv2.IMWRITE_PNG_FILTER, getattr(cv2, f"IMWRITE_PNG_FILTER_{filter}")])[1]
    rgb = np.frombuffer(as_rgb_png(content.tobytes(), 9, 7), np.uint8)
    np.testing.assert_array_equal(cv2.imdecode(rgb, cv2.IMREAD_UNCHANGED), pixels[..., :3])


def test_two_runs_of_one_name_share_no_file_name_and_a_moved_run_keeps_its_own(tmp_path):
    runs = [write_solo(tmp_path / folder / "solo", ["boxes"], seed=seed) for seed, folder in enumerate("ab")]
    runs.append(shutil.copytree(runs[0], tmp_path / "moved/solo"))
    one, other, moved = (names(gtpipe.convert(run, run.with_name("out"), to="coco").destination) for run in runs)
    assert one == moved and not one & other


def test_names_that_differ_only_in_case_give_files_that_differ_in_more(tmp_path):
    keys = [("a", "camera", "val"), ("a", "CAMERA", "val"), ("A", "camera", "VAL")]
    row = stripes(labels := {1: "a"}) | {"sequence": 0, "step": 0}
    rows = [row | dict(zip(("run", "sensor", "split"), key, strict=True)) for key in sorted(keys)]
    out = gtpipe.convert(written(tmp_path / "data", rows, labels), tmp_path / "out", to="coco").destination
    assert len(names(out)) == 3 and len({path.name.casefold() for path in (out / "images").iterdir()}) == 2


@pytest.mark.parametrize(
    ("splits", "roles"),
    [
        (["train"], {"train": "images/train", "val": None}),
        (["train", "test"], {"train": "images/train", "val": "val.txt", "test": "images/test"}),
        (["val", "val", "test"], {"train": None, "val": "images/val", "test": "images/test"}),
        (["b", "a", "a"], {"train": "images/a", "val": "images/b"}),
    ],
)
def test_no_split_has_anothers_role_in_yolo(splits, roles, tmp_path):
    rows = [
        stripes({1: "a"}) | {"split": split, "rgb": np.full((24, 32, 3), n, np.uint8)} for n, split in enumerate(splits)
    ]
    out = gtpipe.convert(written(tmp_path / "data", rows, {1: "a"}), tmp_path / "out", to="yolo").destination
    assert yaml.safe_load((out / "data.yaml").read_bytes()) == roles | {"nc": 1, "names": {0: "a"}}
    assert roles["val"] != "val.txt" or (out / "val.txt").read_bytes() == b""
