"""Correct the exposure, haze and shadows of a preprocessed image."""

import cv2
import numpy as np
from numpy.typing import NDArray

from fundus.imaging.formats.decode import Pixels
from fundus.imaging.illumination import Illumination
from fundus.imaging.quality import FloatImage, blur_within_mask

# An image is corrected above any of these. Each is exceeded by 4% to 14% of ODIR-5K's normal training images.
_LIMITS = Illumination(
    darkness=0.5, dimness=1.4, imbalance=1.0, central_shadow=0.5, shadow_edge=0.7, haze=0.42, red_saturation=0.1
)
# Above any of these, the correction is approximate. Each is exceeded by 1% to 3% of those images.
_SEVERE_LIMITS = Illumination(dimness=1.6, central_shadow=0.75, shadow_edge=1.0, haze=0.48)
_GRID_SIZE = 64
_TARGET_PEAK = 240
_TARGET_HAZE = 0.18  # the median of those images
_TARGET_UPPER_QUARTILE = 160  # likewise
_MAX_PEAK_RATIO = 2.2  # over the upper quartile; a brighter peak is a reflection or a label
_MAX_GAIN = 4


def is_poorly_lit(illumination: Illumination) -> bool:
    return (
        illumination.darkness > _LIMITS.darkness
        or illumination.dimness > _LIMITS.dimness
        or illumination.haze > _LIMITS.haze
        or illumination.red_saturation > _LIMITS.red_saturation
        or _has_shadow(illumination)
    )


def is_severely_degraded(illumination: Illumination) -> bool:
    return (
        illumination.dimness > _SEVERE_LIMITS.dimness
        or illumination.central_shadow > _SEVERE_LIMITS.central_shadow
        or illumination.shadow_edge > _SEVERE_LIMITS.shadow_edge
        or illumination.haze > _SEVERE_LIMITS.haze
    )


def relight(pixels: Pixels, illumination: Illumination) -> Pixels:
    """Return `pixels` without the haze and shadows that `illumination` reports, and at the usual exposure."""
    brightness = _compute_brightness_grid(pixels)
    is_field = brightness > 0.1 * np.quantile(brightness, 0.9)
    if not is_field.any():
        return pixels
    if illumination.haze > _LIMITS.haze:
        offset = float(np.median(brightness[is_field])) * (illumination.haze - _TARGET_HAZE) / (1 - _TARGET_HAZE)
        pixels = np.maximum(pixels.astype(np.float32) - offset, 0).astype(np.uint8)
        brightness = _compute_brightness_grid(pixels)
    gain = _compute_shadow_gain(brightness, is_field, illumination)
    upper_quartile, peak = np.quantile((brightness * gain)[is_field], [0.75, 0.99]) + 1
    if illumination.red_saturation > _LIMITS.red_saturation or peak > _MAX_PEAK_RATIO * upper_quartile:
        gain *= min(_TARGET_UPPER_QUARTILE / upper_quartile, _MAX_GAIN)  # the peak does not indicate the exposure
    else:
        gain *= np.clip(_TARGET_PEAK / peak, 1, _MAX_GAIN)
    return cv2.convertScaleAbs(pixels * cv2.resize(gain, pixels.shape[1::-1])[..., None])


def _has_shadow(illumination: Illumination) -> bool:
    return (
        illumination.imbalance > _LIMITS.imbalance
        or illumination.central_shadow > _LIMITS.central_shadow
        or illumination.shadow_edge > _LIMITS.shadow_edge
    )


def _compute_brightness_grid(pixels: Pixels) -> FloatImage:
    return cv2.resize(pixels, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA).max(axis=2).astype(np.float32)


def _compute_shadow_gain(brightness: FloatImage, is_field: NDArray[np.bool_], illumination: Illumination) -> FloatImage:
    """Return the gain per grid pixel that raises the local brightness to that of the well-lit part of the field."""
    if not _has_shadow(illumination):
        return np.ones_like(brightness)
    local_brightness = blur_within_mask(brightness, is_field.astype(np.float32), 3)
    if illumination.shadow_edge > _LIMITS.shadow_edge:  # a median filter preserves the edge
        filled = np.where(is_field, brightness, local_brightness).astype(np.uint8)
        local_brightness = cv2.medianBlur(filled, 9).astype(np.float32)
    target_brightness = np.quantile(local_brightness[is_field], 0.7)
    return np.clip(target_brightness / (local_brightness + 1), 1, _MAX_GAIN).astype(np.float32)
