"""Write `report.html` for one set of predictions. It contains no patient image, file name or patient id."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fundus.cohort.notes import NoteKind
from fundus.report.rendering import figures
from fundus.report.rendering.document import Document
from fundus.report.rendering.figures import CurveData
from fundus.report.rendering.style import COLORS
from fundus.report.rendering.table import Table, format_estimate
from fundus.report.text import cohort_tables, methods, result_tables
from fundus.report.text.result_tables import Summary
from fundus.runs.run_results import RunResults
from fundus.stats.decisions.calibration import MIN_CLASS_PATIENTS
from fundus.stats.metrics import curves
from fundus.stats.predictions import Predictions
from fundus.stats.settings import AnalysisConfig, Threshold, describe_fault
from fundus.stats.task_statistics import get_task_statistics

MAX_PLOTTED_CLASSES = 40

_DEVELOPMENT_SPLITS = ("val", "train")
_AGGREGATION_NOTE = (
    "It is labeled or predicted positive for a disease if any of its images is; its score is their maximum. It is "
    "normal if all are."
)
_VISIT_NOTE = "Where there are dates, each visit is a separate case. Thresholds and calibration are those for images."


def write_run_report(
    output_directory: Path,
    run_results: RunResults,
    metrics: dict[str, Any],
    settings: AnalysisConfig,
    with_figures: bool,
) -> None:
    (split, predictions), *other_splits = run_results.predictions.iter_splits()
    summary, file_prefix = metrics[split], _get_file_prefix(split, 0)
    page = Document(output_directory / "report.html", "Classification of retinal photographs: results")
    opening_paragraphs = [
        (summarize_results(split, summary), "answer"),
        *((caution, "caution") for caution in _iter_cautions(run_results, split)),
    ]
    overlap_notes = run_results.context.select_notes(NoteKind.OVERLAP_UNCHECKED) if run_results.context else []
    for text, style in sorted(opening_paragraphs, key=lambda block: block[0] not in overlap_notes):
        page.add_paragraph(text, style)
    for text in _describe_operating_point(run_results, metrics):
        page.add_paragraph(text)
    page.add_heading(f"Results on {split}")
    page.add_paragraph("Below each estimate are its 95% confidence interval and, for a proportion, its counts.", "note")
    for table in result_tables.build_result_tables(file_prefix, "image", summary, settings):
        page.add_table(table)
    page.add_table(result_tables.build_reader_table(file_prefix, summary))

    if "withheld" in summary:
        page.add_heading("Images that the model would not judge")
        for table in result_tables.build_withheld_tables(file_prefix, summary):
            page.add_table(table)

    page.add_heading("Images and patients")
    page.add_table(cohort_tables.build_flow_table(run_results))
    page.add_table(cohort_tables.build_characteristics_table(run_results, settings.subgroups))
    page.add_heading(f"{'Curves and confusion' if with_figures else 'Confusion'} matrices on {split}")
    if with_figures:
        _add_curve_figures(page, predictions, summary)
    _add_confusion_matrices(page, predictions, with_figures)
    page.add_heading("Training, calibration and thresholds")
    if with_figures and run_results.history is not None:
        caption = "Training curves, over all stages. A dot marks the epoch that a stage kept."
        page.add_figure("training", figures.plot_training_curves(run_results.history), caption)
    page.add_table(result_tables.build_tuning_table(run_results))
    for index, (other_split, _) in enumerate(other_splits, 1):
        note = ""
        if other_split in _DEVELOPMENT_SPLITS:
            note = "The model or its thresholds were chosen on these images, so these are optimistic."
        title = f"Results on {other_split}, by image"
        metric_names = ["auroc", "auprc", "sensitivity", "specificity"]
        page.add_table(
            result_tables.build_per_class_table(
                _get_file_prefix(other_split, index), title, metrics[other_split], metric_names, note, with_counts=True
            )
        )

    for unit, unit_summary in summary["by"].items():
        page.add_heading(f"Results on {split}, by {unit}")
        if unit_summary["counts"]["rows"] == len(predictions):
            page.add_paragraph(f"Each {unit} has one image, so the results by image are also those by {unit}.")
            continue
        aggregation_note = "It has the worst grade of its images." if predictions.task.ordered else _AGGREGATION_NOTE
        page.add_paragraph(
            f"Each of the {unit_summary['counts']['rows']:,} cases is one {unit}. {aggregation_note} {_VISIT_NOTE}",
            "note",
        )
        for table in result_tables.build_result_tables(f"{file_prefix}_{unit}", unit, unit_summary, settings):
            page.add_table(table)
    if summary["subgroups"]:
        page.add_heading(f"Subgroups of {split}")
        page.add_table(result_tables.build_subgroup_table(file_prefix, summary))

    page.add_heading("Methods")
    for paragraph in methods.describe_methods(run_results, settings):
        page.add_paragraph(paragraph)
    page.add_heading("TRIPOD+AI")
    for table in methods.build_tripod_tables(run_results, bool(summary["subgroups"])):
        page.add_table(table)
    page.write_html()


def summarize_results(split: str, summary: Summary) -> str:
    """Return the main results on `split` in one or two sentences."""
    counts, overall = summary["counts"], summary["overall"]
    prefix = f"On {counts['rows']:,} {split} images of {counts['patients']:,} patients"
    covered_classes = ", ".join(overall["auroc"]["classes"]) or "no class"
    mean_sentence = f"The mean AUROC over {covered_classes} was {format_estimate(overall['auroc'])}."
    if screening_cells := summary.get("screening"):
        return (
            f"{prefix}, referring whenever any detector fires had sensitivity "
            f"{format_estimate(screening_cells['sensitivity'])} and "
            f"specificity {format_estimate(screening_cells['specificity'])}, at a referral rate of "
            f"{format_estimate(screening_cells['referral_rate'])}. {mean_sentence}"
        )
    if len(summary["classes"]) > 1:
        accuracy, kappa = format_estimate(overall["accuracy"]), format_estimate(overall["kappa"])
        return f"{prefix}, accuracy was {accuracy} and kappa {kappa}. {mean_sentence}"
    return (
        f"{prefix}, the AUROC for {next(iter(summary['classes']))} was {format_estimate(overall['auroc'])}. "
        "Sensitivity was "
        f"{format_estimate(overall['sensitivity'])} and specificity {format_estimate(overall['specificity'])}."
    )


def _iter_cautions(run_results: RunResults, split: str) -> Iterator[str]:
    yield from run_results.context.notes if run_results.context else ()
    rows = run_results.predictions.rows
    if split in _DEVELOPMENT_SPLITS:
        yield f"No test was scored. The model or its thresholds were chosen on {split}, so the results are optimistic."
    if not run_results.context and (rows["patient"] == rows["image"]).all():
        yield "Patients are unknown: each image counts as its own patient."
    yield from _describe_threshold_limits(run_results.thresholds)


def describe_thresholds(run_results: RunResults, metrics: dict[str, Any]) -> list[str]:
    """Return what the terminal shows about the thresholds."""
    return [*_describe_operating_point(run_results, metrics), *_describe_threshold_limits(run_results.thresholds)]


def _describe_threshold_limits(thresholds: Mapping[str, Threshold]) -> Iterator[str]:
    """Yield a caution for the thresholds that the validation set could not support."""
    if fault := describe_fault(thresholds):
        yield f"This model passes no image, and refers or withholds every one, because {fault}."
        return
    untuned_classes: dict[float, list[str]] = {}
    for name, threshold in thresholds.items():
        if not threshold.tuned:
            untuned_classes.setdefault(threshold.value, []).append(name)
    for value, names in untuned_classes.items():
        missing = "data" if value else "positives"
        yield f"With no validation {missing} for {', '.join(names)}, decisions there use a threshold of {value:g}."
    if scarce_classes := [name for name, threshold in thresholds.items() if threshold.scarce and threshold.tuned]:
        yield (
            f"Too few patients to set a reliable threshold for {', '.join(scarce_classes)}: "
            f"under {MIN_CLASS_PATIENTS} in "
            "the validation set have the class, or lack it. Its sensitivity on new images may be much lower."
        )


def _describe_operating_point(run_results: RunResults, metrics: dict[str, Any]) -> Iterator[str]:
    """Yield the validation sensitivity of referral and its cost in specificity, where thresholds were tuned."""
    task = run_results.predictions.task
    if (
        "val" not in metrics
        or not task.diseases
        or not any(threshold.tuned for threshold in run_results.thresholds.values())
    ):
        return
    cells = metrics["val"].get("screening") or metrics["val"]["classes"][task.diseases[0]]
    sensitivity, specificity = cells["sensitivity"]["value"], cells["specificity"]["value"]
    if sensitivity is not None and specificity is not None:
        yield (
            f"On the validation set, the thresholds refer diseased images with sensitivity {sensitivity:.2f}, at the "
            f"cost of a specificity of {specificity:.2f}: {1 - specificity:.0%} of healthy images are referred too."
        )


def _add_curve_figures(page: Document, predictions: Predictions, summary: Summary) -> None:
    class_indices = curves.find_classes_with_both_outcomes(predictions)
    if len(class_indices) > MAX_PLOTTED_CLASSES:
        page.add_paragraph(f"The figures show the {MAX_PLOTTED_CLASSES} most frequent classes.", "note")
        class_indices = sorted(
            sorted(class_indices, key=lambda index: -(predictions.y[:, index] == 1).sum())[:MAX_PLOTTED_CLASSES]
        )
    if not class_indices:
        page.add_paragraph("No class has both outcomes here, so there are no curves.")
    roc_curves, precision_recall_curves = (
        [build_curve_data(predictions, class_index, summary, metric) for class_index in class_indices]
        for metric in ("auroc", "auprc")
    )
    caption = "ROC curves. A dot marks the model's decision"
    if summary["readers"]:
        caption += ", an open marker a reader"
    page.add_figure("roc", figures.plot_roc_curves(_group_into_panels(roc_curves)), f"{caption}.")
    page.add_figure(
        "precision_recall",
        figures.plot_precision_recall_curves(_group_into_panels(precision_recall_curves)),
        "Precision-recall curves.",
    )
    caption = "Reliability. Each point is a bin of images that expects as many positives as the others."
    page.add_figure(
        "reliability",
        figures.plot_reliability_diagrams({curve.name: [CurveData("", curve.p, curve.y)] for curve in roc_curves}),
        caption,
    )
    caption = "Decision curves: the net benefit of acting on the model, at this set's prevalence."
    page.add_figure("decision_curves", figures.plot_decision_curves(roc_curves), caption)


def _add_confusion_matrices(page: Document, predictions: Predictions, with_figures: bool) -> None:
    tables = curves.compute_confusion_tables(predictions)
    plottable_tables = [table for table in tables if table.to_numpy().any() and len(table) <= MAX_PLOTTED_CLASSES]
    caption = "Confusion, in images. The shade is the share of the row."
    page.add_figure(
        "confusion",
        figures.plot_confusion_matrices(plottable_tables[:MAX_PLOTTED_CLASSES] if with_figures else []),
        caption,
    )
    rows = get_task_statistics(predictions.task).tabulate_confusion(predictions)
    page.add_table(Table("confusion", "Confusion, in images", rows), visible=len(rows[0]) <= 9)


def build_curve_data(
    predictions: Predictions, class_index: int, summary: Summary, metric: str, name: str | None = None
) -> CurveData:
    class_name = predictions.classes[class_index]
    cells = summary["classes"][class_name]
    reader_points = {
        reader: tuple(classes[class_name][key]["reader"]["value"] for key in ("sensitivity", "specificity"))
        for reader, classes in summary.get("readers", {}).items()
    }
    return CurveData(
        name or class_name,
        *predictions.get_labeled_scores(class_index),
        f"{metric.upper()} {format_estimate(cells[metric])}",
        (cells["sensitivity"]["value"], cells["specificity"]["value"]),
        {reader: point for reader, point in reader_points.items() if None not in point},
    )


def _group_into_panels(curve_data: list[CurveData]) -> figures.CurvesByPanel:
    """Group the curves so that no panel has more curves than there are colors."""
    size = len(COLORS)
    groups = [curve_data[start : start + size] for start in range(0, len(curve_data), size)]
    return {f"Part {index}" if len(groups) > 1 else "": group for index, group in enumerate(groups, 1)}


def _get_file_prefix(split: str, index: int) -> str:
    return split if re.fullmatch(r"[a-z0-9]{1,30}", split) else f"split{index}"
