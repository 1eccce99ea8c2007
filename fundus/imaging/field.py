"""Find the field of view: the region of the image that shows the retina."""

import cv2
import numpy as np
from numpy.typing import NDArray

from fundus.imaging.formats.decode import Pixels
from fundus.imaging.formats.files import UnreadableImageError

NO_FIELD_REASON = "no field of view found"

_MIN_THUMBNAIL_SIZE = 192  # the minimum long edge at which the outline is traced
_MAX_TEXT_WIDTH = 0.07  # as a fraction of the short edge; thinner marks are text, not retina
_MAX_NEUTRAL_CHROMA = 8  # a pixel whose channels differ by no more than this is achromatic
_MIN_SURROUND_LEVEL = 24  # a surround with no channel this bright counts as black
_WHITE_LEVEL = 220
_SURROUND_TOLERANCE = 6  # the largest difference from the surround's color, per channel


def find_field_outline(pixels: Pixels) -> NDArray[np.float64]:
    """Return the field's convex hull as (x, y) pixel coordinates from the image's top left corner."""
    thumbnail = _create_thumbnail(pixels)
    size = thumbnail.shape[1::-1]
    foreground = _segment_foreground(_subtract_tint(thumbnail))
    kernel_size = int(_MAX_TEXT_WIDTH * min(size)) | 1
    opened = cv2.morphologyEx(
        foreground, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (kernel_size, kernel_size))
    )
    contours, _ = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) for contour in contours]
    if max(areas, default=0) < 0.02 * opened.size:
        raise UnreadableImageError(NO_FIELD_REASON)
    # A shadow can split the field or isolate the optic disc. Annotations lie outside the field's enclosing circle.
    large_contours = [contour for contour, area in zip(contours, areas, strict=True) if area > 0.15 * max(areas)]
    center, radius = cv2.minEnclosingCircle(np.concatenate(large_contours))
    points = np.concatenate(
        [contour for contour in contours if np.linalg.norm(contour - center, axis=2).max() < 1.03 * radius]
    )
    corners = (points + np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.int32)).reshape(-1, 2)
    return cv2.convexHull(corners)[:, 0] * (np.array(pixels.shape[1::-1]) / size)


