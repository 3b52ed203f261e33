import cv2
import numpy as np
import pytest
from stepping import run, step

LUMA = np.array([0.299, 0.587, 0.114])


def before_and_after(stored, backend, *steps, column="rgb", **options):
    olds, news = run(stored, columns=column), run(stored, *steps, columns=column, backend=backend, **options)
    pairs = zip(olds, news, strict=True)
    return [(old[column].astype(np.float32), new[column]) for old, new in pairs if old[column] is not None]


def hue_turned(rgb, share):
    hsv = cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 360 * share) % 360
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) * 255


def blended(rgb, grey, factor):
    return np.clip(grey + factor * (rgb - grey), 0, 255)


@pytest.mark.parametrize(
    ("settings", "expected", "tolerance"),
    [
        ({"brightness": [1.3, 1.3]}, lambda rgb: blended(rgb, 0, 1.3), 0.51),
        # The mean comes from a sixteenth of the pixels.
        ({"contrast": [0.6, 0.6]}, lambda rgb: blended(rgb, (rgb @ LUMA).mean(), 0.6), 1.25),
        ({"saturation": [1.7, 1.7]}, lambda rgb: blended(rgb, (rgb @ LUMA)[..., None], 1.7), 0.51),
        ({"hue": [-0.3, -0.3]}, lambda rgb: hue_turned(rgb, -0.3), 0.52),
        ({"brightness": [1.2, 1.2], "hue": [0.1, 0.1]}, lambda rgb: hue_turned(blended(rgb, 0, 1.2), 0.1), 0.52),
    ],
)
def test_color_jitter(stored, backend, settings, expected, tolerance):
    for old, new in before_and_after(stored, backend, step("color_jitter", **settings)):
        assert new.dtype == np.uint8
        np.testing.assert_allclose(new, expected(old), atol=tolerance, rtol=0)


def test_each_capture_draws_its_own_amount_and_whether_to_change(stored, backend):
    jitter = step("color_jitter", brightness=0.4, probability=0.5)
    pairs = [pair for seed in range(5) for pair in before_and_after(stored, backend, jitter, seed=seed)]
    factors = np.array([new[old < 150].sum() / old[old < 150].sum(dtype=float) for old, new in pairs])
    assert 10 <= (factors == 1).sum() <= 30 and 0.6 < factors.min() < 0.8 and 1.2 < factors.max() < 1.4


def test_grayscale_and_blur_are_opencvs(stored, backend):
    for old, new in before_and_after(stored, backend, step("grayscale")):
        np.testing.assert_allclose(new, np.dstack([cv2.cvtColor(old, cv2.COLOR_RGB2GRAY)] * 3), atol=0.51)
    for old, new in before_and_after(stored, backend, step("gaussian_blur", sigma=1.3)):
        np.testing.assert_allclose(new, cv2.GaussianBlur(old, (9, 9), 1.3), atol=0.51)


def test_noise_is_gaussian_and_independent(stored, backend):
    (old, new), (other_old, other_new), *_ = before_and_after(stored, backend, step("noise", std=4, shot=0.2))
    errors = (new - old) / np.sqrt(16 + 0.2 * old)
    unclipped = errors[(old > 30) & (old < 220)]
    assert abs(unclipped.mean()) < 0.02 and unclipped.std() == pytest.approx(1, abs=0.02)
    assert (np.abs(unclipped) > 2).mean() == pytest.approx(0.0455, abs=0.005)
    for other in (np.roll(errors, 1, 0), np.roll(errors, 1, 1), np.roll(errors, 1, 2), other_new - other_old):
        assert abs(np.corrcoef(errors.ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("column", ["depth", "range"])
def test_depth_noise_grows_with_distance_and_drops_out_at_edges(stored, backend, column):
    noise = step("depth_noise", std=0.001, edge=0.2, edge_dropout=0.7)
    for old, new in before_and_after(stored, backend, noise, column=column):
        cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
        at_edge = np.maximum(cv2.dilate(old, cross) - old, old - cv2.erode(old, cross)) > np.float32(0.2) * old
        assert not new[old == 0].any() and new[(old > 0) & ~at_edge].all()
        assert (new[(old > 0) & at_edge] == 0).mean() == pytest.approx(0.7, abs=0.1)
        assert ((new - old)[new > 0] / old[new > 0] ** 2).std() == pytest.approx(0.001, rel=0.03)
