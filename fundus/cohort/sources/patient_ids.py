"""Assign each row a patient id: from the table, the DICOM tags or the file name."""

import re
from typing import Literal

import pandas as pd

from fundus.cohort.cohort import create_row_locator
from fundus.cohort.notes import Note, NoteKind
from fundus.cohort.sources.file_metadata import mark_excluded
from fundus.cohort.tabular import id_validation
from fundus.cohort.tabular.inferred_ids import validate_inferred_ids
from fundus.cohort.tabular.placeholder_ids import find_placeholders
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.spec import Spec


class PatientIdOptions(Spec):
    """The settings that resolve ambiguous patient ids. With their defaults, such ids stop the command."""

    patient_pattern: str | None
    missing_ids: Literal["exclude", "separate"] | None = None
    id_format: Literal["verbatim", "ignore_zeros"] | None = None

    def normalize_ids(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Apply `id_format` to the `patient` column."""
        if self.id_format != "ignore_zeros" or "patient" not in rows:
            return rows
        return rows.assign(patient=rows["patient"].map(id_validation.strip_number_formatting))

    def assign_patients(self, rows: pd.DataFrame, names: pd.Series, validate: bool) -> tuple[pd.DataFrame, list[str]]:
        """Return `rows` with `patient`, and notes on its origin. `names` are searched for `patient_pattern`."""
        is_from_path = "_id_from_path" in rows
        rows = rows.drop(columns="_id_from_path", errors="ignore")
        is_inferred = (rows.get("patient", pd.Series("", rows.index)) == "") | is_from_path
        rows, notes = infer_patient_ids(rows, names, self.patient_pattern)
        has_id = (rows["patient"] != rows["image"]) | (rows["image"] == "")
        rows = rows.assign(patient=self.normalize_ids(rows)["patient"].where(has_id, rows["patient"]))
        if not validate:
            return rows, notes
        checked_rows = rows[has_id & _flag_candidates(rows)]
        is_missing = checked_rows["patient"] == ""
        if self.id_format != "verbatim":
            is_missing |= checked_rows["patient"].isin(find_placeholders(checked_rows))
            checked_rows = checked_rows[~is_missing]
            id_validation.validate_id_format(checked_rows)
            has_inferred_id = checked_rows["patient"].isin(rows["patient"][is_inferred])
            validate_inferred_ids(checked_rows[has_inferred_id], is_from_path)
        if not is_missing.any():
            return rows, notes
        is_missing = is_missing.reindex(rows.index, fill_value=False)
        if not self.missing_ids and (is_from_path or (is_inferred & (rows["patient"] != ""))[is_missing].all()):
            raise _build_pattern_error(rows, is_missing, "path_pattern" if is_from_path else "patient_pattern")
        rows, note = self._resolve_missing_ids(rows, is_missing)
        return rows, [*notes, note]

    def _resolve_missing_ids(self, rows: pd.DataFrame, is_missing: pd.Series) -> tuple[pd.DataFrame, str]:
        summary = f"{is_missing.sum():,} of {len(rows):,} rows have no patient id"
        if self.missing_ids == "exclude":
            return mark_excluded(rows, is_missing, "no patient id"), f"{summary}, and were excluded."
        if self.missing_ids == "separate":
            rows = rows.assign(patient=rows["patient"].mask(is_missing, rows["image"]))
            return rows, f"{summary}: each of them counts as its own patient."
        missing_values = rows["patient"][is_missing]
        choices = [
            "datamodule.missing_ids=exclude, to exclude these rows",
            "datamodule.missing_ids=separate, if each of these rows is a patient with no other image",
        ]
        if "_row" in rows and "_untagged" not in rows:  # the ids are from a column, not from DICOM tags
            choices.append("datamodule.columns.patient=null, to read all ids from the file names or DICOM tags")
        choices.append("'datamodule.path_pattern={patient}_{eye}', adapted to the paths, if there is no id column")
        if any(missing_values):
            choices.append("datamodule.id_format=verbatim, if these values are real ids")
        raise UserError(
            f"{create_row_locator(rows)(is_missing.idxmax())}: {summary} ({_format_missing_ids(missing_values)}), "
            "so they cannot be split by patient.\nFill in the ids, or give one of:\n  " + "\n  ".join(choices)
        )


def _format_missing_ids(values: pd.Series) -> str:
    counts = values.value_counts()
    return format_truncated_list(
        f"{count:,} {f'placeholder {value!r}' if value else 'blank'}" for value, count in counts.items()
    )


def _build_pattern_error(rows: pd.DataFrame, is_missing: pd.Series, pattern_key: str) -> UserError:
    """Describe the ids that `datamodule.<pattern_key>` failed to read from the paths."""
    return UserError(
        f"datamodule.{pattern_key} reads no patient id from the paths of {is_missing.sum():,} of {len(rows):,} images "
        f"({_format_missing_ids(rows['patient'][is_missing])}), such as {rows['image'][is_missing].iloc[0]}.\n"
        "Add a patient column, or say which part of the path is the id: for IMG_OD_0012.jpg, give "
        "'datamodule.path_pattern=*_{eye}_{patient}'. If these paths contain no id, give "
        "datamodule.missing_ids=exclude or datamodule.missing_ids=separate. If the values are real ids, give "
        "datamodule.id_format=verbatim."
    )


def _flag_candidates(rows: pd.DataFrame) -> pd.Series:
    """Flag the rows that could reach a split: those with a file name, a label and no reason for exclusion."""
    is_candidate = (rows["image"] != "") & (rows["label"] != "")
    return is_candidate & rows["_fault"].isna() if "_fault" in rows else is_candidate


def infer_patient_ids(rows: pd.DataFrame, names: pd.Series, pattern: str | None) -> tuple[pd.DataFrame, list[str]]:
    """Search `names` for the ids that neither the table nor the DICOM tags give. Return the rows and a note."""
    stated_ids = rows.get("patient", pd.Series("", rows.index, object))
    needs_id = (stated_ids == "") & (
        (stated_ids == "").all() | rows.get("_untagged", pd.Series(False, rows.index)).eq(True)
    )
    if "_fault" in rows:
        needs_id &= rows["_fault"].isna()
    if not needs_id.any():
        return rows.assign(patient=stated_ids), []
    inferred_ids, note = _parse_ids_from_names(names[needs_id], rows["image"][needs_id], pattern)
    if (stated_ids != "").any():
        note += f" That is for the {needs_id.sum():,} images with no patient in their tags."
    return rows.assign(patient=stated_ids.mask(needs_id, inferred_ids)), [Note(note, NoteKind.INFERRED_PATIENTS)]


def _parse_ids_from_names(names: pd.Series, images: pd.Series, pattern: str | None) -> tuple[pd.Series, str]:
    try:
        matches = [re.search(pattern, name, re.IGNORECASE) if pattern else None for name in names]
    except re.error as error:
        raise UserError(f"datamodule.patient_pattern is not a valid regular expression: {error}") from None
    patient_ids = [match and next(filter(None, match.groups()), match[0]) for match in matches]
    match_count = sum(map(bool, patient_ids))
    note = "Patients are unknown: each image counts as its own patient"
    if match_count:
        note = f"Patients were read from the file names of {match_count:,} of {len(patient_ids):,} images"
    ids_or_images = [patient_id or image for patient_id, image in zip(patient_ids, images, strict=True)]
    return pd.Series(ids_or_images, index=images.index, dtype=object), f"{note}."
