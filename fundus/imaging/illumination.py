"""Measure the exposure, shadows and layout of the field of view, without a model."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fundus.imaging.formats.decode import Pixels

_GRID_SIZE = 64  # vessels, lesions and text average out at this resolution
_UNLIT_FRACTION = 0.12  # of the upper quartile of brightness
_SATURATED_GREEN_LEVEL = 240
_SATURATED_RED_LEVEL = 250
_EDGE_WIDTH = 6  # in grid pixels
_MIN_CHORD_LENGTH = 24  # in grid pixels; the optic disc would dominate a shorter chord
_ANGLES = np.arange(16) * np.pi / 16
_DIRECTIONS = np.c_[np.cos(_ANGLES), np.sin(_ANGLES)].astype(np.float32)


class Illumination(NamedTuple):
    """Illumination measurements. The defaults describe one evenly lit eye. Brightness is a pixel's highest channel."""

    darkness: float = 0  # stops from full scale down to the brightest 1% of the field, which is usually the optic disc
    saturation: float = 0  # the fraction of the field that is clipped in green, which carries the detail
    imbalance: float = 0  # stops between opposite ends of the field, in the direction where they differ most
    unlit: float = 0  # the fraction of the field's convex hull that is nearly black
    truncation: float = 0  # the distance from the field's centroid to the center of its circle, in radii
    elongation: float = 1  # the field's length over its width
    lobes: float = 0  # the second eye's radius over the first's, and 0 without one
    blue_deficit: float = 0  # stops from green down to blue, above the black level, where green is brightest
    hue_spread: float = 0  # the standard deviation of log(red / green), above the black level
    blue_contrast: float = 1  # the interdecile range of blue over that of green
    dimness: float = 0  # stops from full scale down to the upper quartile, which a reflection or label does not move
    central_shadow: float = 0  # stops from the mid-periphery down to the darkest part of the center
    shadow_edge: float = 0  # stops across the strongest straight edge that spans the field
    haze: float = 0  # the black level over the median brightness; scattered light raises it
    red_saturation: float = 0  # the fraction of the field that is clipped in red, which clips first


