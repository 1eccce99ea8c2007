"""Joint thresholds for referral (any disease detector is positive), and detection of validation faults."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from fundus.stats.aggregation import list_assessed_diseases
from fundus.stats.decisions.threshold_candidates import compute_auroc, compute_fraction_below, list_candidate_thresholds
from fundus.stats.predictions import BoolArray, FloatArray, Predictions
from fundus.stats.settings import ValidationFault

_CONSTANT_LOGIT_RANGE = 0.01
_LEVEL_COUNT = 2001


def find_validation_fault(val: Predictions) -> ValidationFault | None:
    """Return the fault that makes thresholds tuned on `val` unsafe for passing an image, or None."""
    outcomes = [val.get_labeled_scores(val.classes.index(name)) for name in val.task.diseases]
    if not outcomes:
        return None
    if not any(is_positive.any() for _, is_positive in outcomes):
        return "no_positives"
    measurable = [(scores, is_positive) for scores, is_positive in outcomes if 0 < is_positive.sum() < len(scores)]
    return "collapsed" if measurable and all(_is_collapsed(*pair) for pair in measurable) else None


def _is_collapsed(scores: FloatArray, is_positive: BoolArray) -> bool:
    """Return whether `scores` are nearly constant, with an AUROC less than two standard errors above chance.

    `scores` are calibrated, and calibration flattens the varying logits of a model that is no better than chance.
    """
    low, high = np.quantile(special.logit(scores.clip(1e-12, 1 - 1e-12)), [0.05, 0.95])
    standard_error = np.sqrt((len(scores) + 1) / (12 * is_positive.sum() * (~is_positive).sum()))
    is_above_chance = compute_auroc(scores, is_positive) >= min(0.5 + 2 * standard_error, 0.9)
    return bool(high - low < _CONSTANT_LOGIT_RANGE and not is_above_chance)


def split_by_disease(val: Predictions) -> tuple[BoolArray, BoolArray]:
    """Return which images have any assessed disease, and which are known to have none."""
    labels = val.y[:, [val.classes.index(name) for name in list_assessed_diseases(val)]]
    return (labels == 1).any(axis=1), (labels == 0).all(axis=1)


def tabulate_budget_thresholds(val: Predictions, class_names: list[str], level_count: int) -> FloatArray:
    """Return ascending thresholds by (detector, level). The level sets a budget of false positives on healthy images.

    A detector's fraction of the budget is proportional to the square root of its positive count, so that the detector
    of a rare disease is neither disabled nor the source of most false positives.
    """
    columns, is_healthy = [val.classes.index(name) for name in class_names], split_by_disease(val)[1]
    budget_weights, levels = np.sqrt((val.y[:, columns] == 1).sum(axis=0) + 1), np.linspace(0, 1, level_count)
    table = []
    for scores, budget_weight in zip(val.p[:, columns].T, budget_weights / budget_weights.max(), strict=True):
        candidates = list_candidate_thresholds(scores)
        specificities = compute_fraction_below(scores[is_healthy], candidates)
        table.append(candidates[np.searchsorted(specificities, 1 - budget_weight * (1 - levels))])
    return np.array(table)


def compute_referral_rates(
    val: Predictions, class_names: list[str], table: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the sensitivity and specificity of referral at each level of `table`, whose rows ascend."""
    first_passing_level = np.max(
        [
            np.searchsorted(row, val.p[:, val.classes.index(name)], "right")
            for name, row in zip(class_names, table, strict=True)
        ],
        axis=0,
    )
    levels = np.arange(0.5, table.shape[1], dtype=np.float64)
    is_diseased, is_healthy = split_by_disease(val)
    sensitivity = 1 - compute_fraction_below(first_passing_level[is_diseased], levels)
    return sensitivity, compute_fraction_below(first_passing_level[is_healthy], levels)


def select_referral_thresholds(
    val: Predictions, sensitivity: float, max_thresholds: Mapping[str, float], fixed_thresholds: Mapping[str, float]
) -> dict[str, float]:
    """Return the disease thresholds that reach a referral `sensitivity` at the highest specificity.

    No threshold exceeds its entry in `max_thresholds`, and `fixed_thresholds` are not changed. To limit overfitting,
    the candidates are two one-parameter families: a shared budget of false positives, and one probability for all
    detectors. `val` must have diseased and healthy images.
    """
    class_names = list(val.task.diseases)
    free_columns = [val.classes.index(name) for name in class_names if name not in fixed_thresholds]
    common_thresholds = list_candidate_thresholds(val.p[:, free_columns].max(axis=1))
    candidates = []
    for family in (
        tabulate_budget_thresholds(val, class_names, _LEVEL_COUNT),
        np.tile(common_thresholds, (len(class_names), 1)),
    ):
        table = np.array(
            [
                np.full_like(row, fixed_thresholds[name])
                if name in fixed_thresholds
                else np.minimum(row, max_thresholds.get(name, np.inf))
                for name, row in zip(class_names, family, strict=True)
            ]
        )
        sensitivities, specificities = compute_referral_rates(val, class_names, table)
        if (sufficient_levels := np.flatnonzero(sensitivities.round(12) >= sensitivity)).size:
            candidates.append((specificities[sufficient_levels[-1]], table[:, sufficient_levels[-1]]))
    return dict(zip(class_names, max(candidates, key=lambda candidate: candidate[0])[1].tolist(), strict=True))
