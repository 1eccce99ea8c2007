"""Detect images outside a model's training distribution or of poor quality, without the network or labels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fundus.core.spec import Spec
from fundus.imaging.illumination import Illumination
from fundus.imaging.quality import POOR_QUALITY_PREFIX, Quality, QualityDefect
from fundus.imaging.relighting import is_poorly_lit
from fundus.imaging.traits import Traits
from fundus.stats.status import OK, OUT_OF_SCOPE, POOR_QUALITY

UNKNOWN_SCOPE_WARNING = (
    "This bundle records no scope (its image modality), so standard color fundus photographs are assumed. For another "
    "modality, run fundus train init=BUNDLE recipe=recalibrate on its cohort."
)


class _TraitPenalty(NamedTuple):
    """The contribution of a field of `Traits` to an image's outlier score. A total of 1 or more is out of scope."""

    threshold: float  # values up to this add 0
    scale: float  # the excess over `threshold` that adds 1
    max_score: float  # below 1 for a trait that must not reject an image alone
    category: str  # named in the reason


# Set on ODIR-5K's validation images, altered copies of them, and non-fundus images.
_TRAIT_PENALTIES = {
    "cold": _TraitPenalty(-0.35, 0.25, math.inf, "colour"),
    "green": _TraitPenalty(0.5, 0.6, math.inf, "colour"),
    "edges": _TraitPenalty(4.5, 5.5, math.inf, "detail"),
    "plain_detail": _TraitPenalty(-0.3, 0.5, 0.5, "detail"),
    "alike_detail": _TraitPenalty(0.93, 0.125, 0.4, "detail"),
    "many_colours": _TraitPenalty(0.25, 0.5, 0.4, "colour"),
    "corners": _TraitPenalty(0.25, 0.33, 0.6, "outline"),
}
_SCANNER_TRAITS = ("green", "corners")  # these vary with a laser scanner's gain and export mask
_DEFAULT_DEFECTS: tuple[QualityDefect, ...] = ("blurred", "macula")  # without "disc", which disease often obscures


class _Limit(NamedTuple):
    """The highest acceptable value of a field of `Illumination`, and the result above it."""

    standard: float
    other_modality: float  # for a model of ultra-wide-field or grayscale images
    status: str
    reason: str


# Set on ODIR-5K's training and validation images, degraded copies of them, and 40 Optos images. The first limit that
# is exceeded is reported. Eyelids and export masks give ultra-wide-field images straight edges, and gray has no hue
# that haze could dilute, so those two limits do not apply to other modalities.
_LIMITS = {
    "lobes": _Limit(0.3, 0.75, OUT_OF_SCOPE, "it shows more than one eye"),
    "darkness": _Limit(1.25, 1.9, POOR_QUALITY, "it is underexposed"),
    "dimness": _Limit(2.25, 2.8, POOR_QUALITY, "it is underexposed"),
    "saturation": _Limit(0.2, 0.3, POOR_QUALITY, "it is overexposed"),
    "truncation": _Limit(0.075, 0.22, POOR_QUALITY, "part of the field is in shadow or cut off"),
    "unlit": _Limit(0.06, 0.25, POOR_QUALITY, "part of the field is in shadow"),
    "imbalance": _Limit(2.1, 2.6, POOR_QUALITY, "part of the field is in shadow"),
    "shadow_edge": _Limit(1.45, math.inf, POOR_QUALITY, "part of the field is in shadow"),
    "central_shadow": _Limit(1.3, 1.3, POOR_QUALITY, "the center of the field is in shadow"),
    "haze": _Limit(0.55, math.inf, POOR_QUALITY, "it is hazy"),
    "elongation": _Limit(1.82, 1.95, OUT_OF_SCOPE, "its field is too elongated for one whole eye"),
}
_LIMIT_MARGIN = 1.1  # over the 98th percentile of a model's validation images


def _is_two_laser(quality: Quality) -> bool:
    """Detect a scan with a red and a green laser, such as Optos.

    Its blue channel is constant at the black level. The lasers reach different depths of the fundus, so hue varies
    across the field. A flash camera with a weak blue channel has some contrast in blue and a nearly uniform hue.
    """
    illumination = Illumination(*quality.illumination)
    if illumination.blue_deficit <= 3:
        return False
    if illumination.hue_spread <= 0.15:
        return illumination.blue_contrast < 0.04
    if illumination.blue_contrast < 0.06:
        return True
    has_green_signal = Traits(*quality.traits).green > -2.5
    return has_green_signal and (illumination.blue_deficit > 4.5 or illumination.hue_spread > 0.24)


