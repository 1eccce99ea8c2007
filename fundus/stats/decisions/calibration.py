"""Fit probability calibration, and measure the calibration slope and intercept."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from fundus.stats.intervals.estimate import Z_95, MetricRecord, create_metric_record
from fundus.stats.predictions import BoolArray, FloatArray, Predictions
from fundus.stats.probabilities import Calibration
from fundus.stats.task_statistics import get_task_statistics

MIN_CLASS_PATIENTS = 10


def find_scarce_classes(predictions: Predictions) -> list[str]:
    """Return the classes with fewer than `MIN_CLASS_PATIENTS` positive or negative patients."""
    patient_counts = [
        min(predictions.count_patients(labels == 1), predictions.count_patients(labels == 0))
        for labels in predictions.y.T
    ]
    return [name for name, count in zip(predictions.classes, patient_counts, strict=True) if count < MIN_CLASS_PATIENTS]


def fit_class_calibrations(logits: FloatArray, val: Predictions) -> dict[str, Calibration]:
    """Fit each class's calibration by the task's method. Return the identity if `val` has too few patients."""
    scarce_mask = np.isin(val.classes, find_scarce_classes(val))
    outcome_masks = [np.any(val.y == outcome, axis=1) for outcome in (0, 1)]
    if min(map(val.count_patients, outcome_masks)) < MIN_CLASS_PATIENTS:
        return dict.fromkeys(val.classes, Calibration())
    coefficients = get_task_statistics(val.task).fit_calibration(logits, val, scarce_mask)
    return {
        name: Calibration(slope=slope, intercept=offset, method="pooled" if is_scarce else "own")
        for name, (slope, offset), is_scarce in zip(val.classes, coefficients, scarce_mask, strict=True)
    }


def fit_logit_scaling(
    logits: FloatArray,
    labels: FloatArray,
    offset_design: FloatArray,
    activation: Callable[[FloatArray], FloatArray],
    log_partition: Callable[[FloatArray], FloatArray],
) -> tuple[float, FloatArray]:
    """Fit one slope and per-class offsets by maximum likelihood. `offset_design` maps the free offsets to classes.

    A weak L2 penalty keeps the fit finite on separable data, and a positive slope preserves the order of scores.
    """
    is_labeled, targets = ~np.isnan(labels), np.nan_to_num(labels)
    offset_count = offset_design.shape[1]
    l2_weights = np.r_[1, np.full(offset_count, 0.25)]

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        """`parameters` is the logarithm of the slope, followed by the free offsets."""
        scaled_logits = math.exp(parameters[0]) * logits
        calibrated_logits = scaled_logits + offset_design @ parameters[1:]
        negative_log_likelihood = log_partition(calibrated_logits).sum() - (targets * calibrated_logits).sum()
        residuals = is_labeled * (activation(calibrated_logits) - targets)
        gradient = np.r_[(residuals * scaled_logits).sum(), residuals.sum(axis=0) @ offset_design]
        return negative_log_likelihood + l2_weights @ parameters**2 / 2, gradient + l2_weights * parameters

    bounds = [(-8, 8)] + [(None, None)] * offset_count
    parameters = optimize.minimize(compute_loss_and_gradient, np.zeros(1 + offset_count), jac=True, bounds=bounds).x
    return math.exp(parameters[0]), offset_design @ parameters[1:]


def fit_calibration_line(predictions: Predictions, column: int) -> dict[str, MetricRecord]:
    """Return the calibration slope (ideally 1), and the intercept with the slope fixed at 1 (ideally 0)."""
    probabilities, is_positive = predictions.get_labeled_scores(column)
    logits = special.logit(probabilities.clip(1e-7, 1 - 1e-7))
    patient_indices = predictions.patient_indices[~np.isnan(predictions.y[:, column])]
    slope, intercept = create_metric_record(math.nan), create_metric_record(math.nan)
    if is_positive.any() and not is_positive.all():
        ones = np.ones((len(logits), 1))
        intercept = _fit_logistic_coefficient(ones, logits, is_positive, patient_indices)
        positives, negatives = logits[is_positive], logits[~is_positive]
        if positives.min() < negatives.max() and negatives.min() < positives.max():  # else the slope is infinite
            slope = _fit_logistic_coefficient(np.c_[ones, logits], 0 * logits, is_positive, patient_indices)
    return {"calibration_slope": slope, "calibration_intercept": intercept}


def _fit_logistic_coefficient(
    design: FloatArray, offset: FloatArray, is_positive: BoolArray, patient_indices: NDArray[np.intp]
) -> MetricRecord:
    """Return the last coefficient of a logistic regression, with a sandwich interval clustered by patient."""

    def compute_loss_and_gradient(coefficients: FloatArray) -> tuple[float, FloatArray]:
        logits = offset + design @ coefficients
        loss = (np.logaddexp(0, logits) - is_positive * logits).sum()
        return loss, design.T @ (special.expit(logits) - is_positive)

    def compute_hessian(coefficients: FloatArray) -> FloatArray:
        probabilities = special.expit(offset + design @ coefficients)
        return design.T * (probabilities * (1 - probabilities)) @ design

    coefficients = optimize.minimize(
        compute_loss_and_gradient, np.zeros(design.shape[1]), jac=True, hess=compute_hessian, method="trust-exact"
    ).x
    residuals = special.expit(offset + design @ coefficients) - is_positive
    influence = residuals * (design @ np.linalg.pinv(compute_hessian(coefficients))[-1])
    patient_count = len(np.unique(patient_indices))
    half_width = math.nan
    if patient_count > 1:
        variance = (np.bincount(patient_indices, influence) ** 2).sum() * patient_count / (patient_count - 1)
        half_width = Z_95 * math.sqrt(variance)
    return create_metric_record(coefficients[-1], coefficients[-1] - half_width, coefficients[-1] + half_width)
