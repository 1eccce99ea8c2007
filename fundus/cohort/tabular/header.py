"""Resolve a table's column names, and diagnose a header that is missing or spans several rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from fundus.cohort.labels.label import normalize_text
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.tables import unescape_formula

_FILE_NAME = re.compile(r"\w\.+(?:jpe?g|png|tiff?|bmp|dcm)\b", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?")
_MERGE_ROWS = "Merge them into one row with a distinct name for each column, such as left_label and right_label."


def normalize_names(cells: Sequence[str]) -> list[str]:
    return [normalize_text(unescape_formula(cell)) for cell in cells]


def resolve_column_names(path: Path, rows: Sequence[Sequence[str]], header_index: int, key_column: str) -> list[str]:
    """Return the names in `rows[header_index]`, where a blank cell takes the name above it.

    `rows` are the first rows of the table, and `key_column` is the name by which the header was found.
    """
    names, first_index = normalize_names(rows[header_index]), header_index
    while first_index > 0 and any(upper_names := normalize_names(rows[first_index - 1])[1:]):
        first_index -= 1
        upper_names.insert(0, "")  # the first cell above a header is a title
        names = [name or upper for name, upper in zip(names, [*upper_names, *[""] * len(names)], strict=False)]
    if header_index + 1 < len(rows) and _is_subheader(names, normalize_names(rows[header_index + 1]), key_column):
        raise UserError(f"{path}: the header spans rows {first_index + 1} to {header_index + 2}. {_MERGE_ROWS}")
    if repeated := sorted(name for name, count in Counter(names).items() if name and count > 1):
        remedy = "Rename one."
        if first_index < header_index:
            remedy = f"The header spans rows {first_index + 1} to {header_index + 1}. {_MERGE_ROWS}"
        raise UserError(f"{path} has more than one column named {format_truncated_list(repeated)}. {remedy}")
    return names


def _is_subheader(names: list[str], cells: list[str], key_column: str) -> bool:
    """Whether `cells` name the columns of a group: they have no key, no number, and text below an unnamed column."""
    columns = list(zip_longest(names, cells, fillvalue=""))
    name_counts = Counter(names)
    return (
        all(cell in ("", name) for name, cell in columns if name == key_column)
        and not any(_NUMBER.fullmatch(cell) or _FILE_NAME.search(cell) for cell in cells)
        and any(cell and (not name or name_counts[name] > 1) for name, cell in columns)
    )


def reject_missing_header(path: Path, lines: Sequence[str]) -> None:
    """Raise a UserError if the first of the non-empty `lines` is a data row.

    A data row has a file name, or digits in the same cells as the next row.
    """
    has_digits = [[bool(re.search(r"\d", cell)) for cell in re.split(r"[,;|\s]+", line)] for line in lines[:2]]
    resembles_next_row = (
        len(lines) > 1 and has_digits[0] == has_digits[1] and len(has_digits[0]) > 1 and any(has_digits[0])
    )
    if lines and (_FILE_NAME.search(lines[0]) or resembles_next_row):
        raise UserError(
            f"{path} has no header row: it starts with the data {lines[0][:200]!r}.\n"
            "Add a first row that names each column, such as image and label, with the separator of the other rows."
        )
