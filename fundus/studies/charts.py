"""A study's figures that show no patient image.

Each plots the first seed, with a panel per row and a line per column.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fundus.cohort.labels.label import NORMAL
from fundus.report.pages.run_report import build_curve_data
from fundus.report.rendering import figures
from fundus.report.rendering.style import (
    COLORS,
    MARKERS,
    add_side_legend,
    apply_figure_style,
    create_subplots,
    get_line_style,
    wrap_label,
)
from fundus.runs.run_results import read_run_table
from fundus.stats.analysis import summarize_predictions
from fundus.stats.metrics.curves import compute_confusion_tables, find_classes_with_both_outcomes
from fundus.studies.cell_query import CellQuery
from fundus.studies.results import JobResults, MissingResultError, StudyResults
from fundus.studies.study import FigureSpec

JobsByPanel = dict[str, dict[str, tuple[CellQuery, JobResults]]]  # by panel title, then by line label


def collect_panel_jobs(spec: FigureSpec, results: StudyResults) -> JobsByPanel:
    """Return the query and first-seed job of each cell in `spec`, omitting the cells that have no result."""
    panel_jobs: JobsByPanel = {}
    for labels, queries in spec.iter_rows(results.get_class_names(spec.list_queries())):
        for label, query in queries.items():
            with suppress(MissingResultError):
                job = results.get_job_results(query)[0]
                job.select_rows(query)  # raises if the selected rows are not available
                panel_jobs.setdefault(", ".join(labels.values()), {})[label] = query, job
    return panel_jobs


def _iter_cells(panel_jobs: JobsByPanel) -> Iterator[tuple[str, CellQuery, JobResults]]:
    for title, line_jobs in panel_jobs.items():
        for label, (query, job) in line_jobs.items():
            yield ", ".join(filter(None, [title, label])), query, job


def _plot_roc_curves(panel_jobs: JobsByPanel) -> Figure | None:
    curves_by_panel: dict[str, list[figures.CurveData]] = {}
    for title, line_jobs in panel_jobs.items():
        for label, (query, job) in line_jobs.items():
            predictions = job.select_predictions(query)
            for class_index in find_classes_with_both_outcomes(predictions):
                if predictions.classes[class_index] in (query.classes or predictions.classes):
                    name = (
                        label
                        if query.classes or len(predictions.classes) == 1
                        else f"{label} {predictions.classes[class_index]}"
                    )
                    curve = build_curve_data(
                        predictions, class_index, summarize_predictions(predictions, job.config), "auroc", name.strip()
                    )
                    curves_by_panel.setdefault(title, []).append(curve)
    return figures.plot_roc_curves(curves_by_panel)


@apply_figure_style
def _plot_training_curves(panel_jobs: JobsByPanel) -> Figure:
    figure, axes_list = create_subplots(len(panel_jobs), 2, 3.4, 2.7)
    for axes, (title, line_jobs) in zip(axes_list, panel_jobs.items(), strict=True):
        for index, (label, (query, job)) in enumerate(line_jobs.items()):
            assert job.run_results.history is not None
            values = job.run_results.history.reindex(columns=[query.metric])[query.metric]
            axes.plot(
                np.arange(1, len(values) + 1),
                values,
                label=label,
                marker="." if len(values) < 20 else "",
                **get_line_style(index),
            )
        axes.set(title=wrap_label(title, 40), xlabel="Epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    if len(line_jobs) > 1:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def _plot_confusion_matrices(panel_jobs: JobsByPanel) -> Figure | None:
    _, query, job = next(_iter_cells(panel_jobs))
    return figures.plot_confusion_matrices(compute_confusion_tables(job.select_predictions(query)))


@apply_figure_style
def _plot_tsne(panel_jobs: JobsByPanel) -> Figure:
    cells = list(_iter_cells(panel_jobs))
    figure, axes_list = create_subplots(len(cells), 3, 2.3, 2.4)
    legend_entries = {}
    for axes, (title, query, job) in zip(axes_list, cells, strict=True):
        predictions = job.select_predictions(query)
        points = (
            read_run_table(job.extras.files["tsne"]).set_index("image").loc[predictions.rows["image"]].to_numpy(float)
        )
        class_names = np.array([*predictions.classes, NORMAL])[
            np.c_[predictions.y == 1, np.ones(len(predictions))].argmax(axis=1)
        ]
        for index, name in enumerate(sorted(set(class_names))):
            style: dict[str, Any] = {"color": COLORS[index % 8], "marker": MARKERS[index % 8], "linewidths": 0}
            x, y = points[class_names == name].T
            legend_entries[name] = axes.scatter(x, y, s=np.clip(3000 / len(predictions), 2, 16), alpha=0.7, **style)
        axes.set(title=wrap_label(title), xticks=[], yticks=[])
    figure.legend(
        list(legend_entries.values()), list(legend_entries), loc="outside upper center", ncols=4, markerscale=2
    )
    return figure


@apply_figure_style
def _plot_inference_speed(panel_jobs: JobsByPanel) -> Figure:
    """Plot latency against parameter count. The networks are timed in alternation on this machine, at batch size 1."""
    engines_by_title: dict[str, list[Any]] = {title: job.predictor.engines for title, _, job in _iter_cells(panel_jobs)}
    seconds = pd.DataFrame(
        [{title: _time_inference(model_engines) for title, model_engines in engines_by_title.items()} for _ in range(6)]
    )[1:]
    figure, (axes,) = create_subplots(1, 1, 6.6, 3.2)
    legend_entries = []
    for index, (title, model_engines) in enumerate(engines_by_title.items()):
        networks = [engine.network for engine in model_engines]
        million_parameters = sum(parameter.numel() for network in networks for parameter in network.parameters()) / 1e6
        style: dict[str, Any] = {"color": COLORS[index % 8], "marker": MARKERS[index % 8]}
        marker = axes.scatter(million_parameters, 1000 * statistics.median(seconds[title]), s=40, **style)
        legend_entries.append((marker, f"{title}\n{networks[0].architecture.name.split('.')[0]}"))
    device = networks[0].mean.device.type
    axes.set(
        xlabel="Parameters, in millions", ylabel=f"Milliseconds per image ({device})", xlim=(0, None), ylim=(0, None)
    )
    add_side_legend(axes, legend_entries)
    return figure


def _time_inference(engines: list[Any]) -> float:
    start = time.perf_counter()
    for engine in engines:
        engine(np.zeros((1, *engine.input_shape), np.uint8))
    return time.perf_counter() - start


PLOT_FUNCTIONS: dict[str, Callable[[JobsByPanel], Figure | None]] = {  # by a figure's `kind` in study.yaml
    "roc": _plot_roc_curves,
    "curves": _plot_training_curves,
    "confusion": _plot_confusion_matrices,
    "tsne": _plot_tsne,
    "speed": _plot_inference_speed,
}
