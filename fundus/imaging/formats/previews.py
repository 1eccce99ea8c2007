"""Distinguish an embedded preview from a second photograph in the same file."""

import cv2
import numpy as np
from numpy.typing import NDArray

_MAX_PREVIEW_DIFFERENCE = 3  # the mean absolute difference of 8-bit thumbnails


def is_preview_of(candidate: NDArray[np.uint8], image: NDArray[np.uint8]) -> bool:
    """Compare thumbnails of two gray, RGB or RGBA images of any size."""
    difference = cv2.absdiff(_create_thumbnail(candidate), _create_thumbnail(image))
    return bool(difference.mean() <= _MAX_PREVIEW_DIFFERENCE)


def _create_thumbnail(samples: NDArray[np.uint8]) -> NDArray[np.uint8]:
    rgb = cv2.merge([samples] * 3) if samples.ndim == 2 else samples[..., :3]
    return cv2.resize(rgb, (16, 16), interpolation=cv2.INTER_AREA)
