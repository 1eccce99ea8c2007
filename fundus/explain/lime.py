"""LIME (Ribeiro et al., 2016): occlude random superpixels, and regress the score on their visibility."""

from collections.abc import Callable, Iterator

import cv2
import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.linear_model import Ridge

from fundus.imaging.formats.decode import Pixels

_SUPERPIXEL_COUNT = 48
_GRID_SIZE = 64
_OCCLUSION_PROBABILITY = 0.3

ScoreFunction = Callable[[Iterator[Pixels]], NDArray[np.floating]]


def compute_lime(compute_scores: ScoreFunction, pixels: Pixels, sample_count: int) -> NDArray[np.float32]:
    """Return the non-negative contribution of each pixel's superpixel to `compute_scores`.

    An occluded superpixel is filled with the field's median color, since black would resemble a hemorrhage.
    """
    field_mask = pixels.max(axis=2) > 0
    superpixel_labels = _segment_superpixels(pixels)
    baseline_image = (np.median(pixels[field_mask], axis=0) * field_mask[..., None]).astype(np.uint8)
    is_visible = np.random.default_rng(0).random((sample_count, _SUPERPIXEL_COUNT)) > _OCCLUSION_PROBABILITY
    is_visible[0] = True
    pixel_masks = (row.view(np.uint8)[superpixel_labels] for row in is_visible)
    scores = compute_scores(
        np.asarray(cv2.copyTo(pixels, mask, baseline_image.copy()), np.uint8) for mask in pixel_masks
    )
    kernel_weights = np.exp(-(((1 - is_visible.mean(axis=1)) / 0.5) ** 2))
    coefficients = Ridge().fit(is_visible.astype(float), scores, sample_weight=kernel_weights).coef_
    return (np.maximum(coefficients, 0)[superpixel_labels] * field_mask).astype(np.float32)


def _segment_superpixels(pixels: Pixels) -> NDArray[np.int32]:
    """Cluster the field of view by position and, with less weight, by color."""
    thumbnail = cv2.resize(pixels, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
    lab_colors = cv2.cvtColor(cv2.medianBlur(thumbnail, 5), cv2.COLOR_RGB2LAB)
    points = np.c_[np.indices((_GRID_SIZE, _GRID_SIZE)).reshape(2, -1).T, 0.08 * lab_colors.reshape(-1, 3)]
    clusters = KMeans(_SUPERPIXEL_COUNT, random_state=0).fit(points, sample_weight=thumbnail.any(axis=2).ravel() + 1e-6)
    return cv2.resize(
        clusters.labels_.reshape(_GRID_SIZE, _GRID_SIZE), pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST
    )
