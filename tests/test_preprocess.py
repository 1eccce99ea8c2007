import cv2
import numpy as np
import pytest

from fundus.imaging.field import find_field_outline
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.formats.files import UnreadableImageError
from fundus.imaging.phantom.camera import draw
from fundus.imaging.phantom.lesions import LESION_PAINTERS
from fundus.imaging.preprocess import Preprocess
from tests.helpers import encode_image

EYE = draw(["dr"], side=400)


def pad_phantom(phantom=EYE):
    pad = ((30, 50), (140, 90))
    return np.pad(phantom.image, (*pad, (0, 0))), np.pad(phantom.field, pad)


def create_field_cases():
    image, field = pad_phantom()
    annotated = cv2.putText(image.copy(), "DOE 2024-03-01 10:15", (5, 465), 0, 0.8, (255, 255, 255), 2)
    shadow = np.clip(np.linspace(-0.1, 1.3, image.shape[1]), 0.04, 1)[:, None]
    return {
        "plain": (image, field),
        "dim": (image // 12, field),
        "shadowed": ((image * shadow).astype(np.uint8), field),
        "gray surround": (np.where(field[..., None], image, 20).astype(np.uint8), field),
        "white surround": (np.where(field[..., None], image, 255).astype(np.uint8), field),
        "white frame": (np.pad(image, ((45, 45), (45, 45), (0, 0)), constant_values=255), np.pad(field, 45)),
        "time stamp": (annotated, field),
        "clipped": (image[90:-110], field[90:-110]),
        "borderless": (EYE.image[90:310, 80:320], np.ones((220, 240), bool)),
        "monochrome": (image[..., [1, 1, 1]], field),
        "ultra-wide": pad_phantom(draw(side=400, view="ultra_wide")),
    }


@pytest.mark.parametrize("case", create_field_cases())
def test_field_outline_matches_the_true_mask(case):
    image, expected_mask = create_field_cases()[case]
    outline = find_field_outline(Photograph(encode_image(image, "JPEG", quality=85)).decode_pixels())
    actual_mask = cv2.fillConvexPoly(np.zeros(expected_mask.shape, np.uint8), outline.astype(np.int32), 1) > 0
    assert (actual_mask & expected_mask).sum() / (actual_mask | expected_mask).sum() > 0.94


@pytest.mark.parametrize("color", [(35, 35, 35), (60, 60, 60), (128, 128, 128), (0, 0, 128), (10, 20, 60)])
@pytest.mark.parametrize("has_black_corners", [True, False])
def test_colored_surround_is_cropped_like_a_black_one(color, has_black_corners):
    def crop_with_surround(surround_color, image_format):
        image = EYE.image if has_black_corners else np.where(EYE.field[..., None], EYE.image, np.uint8(surround_color))
        padded = cv2.copyMakeBorder(image, 60, 60, 200, 200, cv2.BORDER_CONSTANT, value=surround_color)
        return Preprocess(size=128)(Photograph(encode_image(padded, image_format, quality=90))).astype(int)

    # JPEG ringing against black widens the outline, so the reference is lossy only if both images have that edge.
    expected = crop_with_surround((0, 0, 0), "JPEG" if has_black_corners else "PNG")
    assert np.abs(crop_with_surround(color, "JPEG") - expected).mean() < 2.5


def test_field_outline_includes_a_disc_isolated_by_a_shadow():
    image = EYE.image.copy()
    image[:, 235:] = 0
    cv2.circle(image, (330, 200), 25, (120, 60, 30), -1)
    assert find_field_outline(image)[:, 0].max() > 350


def test_annotation_outside_the_field_is_masked():
    annotated = cv2.putText(EYE.image.copy(), "DOE", (14, 34), 0, 0.7, (255, 255, 255), 2)
    assert Preprocess(size=128)(Photograph(encode_image(annotated)))[:12, :20].max() == 0


@pytest.mark.parametrize("level", [0, 128, 255])
def test_blank_image_is_rejected(level):
    with pytest.raises(UnreadableImageError, match="no field"):
        Preprocess(size=64)(Photograph(encode_image(np.full((200, 300, 3), level, np.uint8))))


def test_elliptical_field_keeps_its_aspect_ratio():
    foreground = Preprocess(size=100)(Photograph(encode_image(pad_phantom(draw(side=400, view="ultra_wide"))[0]))).any(
        axis=2
    )
    assert foreground.any(axis=0).sum() >= 99
    assert foreground.any(axis=1).sum() == pytest.approx(76, abs=2)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_downscaling_preserves_small_lesions(image_format):
    image = cv2.circle(np.zeros((2048, 2048, 3), np.uint8), (1024, 1024), 1020, (150, 60, 30), -1)
    for x, y in np.mgrid[500:1500:101, 600:1400:137].reshape(2, -1).T:
        image[y : y + 4, x : x + 4] = 255
    green = Preprocess(size=224)(Photograph(encode_image(image, image_format, quality=95)))[40:184, 40:184, 1]
    assert cv2.connectedComponents((green > 65).astype(np.uint8))[0] - 1 == 60


def test_small_field_in_a_large_jpeg_is_decoded_at_sufficient_resolution():
    image = np.pad(EYE.image, ((1100, 1100), (1100, 1100), (0, 0)))[400:-400, 400:-400]
    outline = Preprocess(size=256)._decode_field(Photograph(encode_image(image, "JPEG")))[1]
    assert np.ptp(outline, axis=0).max() >= 256


def apply_steps(*steps, image=EYE.image):
    return Preprocess(size=128, steps=steps)(Photograph(encode_image(image))).astype(float)


UNENHANCED = apply_steps()
INTERIOR_MASK = np.hypot(*(np.mgrid[:128, :128] - 63.5)) < 56
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def test_gain_offset_applies_a_clipped_affine_map():
    actual = apply_steps({"name": "gain_offset", "gain": 1.5, "offset": -20})
    assert np.abs(actual - np.clip(1.5 * UNENHANCED - 20, 0, 255))[INTERIOR_MASK].max() <= 0.5


def test_monochrome_returns_the_luma():
    assert np.abs(apply_steps("monochrome") - (UNENHANCED @ LUMA_WEIGHTS)[..., None]).max() < 1


def test_circular_mask_zeroes_pixels_outside_the_radius():
    radius = np.hypot(*(np.mgrid[:128, :128] - 63.5))
    assert np.array_equal(apply_steps({"name": "circular_mask", "scale": 0.5}), UNENHANCED * (radius <= 32)[..., None])


def test_equalize_flattens_the_histogram_inside_the_field():
    gray = apply_steps("monochrome", "equalize")[..., 0]
    assert np.percentile(gray[gray > 0], [25, 50, 75]) == pytest.approx([64, 128, 191], abs=10)


def test_clahe_raises_local_contrast():
    def measure_contrast(image):
        return np.abs(cv2.Laplacian(image @ LUMA_WEIGHTS, -1))[INTERIOR_MASK].mean()

    assert measure_contrast(apply_steps("clahe")) > 1.3 * measure_contrast(UNENHANCED)


def test_balance_brightness_compensates_for_exposure():
    assert (
        np.abs(apply_steps("balance_brightness", image=EYE.image // 2) - apply_steps("balance_brightness")).mean() < 2
    )


def test_denoise_reduces_noise():
    noise = np.random.default_rng(0).normal(0, 14, EYE.image.shape) * EYE.field[..., None]
    noisy = np.clip(EYE.image + noise, 0, 255).astype(np.uint8)
    before, after = (
        (apply_steps(*steps, image=noisy) - UNENHANCED)[INTERIOR_MASK].std() for steps in ((), ["denoise"])
    )
    assert after < 0.8 * before


def test_graham_maps_a_uniform_field_to_mid_gray():
    uniform = (EYE.field[..., None] * np.array([180, 90, 40])).astype(np.uint8)
    assert np.abs(apply_steps("graham", image=uniform)[INTERIOR_MASK] - 128).max() <= 2


@pytest.mark.parametrize("finding", LESION_PAINTERS)
def test_phantom_lesion_mask_covers_the_changed_pixels(finding):
    normal, diseased = draw(seed=3), draw([finding], seed=3)
    difference, mask = np.abs(diseased.image.astype(int) - normal.image).sum(axis=2), diseased.lesions[finding]
    assert difference[mask].mean() > 20
    assert difference[mask].sum() > 0.8 * difference.sum()
