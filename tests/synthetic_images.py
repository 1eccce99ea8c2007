"""Synthetic out-of-distribution images, and simulations of a camera shift and of haze."""

import cv2
import numpy as np

from fundus.imaging.formats.decode import Pixels
from fundus.imaging.quality import blur_within_mask


def draw_document(rng: np.random.Generator) -> Pixels:
    page = np.full((900, 700, 3), rng.integers(225, 256, 3), np.uint8)
    for y in range(70, 860, int(rng.integers(22, 50))):
        words = " ".join(
            "".join(rng.choice(list("aeinrstlodm0123"), rng.integers(2, 9))) for _ in range(rng.integers(9))
        )
        cv2.putText(page, words, (50, y), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (20, 20, 30), 1, cv2.LINE_AA)
    return page


def draw_oct_scan(rng: np.random.Generator) -> Pixels:
    """Speckled layers with a foveal pit, in grayscale or false color."""
    y, x = np.mgrid[0:1:400j, -1:1:600j]
    depth = y - rng.uniform(0.25, 0.45) - rng.uniform(-0.1, 0.1) * x - rng.uniform(-0.15, 0.05) * x**2
    pit = 0.09 * np.exp(-((x / 0.15) ** 2))
    layers = sum(
        intensity * np.exp(-(((depth - layer_depth - pit * (1 - layer_depth / 0.25)) / width) ** 2))
        for layer_depth, width, intensity in [
            (0, 0.015, 200),
            (0.06, 0.03, 110),
            (0.13, 0.015, 90),
            (0.23, 0.02, 230),
            (0.3, 0.07, 70),
        ]
    )
    gray = ((layers + 18) * rng.gamma(6, 1 / 6, y.shape)).clip(0, 255).astype(np.uint8)
    return cv2.applyColorMap(gray, cv2.COLORMAP_HOT)[..., ::-1] if rng.random() < 0.3 else cv2.merge([gray] * 3)


def draw_external_eye(rng: np.random.Generator) -> Pixels:
    y, x = np.mgrid[-0.75:0.75:450j, -1:1:600j]
    radius, opening = np.hypot(x - rng.uniform(-0.1, 0.1), y), rng.uniform(0.3, 0.5) * (1 - (x / 0.9) ** 2)
    image = np.ones((*y.shape, 3)) * (225, 170, 140) * rng.uniform(0.45, 1.05) * (1 - 0.2 * radius)[..., None]
    streaks = np.interp(np.arctan2(y, x), np.linspace(-np.pi, np.pi, 150), rng.uniform(0.6, 1.2, 150))[..., None]
    iris = streaks * [(100, 60, 30), (90, 120, 150), (100, 115, 70)][rng.integers(3)]
    for limit, color in [(2, (228, 218, 212)), (0.38, iris), (rng.uniform(0.1, 0.25), 12)]:
        image = np.where(((np.abs(y) < opening) & (radius < limit))[..., None], color, image)
    for column in rng.integers(70, 530, 60).tolist():
        top = int(225 - 300 * opening[0, column])
        cv2.line(image, (column, top), (column + (column - 300) // 6, top - int(rng.integers(20, 60))), (25, 18, 15), 2)
    cv2.circle(image, (330, 195), 9, (255, 255, 255), -1)
    return (cv2.GaussianBlur(image, (0, 0), 1.5) + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)


def simulate_camera_shift(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Apply a random color response, exposure, noise and JPEG compression."""
    adjusted = 255 * (image / 255) ** rng.uniform(0.8, 1.25) * rng.uniform(0.6, 1.3) * rng.uniform(0.8, 1.2, 3)
    noisy = (adjusted + rng.normal(0, rng.uniform(0, 2.5), image.shape)).clip(1, 255).astype(np.uint8)
    compressed = cv2.imencode(".jpg", noisy, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 98))])[1]
    return cv2.imdecode(compressed, cv2.IMREAD_COLOR) * image.any(axis=2, keepdims=True)


def simulate_haze(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Blend a blurred image with scattered light. The sigmas assume a width of 256 pixels."""
    field_mask, haze_fraction = image.any(axis=2).astype(np.float32), rng.uniform(0.4, 0.75)
    blurred, scattered = (
        np.dstack([blur_within_mask(plane, field_mask, sigma) for plane in cv2.split(image.astype(np.float32))])
        for sigma in (rng.uniform(1, 3), 20)
    )
    return simulate_camera_shift(
        (((1 - haze_fraction) * blurred + haze_fraction * scattered) * field_mask[..., None]).astype(np.uint8), rng
    )
