"""Test a paper's claims on this cohort, by paired differences."""

from dataclasses import replace
from typing import Any

import numpy as np

from fundus.report.rendering.table import Table
from fundus.stats.intervals.estimate import Estimate, MetricRecord, compute_paired_difference
from fundus.stats.predictions import Predictions
from fundus.studies.cell_query import CellQuery
from fundus.studies.measures import estimate_metric
from fundus.studies.results import MissingResultError, StudyResults
from fundus.studies.study import Claim
from fundus.studies.table_metadata import build_table_metadata, has_synthetic_images

_MIN_SEEDS = 3

_NOTE = (
    "Each difference is on the images that both sides scored, with a 95% interval from resampling patients and from "
    "the spread over seeds. A superiority claim is supported if the interval lies above zero, and contradicted if "
    "below. An equivalence claim is supported if it lies within the margin, and contradicted if wholly outside. "
    "Intervals are not adjusted for the number of claims."
)


def build_claims_table(results: StudyResults) -> Table:
    claims = results.config.study.claims
    rows = [
        _build_claim_row(claim, label, tokens, results) for claim in claims for label, tokens in claim.against.items()
    ]
    queries = [query for claim in claims for query in claim.list_queries()]
    return Table(
        "claims",
        "The paper's claims, on this cohort",
        rows,
        _NOTE,
        build_table_metadata(queries, results) if queries else {},
    )


def classify_difference(difference_cell: MetricRecord, margin: float | None) -> str:
    """Classify a claim by the confidence interval: equivalence within `margin` if given, otherwise superiority."""
    if difference_cell["low"] is None:
        return "undecided"
    low, high = difference_cell["low"], difference_cell["high"]
    if margin:
        is_supported = -margin < low <= high < margin
        is_contradicted = low > margin or high < -margin
    else:
        is_supported = low > 0
        is_contradicted = high < 0
    if is_supported:
        return "supported"
    return "contradicted" if is_contradicted else "undecided"


def _build_claim_row(claim: Claim, label: str, tokens: str, results: StudyResults) -> dict[str, Any]:
    first_queries, second_queries = claim.build_queries(claim.first), claim.build_queries(tokens)
    metric_label = first_queries[0].metric + (f", within {claim.within:g}" if claim.within else "")
    row: dict[str, Any] = {"Claim": claim.says, "Against": label, "Metric": metric_label}
    try:
        difference_cell = compute_paired_difference(*_compute_paired_estimates(first_queries, second_queries, results))
    except MissingResultError as error:
        return row | {"Difference": str(error), "Verdict": "undecided", "Why": str(error)}
    if any(has_synthetic_images(query, results) for query in first_queries):
        undecided_reason = "phantoms"
    elif len(results.config.settings.seeds) < _MIN_SEEDS:
        undecided_reason = "under three seeds"
    else:
        return row | {
            "Difference": difference_cell,
            "Verdict": classify_difference(difference_cell, claim.within),
            "Why": "the interval",
        }
    return row | {"Difference": difference_cell, "Verdict": "undecided", "Why": undecided_reason}


def _compute_paired_estimates(
    first_queries: list[CellQuery], second_queries: list[CellQuery], results: StudyResults
) -> list[list[Estimate]]:
    """Return each side's estimate per seed, on the images common to both, so that their resamples are paired."""
    predictions_by_query = {
        query: [job.select_predictions(query) for job in results.get_job_results(query)]
        for query in [*first_queries, *second_queries]
    }
    common_images = set.intersection(
        *(set(predictions_by_seed[0].rows["image"]) for predictions_by_seed in predictions_by_query.values())
    )
    resamples = results.get_job_results(first_queries[0])[0].config.resamples

    def estimate_seed(queries: list[CellQuery], seed_index: int) -> Estimate:
        seed_predictions = [predictions_by_query[query][seed_index] for query in queries]
        common_predictions = [
            Predictions.from_parts([predictions[predictions.rows["image"].isin(common_images).to_numpy()]])
            for predictions in seed_predictions
        ]
        estimates = [
            estimate_metric(query, predictions, resamples)
            for query, predictions in zip(queries, common_predictions, strict=True)
        ]
        return replace(estimates[0], draws=np.mean([query_estimate.draws for query_estimate in estimates], axis=0))

    return [
        [estimate_seed(side_queries, seed_index) for seed_index in range(len(predictions_by_query[side_queries[0]]))]
        for side_queries in (first_queries, second_queries)
    ]
