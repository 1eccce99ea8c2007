"""Curves and confusion matrices. A curve takes one class's scores and outcomes for the labeled rows."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fundus.stats.predictions import BoolArray, FloatArray, Predictions
from fundus.stats.task_statistics import get_task_statistics


def compute_roc_curve(scores: FloatArray, is_positive: BoolArray) -> tuple[FloatArray, FloatArray]:
    from sklearn.metrics import roc_curve  # takes a second to import, and only figures need it

    false_positive_rates, true_positive_rates, _ = roc_curve(is_positive, scores, drop_intermediate=False)
    return false_positive_rates, true_positive_rates


def compute_precision_recall_curve(scores: FloatArray, is_positive: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return recall, ascending, and precision. At recall 0, precision is that of the highest score and not 1."""
    from sklearn.metrics import precision_recall_curve  # slow to import

    precision, recall, _ = precision_recall_curve(is_positive, scores)
    return recall[::-1], np.r_[precision[-2], precision[-2::-1]]


def compute_reliability_curve(scores: FloatArray, is_positive: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean probability and the positive fraction in up to ten bins with equal expected positive counts."""
    sorted_scores = scores[np.argsort(scores, kind="stable")]
    bin_count = int(np.clip(is_positive.sum() // 5, 2, 10))
    cumulative_mass = np.cumsum(sorted_scores + 1e-12) / np.sum(scores + 1e-12)
    edges = sorted_scores[np.searchsorted(cumulative_mass, np.arange(1, bin_count) / bin_count)]
    _, bin_indices = np.unique(np.searchsorted(edges, scores, "right"), return_inverse=True)
    bin_sizes = np.bincount(bin_indices)
    return np.bincount(bin_indices, scores) / bin_sizes, np.bincount(bin_indices, is_positive) / bin_sizes


def compute_net_benefit(scores: FloatArray, is_positive: BoolArray, thresholds: FloatArray) -> FloatArray:
    """Return, per image, the true positives minus the false positives weighted by each threshold's odds."""
    true_positives, false_positives = (
        len(group) - np.searchsorted(np.sort(group), thresholds)
        for group in (scores[is_positive], scores[~is_positive])
    )
    return (true_positives - false_positives * thresholds / (1 - thresholds)) / len(scores)


def find_classes_with_both_outcomes(predictions: Predictions) -> list[int]:
    """Return the column indices of the classes with both positives and negatives."""
    return [column for column, labels in enumerate(predictions.y.T) if (labels == 0).any() and (labels == 1).any()]


def compute_mean_roc_curve(predictions: Predictions, false_positive_rates: FloatArray) -> FloatArray | None:
    """Return the sensitivity at each false positive rate, averaged over the classes."""
    curves = [
        np.interp(false_positive_rates, *compute_roc_curve(*predictions.get_labeled_scores(column)))
        for column in find_classes_with_both_outcomes(predictions)
    ]
    return np.mean(curves, axis=0) if curves else None


def compute_confusion_tables(predictions: Predictions) -> list[pd.DataFrame]:
    return get_task_statistics(predictions.task).compute_confusion_matrices(predictions)


def label_confusion_matrix(counts: NDArray[np.int64], class_names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(counts, pd.Index(class_names, name="truth"), pd.Index(class_names, name="decision"))
