"""Write `report.html` for a directory of runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fundus.report.pages.run_report import MAX_PLOTTED_CLASSES, build_curve_data
from fundus.report.rendering import figures
from fundus.report.rendering.document import Document
from fundus.report.rendering.table import Table, format_estimate, format_number
from fundus.report.text.result_tables import select_metric_columns
from fundus.stats.analysis import summarize_predictions
from fundus.stats.comparison import Trial, Variant, compute_paired_differences, rank_variants
from fundus.stats.metrics.curves import find_classes_with_both_outcomes
from fundus.stats.predictions import Predictions
from fundus.stats.settings import AnalysisConfig

PredictionsByCohort = dict[str, Predictions]  # one model's test predictions, by run

_MAX_SETTING_COLUMNS = 3
_COHORT_METRICS = ["auroc", "sensitivity", "specificity", "calibration_slope", "calibration_intercept"]


def write_comparison_report(
    output_directory: Path,
    trials: Sequence[Trial],
    models: Sequence[PredictionsByCohort],
    cautions: Sequence[str],
    settings: AnalysisConfig,
) -> None:
    page = Document(output_directory / "report.html", "Classification of retinal photographs: runs compared")
    ranked_variants = rank_variants(trials, settings.resamples)
    differing_keys = _find_differing_keys(ranked_variants)
    if ranked_variants:
        page.add_paragraph(_describe_best_variant(ranked_variants[0], differing_keys), "answer")
    for caution in cautions:
        page.add_paragraph(caution, "caution")
    if _has_mixed_validation_sets(trials):
        page.add_paragraph(
            "The runs have different validation images, so their ranks are only a rough guide.", "caution"
        )
    if ranked_variants:
        page.add_heading("Ranked by validation")
        page.add_table(_build_ranking_table(ranked_variants, differing_keys))
        page.add_table(_build_test_table(ranked_variants))
        page.add_table(_build_difference_table(ranked_variants))
    for index, cohorts in enumerate(models, 1):
        title_suffix = f": {next(iter(cohorts))}" if len(models) > 1 else ""
        page.add_heading(f"One model across cohorts{title_suffix}")
        _add_cohort_comparison(page, f"model{index}", cohorts, settings)
    page.write_html()


def _has_mixed_validation_sets(trials: Sequence[Trial]) -> bool:
    """Whether two runs of one fold, or a K-fold run and another run, were validated on different images."""
    folds = {trial.fold for trial in trials}
    validation_sets = {(trial.fold, frozenset(trial.predictions.select_split("val").rows["image"])) for trial in trials}
    return len(validation_sets) > len(folds) or (None in folds and len(folds) > 1)


def _find_differing_keys(ranked_variants: Sequence[Variant]) -> list[str]:
    keys = dict.fromkeys(key for variant in ranked_variants for key in variant.settings)
    return [key for key in keys if len({variant.settings.get(key) for variant in ranked_variants}) > 1]


def _format_settings(variant: Variant, differing_keys: list[str]) -> str:
    return "; ".join(f"{key} = {variant.settings[key]}" for key in differing_keys if key in variant.settings)


def _describe_best_variant(best: Variant, differing_keys: list[str]) -> str:
    settings_sentence = (
        f"The best on validation has {_format_settings(best, differing_keys)}."
        if differing_keys
        else "The runs share their settings."
    )
    test_clause = (
        f" and its test AUROC {format_estimate(best.compute_mean_estimate('auroc').to_record())}"
        if best.test_predictions
        else ""
    )
    return f"{settings_sentence} Its validation AUROC is {format_number(float(np.mean(best.val_aurocs)))}{test_clause}."


def _build_ranking_table(ranked_variants: Sequence[Variant], differing_keys: list[str]) -> Table:
    rows = []
    for position, variant in enumerate(ranked_variants, 1):
        row: dict[str, Any] = {"Rank": str(position)}
        if len(differing_keys) <= _MAX_SETTING_COLUMNS:
            row |= {key: variant.settings.get(key, "") for key in differing_keys}
        else:
            row["Settings"] = _format_settings(variant, differing_keys)
        row["Seeds"] = len(variant.val_aurocs)
        if any(other.fold_count for other in ranked_variants):
            row["Folds"] = variant.fold_count
        scores = {
            "Validation": variant.val_aurocs,
            "Test": [estimate.value for estimate in variant.get_test_estimates("auroc")],
        }
        for split, values in scores.items():
            if values:
                row[f"{split} AUROC"] = (
                    variant.compute_mean_estimate("auroc").to_record() if split == "Test" else float(np.mean(values))
                )
            if len(values) > 1:
                row[f"{split} SD"] = float(np.std(values, ddof=1))
        rows.append(row)
    note = (
        "AUROC is the mean over classes, then over seeds; SD is the standard deviation over seeds. The 95% interval "
        "resamples patients and holds the models fixed. For K-fold runs, validation is the mean over the folds "
        "shown, and test pools their out-of-fold predictions. Choose by rank: selecting a run by its test score "
        "biases that score upward."
    )
    return Table("ranking", "The runs, by the settings that differ", rows, note)


def _build_test_table(ranked_variants: Sequence[Variant]) -> Table:
    metric_names = ["auprc", "sensitivity", "specificity", "kappa"]
    rows = [
        {
            "Rank": str(position),
            "Images": len(variant.test_predictions[0]),
            "Patients": variant.test_predictions[0].count_patients(),
        }
        | {"Means cover": ", ".join(variant.get_test_estimates("auroc")[0].counts["classes"])}
        | select_metric_columns(
            {metric: variant.compute_mean_estimate(metric).to_record() for metric in metric_names}, metric_names
        )
        for position, variant in enumerate(ranked_variants, 1)
        if variant.test_predictions
    ]
    return Table("test_results", "More test results, as means over seeds", rows)


def _build_difference_table(ranked_variants: Sequence[Variant]) -> Table:
    pairs = compute_paired_differences(ranked_variants)
    rows = [
        {"Comparison": f"Rank {index + 1} minus rank {leader + 1}", "Difference in test AUROC": cell}
        | {"p": cell["p"], "Holm-adjusted p": cell["p_holm"]}
        for (index, leader), cell in pairs.items()
    ]
    note = (
        "Each is compared with the best ranked with the same test images, classes and labels; others are not paired. "
        "The error comes from resampling patients, the same for both sides, and from the spread over seeds. With "
        "one seed, it compares two trained models and not two methods. Intervals are not adjusted."
    )
    if len(ranked_variants) > 1 and not rows:
        rows = [{"Comparison": "None: no two have the same test images, classes and labels."}]
    return Table("differences", "Paired differences", rows, note)


def _add_cohort_comparison(
    page: Document, file_prefix: str, cohorts: PredictionsByCohort, settings: AnalysisConfig
) -> None:
    summaries = {
        cohort_name: summarize_predictions(predictions, settings, with_calibration=True)
        for cohort_name, predictions in cohorts.items()
    }
    rows = []
    curves_by_class: dict[str, list[figures.CurveData]] = {}
    for class_index, class_name in enumerate(next(iter(cohorts.values())).classes):
        for cohort_name in cohorts:
            cells = summaries[cohort_name]["classes"][class_name]
            sizes = "{positives:,} / {negatives:,}".format(**cells["auroc"])
            rows.append(
                {"Class": class_name, "Cohort": cohort_name, "With / without": sizes}
                | select_metric_columns(cells, _COHORT_METRICS)
            )
        plottable_cohorts = {
            cohort_name: predictions
            for cohort_name, predictions in cohorts.items()
            if class_index in find_classes_with_both_outcomes(predictions)
        }
        if plottable_cohorts and len(curves_by_class) < MAX_PLOTTED_CLASSES:
            curves_by_class[class_name] = [
                build_curve_data(predictions, class_index, summaries[cohort_name], "auroc", cohort_name)
                for cohort_name, predictions in plottable_cohorts.items()
            ]
    note = "Calibration and thresholds are the model's own in every cohort. The ideal slope is 1 and intercept 0."
    page.add_table(Table(f"{file_prefix}_cohorts", "Internal and external results, by image", rows, note))
    page.add_figure(
        f"{file_prefix}_roc",
        figures.plot_roc_curves(curves_by_class),
        "ROC curves in each cohort. A dot marks the model's decision.",
    )
    page.add_figure(
        f"{file_prefix}_reliability", figures.plot_reliability_diagrams(curves_by_class), "Reliability in each cohort."
    )
