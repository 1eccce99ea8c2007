"""Performance plots. A function that returns None had no data to plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fundus.report.rendering.style import (
    COLORS,
    MARKERS,
    REFERENCE_LINE_STYLE,
    add_side_legend,
    apply_figure_style,
    create_subplots,
    get_line_style,
    wrap_label,
)
from fundus.stats.metrics import curves
from fundus.stats.predictions import BoolArray, FloatArray

_UNIT_SQUARE_AXES = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02), "aspect": "equal"}


@dataclass(frozen=True)
class CurveData:
    """The probabilities and binary targets of one class on one set of images."""

    name: str
    p: FloatArray
    y: BoolArray
    summary: str = ""  # for the legend
    operating_point: tuple[float, float] | None = None  # sensitivity and specificity at the threshold
    reader_points: dict[str, tuple[float, float]] = field(default_factory=dict)


CurvesByPanel = Mapping[str, Sequence[CurveData]]  # by panel title


@apply_figure_style
def plot_roc_curves(curves_by_panel: CurvesByPanel) -> Figure | None:
    if not curves_by_panel:
        return None
    is_compact = len(curves_by_panel) > 2 and max(map(len, curves_by_panel.values())) <= 3
    figure, axes_list = (
        create_subplots(len(curves_by_panel), 2, 3.5, 3.3)
        if is_compact
        else create_subplots(len(curves_by_panel), 1, 6.6, 3.5)
    )
    for axes, (title, panel_curves) in zip(axes_list, curves_by_panel.items(), strict=True):
        legend_entries: list[tuple[Artist, str]] = []
        reader_names = list(dict.fromkeys(reader for curve in panel_curves for reader in curve.reader_points))
        for index, curve in enumerate(panel_curves):
            legend_entries.append(
                (
                    axes.plot(*curves.compute_roc_curve(curve.p, curve.y), **get_line_style(index))[0],
                    _format_legend_label(curve),
                )
            )
            color = get_line_style(index)["color"]
            if curve.operating_point:
                axes.plot(1 - curve.operating_point[1], curve.operating_point[0], "o", color=color, markersize=5)
            for reader, (sensitivity, specificity) in curve.reader_points.items():
                marker = MARKERS[(1 + reader_names.index(reader)) % len(MARKERS)]
                axes.plot(1 - specificity, sensitivity, marker, color=color, fillstyle="none", markersize=7)
        for index, reader in enumerate(reader_names, 1):
            legend_entries.append(
                (axes.plot([], [], "k" + MARKERS[index % len(MARKERS)], fillstyle="none")[0], wrap_label(reader))
            )
        axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
        axes.set(
            title=wrap_label(title, 50), xlabel="1 - specificity", ylabel="Sensitivity", anchor="W", **_UNIT_SQUARE_AXES
        )
        if is_compact:
            axes.legend(*zip(*legend_entries, strict=True), loc="lower right", fontsize=5.5)
        else:
            add_side_legend(axes, legend_entries)
    return figure


@apply_figure_style
def plot_precision_recall_curves(curves_by_panel: CurvesByPanel) -> Figure | None:
    if not curves_by_panel:
        return None
    figure, axes_list = create_subplots(len(curves_by_panel), 1, 6.6, 3.5)
    for axes, panel_curves in zip(axes_list, curves_by_panel.values(), strict=True):
        legend_entries = [
            (
                axes.plot(
                    *curves.compute_precision_recall_curve(curve.p, curve.y),
                    drawstyle="steps-pre",
                    **get_line_style(index),
                )[0],
                _format_legend_label(curve),
            )
            for index, curve in enumerate(panel_curves)
        ]
        axes.set(xlabel="Recall (sensitivity)", ylabel="Precision (PPV)", anchor="W", **_UNIT_SQUARE_AXES)
        add_side_legend(axes, legend_entries)
    return figure


@apply_figure_style
def plot_reliability_diagrams(curves_by_panel: CurvesByPanel) -> Figure | None:
    if not curves_by_panel:
        return None
    figure, axes_list = _create_small_multiples(len(curves_by_panel))
    legend_entries = {}
    names = list(dict.fromkeys(curve.name for panel_curves in curves_by_panel.values() for curve in panel_curves))
    for axes, (title, panel_curves) in zip(axes_list, curves_by_panel.items(), strict=True):
        for curve in panel_curves:
            index = names.index(curve.name)
            marker = MARKERS[index % len(MARKERS)]
            legend_entries[wrap_label(curve.name)] = axes.plot(
                *curves.compute_reliability_curve(curve.p, curve.y), marker=marker, **get_line_style(index)
            )[0]
        axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
        axes.set(title=wrap_label(title), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], **_UNIT_SQUARE_AXES)
    figure.supxlabel("Predicted probability", fontsize="medium")
    figure.supylabel("Observed share", fontsize="medium")
    if len(legend_entries) > 1:
        figure.legend(list(legend_entries.values()), list(legend_entries), loc="outside upper center", ncols=3)
    return figure


@apply_figure_style
def plot_decision_curves(panel_curves: Sequence[CurveData]) -> Figure | None:
    if not panel_curves:
        return None
    figure, axes_list = _create_small_multiples(len(panel_curves))
    thresholds = np.linspace(0.01, 0.9, 90)
    for axes, curve in zip(axes_list, panel_curves, strict=True):
        lines = [
            axes.plot(thresholds, curves.compute_net_benefit(p, curve.y, thresholds), **get_line_style(index))[0]
            for index, p in enumerate([curve.p, np.ones_like(curve.p), np.zeros_like(curve.p)])
        ]
        axes.set(title=wrap_label(curve.name), xticks=[0, 0.4, 0.8], ylim=curve.y.mean() * np.array([-0.25, 1.08]))
    figure.supxlabel("Threshold probability", fontsize="medium")
    figure.supylabel("Net benefit", fontsize="medium")
    figure.legend(lines, ["Model", "Refer all", "Refer none"], loc="outside upper center", ncols=3)
    return figure


@apply_figure_style
def plot_confusion_matrices(tables: Sequence[pd.DataFrame]) -> Figure | None:
    if not tables:
        return None
    class_count = len(tables[0])
    panel_inches = min(2.4 + 0.42 * class_count, 7.0) if len(tables) == 1 else 1.75
    figure, axes_list = create_subplots(len(tables), 4, panel_inches, panel_inches)
    for axes, table in zip(axes_list, tables, strict=True):
        counts = table.to_numpy()
        row_fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        font_options: dict[str, Any] = {"fontsize": 5} if class_count > 12 else {}
        for row, column in np.argwhere((counts > 0) | (class_count <= 12)):
            color = "white" if row_fractions[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, **font_options)
        tick_labels = (
            [wrap_label(name, 18 if class_count <= 12 else 60) for name in table.index]
            if len(tables) == 1
            else ["no", "yes"]
        )
        rotation_options: dict[str, Any] = (
            {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if class_count > 2 else {}
        )
        axes.set_xticks(range(class_count), tick_labels, **rotation_options, **font_options)
        axes.set_yticks(range(class_count), tick_labels, **font_options)
        axes.set_title(wrap_label(table.index[1], 20) if len(tables) > 1 else "")
    figure.supxlabel("Model's decision", fontsize="medium")
    figure.supylabel("Label", fontsize="medium")
    return figure


@apply_figure_style
def plot_training_curves(history: pd.DataFrame) -> Figure:
    titles = {"train/loss": "Training loss", "val/loss": "Validation loss", "val/auroc": "Validation AUROC"}
    titles = {key: title for key, title in titles.items() if key in history}
    figure, axes_list = create_subplots(len(titles), 3, 2.3, 2.3)
    for axes, (key, title) in zip(axes_list, titles.items(), strict=True):
        lines = {}
        for index, (member, rows) in enumerate(history.groupby("member", sort=False)):
            epochs = np.arange(1, len(rows) + 1)
            lines[wrap_label(str(member))] = axes.plot(epochs, rows[key], **get_line_style(index))[0]
            axes.plot(epochs[rows["best"]], rows[key][rows["best"]], "o", color=COLORS[index % len(COLORS)])
        axes.set(title=title, xlabel="Epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    if 1 < len(lines) <= len(COLORS):
        figure.legend(list(lines.values()), list(lines), loc="outside upper center", ncols=4)
    return figure


@apply_figure_style
def plot_embedding(points: FloatArray, group_labels: pd.Series) -> Figure:
    figure, (axes,) = create_subplots(1, 1, 6.6, 4.6)
    legend_entries = []
    for index, (name, count) in enumerate(group_labels.value_counts().items()):
        style: dict[str, Any] = {
            "color": COLORS[index % 8],
            "marker": MARKERS[(index + index // 8) % 8],
            "linewidths": 0,
        }
        x, y = points[(group_labels == name).to_numpy()].T
        scatter = axes.scatter(x, y, s=np.clip(12000 / len(points), 4, 30), alpha=0.8, **style)
        legend_entries.append((scatter, f"{wrap_label(str(name))} ({count:,})"))
    axes.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
    add_side_legend(axes, legend_entries)
    return figure


def _create_small_multiples(count: int) -> tuple[Figure, list[Axes]]:
    return create_subplots(count, 4, 3.3, 3.2) if count <= 2 else create_subplots(count, 4, 1.75, 2.1)


def _format_legend_label(curve: CurveData) -> str:
    return f"{wrap_label(curve.name, 40)}\n{curve.summary}".strip()
