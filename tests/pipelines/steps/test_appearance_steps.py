"""`gamma`, `jpeg`, `motion_blur`, `fog` and `defocus`, against Pillow, OpenCV and optics.

These run on the ops' references. test_every_step.py holds the kernels to those.
"""

import io

import cv2
import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_sources import processed
from law_steps import PHOTOS
from PIL import Image
from stepping import run, step, unprojected

import gtpipe
from gtpipe.errors import DataError, PipelineError

CAMERA = {"width": 64, "height": 48, "fx": 40.0, "fy": 40.0, "cx": 30.0, "cy": 25.0}
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
LEFT = np.indices((48, 64))[1] < 32


@pytest.fixture
def after(tmp_path):
    """The images of some rows after the steps."""

    def images(rows, *steps, column="rgb"):
        source = gtpipe.write(tmp_path / "rows", rows, overwrite=True).destination
        return [row[column] for row in run(source, *steps, columns=column, size=1)]

    return images


def through_libjpeg(rgb, quality, subsample=True):
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "JPEG", quality=quality, subsampling=2 if subsample else 0)
    return np.asarray(Image.open(file)).astype(float)


def disc_blurred(rgb, radius):
    """Through a disc whose rim is drawn finely."""
    fine = np.hypot(*((np.indices((17 * 16,) * 2) + 0.5) / 16 - 8.5)) < radius
    disc = fine.reshape(17, 16, 17, 16).mean(axis=(1, 3))
    return cv2.filter2D(rgb.astype(float), -1, disc / disc.sum())


def test_gamma_is_a_power_drawn_evenly_about_1(after):
    for first in ([], [step("cast", input="rgb", to="float")]):
        [new] = after([{"rgb": NOISE}], *first, step("gamma", gamma=2.2))
        np.testing.assert_allclose(new, 255 * (NOISE / 255) ** 2.2, atol=0.001 if first else 0.501)
    greys = after([{"rgb": np.full((1, 1, 3), 128, np.uint8)}] * 100, step("gamma", gamma=[0.25, 4]))
    assert 35 < np.sum(np.array(greys)[:, 0, 0, 0] < 128) < 65


@pytest.mark.parametrize(("quality", "subsample"), [(1, True), (30, True), (75, True), (75, False), (100, True)])
def test_jpeg_is_libjpegs(after, stored, quality, subsample):
    image = gtpipe.open(stored)[0]["rgb"].numpy()
    images = [image, image[40:117, 50:151], image[60:70, 80:98], NOISE[:37, :57]]
    for old, new in zip(
        images,
        after([{"rgb": each} for each in images], step("jpeg", quality=quality, subsample=subsample)),
        strict=True,
    ):
        assert np.abs(new - through_libjpeg(old, quality, subsample)).mean() < 0.5


def test_jpeg_is_libjpegs_on_unitys_frames(real_data):
    with pytest.warns(gtpipe.GtpipeWarning):
        source = gtpipe.open(real_data / "solo-groceries")[:1]
        [row] = run(source, step("crop", width=320, height=240), step("jpeg", quality=60), columns="rgb")
    old = source[0]["rgb"].numpy()[:240, :320]
    expected = through_libjpeg(old, 60)
    assert np.abs(row["rgb"] - expected).mean() < 0.2 and np.abs(old - expected).mean() > 2


@pytest.mark.parametrize(("angle", "box"), [(0, (7, 1)), (90, (1, 7))])
def test_level_and_upright_motion_is_a_box_filter(after, angle, box):
    [new] = after([{"rgb": NOISE}], step("motion_blur", length=7, angle=angle))
    np.testing.assert_allclose(new, cv2.blur(NOISE.astype(float), box), atol=0.501)


@pytest.mark.parametrize("angle", [20, 45, 110, -65])
def test_motion_is_the_mean_of_shifted_images(after, angle):
    image, along = (
        cv2.GaussianBlur(NOISE, (0, 0), 1.5),
        np.array([np.cos(np.radians(angle)), -np.sin(np.radians(angle))]),
    )
    shifts = [np.column_stack([np.eye(2), along * t]) for t in np.linspace(-5.25, 5.25, 85)]
    moved = [
        cv2.warpAffine(image.astype(np.float32), each, (64, 48), borderMode=cv2.BORDER_REFLECT_101) for each in shifts
    ]
    [new] = after([{"rgb": image}], step("motion_blur", length=10.5, angle=angle))
    assert np.abs(new - np.mean(moved, axis=0)).mean() < 0.5 and np.abs(new - image.astype(int)).mean() > 4


