"""Assess the gradability of a standard fundus photograph, without a model or labels."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fundus.imaging.formats.decode import Pixels
from fundus.imaging.illumination import measure_illumination
from fundus.imaging.preprocess import Preprocess
from fundus.imaging.traits import measure_traits

QualityDefect = Literal["blurred", "disc", "macula"]
FloatImage = NDArray[np.float32]

POOR_QUALITY_PREFIX = "poor quality: "
QUALITY_PREPROCESS = Preprocess(size=256)  # the lengths below are in pixels at this size

_WINDOW_SIZE = 15
_MIN_LINE_CONTRAST = 0.7  # in thousandths of the brightness; a window with less is blurred
_MIN_CLARITY = 2.6
_MIN_DISC_CONTRAST = 0.07  # the optic disc's relative brightness over its neighborhood
_DISC_FOVEA_DISTANCE = 82
_EYELID_MARGIN = 40  # the rows at the top and the bottom that the disc search skips
_MACULA_RADIUS = 30


class Quality(NamedTuple):
    blurred: float  # the fraction of the field of view without detail
    clarity: float  # the 80th percentile of vessel contrast
    disc: float  # the contrast of the best optic disc candidate
    macula: float  # the fraction of the macula that is in the field and neither dark nor saturated
    traits: Sequence[float]  # the fields of `Traits`
    illumination: Sequence[float]  # the fields of `Illumination`

    def describe_defect(self, checks: Collection[QualityDefect]) -> str | None:
        """Return the exclusion reason for the first of `checks` that fails, or None."""
        if "blurred" in checks and (self.blurred >= 0.5 or self.clarity < _MIN_CLARITY):
            return POOR_QUALITY_PREFIX + "half or more is blurred"
        if "disc" in checks and self.disc < _MIN_DISC_CONTRAST:
            return POOR_QUALITY_PREFIX + "the disc is not visible"
        if "macula" in checks and self.macula < 0.5:
            return POOR_QUALITY_PREFIX + "the macula is not visible"
        return None


def assess_quality(pixels: Pixels) -> Quality:
    """Measure `pixels`, the output of `QUALITY_PREPROCESS`."""
    red, green, blue = cv2.split(pixels)
    max_channel, min_channel = cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue)
    kernel = np.ones((9, 9), np.uint8)
    field_mask = cv2.erode((max_channel > 0).astype(np.uint8), kernel, borderValue=0).astype(np.float32)
    green = green.astype(np.float32)
    fine_blur, coarse_blur, local_mean = (blur_within_mask(green, field_mask, sigma) for sigma in (1, 2, 6))
    bandpass = (fine_blur - coarse_blur) / (local_mean + 20) * field_mask
    line_contrasts = _compute_line_contrast(bandpass)[cv2.erode(field_mask, kernel, borderValue=0) > 0]
    blurred_fraction, clarity = 1.0, 0.0
    if len(line_contrasts):
        blurred_fraction = float(np.mean(line_contrasts < _MIN_LINE_CONTRAST))
        clarity = float(np.quantile(line_contrasts[::3], 0.8))

    # The optic disc is bright and crossed by vessels, whereas glare at the field's edge is only bright.
    contrast = (local_mean + 20) / (blur_within_mask(green, field_mask, 20) + 20) - 1
    search_mask = cv2.erode(field_mask, np.ones((25, 5), np.uint8), borderValue=0)
    search_mask[:_EYELID_MARGIN], search_mask[-_EYELID_MARGIN:] = 0, 0
    disc_scores = contrast * blur_within_mask(np.abs(bandpass), field_mask, 8) * search_mask
    disc_y, disc_x = np.unravel_index(disc_scores.argmax(), field_mask.shape)
    disc_contrast = contrast[disc_y, disc_x]

    center = QUALITY_PREPROCESS.size // 2
    fovea = [center, center]
    if disc_contrast >= _MIN_DISC_CONTRAST:
        fovea = [int(disc_x + np.copysign(_DISC_FOVEA_DISTANCE, center - disc_x)), int(disc_y)]
    macula_mask = cv2.circle(np.zeros_like(field_mask), fovea, _MACULA_RADIUS, 1, -1)
    is_well_exposed = (max_channel > 25) & (min_channel < 220)
    return Quality(
        blurred=blurred_fraction,
        clarity=clarity,
        disc=float(disc_contrast),
        macula=float((macula_mask * field_mask * is_well_exposed).sum() / (np.pi * _MACULA_RADIUS**2)),
        traits=measure_traits(pixels),
        illumination=measure_illumination(pixels),
    )


def _compute_line_contrast(bandpass: FloatImage) -> FloatImage:
    """Compute the anisotropy of the structure tensor per window: high for a vessel, low for noise or dust."""
    gradient_x, gradient_y = (cv2.Sobel(bandpass, -1, dx, 1 - dx, scale=1000 / 8) for dx in (1, 0))
    components = (gradient_x**2 - gradient_y**2, 2 * gradient_x * gradient_y)
    window_means = (cv2.blur(component, (_WINDOW_SIZE, _WINDOW_SIZE)) for component in components)
    return np.sqrt(cv2.magnitude(*window_means))


def blur_within_mask(image: FloatImage, mask: FloatImage, sigma: float) -> FloatImage:
    """Blur `image` by normalized convolution, ignoring pixels outside `mask`."""
    image_and_mask = cv2.merge([image * mask, mask])
    if sigma <= 2:
        image_and_mask = cv2.GaussianBlur(image_and_mask, (0, 0), sigma)
    else:
        for _ in range(3):  # three box filters approximate a wide Gaussian faster
            image_and_mask = cv2.blur(image_and_mask, (int(2 * sigma) + 1,) * 2)
    return image_and_mask[..., 0] / np.maximum(image_and_mask[..., 1], 1e-3)
