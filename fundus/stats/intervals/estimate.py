"""Bootstrap estimates of a metric, their 95% confidence intervals, and paired tests."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from fundus.stats.predictions import FloatArray

MetricRecord = dict[str, Any]  # `value`, `low` and `high` (None where undefined), and the underlying counts

Z_95 = 1.959963984540054  # the standard normal quantile of a two-sided 95% interval
_PRIOR_WEIGHT = 0.25  # in patients, of the prior that each patient contributes `samples_per_patient` samples


def create_metric_record(
    value: float, low: float = math.nan, high: float = math.nan, **extra_fields: Any
) -> MetricRecord:
    """Return a JSON-serializable record. A non-finite number becomes None, as do the bounds of a non-finite `value`."""
    numbers = {"value": value, "low": low, "high": high}
    record = {key: float(number) if np.isfinite([number, value]).all() else None for key, number in numbers.items()}
    return record | extra_fields


@dataclass(frozen=True)
class Estimate:
    draws: FloatArray  # the point estimate, then the value in each bootstrap resample; NaN where undefined
    patient_count: float  # the patient count in the denominator, or in the smaller of the two compared groups
    counts: dict[str, Any] = field(default_factory=dict)
    bounds: tuple[float, float] = (0.0, 1.0)
    samples_per_patient: float = 1.0  # effective sample size per patient when the bootstrap variance is zero

    @property
    def value(self) -> float:
        return float(self.draws[0])

    @property
    def variance(self) -> float:
        defined_draws = self.draws[1:][~np.isnan(self.draws[1:])]
        return float(defined_draws.var()) if len(defined_draws) else 0.0

    def to_record(self) -> MetricRecord:
        """Return the value with a Wilson interval at the effective sample size implied by the bootstrap variance.

        Percentile intervals are too narrow for few patients, and have zero width for a perfect score. The effective
        sample size therefore shrinks toward the patient count as the value approaches one of `bounds`.
        """
        if math.isnan(self.value):
            return create_metric_record(math.nan, **self.counts)
        minimum, span = self.bounds[0], self.bounds[1] - self.bounds[0]
        proportion = min(max((self.value - minimum) / span, 0), 1)
        prior_size = self.samples_per_patient * self.patient_count
        regularized_variance = self.variance / span**2 + _PRIOR_WEIGHT / prior_size**2
        sample_size = (proportion * (1 - proportion) + _PRIOR_WEIGHT / prior_size) / regularized_variance
        center = (sample_size * proportion + Z_95**2 / 2) / (sample_size + Z_95**2)
        half_width = (
            Z_95 * math.sqrt(sample_size * proportion * (1 - proportion) + Z_95**2 / 4) / (sample_size + Z_95**2)
        )
        low, high = (minimum + span * min(max(limit, 0), 1) for limit in (center - half_width, center + half_width))
        return create_metric_record(self.value, min(low, self.value), max(high, self.value), **self.counts)


def compute_macro_average(
    class_estimates: Mapping[str, Estimate], covered_classes: Sequence[str] | None = None
) -> Estimate:
    """Return the mean over `covered_classes`, by default those for which the metric is defined.

    The mean is undefined if the metric is undefined for a covered class. In a resample that lacks a class, the point
    estimate of that class is used.
    """
    defined_classes = [name for name, estimate in class_estimates.items() if not math.isnan(estimate.value)]
    first = next(iter(class_estimates.values()))
    if len(class_estimates) == 1:
        return replace(first, counts=first.counts | {"classes": defined_classes})
    covered_classes = defined_classes if covered_classes is None else covered_classes
    if not covered_classes or not set(covered_classes) <= set(defined_classes):
        return replace(first, draws=np.full_like(first.draws, np.nan), counts={"classes": list(covered_classes)})
    estimates = {name: class_estimates[name] for name in covered_classes}
    draws = np.mean([np.nan_to_num(estimate.draws, nan=estimate.value) for estimate in estimates.values()], axis=0)
    patient_count = len(estimates) ** 2 / sum(1 / estimate.patient_count for estimate in estimates.values())
    return Estimate(draws, patient_count, {"classes": list(estimates)}, first.bounds, first.samples_per_patient)


def average_over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of one estimate per training seed. All must use the same resamples."""
    if len(estimates) == 1:
        return estimates[0]
    return replace(estimates[0], draws=np.mean([estimate.draws for estimate in estimates], axis=0), counts={})