def test_fog_follows_the_range_whichever_a_capture_has(stored):
    fog = step("fog", visibility=15, color=[200, 210, 230])
    olds, news = run(stored, columns=["rgb", "depth", "range", "camera"]), run(stored, fog, columns="rgb")
    assert {old["depth"] is None for old in olds} == {True, False}
    for old, new in zip(olds, news, strict=True):
        metres = np.linalg.norm(unprojected(old), axis=2, keepdims=True)
        left = np.where(metres > 0, 0.05 ** (metres / 15), 0)
        assert (metres == 0).any()
        np.testing.assert_allclose(new["rgb"], old["rgb"] * left + np.array(fog["color"]) * (1 - left), atol=0.51)


@pytest.mark.parametrize("folder", ["solo-groceries", "other/kubric_scene"])
def test_fog_on_real_renders(real_data, folder):
    source = gtpipe.open(real_data / folder)[:1]
    [new], old = run(source, step("fog", visibility=9), columns="rgb"), source[0]
    metres = old["range"].numpy()[..., None].astype(float)
    left = np.where(metres > 0, 0.05 ** (metres / 9), 0)
    np.testing.assert_allclose(new["rgb"], old["rgb"].numpy() * left + 204 * (1 - left), atol=0.51)


def test_no_surface_is_far_and_depth_may_have_another_size(after):
    depth = np.float32([[0, np.inf, np.nan, 1]])
    [new] = after([{"rgb": np.zeros((2, 8, 3), np.uint8), "depth": depth}], step("fog", visibility=1, color=200))
    assert new[1, :, 0].tolist() == [200] * 6 + [190] * 2


def test_each_camera_uses_its_own_depth(tmp_path):
    black, far = np.zeros_like(NOISE), np.full((48, 64), 1e3, np.float32)
    row = {"rgb": black, "depth": far, "camera": CAMERA, "rgb_b": black, "depth_b": far * 1e-9, "camera_b": CAMERA}
    row = gtpipe.open(
        gtpipe.write(
            tmp_path / "rig", [row], kinds={"rgb_b": "rgb", "depth_b": "depth", "camera_b": "camera"}
        ).destination
    )
    [new] = run(row, *(step("fog", input=name, visibility=9) for name in ("rgb", "rgb_b")))
    assert new["rgb"].min() == 204 and new["rgb_b"].max() == 0
    with pytest.raises(PipelineError, match="different cameras"):
        run(row, step("fog", input="rgb", depth="depth_b", visibility=9))


@pytest.mark.parametrize("effect", [step("fog", visibility=5), step("defocus", focus=9)])
def test_depth_that_is_unknown_is_not_sky(after, effect):
    rows = [{"rgb": NOISE, "depth": np.ones((48, 64), np.float32)}, {"rgb": NOISE}]
    with pytest.raises(DataError, match="without_depth = 'skip'"):
        after(rows, effect)
    assert [(each == NOISE).all() for each in after(rows, effect | {"without_depth": "skip"})] == [False, True]
    with pytest.raises(PipelineError, match="Put it before"):
        after(rows, step("depth_noise"), step("flip"), effect)


PAINT = {"fill": [255, 0, 255]}
LETTERBOX = step("letterbox", width=64, height=64, **PAINT)


@pytest.mark.parametrize(
    "padding",
    [
        [LETTERBOX],
        [step("affine", angle=30, **PAINT), step("gamma", gamma=1), step("resize", scale=0.5), step("rotate90")],
        [LETTERBOX, step("to_camera", distortion=[-0.3, 0, 0, 0, 0], **PAINT), step("pad", left=3, **PAINT)],
        [step("one_of", steps=[LETTERBOX, step("resize", width=64, height=64)])],
    ],
    ids=["letterbox", "rotation", "lens", "one_of"],
)
def test_padding_is_not_sky(after, padding):
    rows = [{"rgb": np.full_like(NOISE, 90), "depth": LEFT * np.float32(1e4), "camera": CAMERA}] * 4
    plain, foggy = after(rows, *padding), after(rows, *padding, step("fog", visibility=1))
    blurred = after(rows, *padding, step("defocus", radius=3, focus=1))
    plain, foggy, blurred = map(np.array, (plain, foggy, blurred))
    is_padding, is_scene = (plain == PAINT["fill"]).all(axis=3), (plain == 90).all(axis=3)
    assert is_padding.mean() > 0.05 and (is_padding | is_scene).mean() > 0.9
    assert (foggy[is_padding] == PAINT["fill"]).all() and (foggy[is_scene] == 204).all()
    assert (blurred[is_padding] == PAINT["fill"]).all()
    if (is_padding | is_scene).all():  # else a second resampling has mixed the two
        np.testing.assert_array_equal(blurred, plain)


