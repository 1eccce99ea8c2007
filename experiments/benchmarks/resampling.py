"""A patient-level bootstrap of all metrics with 2,000 resamples, against a loop over scikit-learn."""

import tracemalloc
from functools import partial

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from experiments.benchmarks.support import simulation
from experiments.benchmarks.support.common import BenchmarkContext, Rows, measure_median_seconds
from fundus.stats.metrics.classification import estimate_metrics
from fundus.stats.predictions import Predictions

RESAMPLE_COUNT = 2000


def simulate_cohort(image_count: int) -> Predictions:
    rng = np.random.default_rng(0)
    y = simulation.simulate_labels(rng, image_count // 2, image_count // 6)
    return simulation.build_predictions(
        y, simulation.compute_separation(0.85) * y + simulation.simulate_noise(rng, y.shape)
    )


def bootstrap_with_sklearn(predictions: Predictions, metrics: list, resample_count: int) -> None:
    rng, p, y = np.random.default_rng(0), predictions.p.reshape(-1, 2), predictions.y.reshape(-1, 2) == 1
    for _ in range(resample_count):
        indices = rng.integers(len(p), size=len(p))
        for metric in metrics:
            metric(y[indices].ravel(), p[indices].ravel())


def measure_peak_megabytes(predictions: Predictions) -> float:
    tracemalloc.start()
    estimate_metrics(predictions, RESAMPLE_COUNT)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


def run_cases(context: BenchmarkContext) -> Rows:
    small, large = simulate_cohort(context.scale_count(12_000, 120)), simulate_cohort(context.scale_count(120_000, 240))
    small_seconds, large_seconds = measure_median_seconds(
        *(partial(estimate_metrics, predictions, RESAMPLE_COUNT) for predictions in (small, large)),
        round_count=context.scale_count(5, 1),
    )
    yield "Case", "Measured", "Baseline", "Ratio"
    for title, metrics in [("AUROC", [roc_auc_score]), ("AUROC and AUPRC", [roc_auc_score, average_precision_score])]:
        (baseline_seconds,) = measure_median_seconds(
            partial(bootstrap_with_sklearn, small, metrics, context.scale_count(RESAMPLE_COUNT)),
            round_count=1,
            warm_up=False,
        )
        yield (
            f"12,000 images, against a loop for {title}",
            f"{small_seconds:.2f} s",
            f"{baseline_seconds:.1f} s",
            f"{baseline_seconds / small_seconds:.0f}",
        )
    yield (
        "120,000 images against 12,000: time",
        f"{large_seconds:.2f} s",
        f"{small_seconds:.2f} s",
        f"{large_seconds / small_seconds:.1f}",
    )
    large_megabytes, small_megabytes = measure_peak_megabytes(large), measure_peak_megabytes(small)
    yield (
        "120,000 images against 12,000: memory",
        f"{large_megabytes:.0f} MB",
        f"{small_megabytes:.1f} MB",
        f"{large_megabytes / small_megabytes:.1f}",
    )
