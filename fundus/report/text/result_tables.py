"""Convert one split's entry in `metrics.json` to tables."""

from collections.abc import Iterator
from typing import Any

from fundus.report.rendering.table import Table
from fundus.runs.run_results import RunResults
from fundus.stats.settings import AnalysisConfig
from fundus.stats.status import OUT_OF_SCOPE, POOR_QUALITY

Summary = dict[str, Any]

_METRIC_TITLES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "ppv": "PPV",
    "npv": "NPV",
    "f1": "F1",
    "kappa_quadratic": "Quadratic kappa",
    "top_2": "Top-2 accuracy",
    "top_3": "Top-3 accuracy",
    "brier": "Brier score",
}
_CALIBRATION_DESCRIPTIONS = {
    "own": "its own",
    "pooled": "pooled (too few patients)",
    "none": "none (too few patients, even pooled)",
    "off": "none (turned off)",
}
_DECISION_METRICS = ["sensitivity", "specificity", "ppv", "npv"]
_MULTICLASS_METRICS = ["accuracy", "top_2", "top_3", "kappa", "kappa_quadratic", "brier"]


def select_metric_columns(cells: Summary, metrics: list[str]) -> Summary:
    """Return the entries of `cells` that `metrics` names, keyed by column title."""
    return {
        _METRIC_TITLES.get(name, name.replace("_", " ").capitalize()): cells[name] for name in metrics if name in cells
    }


def _select_main_metrics(summary: Summary) -> Summary:
    """Return the main metrics of `summary`, keyed by column title."""
    overall = summary["overall"]
    if "screening" in summary:
        return select_metric_columns(
            summary["screening"], ["sensitivity", "specificity", "referral_rate"]
        ) | _build_mean_auroc_columns(summary)
    if len(summary["classes"]) > 1:
        return select_metric_columns(overall, ["accuracy", "kappa"]) | _build_mean_auroc_columns(summary)
    return select_metric_columns(overall, ["auroc", "sensitivity", "specificity"])


def _build_mean_auroc_columns(summary: Summary) -> Summary:
    covered_classes = summary["overall"]["auroc"]["classes"]
    omitted_classes = [name for name in summary["classes"] if name not in covered_classes]
    if len(omitted_classes) >= len(covered_classes):
        coverage = ", ".join(covered_classes) or "none"
    elif omitted_classes:
        coverage = f"all but {', '.join(omitted_classes)}"
    else:
        coverage = "all classes"
    return {"Mean AUROC": summary["overall"]["auroc"], "Mean covers": coverage}


def build_per_class_table(
    name: str, title: str, summary: Summary, metrics: list[str], note: str = "", with_counts: bool = False
) -> Table:
    rows = []
    for class_name, cells in summary["classes"].items():
        counts = (
            {"Positives": cells["auroc"]["positives"], "Negatives": cells["auroc"]["negatives"]} if with_counts else {}
        )
        rows.append({"Class": class_name} | counts | select_metric_columns(cells, metrics))
    means = {metric: cell for metric, cell in summary["overall"].items() if metric in metrics and "classes" in cell}
    if len(rows) > 1 and means:
        note += " Each class is evaluated one-vs-rest."
        rows.append({"Class": "Mean"} | select_metric_columns(means, metrics))
        covered_classes = next(iter(means.values()))["classes"]
        names = (
            "all classes"
            if len(covered_classes) == len(summary["classes"])
            else ", ".join(covered_classes) or "no class"
        )
        note += f" Every mean covers {names}."
    return Table(name, title, rows, note.strip())


