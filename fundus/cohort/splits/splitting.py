"""Split a cohort by patient."""

import datetime
from collections import defaultdict
from dataclasses import replace
from typing import Self

import pandas as pd
from pydantic import Field, NonNegativeInt, field_validator, model_validator

from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import NORMAL, Label
from fundus.cohort.notes import Note, NoteKind, get_note_kind
from fundus.cohort.patient_keys import get_person_keys, merge_linked_images
from fundus.cohort.splits import predefined_splits
from fundus.cohort.splits.predefined_splits import SPLITS, UNASSIGNED
from fundus.cohort.splits.split_assignment import (
    Findings,
    SplitMethod,
    assign_stable_folds,
    assign_stable_splits,
    hash_patient,
    select_stratified_holdout,
    sort_stratified,
)
from fundus.cohort.tabular.dates import DateOrder
from fundus.core.errors import UserError
from fundus.core.spec import AbsolutePath, Spec


class SplitConfig(Spec):
    split_seed: int
    split_method: SplitMethod | None = None  # None is `stable`, unless a stored run used another
    test_fraction: float = Field(ge=0, lt=1)  # of all patients
    val_fraction: float = Field(gt=0, lt=1)  # of the patients outside `test`
    test_last_year: bool = False  # where there are dates, test on the patients first seen last
    test_site: str | None = None
    test_after: datetime.date | None = None
    date_order: DateOrder | None = None
    split_from: AbsolutePath | None = None
    folds: int = Field(ge=2)
    fold: NonNegativeInt | None

    @field_validator("test_after", mode="before")
    @classmethod
    def _parse_iso_date(cls, day: object) -> object:
        try:
            return day and datetime.date.fromisoformat(str(day))
        except ValueError:
            raise ValueError(f"write {day} in the format YYYY-MM-DD, such as 2019-12-31") from None

    @model_validator(mode="after")
    def _validate_split_options(self) -> Self:
        if self.fold is not None and self.fold >= self.folds:
            raise ValueError(f"with folds={self.folds}, fold runs from 0 to {self.folds - 1}")
        if self.split_from and self.fold is not None:
            raise ValueError("split_from cannot be combined with fold: K-fold puts every patient in test once")
        if self.test_site and self.test_after:
            raise ValueError("give test_site or test_after, not both")
        return self

    def assign_splits(self, cohort: Cohort) -> Cohort:
        """Fill the `split` column. The result depends only on patient ids, their links, labels and these settings."""
        cohort, steps = self.assign_predefined(cohort.exclude_where(cohort.table["patient"] == "", "no patient id"))
        stratified = self.split_method == "stratified"
        method = "stratified by finding" if stratified else "at random by a hash of the id"
        qualifier = "" if stratified else "about "
        unit = _describe_split_unit(cohort.table)
        lacks_id = _lacks_patient_id(cohort.table)
        units = "images" if lacks_id.all() else "patients"
        guarantee = "No patient id is in two splits."
        if lacks_id.any():
            guarantee = "Images without a patient id may share a patient with an image in another split."
        test_share = 0.0
        if self.fold is not None:
            steps = [f"We split by {unit} into {self.folds} folds, {method}, and tested on fold {self.fold}"]
            cohort = cohort.exclude_where(cohort.table["split"] == "test", "given test set, unscored in K-fold")
            cohort = cohort.assign_columns(split=UNASSIGNED)
            cohort = _assign_patients(cohort, dict.fromkeys(self._select_fold(cohort, self.fold), "test"))
        elif (cohort.table["split"] == UNASSIGNED).any():
            test_share = self.test_fraction
            subject = "we split the others" if steps else "We split"
            steps.append(f"{subject} by {unit}, {method}, with {qualifier}{test_share:.0%} of {units} for testing")
        has_val, has_unassigned = (cohort.table["split"].eq(split).any() for split in ("val", UNASSIGNED))
        if has_unassigned or not has_val:
            assign = self._assign_stratified if stratified else self._assign_stable
            cohort = assign(cohort, test_share, not has_val and not self.split_from)
            steps.append(
                f"{qualifier}{self.val_fraction:.0%} of the {units} outside the test set were drawn for validation"
            )
        cohort = merge_linked_images(cohort.assign_columns(split=cohort.table["split"].replace(UNASSIGNED, "train")))
        splitting = Note(f"{'; '.join(steps)}. {guarantee}", get_note_kind(steps[0]))
        return replace(cohort, splitting=splitting)

    def assign_predefined(self, cohort: Cohort) -> tuple[Cohort, list[str]]:
        """Assign the patients whose split is fixed by the `split` column or by a setting, and describe each step."""
        cohort = predefined_splits.parse_split_column(cohort)
        has_split = bool((cohort.table["split"] != UNASSIGNED).any())
        steps: list[str] = [Note("The split was given with the data", NoteKind.GIVEN_SPLIT)] if has_split else []
        if selection := self._select_test_rows(cohort, has_split):
            description, is_test = selection
            cohort = cohort.assign_columns(split=is_test.map({True: "test", False: "train"}))
            unit = _describe_split_unit(cohort.table)
            steps = [Note(f"We split by {unit}, and tested on {description}", get_note_kind(description))]
        if self.split_from:
            cohort = predefined_splits.copy_splits_from_run(cohort, self.split_from)
            subject = "patients" if steps else "Patients"
            steps.append(f"{subject} of an earlier run kept their splits")
        return predefined_splits.resolve_split_conflicts(cohort), steps

    def _select_test_rows(self, cohort: Cohort, has_split: bool) -> tuple[str, pd.Series] | None:
        """Return a description and a row mask of the test set that a site or date setting selects, if any."""
        if has_split and (self.test_site or self.test_after):
            raise UserError(
                f"{cohort.source} has a split of its own. To use test_site or test_after on a table, "
                "give datamodule.columns.split=null, or for a joined cohort datamodule.cohorts.NAME.columns.split=null."
            )
        if self.test_site:
            return "one site", predefined_splits.select_site_rows(cohort, self.test_site)
        if self.test_after:
            is_after = predefined_splits.select_rows_first_seen_after(cohort, self.test_after, self.date_order)
            return Note(f"those first seen after {self.test_after}", NoteKind.TEMPORAL_SPLIT), is_after
        is_random_split = not has_split and self.fold is None and not self.split_from
        latest_years = (
            predefined_splits.select_latest_years(cohort, self.test_fraction / 2)
            if is_random_split and self.test_last_year
            else None
        )
        if not latest_years:
            return None
        start_year, is_recent = latest_years
        return Note(f"those first seen in {start_year} or later", NoteKind.TEMPORAL_SPLIT), is_recent

    def _select_fold(self, cohort: Cohort, fold: int) -> list[str]:
        findings = group_findings_by_patient(cohort, UNASSIGNED)
        if self.split_method == "stratified":
            return sort_stratified(findings, self.split_seed, "fold")[fold :: self.folds]
        folds = assign_stable_folds(findings, self.split_seed, self.folds)
        return [patient for patient in folds if folds[patient] == fold]

    def _assign_stable(self, cohort: Cohort, test_share: float, val_from_train: bool) -> Cohort:
        """Draw `test` and `val` from the unassigned patients. With `val_from_train`, then draw `val` from `train`."""
        purpose = "split" if self.fold is None else f"split of fold {self.fold}"  # a different `val` in each fold

        def assign_group(cohort: Cohort, findings: Findings, test_share: float) -> Cohort:
            fixed_findings = {
                split: {
                    key: names for key, names in group_findings_by_patient(cohort, split).items() if key not in findings
                }
                for split in SPLITS
            }
            hashes = {patient: hash_patient(self.split_seed, purpose, patient) for patient in findings}
            val_share = (1 - test_share) * self.val_fraction
            splits = assign_stable_splits(hashes, findings, fixed_findings, test_share, val_share)
            return _assign_patients(cohort, splits)

        train_findings = group_findings_by_patient(cohort, "train") if val_from_train else {}
        for findings, share in [(group_findings_by_patient(cohort, UNASSIGNED), test_share), (train_findings, 0)]:
            if findings:
                cohort = assign_group(cohort, findings, share)
        return cohort

    def _assign_stratified(self, cohort: Cohort, test_share: float, val_from_train: bool) -> Cohort:
        """As `_assign_stable`, in exact proportions for each finding."""
        for split, share in [("test", test_share), ("val", self.val_fraction)]:
            if split == "val" and val_from_train:
                cohort = cohort.assign_columns(split=cohort.table["split"].replace("train", UNASSIGNED))
            findings, train_findings = (
                group_findings_by_patient(cohort, UNASSIGNED),
                group_findings_by_patient(cohort, "train"),
            )
            selected = select_stratified_holdout(findings, train_findings, self.split_seed, split, share)
            cohort = _assign_patients(cohort, dict.fromkeys(selected, split))
        return cohort


def _lacks_patient_id(table: pd.DataFrame) -> pd.Series:
    """A row without a patient id has its image name in `patient`."""
    return table["patient"] == table["image"]


def _describe_split_unit(table: pd.DataFrame) -> str:
    lacks_id = _lacks_patient_id(table)
    if not lacks_id.any():
        return "patient"
    if lacks_id.all():
        return "image"
    return f"patient where the id is known and by image for the other {lacks_id.sum():,} images"


def group_findings_by_patient(cohort: Cohort, split: str) -> Findings:
    table = cohort.table[cohort.table["split"] == split]
    present = {text: Label.parse(text).present for text in table["label"].unique()}
    patient_findings: dict[str, set[str]] = defaultdict(set)
    for patient, text in zip(get_person_keys(table), table["label"], strict=True):
        patient_findings[patient] |= present[text]
    return {patient: frozenset(names - {NORMAL} or names) for patient, names in patient_findings.items()}


def _assign_patients(cohort: Cohort, splits: dict[str, str]) -> Cohort:
    keys = get_person_keys(cohort.table)
    return cohort.assign_columns(split=cohort.table["split"].mask(keys.isin(splits.keys()), keys.map(splits)))
