"""Compare the runs of a sweep: average over seeds, pool folds, and test paired differences."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fundus.core.files import compute_fingerprint
from fundus.stats.intervals.estimate import (
    Estimate,
    MetricRecord,
    apply_holm_correction,
    average_over_seeds,
    compute_paired_difference,
)
from fundus.stats.metrics.classification import estimate_metrics
from fundus.stats.predictions import Predictions


@dataclass(frozen=True)
class Trial:
    """One training run."""

    settings: dict[str, Any]  # by dotted key, without the seed and the fold
    seed: int
    fold: int | None
    predictions: Predictions


@dataclass(frozen=True)
class Variant:
    """The runs that differ only in seed and fold."""

    settings: dict[str, Any]
    fold_count: int  # the number of pooled folds; 0 without K-fold
    test_fingerprint: str  # a fingerprint of the test images, classes and labels
    val_aurocs: list[float]  # validation AUROC for each seed
    test_predictions: list[Predictions]  # for each seed; empty if the runs have no test images
    test_metrics: list[dict[str, Estimate]]  # the overall test metrics, for each seed

    def get_test_estimates(self, metric: str) -> list[Estimate]:
        return [estimates[metric] for estimates in self.test_metrics]

    def compute_mean_estimate(self, metric: str) -> Estimate:
        return replace(average_over_seeds(self.get_test_estimates(metric)), counts={})


def rank_variants(trials: Sequence[Trial], resample_count: int) -> list[Variant]:
    """Group `trials` into variants, sorted by descending validation AUROC. Test metrics do not affect the order."""
    trials_by_seed: dict[tuple[str, int, bool], list[Trial]] = defaultdict(list)
    for trial in trials:
        trials_by_seed[compute_fingerprint(trial.settings), trial.seed, trial.fold is None].append(trial)
    seeds_by_variant: dict[tuple[str, int, str], list[tuple[list[Trial], Predictions]]] = defaultdict(list)
    for (settings_fingerprint, _, is_single_split), fold_trials in trials_by_seed.items():
        pooled_test = Predictions.from_parts([trial.predictions.select_split("test") for trial in fold_trials])
        fold_count = 0 if is_single_split else len(fold_trials)
        variant_key = settings_fingerprint, fold_count, _compute_test_fingerprint(pooled_test)
        seeds_by_variant[variant_key].append((fold_trials, pooled_test))
    variants = []
    for (_, fold_count, test_fingerprint), seed_results in seeds_by_variant.items():
        trial_groups = [fold_trials for fold_trials, _ in seed_results]
        val_aurocs = [float(np.mean([_compute_val_auroc(trial) for trial in group])) for group in trial_groups]
        test_predictions = [pooled_test for _, pooled_test in seed_results if len(pooled_test)]
        test_metrics = [estimate_metrics(predictions, resample_count).overall for predictions in test_predictions]
        settings = trial_groups[0][0].settings
        variants.append(Variant(settings, fold_count, test_fingerprint, val_aurocs, test_predictions, test_metrics))
    return sorted(variants, key=lambda variant: -np.nan_to_num(np.mean(variant.val_aurocs), nan=-1))


def compute_paired_differences(ranked_variants: Sequence[Variant]) -> dict[tuple[int, int], MetricRecord]:
    """Return each variant's test AUROC minus that of the highest-ranked variant with the same test set.

    Keys are (variant index, reference index).
    """
    reference_indices: dict[str, int] = {}
    records = {}
    for index, variant in enumerate(ranked_variants):
        if not variant.test_predictions:
            continue
        reference_index = reference_indices.setdefault(variant.test_fingerprint, index)
        if reference_index != index:
            reference = ranked_variants[reference_index]
            records[index, reference_index] = compute_paired_difference(
                variant.get_test_estimates("auroc"), reference.get_test_estimates("auroc")
            )
    adjusted_p_values = apply_holm_correction([record["p"] for record in records.values()])
    return {
        pair: record | {"p_holm": p_value}
        for (pair, record), p_value in zip(records.items(), adjusted_p_values, strict=True)
    }


def _compute_val_auroc(trial: Trial) -> float:
    return estimate_metrics(trial.predictions.select_split("val"), 0).overall["auroc"].value


def _compute_test_fingerprint(predictions: Predictions) -> str:
    labels = {name: str(column.tolist()) for name, column in zip(predictions.classes, predictions.y.T, strict=True)}
    return compute_fingerprint([list(predictions.rows["image"]), predictions.patient_indices.tolist(), labels])