class Scope(Spec):
    """The image statistics that a model accepts. The defaults accept standard color fundus photographs."""

    flaws: tuple[QualityDefect, ...] = _DEFAULT_DEFECTS  # the quality defects that withhold an image
    ranges: dict[str, tuple[float, float]] = {}  # for the `Traits` in which the model's images exceed the threshold
    limits: dict[str, float] = {}  # for the fields of `Illumination` in which they exceed the default limit
    two_laser: bool = False  # whether they include ultra-wide-field images from a scanning laser

    @classmethod
    def from_qualities(cls, qualities: Sequence[Quality]) -> "Scope":
        """Fit a scope to a model's validation images. A defect check that half of them fail is disabled."""
        defects = [
            defect
            for defect in _DEFAULT_DEFECTS
            if np.mean([bool(quality.describe_defect([defect])) for quality in qualities]) < 0.5
        ]
        gradable = [quality for quality in qualities if not quality.describe_defect(defects)] or qualities
        trait_quantiles = np.quantile([quality.traits for quality in gradable], [0.02, 0.9, 0.98], axis=0)
        ranges = {
            name: (low, high)
            for name, (low, upper_decile, high) in zip(Traits._fields, trait_quantiles.round(3).T.tolist(), strict=True)
            if upper_decile > _TRAIT_PENALTIES[name].threshold
        }
        two_laser = bool(np.mean([_is_two_laser(quality) for quality in qualities]) > 0.1)
        scope = cls(flaws=tuple(defects), ranges=ranges, two_laser=two_laser)

        illuminations = [Illumination(*quality.illumination) for quality in qualities]
        limits = {}
        for name in _LIMITS:
            values = [getattr(illumination, name) for illumination in illuminations]
            upper_decile, high = np.quantile(values, [0.9, 0.98], method="lower")
            if upper_decile > scope._get_limit(name):
                limits[name] = round(_LIMIT_MARGIN * float(high), 3)
        return scope.model_copy(update={"limits": limits})

    @property
    def _accepts_two_laser(self) -> bool:
        """A scope stored without `two_laser` implies it by a range of `green` that the default scope rejects."""
        return self.two_laser or self._is_range_outside_default("green")

    def _is_range_outside_default(self, trait: str) -> bool:
        penalty = _TRAIT_PENALTIES[trait]
        return trait in self.ranges and self.ranges[trait][1] >= penalty.threshold + penalty.scale

    @property
    def _is_other_modality(self) -> bool:
        return self._accepts_two_laser or self._is_range_outside_default("cold")

    def _get_limit(self, name: str) -> float:
        limit = _LIMITS[name]
        return self.limits.get(name, limit.other_modality if self._is_other_modality else limit.standard)

    def needs_relighting(self, illumination: Illumination) -> bool:
        """Whether an image is poorly lit, unless the model was trained on such images or on another modality."""
        is_trained_on_poor_light = not self.limits.keys().isdisjoint(["darkness", "dimness", "imbalance"])
        return not self._is_other_modality and not is_trained_on_poor_light and is_poorly_lit(illumination)

    def check_image(self, quality: Quality) -> tuple[str, str]:
        """Return the image's status and the reason, which is empty for `ok`."""
        is_two_laser = _is_two_laser(quality)
        if is_two_laser and not self._accepts_two_laser:
            return (
                OUT_OF_SCOPE,
                "it has almost no blue, like an ultra-wide-field laser scan and unlike the model's images",
            )
        scores = self._compute_outlier_scores(quality, _SCANNER_TRAITS if is_two_laser else ())
        if sum(scores.values()) >= 1:
            return OUT_OF_SCOPE, f"its {max(scores, key=scores.__getitem__)} is unlike that of the model's photographs"
        illumination = Illumination(*quality.illumination)
        for name, limit in _LIMITS.items():
            if getattr(illumination, name) > self._get_limit(name):
                return limit.status, limit.reason
        defect = quality.describe_defect(self.flaws)
        return (POOR_QUALITY, defect.removeprefix(POOR_QUALITY_PREFIX)) if defect else (OK, "")

    def _compute_outlier_scores(self, quality: Quality, ignored_traits: Sequence[str]) -> dict[str, float]:
        """Sum the trait penalties by category."""
        scores = {penalty.category: 0.0 for penalty in _TRAIT_PENALTIES.values()}
        for name, value in zip(Traits._fields, quality.traits, strict=True):
            if name in ignored_traits:
                continue
            penalty = _TRAIT_PENALTIES[name]
            low, high = self.ranges.get(name, (-math.inf, penalty.threshold))
            if low <= penalty.threshold:  # the model's images include standard values, so no low value is an outlier
                low = -math.inf
            excess = max(value - high, low - value, 0)
            scores[penalty.category] += min(excess / penalty.scale, penalty.max_score)
        return scores