def compute_paired_difference(first: Sequence[Estimate], second: Sequence[Estimate]) -> MetricRecord:
    """Return the mean of `first` minus that of `second`, with a two-sided p-value in `p`.

    Each sequence has one estimate per seed, on the same resamples. The between-seed variance is added to the bootstrap
    variance. For a proportion, so is 1 / patient_count**2, since two models that always agree have zero variance.
    """
    first_draws, second_draws = (np.mean([estimate.draws for estimate in group], axis=0) for group in (first, second))
    paired = Estimate(first_draws - second_draws, min(first[0].patient_count, second[0].patient_count))
    if math.isnan(paired.value) or paired.patient_count < 2:
        return create_metric_record(paired.value, p=None)
    sampling_variance = paired.variance
    if "of" in first[0].counts:  # only proportions have a denominator
        sampling_variance += 1 / paired.patient_count**2
    components = [(sampling_variance, paired.patient_count - 1)]  # (variance, degrees of freedom)
    for group in (first, second):
        if len(group) > 1:
            components.append((np.var([estimate.value for estimate in group], ddof=1) / len(group), len(group) - 1))
    standard_error = math.sqrt(sum(variance for variance, _ in components))
    if standard_error < 1e-9:
        return create_metric_record(paired.value, p=None if paired.value else 1.0)
    # Welch-Satterthwaite approximation.
    degrees_of_freedom = standard_error**4 / sum(variance**2 / degrees for variance, degrees in components)
    half_width = special.stdtrit(degrees_of_freedom, 0.975) * standard_error
    p_value = 2 * special.stdtr(degrees_of_freedom, -abs(paired.value) / standard_error)
    return create_metric_record(
        paired.value, max(paired.value - half_width, -1), min(paired.value + half_width, 1), p=float(p_value)
    )


def apply_holm_correction(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's correction. None marks a comparison that was not tested, and stays None."""
    from statsmodels.stats.multitest import multipletests  # only comparisons need it

    tested = [p_value for p_value in p_values if p_value is not None]
    adjusted = iter(multipletests(tested, method="holm")[1].tolist() if tested else [])
    return [None if p_value is None else next(adjusted) for p_value in p_values]


def compute_predictive_value(sensitivity: MetricRecord, specificity: MetricRecord, prevalence: float) -> MetricRecord:
    """Return the PPV at `prevalence`. For the NPV, swap the first two arguments and pass `1 - prevalence`.

    The interval of the likelihood ratio is recovered from those of its numerator and denominator (MOVER-R).
    """
    if sensitivity["value"] is None or specificity["value"] is None:
        return create_metric_record(math.nan)
    true_positive_rate = np.array([sensitivity["value"], sensitivity["low"], sensitivity["high"]])
    false_positive_rate = 1 - np.array([specificity["value"], specificity["high"], specificity["low"]])
    with np.errstate(divide="ignore", invalid="ignore"):
        inverse_ratios = np.array(
            [
                false_positive_rate[0] / true_positive_rate[0],
                1 / _compute_ratio_lower_bound(true_positive_rate, false_positive_rate),
                _compute_ratio_lower_bound(false_positive_rate, true_positive_rate),
            ]
        )
        return create_metric_record(
            *(prevalence / (prevalence + (1 - prevalence) * inverse_ratios)), prevalence=prevalence
        )


def _compute_ratio_lower_bound(numerator: FloatArray, denominator: FloatArray) -> Any:
    """Return the MOVER-R lower bound of a ratio. Each argument is (value, low, high)."""
    product = numerator[0] * denominator[0]
    low_term = numerator[1] * (2 * numerator[0] - numerator[1])
    if not low_term:
        return low_term  # a NumPy zero, whose reciprocal is infinity
    discriminant = product**2 - low_term * denominator[2] * (2 * denominator[0] - denominator[2])
    return low_term / (product + np.sqrt(discriminant))
