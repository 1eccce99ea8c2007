"""Subsample a large cohort."""

import math

import pandas as pd
from pydantic import PositiveInt

from fundus.cohort.cohort import Cohort
from fundus.cohort.patient_keys import get_person_keys
from fundus.cohort.splits.predefined_splits import SPLITS
from fundus.cohort.splits.split_assignment import SplitMethod, sample_stable, sample_stratified
from fundus.cohort.splits.splitting import group_findings_by_patient
from fundus.core.files import compute_fingerprint
from fundus.core.spec import Spec

LIMIT_REASONS = {key: f"beyond datamodule.limit.{key}" for key in (*SPLITS, "per_label")}  # stored in excluded.csv


class SampleLimits(Spec):
    """Approximate maximum image counts. The sample depends on `split_seed` and on no other seed."""

    train: PositiveInt | None = None
    val: PositiveInt | None = None
    test: PositiveInt | None = None
    per_label: PositiveInt | None = None  # training images with an identical target

    def apply_split_limits(self, cohort: Cohort, seed: int, method: SplitMethod | None = None) -> Cohort:
        """Subsample each split by patient, keeping at least one patient with each finding."""
        for split in SPLITS:
            patients = get_person_keys(cohort.table[cohort.table["split"] == split])
            if (max_rows := getattr(self, split) or math.inf) >= len(patients):
                continue
            findings = group_findings_by_patient(cohort, split)
            if method == "stratified":
                selected = sample_stratified(findings, seed, max_rows, len(patients))
            else:
                selected = sample_stable(findings, seed, max_rows / len(patients))
            cohort = cohort.exclude_where(~patients.isin(selected), LIMIT_REASONS[split])
        return cohort

    def apply_label_limit(self, cohort: Cohort, targets: pd.Series, seed: int) -> Cohort:
        """Keep at most `per_label` training images for each distinct value of `targets`."""
        if not self.per_label:
            return cohort
        train_rows = cohort.table[cohort.table["split"] == "train"]
        hashes = pd.Series(
            [compute_fingerprint([seed, "label", key]) for key in get_person_keys(train_rows)], train_rows.index
        )
        rank = hashes.sort_values(kind="stable").groupby(targets).cumcount()
        return cohort.exclude_where(rank >= self.per_label, LIMIT_REASONS["per_label"])
