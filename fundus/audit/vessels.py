"""Test whether two images show the same eye by registering their vessel patterns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fundus.imaging.formats.decode import Pixels
from fundus.imaging.quality import FloatImage, blur_within_mask

MatchKind = Literal["same_photograph", "same_eye"]
Homography = NDArray[np.float64]  # maps points of one template to another

TEMPLATE_SIZE = 128  # the lengths in this module are in template pixels

_DISC_WINDOW_RADIUS = 40
_GRID_POINTS = np.mgrid[10:TEMPLATE_SIZE:9, 10:TEMPLATE_SIZE:9].reshape(2, -1).T.astype(np.float32)
_MIN_OVERLAP_AREA = 0.25 * TEMPLATE_SIZE**2
# Weaker orientations lower the score: lens dust is identical in all hazy images from one camera.
_MIN_ORIENTATION_MAGNITUDE = 0.23
_MIN_ALIGNMENT_CORRELATION = 0.17
_SAME_EYE_THRESHOLD = 0.4
_MIN_COPY_VESSEL_CORRELATION = 0.55
_MIN_COPY_SHADING_CORRELATION = 0.75
_SAME_PHOTOGRAPH_THRESHOLD = 0.994


class Match(NamedTuple):
    kind: MatchKind
    score: float  # the correlation after registration


def extract_vessel_template(pixels: Pixels) -> Pixels:
    """Return a cropped image's downscaled green channel, with 0 outside the field and on a white border."""
    red, green, blue = cv2.split(pixels)
    is_inside = (cv2.max(cv2.max(red, green), blue) > 0) & (cv2.min(cv2.min(red, green), blue) < 245)
    is_inside, green = (
        cv2.resize(plane, (TEMPLATE_SIZE, TEMPLATE_SIZE), interpolation=cv2.INTER_AREA)
        for plane in (is_inside * np.uint8(255), green)
    )
    return np.maximum(green, 1) * (_erode_mask(is_inside, 7) == 255)


@dataclass
class VesselFeatures:
    template: Pixels

    @cached_property
    def field_mask(self) -> FloatImage:
        return (self.template > 0).astype(np.float32)

    @cached_property
    def log_intensity(self) -> FloatImage:
        return np.log(self.template.astype(np.float32) + 20)

    @cached_property
    def vessels(self) -> FloatImage:
        """A contrast-normalized map of structures that are darker than their neighborhood."""
        smoothed = blur_within_mask(self.log_intensity, self.field_mask, 0.6)
        darkness = (blur_within_mask(smoothed, self.field_mask, 1.6) - smoothed) * self.field_mask
        return np.clip(darkness / (cv2.blur(np.abs(darkness), (11, 11)) + 0.004), -1.5, 2.5)

    @cached_property
    def shading(self) -> FloatImage:
        """Band-pass filtered intensity, which survives haze and compression."""
        smoothed = blur_within_mask(self.log_intensity, self.field_mask, 2)
        return (smoothed - blur_within_mask(smoothed, self.field_mask, 8)) * self.field_mask

    @cached_property
    def disc_center(self) -> tuple[int, int]:
        """The (x, y) of the optic disc: the maximum of brightness times vertical edge strength."""
        edges = np.abs(cv2.Sobel(self.log_intensity, -1, 1, 0)) * _erode_mask(self.field_mask, 3)
        brightness = (
            blur_within_mask(self.log_intensity, self.field_mask, 3)
            - blur_within_mask(self.log_intensity, self.field_mask, 12)
            + 0.05
        )
        return cv2.minMaxLoc(brightness * cv2.blur(cv2.blur(edges, (9, 21)), (7, 7)) * self.field_mask)[3]

    def compute_global_descriptor(self) -> FloatImage:
        """Describe the coarse shading, which is similar between copies of an image."""
        return _resize_plane(self.shading / (cv2.blur(np.abs(self.shading), (25, 25)) + 0.01), 16)

    def compute_disc_descriptor(self) -> FloatImage:
        """Describe the vessel orientations around the optic disc, which are similar between images of one eye."""
        (x, y), radius = self.disc_center, _DISC_WINDOW_RADIUS
        orientations = cv2.copyMakeBorder(_compute_orientations(self.vessels, 2.5), *[radius] * 4, cv2.BORDER_CONSTANT)
        return _resize_plane(orientations[y : y + 2 * radius + 1, x : x + 2 * radius + 1], 14)


def match_templates(a: VesselFeatures, b: VesselFeatures, shift: tuple[int, int] = (0, 0)) -> Match | None:
    """`shift` is the initial (x, y) estimate of the translation from `a` to `b`."""
    if shift == (0, 0) and (similarity := _measure_unaligned_similarity(a, b)) >= _SAME_PHOTOGRAPH_THRESHOLD:
        return Match("same_photograph", similarity)
    homography = _register_templates(a, b, np.array([[1.0, 0, shift[0]], [0, 1, shift[1]], [0, 0, 1]]))
    if homography is None or (overlap := _compute_overlap(a, b, homography)).sum() < _MIN_OVERLAP_AREA:
        return None
    vessels = a.vessels * overlap, _warp_plane(b.vessels, homography) * overlap
    orientations = (_compress_magnitudes(_compute_orientations(values, 1.5)) for values in vessels)
    score = min(
        _compute_correlation(*vessels),
        _compute_correlation(
            next(orientations), next(orientations), _MIN_ORIENTATION_MAGNITUDE**2 * float(overlap.sum())
        ),
    )
    return Match("same_eye", score) if score >= _SAME_EYE_THRESHOLD else None


