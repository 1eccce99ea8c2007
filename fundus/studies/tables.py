"""A study's tables, with the published values next to the measured ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fundus.report.rendering.table import PublishedComparison, Table
from fundus.studies.measures import compute_cell
from fundus.studies.results import MissingResultError, StudyResults
from fundus.studies.static_cells import format_network_name
from fundus.studies.study import TableSpec
from fundus.studies.table_metadata import build_table_metadata

_NOT_RUN_NOTE = "Cells marked not run need a second cohort with their findings: set external.path=."
_PUBLISHED_NOTE = "Published numbers are the paper's, on its own data."


def build_study_table(name: str, spec: TableSpec, results: StudyResults) -> Table:
    published = results.config.study.published.get(name, {})
    rows = list(
        _iter_error_rows(spec, results) if spec.kind == "errors" else _iter_metric_rows(spec, published, results)
    )
    has_skipped_cells = any(_get_measured_value(item) == "not run" for row in rows for item in row.values())
    notes = [spec.note] if spec.note else []
    if has_skipped_cells:
        notes.append(_NOT_RUN_NOTE)
    if published:
        notes.append(_PUBLISHED_NOTE)
    return Table(name, spec.title, rows, " ".join(notes), build_table_metadata(spec.list_queries(), results))


def _get_measured_value(item: Any) -> Any:
    return item.measured if isinstance(item, PublishedComparison) else item


def _iter_metric_rows(
    spec: TableSpec, published: dict[str, list[str]], results: StudyResults
) -> Iterator[dict[str, Any]]:
    grid_rows = list(spec.iter_rows(results.get_class_names(spec.list_queries())))
    networks = [
        ", ".join(
            dict.fromkeys(
                format_network_name(results.config.runs[query.run].jobs[0])
                for query in queries.values()
                if not query.is_static
            )
        )
        for _, queries in grid_rows
    ]
    show_network = len(set(networks)) > 1 or "random start" in networks[0]
    for (labels, queries), network in zip(grid_rows, networks, strict=True):
        published_values = dict(zip(queries, published.get(" / ".join(labels.values()), []), strict=False))
        cells = {column: compute_cell(query, results) for column, query in queries.items()}
        cells |= {
            column: PublishedComparison(cells[column], value)
            for column, value in published_values.items()
            if value != "-"
        }
        yield labels | ({"Network": network} if show_network else {}) | cells


def _iter_error_rows(spec: TableSpec, results: StudyResults) -> Iterator[dict[str, Any]]:
    """Count the false negatives and false positives by image label, for the first seed."""
    for labels, queries in spec.iter_rows():
        query = next(iter(queries.values()))
        try:
            predictions = results.get_job_results(query)[0].select_predictions(query)
        except MissingResultError as error:
            yield labels | {"Error": str(error)}
            continue
        for error_type, target in [("False negative", 1), ("False positive", 0)]:
            label_counts = predictions.rows["label"][np.any(predictions.y == target, axis=1)].value_counts()
            misclassified_labels = predictions.rows["label"][
                np.any((predictions.y == target) & (predictions.decisions != target), axis=1)
            ]
            error_counts = sorted(misclassified_labels.value_counts().items(), key=lambda item: (-item[1], item[0]))
            for finding, count in [*error_counts, ("Total", len(misclassified_labels))]:
                yield labels | {
                    "Error": error_type,
                    "Findings": finding,
                    "Images": int(count),
                    "Share of these errors": count / len(misclassified_labels) if len(misclassified_labels) else None,
                    "Images with these findings": int(
                        label_counts.sum() if finding == "Total" else label_counts[finding]
                    ),
                }