@pytest.mark.parametrize(
    "clearing",
    [step("depth_noise", dropout=0.2), step("background", **PHOTOS), step("mosaic", width=64, height=48), LETTERBOX],
    ids=lambda each: each["use"],
)
def test_zeros_that_cannot_be_told_from_sky_need_a_choice(tmp_path, clearing):
    rows = [{"rgb": NOISE // 2, "depth": LEFT * np.float32(1e3), "instance": LEFT.astype(np.int32)}] * 2
    source, fog = gtpipe.write(tmp_path / "rows", rows).destination, step("fog", visibility=1)
    later = processed(source, tmp_path, [clearing])
    for job in [(later, [fog])] + [(source, [clearing, fog])] * (clearing is not LETTERBOX):
        with pytest.raises(PipelineError, match=f"'{clearing['use']}' has left without depth"):
            gtpipe.batches(*job)
    [old, _], [sky, _], [kept, _] = (
        run(later, *steps) for steps in ([], [fog | {"no_surface": "sky"}], [fog | {"no_surface": "keep"}])
    )
    assert (sky["rgb"] == 204).all()
    np.testing.assert_array_equal(kept["rgb"], np.where(old["depth"][..., None] > 0, 204, old["rgb"]))


@pytest.mark.parametrize(("depth", "radius"), [(2, 0), (8, 3), (1.25, 2.4), (0, 4), (0.5, 4)])
def test_a_wall_is_blurred_by_a_thin_lenses_disc(after, depth, radius):
    v, u = np.indices((48, 64)) + 0.5
    wall = {"depth": np.full((48, 64), depth), "range": depth * np.sqrt(1 + ((u - 30) ** 2 + (v - 25) ** 2) / 40**2)}
    rows = [{"rgb": NOISE, "camera": CAMERA, name: values.astype(np.float32)} for name, values in wall.items()]
    for new in after(rows, step("defocus", radius=4, focus=2)):
        assert np.abs(new - disc_blurred(NOISE, radius)).mean() < 0.7 if radius else (new == NOISE).all()


def test_only_the_nearer_side_of_an_edge_spreads(after):
    image = np.where(LEFT[..., None], [240, 0, 0], [0, 0, 240]).astype(np.uint8)
    rows = [{"rgb": image, "depth": np.where(LEFT, 1, 2).astype(np.float32)}]
    [on_near], [on_far] = (after(rows, step("defocus", radius=5, focus=focus)) for focus in (1, 2))
    np.testing.assert_array_equal(on_near, image)
    np.testing.assert_allclose(on_far, disc_blurred(image, 5), atol=2)


def test_the_default_focus_lies_among_the_surfaces(after):
    rows = [{"rgb": NOISE, "depth": (LEFT * np.float32(metres))} for metres in (0.01, 500, 0)]
    *halves, empty = after(rows, step("defocus", radius=3))
    for new in halves:
        np.testing.assert_array_equal(new[:, :32], NOISE[:, :32])
        assert np.abs(new - disc_blurred(NOISE, 3))[:, 36:].mean() < 0.7
    np.testing.assert_array_equal(empty, NOISE)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (step("fog"), "needs the setting 'visibility'"),
        (step("fog", visibility=9, color=[1, 2]), "one number or three"),
        (step("defocus", focus=[3, 1]), r"\[lowest, highest\]"),
        (step("defocus", max_radius=99), "at most 16"),
        (step("jpeg", quality=0.8), "at least 1"),
        (step("random_erasing", fill="random"), "noise"),
        (step("random_erasing", mask_fill=1), "the id of its class"),
    ],
)
def test_bad_settings_are_refused(stored, bad, words):
    with pytest.raises(PipelineError, match=words):
        gtpipe.batches(stored, [bad])
