"""Degraded copies of a photograph: exposure changes, shadows, reflections, haze, and several eyes in one image."""

from collections.abc import Sequence

import cv2
import numpy as np

from fundus.imaging.formats.decode import Pixels


def scale_exposure(image: Pixels, gain: float) -> Pixels:
    return cv2.convertScaleAbs(image, alpha=gain)


def cast_shadow(image: Pixels, angle: float, extent: float, transmission: float, softness: float = 0) -> Pixels:
    """Multiply `extent` of the frame, from the side at `angle` degrees, by `transmission`.

    `softness` is the width of the shadow's edge, as a fraction of the frame.
    """
    y, x = np.meshgrid(*(np.linspace(-0.5, 0.5, length) for length in image.shape[:2]), indexing="ij")
    depth = x * np.cos(np.radians(angle)) + y * np.sin(np.radians(angle)) - (0.5 - extent)
    opacity = np.clip(0.5 + depth / max(softness, 1e-6), 0, 1)
    return np.rint(image * (1 - (1 - transmission) * opacity)[..., None]).astype(np.uint8)


def tile_images(images: Sequence[Pixels], column_count: int) -> Pixels:
    """Arrange `images` in rows, each at the size of the first."""
    tiles = [cv2.resize(image, images[0].shape[1::-1], interpolation=cv2.INTER_AREA) for image in images]
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
    return np.vstack([np.hstack(tiles[start : start + column_count]) for start in range(0, len(tiles), column_count)])


def shade_center(image: Pixels, radius: float, transmission: float) -> Pixels:
    """Multiply a soft-edged central disc by `transmission`. `radius` is a fraction of the frame."""
    y, x = np.meshgrid(*(np.linspace(-0.5, 0.5, length) for length in image.shape[:2]), indexing="ij")
    opacity = np.exp(-((np.hypot(x, y) / radius) ** 4))
    return np.rint(image * (1 - (1 - transmission) * opacity)[..., None]).astype(np.uint8)


def add_reflection(image: Pixels) -> Pixels:
    """Draw a near-white spot over about 2% of the field."""
    height, width = image.shape[:2]
    return cv2.circle(image.copy(), (width // 2, height // 4), int(0.06 * height), (235, 225, 200), -1)


def add_haze(image: Pixels, transmission: float, level: float) -> Pixels:
    """Scale the field by `transmission` and add the gray `level`. The surround stays black."""
    return cv2.convertScaleAbs(image, alpha=transmission, beta=level) * (image.max(axis=2, keepdims=True) > 12)
