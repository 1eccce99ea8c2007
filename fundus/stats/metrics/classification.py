"""Compute the per-class and overall metrics of a set of predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fundus.stats.intervals.estimate import Estimate, compute_macro_average
from fundus.stats.intervals.resampling import PatientBootstrap, Weights
from fundus.stats.metrics import ranking
from fundus.stats.predictions import BoolArray, FloatArray, Predictions
from fundus.stats.task_statistics import get_task_statistics

Estimates = dict[str, Estimate]

_TOP_K_VALUES = (2, 3)


@dataclass(frozen=True)
class MetricSet:
    classes: dict[str, Estimates]
    overall: Estimates


def estimate_metrics(
    predictions: Predictions, resample_count: int, specificity: float = 0.9, seed: int = 0
) -> MetricSet:
    """Estimate all metrics by a patient-level bootstrap. `specificity` is that of `sensitivity_at_specificity`."""
    bootstrap = PatientBootstrap(predictions.patient_indices, resample_count, seed)
    class_names = predictions.classes
    class_metrics = [_BinaryMetrics(predictions, column, bootstrap, specificity) for column in range(len(class_names))]
    joint_metrics = get_task_statistics(predictions.task).create_joint_metrics(predictions, bootstrap)
    values = bootstrap.evaluate_statistics([*class_metrics, *joint_metrics])
    class_estimates = {
        name: group.create_estimates(group_values)
        for name, group, group_values in zip(class_names, class_metrics, values, strict=False)
    }
    covered_classes = select_covered_classes(predictions, class_names)
    overall = {
        metric: compute_macro_average(
            {name: estimates[metric] for name, estimates in class_estimates.items()}, covered_classes
        )
        for metric in class_estimates[class_names[0]]
    }
    for group, group_values in zip(joint_metrics, values[len(class_metrics) :], strict=True):
        overall |= group.create_estimates(group_values)
    return MetricSet(class_estimates, overall)


def select_covered_classes(predictions: Predictions, candidates: Sequence[str]) -> list[str]:
    """Select the classes that every macro average covers: those with positives and negatives.

    If no candidate has both, as in a subgroup of healthy eyes, those with positives, or else those with negatives.
    """
    labels = dict(zip(predictions.classes, predictions.y.T, strict=True))
    for required_outcomes in ((0, 1), (1,), (0,)):
        if covered := [name for name in candidates if all(outcome in labels[name] for outcome in required_outcomes)]:
            return covered
    return []


class _BinaryMetrics:
    """One-vs-rest metrics of one class, over the rows that are labeled for it."""

    def __init__(self, predictions: Predictions, column: int, bootstrap: PatientBootstrap, specificity: float) -> None:
        self._count_patients: Callable[[BoolArray], int] = predictions.count_patients
        self._labels, self._decisions = predictions.y[:, column], predictions.decisions[:, column]
        scores = predictions.p[:, column]
        rows = np.flatnonzero(~np.isnan(self._labels))
        self._confusion_counter = bootstrap.build_count_matrix(
            4, rows, 2 * self._labels[rows].astype(int) + self._decisions[rows]
        )
        self._error_counter = bootstrap.build_count_matrix(
            1, rows, np.zeros_like(rows), (scores - self._labels)[rows] ** 2
        )
        self._float32_error_counter = self._error_counter.astype(np.float32)  # resample weights are float32
        self._ranking_metrics = ranking.RankingMetrics(scores, self._labels, bootstrap, specificity)

    def __call__(self, weights: Weights) -> FloatArray:
        error_counter = self._error_counter if weights.dtype == float else self._float32_error_counter
        return np.vstack([self._confusion_counter @ weights, error_counter @ weights, self._ranking_metrics(weights)])

    def create_estimates(self, values: FloatArray) -> Estimates:
        tn, fp, fn, tp, squared_error, auroc, auprc, sensitivity_at_specificity = values
        total = tn + fp + fn + tp
        is_positive, is_negative = self._labels == 1, self._labels == 0
        is_labeled = is_positive | is_negative
        positive_patients, negative_patients = self._count_patients(is_positive), self._count_patients(is_negative)
        labeled_patients = self._count_patients(is_labeled)
        minority_patients = min(positive_patients, negative_patients)
        # Patients with an image that is positive (or negative) by label or by decision.
        any_positive_patients = self._count_patients(is_labeled & (is_positive | self._decisions))
        any_negative_patients = self._count_patients(is_labeled & (is_negative | ~self._decisions))
        label_counts = {"positives": int(is_positive.sum()), "negatives": int(is_negative.sum())}
        confusion_counts = {"tn": int(tn[0]), "fp": int(fp[0]), "fn": int(fn[0]), "tp": int(tp[0])}
        f1 = _divide_or_nan(2 * tp, np.where(tp + fn > 0, 2 * tp + fp + fn, 0))
        kappa = _divide_or_nan(2 * (tp * tn - fp * fn), (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))
        kappa = np.where((tp + fn) * (tn + fp) > 0, kappa, np.nan)
        return {
            # Two samples per patient approximate Hanley and McNeil's variance for an AUROC near 1.
            "auroc": Estimate(auroc, minority_patients, label_counts, samples_per_patient=2),
            "auprc": Estimate(auprc, minority_patients, label_counts),
            "sensitivity_at_specificity": Estimate(sensitivity_at_specificity, minority_patients, label_counts),
            "sensitivity": _create_proportion(tp, tp + fn, positive_patients),
            "specificity": _create_proportion(tn, tn + fp, negative_patients),
            "ppv": _create_proportion(tp, tp + fp, self._count_patients(is_labeled & self._decisions)),
            "npv": _create_proportion(tn, tn + fn, self._count_patients(is_labeled & ~self._decisions)),
            "accuracy": _create_proportion(tp + tn, total, labeled_patients),
            "f1": Estimate(f1, any_positive_patients, confusion_counts),
            "kappa": Estimate(kappa, min(any_positive_patients, any_negative_patients), confusion_counts, (-1, 1)),
            "brier": Estimate(_divide_or_nan(squared_error, total), labeled_patients, label_counts),
            "referral_rate": _create_proportion(tp + fp, total, labeled_patients),
        }


class MulticlassMetrics:
    """Accuracy, top-k accuracy, the Brier score and kappa, computed jointly over all classes."""

    def __init__(self, predictions: Predictions, bootstrap: PatientBootstrap) -> None:
        self._predictions = predictions
        self._class_count = class_count = len(predictions.classes)
        self._is_labeled = (predictions.y == 1).any(axis=1)
        self._class_distances = np.abs(np.subtract.outer(np.arange(class_count), np.arange(class_count)))
        rows = np.flatnonzero(self._is_labeled)
        probabilities = predictions.p[rows]
        labels, decisions = (predictions.y[rows] == 1).argmax(axis=1), predictions.decisions[rows].argmax(axis=1)
        label_ranks = (np.argsort(probabilities, axis=1, kind="stable")[:, ::-1] == labels[:, None]).argmax(axis=1)
        squared_errors = ((probabilities - np.eye(class_count)[labels]) ** 2).sum(axis=1)
        self._counters = [
            bootstrap.build_count_matrix(class_count, rows, bin_indices)
            for bin_indices in (labels, decisions, label_ranks, np.abs(labels - decisions))
        ]
        self._counters.append(bootstrap.build_count_matrix(1, rows, np.zeros_like(rows), squared_errors))

    def __call__(self, weights: Weights) -> FloatArray:
        return np.vstack([counter @ weights for counter in self._counters])

    def create_estimates(self, values: FloatArray) -> Estimates:
        label_counts, decision_counts, rank_counts, distance_counts = values[:-1].reshape(4, self._class_count, -1)
        total, patient_count = label_counts.sum(axis=0), self._predictions.count_patients(self._is_labeled)
        counts = {"images": int(total[0])}
        estimates = {"accuracy": _create_proportion(distance_counts[0], total, patient_count)}
        for k in _TOP_K_VALUES:
            if k < self._class_count:
                estimates[f"top_{k}"] = _create_proportion(rank_counts[:k].sum(axis=0), total, patient_count)
        estimates["brier"] = Estimate(_divide_or_nan(values[-1], total), patient_count, counts, (0, 2))
        is_minority = self._is_labeled & (self._predictions.y[:, label_counts[:, 0].argmax()] != 1)
        minority_patients = self._predictions.count_patients(is_minority)
        cost_matrices: dict[str, NDArray[Any]] = {"kappa": self._class_distances > 0}
        if self._predictions.task.ordered:
            cost_matrices["kappa_quadratic"] = self._class_distances**2
        for name, costs in cost_matrices.items():
            observed_cost = total * (costs[0] @ distance_counts)
            chance_cost = (label_counts * (costs @ decision_counts)).sum(axis=0)
            kappa = np.where(label_counts.max(axis=0) < total, 1 - _divide_or_nan(observed_cost, chance_cost), np.nan)
            estimates[name] = Estimate(kappa, minority_patients, counts, (-1, 1))
        return estimates


def _divide_or_nan(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _create_proportion(numerator: FloatArray, denominator: FloatArray, patient_count: int) -> Estimate:
    counts = {"count": int(numerator[0]), "of": int(denominator[0])}
    return Estimate(_divide_or_nan(numerator, denominator), patient_count, counts)
