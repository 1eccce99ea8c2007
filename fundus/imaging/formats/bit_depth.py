"""Scale samples of up to 16 bits to 8 bits."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fundus.imaging.formats.files import UnreadableImageError

_MIN_WHITE_VALUE = 0xFF00  # the minimum 16-bit value of a white annotation or margin
_MAX_EDGE_FRACTION = 0.005  # of samples, on the antialiased edges of white annotations
_MAX_OUTLIER_FRACTION = 0.0001  # of samples, in hot pixels


def scale_to_uint8(samples: NDArray[Any], bit_depth: int | None = None) -> NDArray[np.uint8]:
    """`bit_depth` is the number of significant bits by the file's tags, or None if they give only the container's."""
    if samples.dtype.kind != "u" or samples.itemsize > 2:
        raise UnreadableImageError(f"pixel values are {samples.dtype}, not unsigned integers of at most 16 bits")
    if samples.itemsize == 1 and bit_depth in (None, 8):
        return samples
    samples = samples.astype(np.uint16, copy=False)
    return cv2.convertScaleAbs(samples, alpha=255 / find_white_level(samples, bit_depth))


def find_white_level(samples: NDArray[np.uint16], bit_depth: int | None) -> int:
    """Return the sample value that maps to 255. It is exact for 8-bit data that was shifted or scaled to more bits."""
    subsample = samples[::7, ::7]
    values = subsample[(subsample > 0) & (subsample < _MIN_WHITE_VALUE)]
    if bit_depth is None:
        bit_depth = estimate_bit_depth(samples)
        factors = [257, 256, 16] if bit_depth <= 12 else [257, 256]
    else:
        factors = [2 ** (bit_depth - 8)] if bit_depth > 8 else []
    for factor in factors:
        if values.size and not (values % factor).any():
            return 255 * factor
    return 2**bit_depth - 1


def estimate_bit_depth(samples: NDArray[Any]) -> int:
    """Return the depth of the sensor data in a 16-bit container, ignoring white annotations and hot pixels."""
    step = 1 + max(samples.shape) // 1024
    subsample = samples[::step, ::step].ravel()
    fraction_at_least = np.bincount(subsample, minlength=2**16)[::-1].cumsum()[::-1] / subsample.size
    for bit_depth in (8, 10, 12, 14):
        excess_fraction, bright_fraction, white_fraction = fraction_at_least[[2**bit_depth, 2**15, _MIN_WHITE_VALUE]]
        # The highlights of a deeper image lie just above the limit; an annotation lies far above it.
        if excess_fraction - white_fraction <= _MAX_EDGE_FRACTION and excess_fraction - bright_fraction <= max(
            2 * bright_fraction, _MAX_OUTLIER_FRACTION
        ):
            return bit_depth
    return 16
