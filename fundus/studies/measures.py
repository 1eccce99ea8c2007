"""The metrics that `metric:` can name in study.yaml, and their computation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fundus.cohort.labels.label import normalize_text
from fundus.cohort.patient_keys import get_patient_keys
from fundus.cohort.tabular.laterality import normalize_eyes
from fundus.core.errors import UserError
from fundus.stats.aggregation import get_disease_mask
from fundus.stats.intervals.estimate import (
    Estimate,
    MetricRecord,
    average_over_seeds,
    compute_macro_average,
    create_metric_record,
)
from fundus.stats.metrics import published_metrics
from fundus.stats.metrics.ages import parse_ages
from fundus.stats.metrics.classification import estimate_metrics, select_covered_classes
from fundus.stats.metrics.withheld import get_withheld_mask
from fundus.stats.predictions import Predictions
from fundus.studies.cell_query import CellQuery
from fundus.studies.results import JobResults, MissingResultError, StudyResults
from fundus.studies.static_cells import compute_static_cell
from fundus.studies.study import Study

_STANDARD_METRICS = ("auroc", "auprc", "sensitivity", "specificity", "ppv", "npv", "f1", "accuracy", "kappa")
_DERIVED_METRICS = ("f1_weighted", "balanced_accuracy", "miss_rate", "false_alarm_rate", "top_2_sensitivity")
_DETECTION_METRICS = ("flagged", "withheld", "not_passed", "any_found", "all_found", "diagnoses_found")
_ESTIMATED_METRICS = (*_STANDARD_METRICS, *_DERIVED_METRICS, *_DETECTION_METRICS)


def _format_mean_age(rows: pd.DataFrame) -> str:
    ages = parse_ages(_get_normalized_column(rows, "age")).groupby(get_patient_keys(rows)).min().dropna()
    return f"{ages.mean():.1f} (SD {ages.std():.1f})" if len(ages) > 1 else "not known"


def _get_normalized_column(rows: pd.DataFrame, *names: str) -> pd.Series:
    if not (present_names := [name for name in names if name in rows]):
        raise MissingResultError("not known")
    return rows[present_names[0]].fillna("").map(normalize_text)


_COHORT_STATISTICS: dict[str, Callable[[pd.DataFrame], Any]] = {
    "images": len,
    "patients": lambda rows: get_patient_keys(rows).nunique(),
    "age": _format_mean_age,
    "female": lambda rows: int(_get_normalized_column(rows, "sex", "gender").isin(["f", "female"]).sum()),
    "right_eyes": lambda rows: int((normalize_eyes(_get_normalized_column(rows, "eye")) == "right").sum()),
}
_OTHER_METRICS = ("called", "not_called", "first_val_auroc", "last_val_auroc")


def validate_study_metrics(study: Study) -> None:
    """Raise UserError if `study` names an unknown metric, or a metric that its split or claim does not support."""
    known_metrics = (*_ESTIMATED_METRICS, *_COHORT_STATISTICS, *_OTHER_METRICS)
    for query in [
        query for table in study.tables.values() if table.kind == "numbers" for query in table.list_queries()
    ]:
        if query.metric not in known_metrics and not query.is_static:
            raise UserError(f"The study has a cell with metric:{query.metric}. Choose from {', '.join(known_metrics)}.")
        if query.metric not in _COHORT_STATISTICS and query.on not in ("test", "val", "external"):
            raise UserError(f"metric:{query.metric} needs predictions, and on:{query.on} has none.")
    if any(query.metric not in _ESTIMATED_METRICS for claim in study.claims for query in claim.list_queries()):
        raise UserError(f"Each of the study's claims needs one of the metrics {', '.join(_ESTIMATED_METRICS)}.")


def compute_cell(query: CellQuery, results: StudyResults) -> Any:
    """Return the value of a table cell as the mean over seeds, or the reason that it has none."""
    try:
        if query.is_static:
            return compute_static_cell(query, results.config.runs[query.run])
        values = [_compute_job_metric(query, job) for job in results.get_job_results(query)]
    except MissingResultError as error:
        return str(error)
    if isinstance(values[0], Estimate):
        return _annotate_omitted_classes(average_over_seeds(values).to_record(), values[0].counts, query, results)
    if isinstance(values[0], dict):
        values_and_bounds = [
            [np.nan if value[key] is None else value[key] for key in ("value", "low", "high")] for value in values
        ]
        return _annotate_omitted_classes(
            create_metric_record(*np.mean(values_and_bounds, axis=0)), values[0], query, results
        )
    return values[0] if len(set(values)) == 1 else float(np.mean(values))


def _annotate_omitted_classes(
    result: MetricRecord, counts: dict[str, Any], query: CellQuery, results: StudyResults
) -> MetricRecord:
    """Add `without` to `result` if its mean omits any of the requested classes."""
    requested_classes = query.classes or results.get_class_names([query])
    omitted_classes = [name for name in requested_classes if name not in counts.get("classes", requested_classes)]
    return (
        result | {"without": ", ".join(omitted_classes)} if omitted_classes and result["value"] is not None else result
    )


def _compute_job_metric(query: CellQuery, job: JobResults) -> Any:
    if query.metric in _COHORT_STATISTICS:
        return _COHORT_STATISTICS[query.metric](job.select_rows(query))
    if query.metric.endswith("_val_auroc"):
        assert job.run_results.history is not None
        epoch_index = -1 if query.metric.startswith("last") else 0
        return float(job.run_results.history.reindex(columns=["val/auroc"]).iloc[epoch_index, 0])
    predictions = job.select_predictions(query)
    if query.metric in ("called", "not_called"):
        is_called = predictions.decisions[:, _get_class_indices(query, predictions)].any(axis=1)
        return int((is_called == (query.metric == "called")).sum())
    if query.interval == "rounds":
        return _estimate_by_rounds(query, predictions)
    return estimate_metric(query, predictions, job.config.resamples)


def _get_class_indices(query: CellQuery, predictions: Predictions) -> list[int]:
    if set(query.classes) - set(predictions.classes):
        raise MissingResultError("no such class")
    return [predictions.classes.index(name) for name in query.classes or predictions.classes]


def estimate_metric(query: CellQuery, predictions: Predictions, resamples: int) -> Estimate:
    if not len(predictions):
        raise MissingResultError("no images")
    if query.metric in _DETECTION_METRICS:
        return _estimate_detection_metric(query.metric, predictions, resamples)
    scores = estimate_metrics(
        published_metrics.predict_top_k(predictions, 2) if query.metric == "top_2_sensitivity" else predictions,
        resamples,
    )
    if query.metric in _STANDARD_METRICS and not query.classes:
        return scores.overall[query.metric]

    def estimate_class(class_index: int) -> Estimate:
        class_estimates = scores.classes[predictions.classes[class_index]]
        if query.metric == "f1_weighted":
            return published_metrics.estimate_weighted_f1(predictions, class_index, resamples)
        if query.metric == "balanced_accuracy":
            return published_metrics.compute_balanced_accuracy(
                class_estimates["sensitivity"], class_estimates["specificity"]
            )
        if query.metric.endswith("_rate"):
            return _compute_complement(class_estimates["sensitivity" if query.metric == "miss_rate" else "specificity"])
        return class_estimates[query.metric.removeprefix("top_2_")]

    estimates = {
        predictions.classes[class_index]: estimate_class(class_index)
        for class_index in _get_class_indices(query, predictions)
    }
    return compute_macro_average(estimates, select_covered_classes(predictions, list(estimates)))


def _compute_complement(proportion: Estimate) -> Estimate:
    return replace(
        proportion,
        draws=1 - proportion.draws,
        counts=proportion.counts | {"count": proportion.counts["of"] - proportion.counts["count"]},
    )


def _estimate_detection_metric(metric: str, predictions: Predictions, resamples: int) -> Estimate:
    disease_mask = get_disease_mask(predictions)
    called, present = predictions.decisions & disease_mask, (predictions.y == 1) & disease_mask
    if metric == "diagnoses_found":
        if not present.any():
            raise MissingResultError("no images")
        return published_metrics.estimate_proportion(predictions[np.nonzero(present)[0]], called[present], resamples)
    if metric in ("withheld", "not_passed"):
        if (withheld := get_withheld_mask(predictions.rows)) is None:
            raise MissingResultError("not known")
        return published_metrics.estimate_proportion(
            predictions, withheld | (called.any(axis=1) & (metric == "not_passed")), resamples
        )
    hits = {"flagged": called, "any_found": called & present, "all_found": (called >= present).all(axis=1)[:, None]}
    return published_metrics.estimate_proportion(predictions, hits[metric].any(axis=1), resamples)


def _estimate_by_rounds(query: CellQuery, predictions: Predictions) -> MetricRecord:
    cells = {
        predictions.classes[class_index]: published_metrics.average_balanced_resamples(
            predictions, class_index, query.metric
        )
        for class_index in _get_class_indices(query, predictions)
    }
    covered_classes = select_covered_classes(predictions, list(cells))
    values = {name: cells[name]["value"] for name in covered_classes if cells[name]["value"] is not None}
    if len(cells) == 1:
        return next(iter(cells.values()))
    return published_metrics.average_over_classes(list(values.values())) | {"classes": list(values)}
