"""Metrics that published studies report, in addition to those of the `metrics` module."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fundus.cohort.task import MultilabelTask
from fundus.stats.intervals.estimate import Z_95, Estimate, MetricRecord, create_metric_record
from fundus.stats.metrics.classification import estimate_metrics
from fundus.stats.predictions import BoolArray, Predictions

_BALANCED_RESAMPLE_COUNT = 20


def compute_balanced_accuracy(sensitivity: Estimate, specificity: Estimate) -> Estimate:
    """Return the mean of `sensitivity` and `specificity`, which is the AUROC of a binary decision."""
    patient_count = 4 / sum(1 / max(estimate.patient_count, 1) for estimate in (sensitivity, specificity))
    return Estimate((sensitivity.draws + specificity.draws) / 2, patient_count)


def estimate_weighted_f1(predictions: Predictions, column: int, resample_count: int) -> Estimate:
    """Return the mean of the F1 scores of a class and of its complement, weighted by their image counts."""
    labeled = predictions[~np.isnan(predictions.y[:, column])]
    labels, decisions = labeled.y[:, column], labeled.decisions[:, column]
    # The decisions of the third column equal the labels, so its referral rate is the prevalence.
    expanded = _create_binary_predictions(
        labeled, np.c_[labels, 1 - labels, labels], np.c_[decisions, ~decisions, labels == 1]
    )
    positive_metrics, negative_metrics, label_metrics = estimate_metrics(expanded, resample_count).classes.values()
    prevalence = label_metrics["referral_rate"].draws
    positive_f1, negative_f1 = (np.nan_to_num(metrics["f1"].draws) for metrics in (positive_metrics, negative_metrics))
    return Estimate(prevalence * positive_f1 + (1 - prevalence) * negative_f1, labeled.count_patients())


def estimate_proportion(predictions: Predictions, row_mask: BoolArray, resample_count: int) -> Estimate:
    """Estimate the proportion of rows for which `row_mask` is True."""
    all_positive = _create_binary_predictions(predictions, np.ones((len(row_mask), 1)), row_mask[:, None])
    return estimate_metrics(all_positive, resample_count).classes["0"]["sensitivity"]


def predict_top_k(predictions: Predictions, k: int) -> Predictions:
    """Return multilabel predictions in which the `k` most probable classes of each image are predicted."""
    ranks = np.argsort(np.argsort(-predictions.p, axis=1, kind="stable"), axis=1)
    return replace(predictions, task=MultilabelTask(classes=predictions.classes)).replace_decisions(ranks < k)


def average_balanced_resamples(predictions: Predictions, column: int, metric: str) -> MetricRecord:
    """Return the mean of `metric` over 20 class-balanced resamples, plus or minus 1.96 standard deviations."""
    outcome_rows = [np.flatnonzero(predictions.y[:, column] == outcome) for outcome in (0, 1)]
    if not (sample_size := min(map(len, outcome_rows))):
        return create_metric_record(math.nan)
    rng, class_name = np.random.default_rng(0), predictions.classes[column]
    values = []
    for _ in range(_BALANCED_RESAMPLE_COUNT):
        sampled_rows = np.concatenate([rng.choice(rows, sample_size) for rows in outcome_rows])
        values.append(estimate_metrics(predictions[sampled_rows], 0).classes[class_name][metric].value)
    return _create_mean_record(values, Z_95 * float(np.std(values, ddof=1)))


def average_over_classes(values: Sequence[float]) -> MetricRecord:
    """Return the mean of per-class `values`, with a t interval that treats the classes as a random sample."""
    if len(values) < 2:
        return create_metric_record(values[0] if values else math.nan)
    standard_error = np.std(values, ddof=1) / math.sqrt(len(values))
    return _create_mean_record(values, special.stdtrit(len(values) - 1, 0.975) * standard_error)


def _create_mean_record(values: Sequence[float], half_width: float) -> MetricRecord:
    mean = float(np.mean(values))
    return create_metric_record(mean, max(mean - half_width, 0), min(mean + half_width, 1))


def _create_binary_predictions(source: Predictions, labels: NDArray[np.floating], decisions: BoolArray) -> Predictions:
    """Return predictions for the rows of `source`, with one class per column of `labels`, named by its index."""
    task = MultilabelTask(classes=tuple(map(str, range(labels.shape[1]))))
    return Predictions(
        source.rows, task, decisions.astype(float), labels.astype(float), decisions, source.patient_indices
    )