def blacken_surround(pixels: Pixels) -> Pixels:
    """Return `pixels` with a uniform surround of another color, such as gray or navy, set to black."""
    height, width = pixels.shape[:2]
    if pixels[[0, 0, -1, -1], [0, -1, 0, -1]].max() < _MIN_SURROUND_LEVEL:
        return pixels
    thumbnail = _create_thumbnail(pixels)
    if (color := _find_surround_color(thumbnail)) is None:
        return pixels
    _, labels = cv2.connectedComponents(_match_color(thumbnail, color, _SURROUND_TOLERANCE), connectivity=4)
    corner_labels = labels[[0, 0, -1, -1], [0, -1, 0, -1]]
    surround = np.isin(labels, corner_labels[corner_labels > 0]).astype(np.uint8)
    interior, extended = (
        cv2.resize(
            operation(surround, np.ones((3, 3), np.uint8)), (width, height), interpolation=cv2.INTER_NEAREST_EXACT
        )
        for operation in (cv2.erode, cv2.dilate)
    )
    # The boundary is resolved at full resolution, with a wider tolerance for JPEG ringing.
    is_surround = interior | (extended & _match_color(pixels, color, 3 * _SURROUND_TOLERANCE))
    # Adjacent pixels that are more than half surround would leave a bright line along the field's edge.
    is_surround |= cv2.dilate(is_surround, np.ones((3, 3), np.uint8)) & _match_color(pixels, color, color.max() // 2)
    return cv2.copyTo(pixels, 1 - is_surround, np.zeros_like(pixels))


def _find_surround_color(thumbnail: Pixels) -> NDArray[np.float64] | None:
    """Return the color that fills three corners or more, unless it is near black, near white, or reddish."""
    patches = [thumbnail[rows, columns] for rows in (np.s_[:2], np.s_[-2:]) for columns in (np.s_[:2], np.s_[-2:])]
    color = np.median(np.reshape(patches, (-1, 3)), axis=0)
    match_count = sum(np.abs(patch - color).max() <= _SURROUND_TOLERANCE for patch in patches)
    is_reddish = color[0] > 1.2 * color[2] + _MAX_NEUTRAL_CHROMA
    is_black_or_white = (
        color.max() < _MIN_SURROUND_LEVEL or color.min() > _WHITE_LEVEL
    )  # find_field_outline excludes both
    return color if match_count >= 3 and not is_reddish and not is_black_or_white else None


def _match_color(pixels: Pixels, color: NDArray[np.float64], tolerance: float) -> Pixels:
    return cv2.inRange(pixels, color - tolerance, color + tolerance)


def _create_thumbnail(pixels: Pixels) -> Pixels:
    step = max(1, max(pixels.shape[:2]) // _MIN_THUMBNAIL_SIZE)
    size = (max(1, pixels.shape[1] // step), max(1, pixels.shape[0] // step))
    return cv2.medianBlur(cv2.resize(pixels, size, interpolation=cv2.INTER_NEAREST_EXACT), 3)


def _subtract_tint(thumbnail: Pixels) -> Pixels:
    """Subtract the uniform tint that a color offset leaves in the black surround, measured in the corners."""
    corners = thumbnail[[0, 0, -1, -1], [0, -1, 0, -1]]
    tint = corners.max(axis=0)
    is_tinted = tint.max() < 48 and np.ptp(tint) > _MAX_NEUTRAL_CHROMA / 2 and np.ptp(corners, axis=0).max() <= 2
    return thumbnail - np.minimum(thumbnail, tint) if is_tinted else thumbnail


def _segment_foreground(thumbnail: Pixels) -> Pixels:
    """Return a mask that is 1 where a pixel belongs to neither the dark surround nor a light border."""
    red, green, blue = cv2.split(thumbnail)
    brightness = cv2.max(cv2.max(red, green), blue)
    chroma = brightness - cv2.min(cv2.min(red, green), blue)
    is_color_image = bool(np.mean(chroma > _MAX_NEUTRAL_CHROMA) > 0.05)
    inside_border = ~_segment_light_border(brightness, chroma, is_color_image)
    if not inside_border.any() or np.ptp(thumbnail[::4, ::4].reshape(-1, 3), axis=0).max() < 4:
        return np.zeros_like(brightness)
    cumulative_fraction = np.bincount(brightness[inside_border]).cumsum() / inside_border.sum()
    low_level, high_level = np.searchsorted(cumulative_fraction, [0.03, 0.9])
    # The surround may be dark gray. If the darkest pixels are chromatic, they are retina and there is no surround.
    black_level = low_level if low_level < 48 and chroma[brightness <= low_level].mean() <= _MAX_NEUTRAL_CHROMA else 0
    foreground = inside_border & (brightness > black_level + max(3, 0.04 * (high_level - black_level)))
    if is_color_image:  # exclude the dim gray margin of a padded or scanned image
        foreground &= (chroma > 3) | (brightness > 0.25 * high_level)
    return foreground.astype(np.uint8)


def _segment_light_border(brightness: Pixels, chroma: Pixels, is_color_image: bool) -> NDArray[np.bool_]:
    """Return the mask of uniform white or gray regions that are connected to a corner."""
    height, width = brightness.shape
    flood_mask = np.zeros((height + 2, width + 2), np.uint8)
    flood_mask[1:-1, 1:-1] = 2 * (chroma > 2 * _MAX_NEUTRAL_CHROMA)  # chromatic pixels block the flood fill
    for x, y in [(0, 0), (width - 1, 0), (0, height - 1), (width - 1, height - 1)]:
        if not flood_mask[y + 1, x + 1] and brightness[y, x] > (100 if is_color_image else _WHITE_LEVEL):
            cv2.floodFill(
                brightness, flood_mask, (x, y), 0, 16, 16, cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY
            )
    return cv2.dilate((flood_mask[1:-1, 1:-1] == 1).astype(np.uint8), np.ones((3, 3), np.uint8)).astype(bool)
