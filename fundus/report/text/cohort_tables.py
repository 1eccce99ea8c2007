"""The tables that describe a cohort: the flow of images and the patient characteristics."""

from typing import Any

import numpy as np
import pandas as pd

from fundus.cohort.cohort import Cohort
from fundus.cohort.patient_keys import get_patient_keys
from fundus.cohort.splits.predefined_splits import SPLITS
from fundus.cohort.targets import TargetEncoder
from fundus.report.rendering.table import Table
from fundus.runs.run_results import RunResults
from fundus.stats.metrics.ages import parse_ages
from fundus.stats.metrics.subgroups import MIN_GROUP_PATIENTS, assign_subgroups
from fundus.stats.predictions import FloatArray


def build_flow_table(run_results: RunResults) -> Table:
    """Tabulate the number of images in the source, excluded for each reason, and used in each split."""
    cohort, patients = run_results.cohort, get_patient_keys(run_results.cohort)
    rows: list[dict[str, Any]] = [
        {"Step": "In the source", "Images": len(cohort) + int(run_results.exclusion_counts.sum())}
    ]
    rows += [
        {"Step": f"Excluded: {reason}", "Images": int(count)} for reason, count in run_results.exclusion_counts.items()
    ]
    patients_by_step = {"Used": patients}
    patients_by_step |= {f"Used in {split}": patients[cohort["split"] == split] for split in _list_splits(cohort)}
    for step, step_patients in patients_by_step.items():
        rows.append({"Step": step, "Images": len(step_patients), "Patients": step_patients.nunique()})
    note = "" if run_results.context else "Images that were left out before the predictions were saved are not known."
    return Table("flow", "Flow of images", rows, note)


def build_characteristics_table(run_results: RunResults, subgroup_columns: tuple[str, ...] | None) -> Table:
    """Tabulate the images and patients of each class and subgroup, by split."""
    cohort, y = run_results.cohort, _get_target_matrix(run_results)
    patients = get_patient_keys(cohort)
    split_masks = {name: (cohort["split"] == name).to_numpy() for name in _list_splits(cohort)}

    def build_row(title: str, group_mask: Any, denominator_mask: Any = True) -> dict[str, str]:
        def format_counts(split_mask: Any) -> str:
            image_count, total_count = (group_mask & split_mask).sum(), (denominator_mask & split_mask).sum()
            patient_count = patients[group_mask & split_mask].nunique()
            return f"{image_count:,} ({image_count / max(total_count, 1):.1%}); {patient_count:,}"

        return {"Characteristic": title} | {name: format_counts(split_mask) for name, split_mask in split_masks.items()}

    rows = [build_row("All", np.True_)]
    for name, values in zip(run_results.predictions.classes, y.T, strict=True):
        rows.append(build_row(f"Class: {name}", values == 1, ~np.isnan(values)))
        if np.isnan(values).any():
            rows.append(build_row(f"Class: {name}, label unknown", np.isnan(values)))
    for column, groups in assign_subgroups(cohort, subgroup_columns).items():
        rows += [build_row(f"{column}: {group}", (groups == group).to_numpy()) for group in groups.cat.categories]
    if "age" in cohort and (ages := parse_ages(cohort["age"])).count():
        age_cells = {
            name: _format_quartiles(ages[split_mask].groupby(patients[split_mask]).min())
            for name, split_mask in split_masks.items()
        }
        rows.append({"Characteristic": "Patients' age: median (quartiles)"} | age_cells)
    note = "Each cell gives images (share); patients. A class's share is of the images whose label for it is known."
    return Table("cohort", "The cohort", rows, note)


def _format_quartiles(patient_ages: pd.Series) -> str:
    if patient_ages.count() < MIN_GROUP_PATIENTS:
        return ""
    return "{:g} ({:g} to {:g})".format(*patient_ages.quantile([0.5, 0.25, 0.75]))


def _get_target_matrix(run_results: RunResults) -> FloatArray:
    if run_results.context is None or len(run_results.cohort) == len(run_results.predictions):
        return run_results.predictions.y[
            pd.Index(run_results.predictions.rows["image"]).get_indexer(run_results.cohort["image"])
        ]
    return (
        TargetEncoder.from_cohort(Cohort(run_results.cohort, "cohort.csv"), run_results.predictions.task)
        .build_matrix(run_results.cohort)
        .astype(float)
    )


def _list_splits(cohort: pd.DataFrame) -> list[str]:
    present = set(cohort["split"])
    return [name for name in SPLITS if name in present] + sorted(present - set(SPLITS))
