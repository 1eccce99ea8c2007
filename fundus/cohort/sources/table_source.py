"""`datamodule=table`: a cohort from a label table."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import pandas as pd

from fundus.cohort.cohort import Cohort, create_row_locator
from fundus.cohort.labels.label import UNGRADABLE, normalize_text
from fundus.cohort.sources.column_labels import ColumnLabelSource
from fundus.cohort.sources.file_lookup import find_files, flag_system_files
from fundus.cohort.sources.file_metadata import (
    describe_image_types,
    mark_excluded,
    merge_file_metadata,
    read_file_metadata,
)
from fundus.cohort.sources.image_matching import join_rows_to_images, list_images_with_metadata
from fundus.cohort.sources.patient_ids import PatientIdOptions
from fundus.cohort.tabular import laterality
from fundus.cohort.tabular.table_reader import HeaderSpec, read_table_file
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.spec import AbsolutePath, Spec
from fundus.core.walk import SYSTEM_FILE_REASON

_IMAGE_COLUMN_HINT = (
    "Name the column of file names with datamodule.columns.image=. If there is none, name the patients' column with "
    "datamodule.columns.patient=, and have DICOM files or a 'datamodule.path_pattern={patient}_{eye}'."
)
_PATIENT_COLUMN_NAME = re.compile(
    r"((patient|pat|pt|subject|subj|participant|person|case|study)[ _.-]?(id|no|nr|num|number|code|name)"
    r"|patients?|subject|participant|person|mrn|pid|id)\.?$"
)


class TableColumns(Spec):
    """The table's name for each standard column. None means that the table has no such column."""

    image: str
    patient: str | None
    label: str | None
    split: str | None
    eye: str | None
    date: str | None
    site: str | None


