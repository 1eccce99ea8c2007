"""Parse laterality (left or right eye) from cells and from column names."""

import re
import unicodedata
from collections.abc import Collection, Mapping

import pandas as pd

from fundus.cohort.labels.label import normalize_text

LEFT, RIGHT = "left", "right"
EYE_ALIASES = dict.fromkeys(["l", "le", "os", "left eye"], LEFT) | dict.fromkeys(["r", "re", "od", "right eye"], RIGHT)
EYE_PATTERN = "left|right|od|os|le|re|l|r"

_EYE_IN_COLUMN_NAME = re.compile(rf"(?:^|[\W_]+)({EYE_PATTERN})(?:[\W_]?eye)?(?:[\W_]+|$)")

EyeColumnPairs = dict[str, tuple[str, str]]  # the columns for the left and the right eye, by the name that they share


def normalize_eyes(cells: pd.Series) -> pd.Series:
    """Normalize each spelling of an eye to `left` or `right`. Other values are only lower-cased."""
    words = {
        cell: normalize_text(unicodedata.normalize("NFKC", cell).replace("_", " ").replace(".", ""))
        for cell in cells.unique()
    }
    return cells.map({cell: EYE_ALIASES.get(word, word) for cell, word in words.items()})


def _strip_eye(column: str) -> str:
    """Map `left_image`, `Image (OS)` and a bare `left` to `image`."""
    match = _EYE_IN_COLUMN_NAME.search(column)
    if not match:
        return column
    return " ".join(filter(None, [column[: match.start()], column[match.end() :]])) or "image"


def find_eye_column_pairs(columns: Collection[str], declared_pairs: Mapping[str, tuple[str, str]]) -> EyeColumnPairs:
    """Return `declared_pairs`, and the columns whose names differ only in the eye and have no eye-less column."""
    columns_by_name: dict[str, dict[str, str]] = {}
    normalized_pairs = {
        normalize_text(name): (normalize_text(left), normalize_text(right))
        for name, (left, right) in declared_pairs.items()
    }
    for column in sorted(set(columns).difference(*normalized_pairs.values())):
        if match := _EYE_IN_COLUMN_NAME.search(column):
            columns_by_name.setdefault(_strip_eye(column), {})[EYE_ALIASES.get(match[1], match[1])] = column
    pairs = {
        name: (columns_by_eye[LEFT], columns_by_eye[RIGHT])
        for name, columns_by_eye in columns_by_name.items()
        if len(columns_by_eye) == 2 and name not in columns
    }
    return pairs | normalized_pairs


def expand_rows_by_eye(table: pd.DataFrame, pairs: EyeColumnPairs, eye_column: str) -> pd.DataFrame:
    """Return one row per eye, under the original row number. Columns outside `pairs` are copied to both rows."""
    shared_columns = table.drop(columns=[column for pair in pairs.values() for column in pair])
    eye_tables = [
        shared_columns.assign(**{name: table[pair[eye_index]] for name, pair in pairs.items()} | {eye_column: eye})
        for eye_index, eye in enumerate((LEFT, RIGHT))
    ]
    return pd.concat(eye_tables).sort_index(kind="stable")
