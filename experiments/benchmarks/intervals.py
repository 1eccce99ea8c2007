"""The coverage of the confidence intervals, and the paired test's type I error and power, by seeded simulation."""

import numpy as np
from scipy.stats import norm, rankdata

from experiments.benchmarks.support import simulation
from experiments.benchmarks.support.common import BenchmarkContext, Rows
from fundus.stats.intervals.estimate import compute_paired_difference
from fundus.stats.metrics.classification import estimate_metrics

COHORT_COUNT, PATIENT_COUNT, RESAMPLE_COUNT = 1000, 500, 500


def measure_coverage(positive_count: int, auroc: float, cohort_count: int = COHORT_COUNT) -> dict[str, list[float]]:
    """Return per metric the interval's coverage and width, then those of an image-level percentile bootstrap.

    The width is the mean over cohorts, as a multiple of the range that holds the central 95% of the estimates.
    """
    rng, shift = np.random.default_rng(positive_count), simulation.compute_separation(auroc)
    true_values = {"auroc": auroc, "sensitivity": norm.cdf(shift - simulation.SCORE_THRESHOLD)}
    rows_by_metric: dict[str, list[list[float]]] = {metric: [] for metric in true_values}
    for seed in range(cohort_count):
        y = simulation.simulate_labels(rng, PATIENT_COUNT, positive_count)
        scores = shift * y + simulation.simulate_noise(rng, y.shape)
        by_patient, by_image = (
            estimate_metrics(simulation.build_predictions(y, scores, is_per_image), RESAMPLE_COUNT, seed=seed).overall
            for is_per_image in (False, True)
        )
        for metric, rows in rows_by_metric.items():
            cell = by_patient[metric].to_record()
            rows.append(
                [cell["value"], cell["low"], cell["high"], *np.nanpercentile(by_image[metric].draws[1:], [2.5, 97.5])]
            )
    results = {}
    for metric, true_value in true_values.items():
        values, *bounds = np.transpose(rows_by_metric[metric])
        spread = np.ptp(np.percentile(values, [2.5, 97.5]))
        results[metric] = [
            statistic
            for low, high in (bounds[:2], bounds[2:])
            for statistic in (np.mean((low <= true_value) & (true_value <= high)), np.mean(high - low) / spread)
        ]
    return results


def compute_delong_p_value(y: np.ndarray, first_scores: np.ndarray, second_scores: np.ndarray) -> float:
    """The p-value of DeLong's test, which assumes independent images."""

    def compute_placement_values(scores: np.ndarray, group: np.ndarray) -> np.ndarray:
        return (rankdata(scores)[group] - rankdata(scores[group])) / (~group).sum()

    positive_differences, negative_differences = (
        compute_placement_values(first_scores, group) - compute_placement_values(second_scores, group)
        for group in (y == 1, y == 0)
    )
    standard_error = np.sqrt(
        positive_differences.var(ddof=1) / len(positive_differences)
        + negative_differences.var(ddof=1) / len(negative_differences)
    )
    return 2 * norm.sf(abs(positive_differences.mean()) / standard_error)


def measure_rejection_rates(
    eye_count: int, positive_count: int, second_auroc: float, cohort_count: int = COHORT_COUNT
) -> np.ndarray:
    """Return the paired test's and DeLong's rejection rates for AUROC 0.85 against `second_auroc`.

    The two models' noise has a correlation of 0.5.
    """
    rng, p_values = np.random.default_rng([eye_count, positive_count]), []
    for seed in range(cohort_count):
        y = simulation.simulate_labels(rng, PATIENT_COUNT, positive_count, eye_count)
        shared_noise = simulation.simulate_noise(rng, y.shape)
        model_scores = [
            simulation.compute_separation(auroc) * y
            + (shared_noise + simulation.simulate_noise(rng, y.shape)) / np.sqrt(2)
            for auroc in (0.85, second_auroc)
        ]
        estimates = [
            [estimate_metrics(simulation.build_predictions(y, scores), RESAMPLE_COUNT, seed=seed).overall["auroc"]]
            for scores in model_scores
        ]
        p_values.append(
            [
                compute_paired_difference(*estimates)["p"],
                compute_delong_p_value(y.ravel(), *(scores.ravel() for scores in model_scores)),
            ]
        )
    return np.mean(np.array(p_values) < 0.05, axis=0)


def run_cases(context: BenchmarkContext) -> Rows:
    yield "Case", "fundus", "Assuming independent images"
    for positive_count in (150, 15):
        for metric, (coverage_rate, width, naive_coverage_rate, naive_width) in measure_coverage(
            positive_count, 0.85, context.scale_count(COHORT_COUNT)
        ).items():
            yield (
                f"{metric}, {positive_count} positive patients: coverage",
                f"{coverage_rate:.1%}",
                f"{naive_coverage_rate:.1%}",
            )
            yield f"{metric}, {positive_count} positive patients: width", f"{width:.2f}", f"{naive_width:.2f}"
    for title, arguments in [
        ("Paired test, no difference, 150 positive patients", (2, 150, 0.85)),
        ("Paired test, no difference, 15 positive patients", (2, 15, 0.85)),
        ("Paired test, 0.85 against 0.80, one eye each", (1, 150, 0.80)),
    ]:
        yield (
            f"{title}: rejection rate",
            *(f"{rate:.1%}" for rate in measure_rejection_rates(*arguments, context.scale_count(COHORT_COUNT))),
        )