class TableSource(ColumnLabelSource, PatientIdOptions):
    kind: Literal["table"]
    path: AbsolutePath
    images: AbsolutePath | None
    encoding: str
    tab: str | None = None
    columns: TableColumns
    sides: dict[str, tuple[str, str]] = {}  # by column name: the table's columns for the left and the right eye
    patient_labels: bool = False  # allow one label to apply to both eyes
    path_pattern: str | None = None

    def read(self) -> Cohort:
        return self._read_cohort(read_labels=True)

    def read_unlabeled(self) -> Cohort:
        return self._read_cohort(read_labels=False)

    def apply_model_rules(self, rules: dict[str, str]) -> "TableSource":
        if not rules or self.by_columns:
            return self
        source, table = self._copy_with_rules(rules), self._load_table(self.path)
        available_columns = {*table, *laterality.find_eye_column_pairs(table.columns, self.sides)}
        required_columns = source.get_label_columns().keys()
        has_label_column = normalize_text(self.columns.label or "") in available_columns - required_columns
        return source if required_columns <= available_columns and not has_label_column else self

    def _copy_with_rules(self, rules: dict[str, str]) -> Self:
        findings = {name: rule for name, rule in rules.items() if name != UNGRADABLE}
        return self.model_copy(update={"rules": findings, "ungradable": self.ungradable or rules.get(UNGRADABLE)})

    def _read_cohort(self, read_labels: bool) -> Cohort:
        root = self.images or self.path.parent
        rows = self._build_rows(self._load_table(self.path), self.path, root, read_labels)
        return self._finalize_cohort(rows, root, validate_ids=read_labels)

    def _finalize_cohort(self, rows: pd.DataFrame, root: Path, validate_ids: bool) -> Cohort:
        rules = self.rules | ({UNGRADABLE: self.ungradable} if self.rules and self.ungradable else {})
        rule_summary = "; ".join(f"{name} where {rule}" for name, rule in rules.items())
        if "patient" not in rows or (rows["patient"] == "").all():
            self._reject_undeclared_patient_column(rows)
        rows, notes = self.assign_patients(rows, rows["image"], validate_ids)
        cohort = replace(self._build_cohort(rows, root, str(self.path), self.by_columns), rules=rules)
        if rule_summary:
            cohort = cohort.add_notes(f"Findings were made by rule: {rule_summary}.")
        return cohort.add_notes(*notes, *describe_image_types(rows))

    def _load_table(self, path: Path) -> pd.DataFrame:
        return self._load_table_with_aliases(path, [])

    def _load_table_with_aliases(self, path: Path, image_aliases: list[str]) -> pd.DataFrame:
        if path.is_dir():
            raise UserError(f"{path} is a directory. Give the table in it, or use datamodule=folders.")
        image_column = self.sides.get(self.columns.image, [self.columns.image])[0]
        header_spec = HeaderSpec(
            [image_column, *image_aliases, *filter(None, [self.columns.patient])], _IMAGE_COLUMN_HINT
        )
        return read_table_file(path, header_spec, self.encoding, "datamodule.encoding", self.tab)

    def _build_rows(self, table: pd.DataFrame, path: Path, root: Path, read_labels: bool = True) -> pd.DataFrame:
        """Return one row per image, with the standard column names and the metadata of its file."""
        for column in (name for pair in self.sides.values() for name in pair):
            self._require_column(table, normalize_text(column), "datamodule.sides")
        eye_pairs, image_column = (
            laterality.find_eye_column_pairs(table.columns, self.sides),
            normalize_text(self.columns.image),
        )
        label_columns = list(self.get_label_columns())
        if not self.by_columns:
            label_columns.append(normalize_text(self.columns.label or ""))
        if image_column in eye_pairs or (image_column not in table and eye_pairs.keys() & label_columns):
            self._reject_patient_level_labels([name for name in label_columns if read_labels and name in table], path)
            table, eye_pairs = (
                laterality.expand_rows_by_eye(table, eye_pairs, normalize_text(self.columns.eye or "eye")),
                {},
            )
        locations = pd.DataFrame({"_sheet": str(path), "_row": table.index})
        table = table.reset_index(drop=True)
        if image_column in table:
            table[image_column] = self._resolve_files(table[image_column], root)
            metadata = self._read_metadata(table[image_column], root)
            stated_eyes = table.get(
                normalize_text(self.columns.eye or ""), metadata.get("eye", pd.Series("", table.index))
            )
            for name in eye_pairs.keys() & label_columns:
                table[name] = (
                    _select_eye_cells(table, eye_pairs[name], laterality.normalize_eyes(stated_eyes), locations)
                    if read_labels
                    else ""
                )
        rows = self._rename_columns(table).join(locations)
        rows = self._add_label_column(rows, table) if read_labels else rows.assign(label="")
        if image_column in table:
            rows = mark_excluded(rows, flag_system_files(rows["image"]), SYSTEM_FILE_REASON)
            rows = mark_excluded(rows, _flag_footers(rows, root), "no patient id and no file")
        else:
            files = list_images_with_metadata(root, self.path_pattern)
            if files.empty and "patient" in rows:
                raise UserError(
                    f"{root} has no images to join the rows of {path} to. Give their directory with "
                    f"datamodule.images=, or name one of the columns {format_truncated_list(table.columns, 20)} as "
                    "the file name with datamodule.columns.image=."
                )
            if "patient" not in files or "patient" not in rows:
                raise UserError(
                    f"{path} has no column named {image_column!r}; it has {format_truncated_list(table.columns, 20)}.\n"
                    f"{_IMAGE_COLUMN_HINT}"
                )
            rows, files = self.normalize_ids(rows), self.normalize_ids(files)
            rows = join_rows_to_images(rows, files, self.date_order, self.patient_labels or not read_labels)
            metadata = files.set_index("image").reindex(rows["image"]).fillna("").set_axis(rows.index)
        if "patient" not in rows and "patient" not in (self.path_pattern or ""):
            self._reject_undeclared_patient_column(rows)  # DICOM ids are often anonymized per file
        return merge_file_metadata(rows, metadata.drop(columns=self._list_disabled_columns(), errors="ignore"))

    def _resolve_files(self, names: pd.Series, root: Path) -> pd.Series:
        return find_files(names, root)

    def _read_metadata(self, images: pd.Series, root: Path) -> pd.DataFrame:
        return read_file_metadata(images, root, self.path_pattern)

    def _list_disabled_columns(self) -> list[str]:
        return [
            standard_name
            for standard_name, table_name in self.columns.model_dump().items()
            if not table_name and standard_name != "patient"
        ]

    def _add_label_column(self, rows: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
        for column, key in self.get_label_columns().items():
            self._require_column(table, column, f"datamodule.{key}")
        if not self.by_columns and "label" not in rows:
            raise UserError(
                f"{self.path} has no label column; it has {format_truncated_list(table.columns, 20)}.\nName it with "
                "datamodule.columns.label=, name 0/1 columns with 'datamodule.findings=[dr,amd]', or turn grades "
                "into a finding with 'datamodule.rules={referable: grade >= 2}'."
            )
        return self.assign_labels(rows, table, create_row_locator(rows))

    def _reject_patient_level_labels(self, columns: list[str], path: Path) -> None:
        if columns and not self.patient_labels:
            raise UserError(
                f"{path} has a row for both eyes, but one column {columns[0]!r}, so a healthy eye would get the "
                f"label of its fellow eye.\n"
                f"Name each eye's column with 'datamodule.sides={{{columns[0]}: [LEFT, RIGHT]}}', "
                "or give datamodule.patient_labels=true if the label applies to both."
            )

    def _rename_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        column_names = self.columns.model_dump()
        for standard_name, table_name in column_names.items():
            if table_name and normalize_text(table_name) != standard_name:
                self._require_column(table, normalize_text(table_name), f"datamodule.columns.{standard_name}")
        columns = {
            standard_name: table[normalize_text(table_name)]
            for standard_name, table_name in column_names.items()
            if table_name and normalize_text(table_name) in table
        }
        reserved_names = {
            *column_names,
            *(normalize_text(table_name) for table_name in column_names.values() if table_name),
        }
        return pd.DataFrame(
            columns | {name.lstrip("_"): table[name] for name in table if name.lstrip("_") not in reserved_names}
        )

    def _require_column(self, table: pd.DataFrame, column: str, key: str) -> None:
        if column not in table:
            raise UserError(
                f"{key} names {column!r}, but {self.path} has only {format_truncated_list(table.columns, 20)}."
            )

    def _reject_undeclared_patient_column(self, rows: pd.DataFrame) -> None:
        candidates = [name for name in rows if name != "patient" and _PATIENT_COLUMN_NAME.match(name)]
        if candidates and self.columns.patient:
            raise UserError(
                f"{self.path} has no patient column, but {candidates[0]!r} looks like one. Without it, a patient's "
                f"eyes could be in two splits.\nGive 'datamodule.columns.patient={candidates[0]}', "
                "or datamodule.columns.patient=null if it does not identify patients."
            )


def _flag_footers(rows: pd.DataFrame, root: Path) -> pd.Series:
    """Flag totals and footnotes: rows with neither a patient id nor a file, in a table whose other rows have both."""
    is_blank = rows.get("patient", pd.Series("", rows.index)) == ""
    if not is_blank.any() or not any(os.path.isfile(root / name) for name in rows["image"][~is_blank]):
        return pd.Series(False, rows.index)
    return is_blank & (rows["image"] != "") & ~rows["image"].map(lambda name: os.path.isfile(root / name))


def _select_eye_cells(table: pd.DataFrame, pair: tuple[str, str], eye: pd.Series, locations: pd.DataFrame) -> pd.Series:
    """For each row, select the cell from the column of `pair` that belongs to its `eye`."""
    if unknown_rows := list(eye.index[~eye.isin([laterality.LEFT, laterality.RIGHT])]):
        raise UserError(
            f"{create_row_locator(locations)(unknown_rows[0])}: the label is in {pair[0]!r} or {pair[1]!r}, "
            "but the eye is not left or right. Name its column with datamodule.columns.eye=, or give "
            "'datamodule.path_pattern={patient}_{eye}'."
        )
    return table[pair[0]].where(eye == laterality.LEFT, table[pair[1]])