def measure_illumination(pixels: Pixels) -> Illumination:
    """Measure `pixels`, the output of `quality.QUALITY_PREPROCESS`."""
    grid = cv2.resize(pixels, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
    brightness = cv2.max(cv2.max(grid[..., 0], grid[..., 1]), grid[..., 2])
    if cv2.countNonZero(brightness) < _GRID_SIZE:
        return Illumination(darkness=8, dimness=8, unlit=1)
    hull = cv2.convexHull(cv2.findNonZero(brightness))
    field_mask = cv2.fillConvexPoly(np.zeros_like(brightness), hull, 1)
    interior = cv2.erode(field_mask, np.ones((3, 3), np.uint8), borderValue=0) > 0
    if interior.sum() < _GRID_SIZE:
        interior = field_mask > 0
    median, upper_quartile, peak = _compute_quantiles(brightness[interior], 0.5, 0.75, 0.99)
    is_lit = brightness >= _UNLIT_FRACTION * upper_quartile

    channels = grid[interior & is_lit].T.astype(np.float32)
    [black_level] = _compute_quantiles(np.minimum(np.minimum(channels[0], channels[1]), channels[2]), 0.02)
    red, green, blue = np.maximum(channels - black_level, 0)
    green_low, green_high = _compute_quantiles(green, 0.1, 0.9)
    blue_low, blue_high = _compute_quantiles(blue, 0.1, 0.9)
    is_brightest = green >= green_high

    rows, columns = np.nonzero(field_mask)
    (center_x, center_y), radius = cv2.minEnclosingCircle(hull)
    y, x = np.ogrid[:_GRID_SIZE, :_GRID_SIZE]
    eccentricity = np.hypot(x - center_x, y - center_y) / radius
    box_size = np.add(cv2.minAreaRect(hull)[1], 1)
    return Illumination(
        darkness=float(np.log2(255 / max(peak, 1))),
        saturation=float(np.mean(channels[1] >= _SATURATED_GREEN_LEVEL)),
        imbalance=_measure_imbalance(brightness, interior),
        unlit=float(1 - is_lit[interior].mean()),
        truncation=float(np.hypot(columns.mean() - center_x, rows.mean() - center_y) / radius),
        elongation=float(box_size.max() / box_size.min()),
        lobes=_measure_second_lobe(is_lit),
        blue_deficit=float(np.log2((green[is_brightest].mean() + 1) / (blue[is_brightest].mean() + 1))),
        hue_spread=float(np.log((red + 5) / (green + 5)).std()),
        blue_contrast=(blue_high - blue_low) / max(green_high - green_low, 1),
        dimness=float(np.log2(255 / max(upper_quartile, 1))),
        central_shadow=_measure_central_shadow(brightness, interior, eccentricity),
        shadow_edge=_measure_shadow_edge(brightness, interior & (eccentricity < 0.85)),
        haze=black_level / max(median, 1),
        red_saturation=float(np.mean(channels[0] >= _SATURATED_RED_LEVEL)),
    )


def _compute_quantiles(values: NDArray[np.uint8] | NDArray[np.float32], *fractions: float) -> list[float]:
    """Return quantiles without interpolation, which is several times faster than `np.quantile` on small arrays."""
    sorted_values = np.sort(values)
    return [float(sorted_values[int(fraction * len(values))]) for fraction in fractions]


def _measure_imbalance(brightness: Pixels, interior: NDArray[np.bool_]) -> float:
    """The largest absolute log2 ratio of median brightness between opposite outer quarters of the field."""
    points, levels = np.argwhere(interior).astype(np.float32)[::3], brightness[interior][::3]
    ordered_levels = levels[np.argsort(_DIRECTIONS[::2] @ points.T, axis=1)]
    quarter_size = max(len(levels) // 4, 1)
    first_medians, last_medians = (
        np.sort(quarter, axis=1)[:, quarter_size // 2] + 1.0
        for quarter in (ordered_levels[:, :quarter_size], ordered_levels[:, -quarter_size:])
    )
    return float(np.abs(np.log2(first_medians / last_medians)).max())


def _measure_central_shadow(
    brightness: Pixels, interior: NDArray[np.bool_], eccentricity: NDArray[np.floating]
) -> float:
    """A small pupil shades the macula. Macular pigment absorbs little red, so it barely lowers the brightness."""
    center_levels = cv2.medianBlur(brightness, 5)[interior & (eccentricity < 0.4)]
    ring_levels = brightness[interior & (eccentricity > 0.5) & (eccentricity < 0.8)]
    if not (center_levels.size and ring_levels.size):
        return 0.0
    [center_level], [ring_level] = _compute_quantiles(center_levels, 0.15), _compute_quantiles(ring_levels, 0.5)
    return float(np.log2((ring_level + 1) / (center_level + 1)))


def _measure_shadow_edge(brightness: Pixels, mask: NDArray[np.bool_]) -> float:
    """Find the largest step in mean log brightness between parallel chords. No retinal structure is that straight."""
    points, log_levels = np.argwhere(mask).astype(np.float32), np.log2(brightness[mask] + 1.0)
    chord_count = 4 * _GRID_SIZE  # per direction, for offsets of either sign
    first_indices = chord_count * (np.arange(len(_DIRECTIONS))[:, None] + 0.5)
    chord_indices = (_DIRECTIONS @ points.T + first_indices).astype(np.intp).ravel()
    lengths = np.bincount(chord_indices)
    means = np.bincount(chord_indices, np.tile(log_levels, len(_DIRECTIONS))) / np.maximum(lengths, 1)
    is_long = lengths >= _MIN_CHORD_LENGTH
    steps = np.abs(means[_EDGE_WIDTH:] - means[:-_EDGE_WIDTH])
    return float(steps[is_long[_EDGE_WIDTH:] & is_long[:-_EDGE_WIDTH]].max(initial=0))


def _measure_second_lobe(is_lit: NDArray[np.bool_]) -> float:
    """Find separate maxima of the distance transform: one for a convex field, and one per eye even if eyes touch."""
    mask = cv2.copyMakeBorder(is_lit.astype(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    distances = cv2.distanceTransform(mask, cv2.DIST_L2, 5)
    for fraction in (0.9, 0.75, 0.6, 0.45, 0.3):
        label_count, labels = cv2.connectedComponents((distances > fraction * distances.max()).astype(np.uint8))
        if label_count > 2:
            radii = sorted(distances[labels == label].max() for label in range(1, label_count))
            return float(radii[-2] / radii[-1])
    return 0.0
