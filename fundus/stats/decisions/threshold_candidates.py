"""Candidate thresholds for one detector's scores, and the rates at those thresholds."""

import numpy as np

from fundus.stats.predictions import BoolArray, FloatArray


def list_candidate_thresholds(scores: FloatArray) -> FloatArray:
    """Return one threshold per possible partition of `scores`, ascending, each midway between adjacent scores."""
    unique_scores = np.unique(scores)
    midpoints = np.maximum((unique_scores + np.r_[unique_scores[1:], 1]) / 2, np.nextafter(unique_scores, 2))
    return np.r_[unique_scores[0] / 2, midpoints]


def compute_fraction_below(scores: FloatArray, thresholds: FloatArray) -> FloatArray:
    return np.searchsorted(np.sort(scores), thresholds) / len(scores)


def find_sensitivity_threshold(scores: FloatArray, is_positive: BoolArray, sensitivity: float) -> float:
    """Return the threshold that reaches `sensitivity` with the fewest false positives."""
    thresholds = list_candidate_thresholds(scores)
    sensitivities = 1 - compute_fraction_below(scores[is_positive], thresholds)
    return float(thresholds[sensitivities.round(12) >= sensitivity][-1])


def compute_auroc(scores: FloatArray, is_positive: BoolArray) -> float:
    """Return the AUROC, or NaN unless there are both positives and negatives."""
    if is_positive.all() or not is_positive.any():
        return np.nan
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    rank_sum = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(rank_sum.mean() / (2 * len(negatives)))