def _measure_unaligned_similarity(a: VesselFeatures, b: VesselFeatures) -> float:
    """Return the fit of a quadratic tone curve from `a` to `b`. It also detects hazy copies with no visible vessels."""
    overlap = a.field_mask * b.field_mask
    if overlap.sum() < max(0.6 * a.field_mask.sum(), 0.6 * b.field_mask.sum(), 100):
        return 0.0
    if _compute_correlation(a.shading * overlap, b.shading * overlap) < _MIN_COPY_SHADING_CORRELATION:
        return 0.0
    if _compute_correlation(a.vessels * overlap, b.vessels * overlap) < _MIN_COPY_VESSEL_CORRELATION:
        return 0.0
    x, y = (blur_within_mask(eye.template.astype(np.float32), overlap, 2)[overlap > 0].astype(float) for eye in (a, b))
    x, y = x - x.mean(), y - y.mean()
    design_matrix = np.c_[x, x**2 - np.mean(x**2)]
    return _compute_correlation(design_matrix @ np.linalg.lstsq(design_matrix, y)[0], y)


def _register_templates(a: VesselFeatures, b: VesselFeatures, homography: Homography) -> Homography | None:
    """Refine `homography` by three iterations of optical flow and RANSAC. Return None if the correlation is low."""
    target = _convert_to_uint8(a.vessels)
    for iteration in range(3):
        is_inside = (
            _compute_overlap(a, b, homography)[_GRID_POINTS[:, 1].astype(int), _GRID_POINTS[:, 0].astype(int)] > 0
        )
        if is_inside.sum() < 20:
            return None
        points = _GRID_POINTS[is_inside][:: 1 if iteration else 2].copy()
        warped, max_level = _convert_to_uint8(_warp_plane(b.vessels, homography)), int(iteration < 2)
        tracked_points = cv2.calcOpticalFlowPyrLK(
            target, warped, points, None, winSize=(16, 16), maxLevel=max_level, criteria=(3, 8, 0.05)
        )[0]
        if iteration:
            update = cv2.findHomography(points, tracked_points, cv2.RANSAC, 1.5, maxIters=100)[0]
        else:
            update = cv2.estimateAffinePartial2D(
                points, tracked_points, ransacReprojThreshold=1.5, maxIters=100, refineIters=0
            )[0]
        if update is None:
            return None
        homography = homography @ np.r_[update, [[0, 0, 1]]][:3]
        overlap = _compute_overlap(a, b, homography)
        if (
            _compute_correlation(a.vessels * overlap, _warp_plane(b.vessels, homography) * overlap)
            < _MIN_ALIGNMENT_CORRELATION
        ):
            return None
    return homography


def _compute_orientations(vessels: FloatImage, sigma: float) -> FloatImage:
    """Return vessel orientations as doubled-angle vectors. Blurring cancels those around an isolated spot."""
    blurred = cv2.GaussianBlur(vessels, (0, 0), 0.8)
    dxx, dyy, dxy = (cv2.Sobel(blurred, -1, *orders) for orders in [(2, 0), (0, 2), (1, 1)])
    weight = np.clip(blurred, 0, 1)
    return cv2.GaussianBlur(cv2.merge([(dyy - dxx) * weight, -2 * dxy * weight]), (0, 0), sigma)


def _compress_magnitudes(orientations: FloatImage) -> FloatImage:
    """Limit magnitudes, so that a single vessel arcade or border edge cannot produce a match."""
    return orientations / np.sqrt(1 + 4 * (orientations**2).sum(axis=2, keepdims=True))


def _compute_correlation(a: FloatImage, b: FloatImage, min_energy: float = 1e-9) -> float:
    energy_a, energy_b = (max(float(np.vdot(values, values)), min_energy) for values in (a, b))
    return float(np.vdot(a, b)) / (energy_a * energy_b) ** 0.5


def _compute_overlap(a: VesselFeatures, b: VesselFeatures, homography: Homography) -> FloatImage:
    return (_warp_plane(b.field_mask, homography) > 0.99) * a.field_mask


def _warp_plane(plane: FloatImage, homography: Homography) -> FloatImage:
    return cv2.warpPerspective(
        plane, homography, (TEMPLATE_SIZE, TEMPLATE_SIZE), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    )


def _erode_mask(plane: NDArray[np.generic], width: int) -> FloatImage:
    return cv2.erode(plane, np.ones((width, width), np.uint8), borderValue=0)


def _resize_plane(plane: FloatImage, size: int) -> FloatImage:
    return cv2.resize(plane, (size, size), interpolation=cv2.INTER_AREA)


def _convert_to_uint8(vessels: FloatImage) -> Pixels:
    return cv2.convertScaleAbs(vessels, alpha=60, beta=95)
