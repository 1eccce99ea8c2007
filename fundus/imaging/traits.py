"""Image statistics that separate standard fundus photographs from other images, for any camera or disease."""

from typing import NamedTuple

import cv2
import numpy as np

from fundus.imaging.formats.decode import Pixels

_LOG_LOOKUP_TABLE = np.log(np.arange(256, dtype=np.float32) + 20)


class Traits(NamedTuple):
    """Each statistic is low for a standard fundus photograph. Bundles store the field names."""

    cold: float  # the median log(blue / red); a retina is red
    green: float  # green dominance without blue, as in a two-laser scan
    edges: float  # the edge strength in red, which penetrates the retina and shows little structure
    plain_detail: float  # the log ratio of edge strength in red to that in green, which blood absorbs most
    alike_detail: float  # the correlation between the edges in red and in green
    many_colours: float  # the standard deviation of log(red / green)
    corners: float  # the fraction of the corners that is lit; a circular field leaves them black


def measure_traits(pixels: Pixels) -> Traits:
    """Measure `pixels`, the output of `quality.QUALITY_PREPROCESS`."""
    field_mask = (cv2.max(cv2.max(pixels[..., 0], pixels[..., 1]), pixels[..., 2]) > 0).astype(np.uint8)
    interior = cv2.erode(field_mask, np.ones((17, 17), np.uint8), borderValue=0)[::2, ::2] > 0
    if interior.sum() <= 25:
        interior = np.ones_like(interior)
    log_ratios = np.log(pixels[::2, ::2][interior].T + np.float32(5))
    log_ratios -= log_ratios[1]  # relative to green
    red_ratio, _, blue_ratio = np.median(log_ratios, axis=1)

    smoothed = cv2.GaussianBlur(cv2.LUT(pixels, _LOG_LOOKUP_TABLE), (0, 0), 1)
    laplacians = 100 * cv2.Laplacian(smoothed, -1)[::2, ::2][interior].T[:2]
    red_edge_strength, green_edge_strength = np.quantile(np.abs(laplacians), 0.95, axis=1) + 0.1
    edge_correlation = laplacians[0] @ laplacians[1] / (np.linalg.norm(laplacians, axis=1).prod() + 1e-6)
    return Traits(
        cold=float(blue_ratio - red_ratio),
        green=float(-blue_ratio - 4 * red_ratio),
        edges=float(red_edge_strength),
        plain_detail=float(np.log(red_edge_strength / green_edge_strength)),
        alike_detail=float(edge_correlation),
        many_colours=float(log_ratios[0].std()),
        corners=_measure_corner_coverage(field_mask),
    )


def _measure_corner_coverage(field_mask: Pixels) -> float:
    """Return the fraction of the four corners of the field's bounding box that `field_mask` covers."""
    left, top, width, height = cv2.boundingRect(field_mask)
    bounding_box = field_mask[top : top + height, left : left + width]
    if not bounding_box.size:
        return 0.0
    corner_size = max(1, min(width, height) // 12)
    corner_slices = (slice(corner_size), slice(-corner_size, None))
    return float(np.mean([bounding_box[rows, columns] for rows in corner_slices for columns in corner_slices]))
