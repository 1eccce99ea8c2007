"""Read and validate a `predictions.csv` written by any program."""

from pathlib import Path

import numpy as np
import pandas as pd

from fundus.cohort.labels.label import BINARY_SPELLINGS, normalize_text
from fundus.cohort.patient_keys import get_patient_keys
from fundus.cohort.splits.predefined_splits import SPLIT_NAMES
from fundus.cohort.tabular.table_reader import HeaderSpec, read_table_file
from fundus.core.errors import UserError
from fundus.core.tables import unescape_formula
from fundus.stats.predictions import RELIT_DECISION, BoolArray, FloatArray

_PROBABILITY_SUM_TOLERANCE = 0.02  # allows for rounding in the saved probabilities of exclusive classes


class PredictionsFile:
    def __init__(self, path: Path, encoding: str = "utf-8") -> None:
        self.path = path
        self._table = table = read_table_file(
            path, HeaderSpec(["image"], "Add a column of that name."), encoding, "encoding"
        )
        self.classes = tuple(name[2:] for name in table if name.startswith("p_"))
        labeled_classes = [name[2:] for name in table if name.startswith("y_")]
        if not self.classes or not labeled_classes:
            raise UserError(f"{path}, header: at least one p_<class> and one y_<class> column are required.")
        for name in ("image", "patient", "split", *(f"p_{name}" for name in labeled_classes)):
            if name not in table:
                raise UserError(f"{path}, header: the column {name} is missing. {_COLUMN_HINTS.get(name, '')}".strip())
            self._reject_invalid_rows(name, table[name] == "", f"it cannot be blank. {_COLUMN_HINTS.get(name, '')}")
        self._reject_invalid_rows("image", table["image"].duplicated(), "it duplicates an earlier row.")
        self.rows = table[[name for name in table if name[:2] not in ("p_", "y_")]]
        self.rows = self.rows.assign(split=[SPLIT_NAMES.get(name, name) for name in table["split"].map(normalize_text)])
        patients = get_patient_keys(self.rows)
        is_split_conflict = self.rows["split"] != self.rows["split"].groupby(patients).transform("first")
        self._reject_invalid_rows("patient", is_split_conflict, "an earlier row has this patient in another split.")
        self.p = np.column_stack([self._parse_probabilities(f"p_{name}") for name in self.classes])
        self.y = np.column_stack([self._parse_labels(f"y_{name}") for name in self.classes])

    @property
    def is_multiclass(self) -> bool:
        return len(self.classes) > 1 and not self._find_nonexclusive_rows().any()

    def read_multiclass_targets(self) -> FloatArray:
        self._reject_invalid_rows(
            "image",
            self._find_nonexclusive_rows(),
            "exclusive classes require exactly one positive label, and probabilities that sum to 1.",
        )
        return self._infer_exclusive_labels()

    def read_relit_decisions(self) -> BoolArray:
        """Return the classes that the column `relit_decision` names, shaped as `p`. The column is optional."""
        if RELIT_DECISION in self.rows:
            is_valid = [_split_decision(text).issubset(self.classes) for text in self.rows[RELIT_DECISION]]
            self._reject_invalid_rows(
                RELIT_DECISION, ~np.array(is_valid, bool), "it must be blank, or class names joined by |."
            )
        return parse_relit_decisions(self.rows, self.classes)

    def _infer_exclusive_labels(self) -> FloatArray:
        """Fill unknown labels: with 0 if another class is positive, or else with 1 if only one class is unknown."""
        has_positive, is_unknown = (self.y == 1).any(axis=1, keepdims=True), np.isnan(self.y)
        is_determined = has_positive | (is_unknown.sum(axis=1, keepdims=True) == 1)
        return np.where(is_unknown & is_determined, ~has_positive, self.y)

    def _find_nonexclusive_rows(self) -> BoolArray:
        labels = self._infer_exclusive_labels()
        has_invalid_sum = np.abs(self.p.sum(axis=1) - 1) > _PROBABILITY_SUM_TOLERANCE
        return has_invalid_sum | ((labels.sum(axis=1) != 1) & ~np.isnan(labels).all(axis=1))

    def _parse_probabilities(self, column: str) -> FloatArray:
        text = self._table[column].str.replace(",", ".")
        self._reject_invalid_rows(
            column, ~pd.to_numeric(text, errors="coerce").between(0, 1), "a probability must be between 0 and 1."
        )
        return text.to_numpy(float)  # round-trips exactly, unlike `to_numeric`

    def _parse_labels(self, column: str) -> FloatArray:
        if column not in self._table:
            return np.full(len(self._table), np.nan)
        normalized_labels = self._table[column].str.casefold().map(BINARY_SPELLINGS | {"na": "?", "nan": "?"})
        self._reject_invalid_rows(column, normalized_labels.isna(), "a label must be 1, 0, or blank for unknown.")
        return normalized_labels.map({"1": 1.0, "0": 0.0}).to_numpy(float)

    def _reject_invalid_rows(self, column: str, is_invalid: pd.Series | BoolArray, requirement: str) -> None:
        if len(row_numbers := self._table.index[is_invalid]):
            value = self._table[column][row_numbers[0]]
            raise UserError(f"{self.path}, row {row_numbers[0]}: {column} is {value!r}, but {requirement}".strip())


def parse_relit_decisions(rows: pd.DataFrame, classes: tuple[str, ...]) -> BoolArray:
    """Parse the column `relit_decision` into a mask of shape (images, classes), all False if it is missing."""
    if RELIT_DECISION not in rows:
        return np.zeros((len(rows), len(classes)), bool)
    decisions = [[name in names for name in classes] for names in map(_split_decision, rows[RELIT_DECISION])]
    return np.array(decisions, bool).reshape(len(rows), len(classes))


def _split_decision(text: str) -> set[str]:
    return set(unescape_formula(text).split("|")) - {""}


_COLUMN_HINTS = {
    "patient": "Intervals resample patients; if they are unknown, repeat the image's name.",
    "split": "Write test, or val for rows that may set the thresholds.",
}
