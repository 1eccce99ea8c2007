"""The methods section and the TRIPOD+AI checklist, generated from the run's metadata."""

from collections.abc import Iterator
from importlib import resources

import yaml

from fundus import __version__
from fundus.cohort.notes import NoteKind
from fundus.cohort.patient_keys import get_patient_keys
from fundus.report.rendering.table import Table
from fundus.report.text.training_methods import describe_training
from fundus.runs.run_results import RunResults
from fundus.stats.decisions.thresholds import FIXED_HALF_METHOD
from fundus.stats.predictions import RELIT_DECISION
from fundus.stats.settings import AnalysisConfig
from fundus.stats.task_statistics import get_task_statistics


def describe_methods(run_results: RunResults, settings: AnalysisConfig) -> Iterator[str]:
    task, context = run_results.predictions.task, run_results.context
    class_description = get_task_statistics(task).describe_classes(task)
    patient_clause = f"of {get_patient_keys(run_results.cohort).nunique():,} patients"
    if (run_results.cohort["patient"] == run_results.cohort["image"]).all():
        patient_clause = "with no patient ids, each counted as its own patient"
    data_description = (
        f"We analysed {len(run_results.cohort):,} photographs {patient_clause}, "
        f"labelled for {class_description}. Unknown labels were left out, never counted as negative."
    )
    if context:
        excluded_count = run_results.exclusion_counts.sum() or "None"
        yield f"{data_description} {excluded_count} of the source's images were excluded. {context.splitting}"
        yield " ".join(describe_training(context.bundle))
    else:
        yield f"{data_description} The probabilities were read from a file, and were used as given."
    yield " ".join(_describe_tuning(run_results))
    yield " ".join(_describe_statistics(settings))


def _describe_statistics(settings: AnalysisConfig) -> Iterator[str]:
    yield (
        f"We drew {settings.resamples:,} bootstrap resamples of patients, keeping each patient's images together. "
        "Each 95% confidence interval (CI) is Wilson's, at the effective sample size that the bootstrap variance "
        "implies, shrunk toward the number of patients where errors are few. AUPRC is the average precision. "
        "Calibration slope and intercept come from logistic regression on the logits, with errors clustered by "
        "patient. Means over classes are unweighted, and all cover the same classes."
    )
    if settings.prevalence:
        yield "Predictive values at a set prevalence have MOVER-R intervals."
    if settings.readers:
        yield "Differences from readers are paired, with t intervals and tests on the bootstrap error."
    yield f"The intervals hold the trained model fixed. The analysis used fundus {__version__}."


def _describe_tuning(run_results: RunResults) -> Iterator[str]:
    task = run_results.predictions.task
    statistics = get_task_statistics(task)
    calibrations = run_results.context.bundle.calibration if run_results.context else {}
    if any(calibration.method == "off" for calibration in calibrations.values()):
        yield "Probabilities were not calibrated, and any logit shift from balancing in the last stage was reversed."
    elif any(calibration.method != "none" for calibration in calibrations.values()):
        yield f"Probabilities were calibrated on the model's validation set by {statistics.calibration_method}."
    elif calibrations:
        yield "The validation set had too few patients to calibrate the probabilities."
    if pooled_classes := [name for name, calibration in calibrations.items() if calibration.method == "pooled"]:
        yield (
            f"A pooled calibration was used for {', '.join(pooled_classes)}, with under ten positive or negative "
            "validation patients."
        )
    if statistics.decision_rule:
        yield statistics.decision_rule
    classes_by_method: dict[tuple[bool, str], list[str]] = {}
    for name, threshold in run_results.thresholds.items():
        if name in task.detectors:
            classes_by_method.setdefault((threshold.tuned, threshold.method), []).append(name)
    for (tuned, method), names in classes_by_method.items():
        if method == FIXED_HALF_METHOD:
            description = FIXED_HALF_METHOD
        elif tuned:
            description = f"set on validation data by {method}"
        else:
            description = f"not tuned ({method})"
        yield f"The threshold for {', '.join(names)} was {description}."
    if any("together" in method for _, method in classes_by_method):
        yield "Chosen together means that the rule was applied to the decision that any detector fires."
    if run_results.context and (relit_count := (run_results.predictions.rows[RELIT_DECISION] != "").sum()):
        yield (
            "As in screening, a dim or unevenly lit image that would pass was scored again with corrected "
            f"illumination, which referred {relit_count:,} of the {len(run_results.predictions):,} scored images. "
            "Metrics of decisions count these referrals; curves and calibration use the original probabilities."
        )
    if run_results.context and run_results.context.select_notes(NoteKind.OVERLAP_UNCHECKED):
        yield "Whether the model was trained on any test image was not checked."
    elif run_results.context and run_results.context.bundle.provenance["images"].get("target"):
        yield "Nothing was fitted to test labels."
    else:
        yield f"{'Nothing was fitted' if run_results.context else 'This analysis fitted nothing'} to test images."


def build_tripod_tables(run_results: RunResults, has_subgroups: bool) -> list[Table]:
    """Split the checklist into the items that the run's metadata answers and those left for the author."""
    command = run_results.context.command if run_results.context else None
    conditions = {"always": True, "run": bool(command), "train": command == "train", "subgroups": has_subgroups}
    conditions["fresh"] = bool(run_results.context and "init" not in run_results.context.bundle.provenance)
    items = yaml.load(resources.files("fundus.report.text").joinpath("tripod.yaml").read_text("utf-8"), yaml.BaseLoader)
    answered_rows, unanswered_rows = [], []
    for item, (topic, *source) in items.items():
        if source and conditions[source[0]]:
            answered_rows.append({"Item": item, "Topic": topic, "Where in this report": source[1]})
        else:
            unanswered_rows.append({"Item": item, "Topic": topic})
    citation = "Items are numbered as in TRIPOD+AI (Collins et al., BMJ 2024;385:e078378), which has their full text."
    return [
        Table("tripod_answered", "Items that this report answers", answered_rows, citation),
        Table("tripod_for_author", "Items left for the author", unanswered_rows),
    ]
