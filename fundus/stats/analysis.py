"""Compute the content of `metrics.json` from predictions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fundus.stats.aggregation import ANY_DETECTOR, aggregate_by_level, aggregate_detectors, list_assessed_diseases
from fundus.stats.decisions.calibration import find_scarce_classes, fit_calibration_line
from fundus.stats.intervals.estimate import MetricRecord, compute_predictive_value
from fundus.stats.metrics.classification import Estimates, estimate_metrics
from fundus.stats.metrics.readers import compare_reader_with_model, parse_reader_answers
from fundus.stats.metrics.subgroups import assign_subgroups, merge_small_groups
from fundus.stats.metrics.withheld import compute_finding_masks, get_withheld_mask, summarize_withheld
from fundus.stats.predictions import Predictions
from fundus.stats.settings import AnalysisConfig

_SCREENING_METRICS = ("sensitivity", "specificity", "referral_rate", "ppv", "npv")


def compute_split_metrics(
    predictions: Predictions, cohort: pd.DataFrame, settings: AnalysisConfig, label_map: Mapping[str, str]
) -> dict[str, Any]:
    """Return the metrics by split.

    Subgroups and reader answers are read from `cohort`, which also contains the images that were not scored.
    """
    cohort_groups = assign_subgroups(cohort, settings.subgroups)
    reader_answers = {
        name: parse_reader_answers(cohort, name, predictions.task, label_map) for name in settings.readers
    }
    metrics = {}
    for split_name, split in predictions.iter_splits():
        cohort_indices = pd.Index(cohort["image"]).get_indexer(split.rows["image"])
        summary = metrics[split_name] = summarize_predictions(split, settings, with_calibration=True)
        summary["by"] = {
            level: summarize_predictions(aggregated, settings, with_screening=bool(split.task.detectors))
            for level, aggregated in aggregate_by_level(split).items()
        }
        if (withheld_mask := get_withheld_mask(split.rows)) is not None:
            is_partly_withheld = withheld_mask.any() and not withheld_mask.all()
            summary["withheld"] = {
                "all": summarize_withheld(split, settings.resamples),
                "findings": {
                    finding: summarize_withheld(split[mask], settings.resamples)
                    for finding, mask in compute_finding_masks(split).items()
                },
                "without": summarize_predictions(split[~withheld_mask], settings) if is_partly_withheld else None,
            }
        summary["readers"] = {
            reader: compare_reader_with_model(split, answers[cohort_indices], settings.resamples)
            for reader, answers in reader_answers.items()
        }
        split_groups = {
            column: merge_small_groups(groups.iloc[cohort_indices], split.rows)
            for column, groups in cohort_groups.items()
        }
        summary["subgroups"] = {
            column: {
                group: summarize_predictions(split[(groups == group).to_numpy()], settings)
                for group in groups.cat.categories
            }
            for column, groups in split_groups.items()
        }
    return metrics


def summarize_predictions(
    predictions: Predictions, settings: AnalysisConfig, with_calibration: bool = False, with_screening: bool = True
) -> dict[str, Any]:
    """Return the overall, per-class and screening metrics, and the row and patient counts."""
    metrics = estimate_metrics(predictions, settings.resamples, settings.specificity)
    class_records = {name: _create_records(estimates, settings) for name, estimates in metrics.classes.items()}
    if with_calibration:
        for column, name in enumerate(predictions.classes):
            class_records[name] |= fit_calibration_line(predictions, column)
    overall_records = {name: estimate.to_record() for name, estimate in metrics.overall.items()}
    summary = {"overall": overall_records, "classes": class_records}
    referrals = aggregate_detectors(predictions) if with_screening else None
    if referrals is not None:
        estimates = estimate_metrics(referrals, settings.resamples).classes[ANY_DETECTOR]
        if np.isnan(referrals.y).any():  # the referral rate includes unlabeled images
            all_referrals = replace(referrals, y=np.nan_to_num(referrals.y))
            estimates["referral_rate"] = estimate_metrics(all_referrals, settings.resamples).overall["referral_rate"]
        records = _create_records({name: estimates[name] for name in _SCREENING_METRICS}, settings)
        summary["screening"] = {
            name: record | {"classes": list_assessed_diseases(predictions)} for name, record in records.items()
        }
    is_small = bool(find_scarce_classes(predictions if referrals is None else referrals))
    return summary | {"counts": {"rows": len(predictions), "patients": predictions.count_patients(), "small": is_small}}


def _create_records(estimates: Estimates, settings: AnalysisConfig) -> dict[str, MetricRecord]:
    """Convert `estimates` to records, and add the predictive values at `settings.prevalence` if it is set."""
    records = {name: estimate.to_record() for name, estimate in estimates.items()}
    if settings.prevalence is not None:
        sensitivity, specificity = records["sensitivity"], records["specificity"]
        records["ppv_at_prevalence"] = compute_predictive_value(sensitivity, specificity, settings.prevalence)
        records["npv_at_prevalence"] = compute_predictive_value(specificity, sensitivity, 1 - settings.prevalence)
        records["npv_at_prevalence"]["prevalence"] = settings.prevalence
    return records