def build_result_tables(name: str, unit: str, summary: Summary, settings: AnalysisConfig) -> Iterator[Table]:
    """Yield the tables of every metric for one split. `unit` is image, eye or patient."""
    prevalence_metrics = ["ppv_at_prevalence", "npv_at_prevalence"]
    prevalence_note = f"The prevalence assumed is {settings.prevalence:.3g}." if settings.prevalence else ""
    if screening_cells := summary.get("screening"):
        note = (
            f"Positive means any of {', '.join(screening_cells['ppv']['classes'])}; other diseases count as negative."
        )
        if (
            inconclusive_count := summary["counts"]["rows"]
            - screening_cells["sensitivity"]["of"]
            - screening_cells["specificity"]["of"]
        ):
            note += f" The labels of {inconclusive_count:,} are inconclusive, so they count in the referral rate only."
        row = select_metric_columns(
            screening_cells, ["sensitivity", "specificity", "referral_rate", "ppv", "npv", *prevalence_metrics]
        )
        yield Table(
            f"{name}_screening", f"Screening by {unit}: any detector fires", [row], f"{note} {prevalence_note}".strip()
        )
    if len(summary["classes"]) > 1 and "classes" not in summary["overall"]["accuracy"]:
        note = "The decision is the most probable class. This Brier score is summed over classes, and runs from 0 to 2."
        yield Table(
            f"{name}_overall",
            f"All classes together, by {unit}",
            [select_metric_columns(summary["overall"], _MULTICLASS_METRICS)],
            note,
        )
    note = (
        f"The last column is the best sensitivity at a specificity of at least {settings.specificity:g} on these data."
    )
    discrimination_metrics = ["auroc", "auprc", "sensitivity_at_specificity"]
    yield build_per_class_table(
        f"{name}_discrimination", f"Discrimination, by {unit}", summary, discrimination_metrics, note, with_counts=True
    )
    yield build_per_class_table(
        f"{name}_decisions",
        f"Decisions, by {unit}",
        summary,
        [*_DECISION_METRICS, *prevalence_metrics],
        prevalence_note,
    )
    agreement_metrics = ["f1", "accuracy", "kappa", "brier", "calibration_slope", "calibration_intercept"]
    title = "Agreement and calibration" if unit == "image" else "Agreement"
    yield build_per_class_table(f"{name}_agreement", f"{title}, by {unit}", summary, agreement_metrics)


def build_tuning_table(run_results: RunResults) -> Table:
    calibration = run_results.context.bundle.calibration if run_results.context else {}
    rows = []
    for name in run_results.predictions.classes if run_results.thresholds or calibration else ():
        row: Summary = {"Class": name}
        if threshold := run_results.thresholds.get(name):
            row |= {"Threshold": threshold.value, "Chosen by": threshold.method}
        if fit := calibration.get(name):
            row |= {"Calibration": _CALIBRATION_DESCRIPTIONS[fit.method], "Scale": fit.slope, "Shift": fit.intercept}
        rows.append(row)
    note = "A logit is multiplied by the scale, and the shift is added. " if calibration else ""
    if any("too few" in row.get(column, "") for row in rows for column in ("Chosen by", "Calibration")):
        note += "Too few is under ten validation patients with the class, or without it."
    return Table("tuning", "What was fitted on the validation set", rows, note)


def build_reader_table(name: str, summary: Summary) -> Table:
    rows = [
        {"Reader": reader, "Class": class_name, "Metric": metric.capitalize(), "Reader's": comparison["reader"]}
        | {
            "Model's": comparison["model"],
            "Model minus reader": comparison["difference"],
            "p": comparison["difference"]["p"],
        }
        for reader, classes in summary["readers"].items()
        for class_name, metrics in classes.items()
        for metric, comparison in metrics.items()
    ]
    note = "Each row covers the images that the reader answered. The p-values are not adjusted for multiplicity."
    return Table(f"{name}_readers", "The model against each reader", rows, note)


def build_subgroup_table(name: str, summary: Summary) -> Table:
    rows = [
        {"Group": f"{column}: {group}" + (" †" if group_summary["counts"]["small"] else "")}
        | {"Images": group_summary["counts"]["rows"], "Patients": group_summary["counts"]["patients"]}
        | _select_main_metrics(group_summary)
        for column, groups in summary["subgroups"].items()
        for group, group_summary in groups.items()
    ]
    note = "† A small group: under ten patients with, or without, an outcome. Subgroups are descriptive, not tested."
    return Table(f"{name}_subgroups", "Subgroups, by image", rows, note)


def build_withheld_tables(name: str, summary: Summary) -> Iterator[Table]:
    withheld_summary = summary["withheld"]
    rows = [
        {"Images": title, "Withheld": cell, "Poor quality": cell[POOR_QUALITY], "Out of scope": cell[OUT_OF_SCOPE]}
        for title, cell in [("All that were scored", withheld_summary["all"]), *withheld_summary["findings"].items()]
    ]
    note = "In use, a withheld image is never called normal. A positive among them is still referred."
    yield Table(f"{name}_withheld", "The share withheld, by finding", rows, note)
    if withheld_summary["without"]:
        summaries = {"With the withheld images, as elsewhere": summary, "Without them": withheld_summary["without"]}
        rows = [
            {"Set": title, "Images": set_summary["counts"]["rows"]} | _select_main_metrics(set_summary)
            for title, set_summary in summaries.items()
        ]
        yield Table(f"{name}_without_withheld", "Results with and without the withheld images", rows)
