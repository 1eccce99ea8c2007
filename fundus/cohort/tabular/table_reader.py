"""Read delimited text or a workbook into a DataFrame of strings, indexed by spreadsheet row number."""

import csv
import io
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from fundus.cohort.labels.label import normalize_text
from fundus.cohort.tabular import workbook
from fundus.cohort.tabular.delimited_text import parse_records
from fundus.cohort.tabular.header import reject_missing_header, resolve_column_names
from fundus.cohort.tabular.laterality import find_eye_column_pairs
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.tables import unescape_formula

MAX_BYTES = 1_000_000_000
MAX_ROWS = 5_000_000
_MAX_HEADER_ROW = 50
_SEPARATORS = ",;\t|"

Rows = Iterator[Sequence[str]]


@dataclass(frozen=True)
class HeaderSpec:
    """Identifies the header row by its key `columns`, in order of preference. `remedy` is shown if there is none."""

    columns: Sequence[str]
    remedy: str

    def find_header(self, rows: Sequence[Sequence[str]]) -> tuple[int, int] | None:
        """Return the index of the matching key column and the index of the header row, or None.

        The column index `len(columns)` means a per-eye pair for `columns[0]`, such as `left_image` and `right_image`.
        """
        cells = [set(map(normalize_text, row)) for row in rows]
        candidates: list[tuple[Sequence[Container[str]], str]] = [(cells, name) for name in self.columns]
        candidates.append(([find_eye_column_pairs(row, {}) for row in cells], self.columns[0]))
        for column_index, (names_by_row, column) in enumerate(candidates):
            for row_index, names in enumerate(names_by_row):
                if normalize_text(column) in names:
                    return column_index, row_index
        return None

    def build_missing_error(self, path: Path, lines: Sequence[str]) -> UserError:
        """Describe a table without the key column. `lines` are its first non-empty lines."""
        reject_missing_header(path, lines)
        first_line = lines[0] if lines else ""
        return UserError(
            f"{path} has no column named {self.columns[0]!r}. It starts with: {first_line[:200]!r}\n{self.remedy}"
        )


def read_table_file(
    path: Path,
    header_spec: HeaderSpec,
    encoding: str = "utf-8",
    encoding_key: str | None = None,
    tab: str | None = None,
) -> pd.DataFrame:
    """Read a table, with lower-case column names. Errors name `encoding_key` as the setting for `encoding`."""
    if path.is_dir():
        raise UserError(f"There is no sheet at {path}: it is a directory.")
    if not path.is_file():
        raise UserError(f"There is no sheet at {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} exceeds the size limit for a table ({MAX_BYTES // 10**9} GB).")
    if path.suffix.lower() in workbook.SUFFIXES:
        cells, position = _read_workbook_rows(path, header_spec, tab)
    else:
        cells, position = _parse_text_rows(path, _read_text(path, encoding, encoding_key), header_spec)
    return _build_table(path, header_spec, cells, position)


def _build_table(path: Path, header_spec: HeaderSpec, cells: Rows, position: tuple[int, int]) -> pd.DataFrame:
    """Build the table from `cells`. `position` is the result of `header_spec.find_header`."""
    column_index, header_index = position
    first_rows = list(islice(cells, header_index + 2))
    key_column = normalize_text(header_spec.columns[column_index % len(header_spec.columns)])
    header = resolve_column_names(path, first_rows, header_index, key_column)
    data_rows = enumerate(chain(first_rows[header_index + 1 :], cells), header_index + 2)
    header_row = first_rows[header_index]  # concatenated exports repeat it
    numbered_rows = ((row_number, row) for row_number, row in data_rows if "".join(row).strip() and row != header_row)
    rows = {}
    for row_number, row in numbered_rows:
        if "".join(row[len(header) :]).strip():
            raise UserError(
                f"{path}, row {row_number}: more cells than the header has. "
                "Quote cells that contain the separator, and join findings with |."
            )
        rows[row_number] = [unescape_formula(cell.strip()) for cell in row[: len(header)]] + [""] * (
            len(header) - len(row)
        )
    if not rows:
        raise UserError(f"{path} has a header but no rows.")
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=header, dtype=object)
    return table.loc[:, [bool(name) for name in header]]


def _read_workbook_rows(path: Path, header_spec: HeaderSpec, tab: str | None) -> tuple[Rows, tuple[int, int]]:
    worksheets = workbook.read_worksheets(path, tab, MAX_BYTES)
    positions = {
        name: position
        for name, rows in worksheets.items()
        if (position := header_spec.find_header(rows[:_MAX_HEADER_ROW]))
    }
    if not positions:
        raise header_spec.build_missing_error(
            path, [", ".join(row) for rows in worksheets.values() for row in rows[:_MAX_HEADER_ROW] if any(row)]
        )
    best_names = [name for name in positions if positions[name][0] == min(positions.values())[0]]
    if len(best_names) > 1:
        raise UserError(
            f"{path} has a matching table in the worksheets {format_truncated_list(map(repr, best_names))}. "
            "Select one with datamodule.tab=."
        )
    return iter(worksheets[best_names[0]]), positions[best_names[0]]


def _read_text(path: Path, encoding: str, encoding_key: str | None) -> str:
    with open(path, "rb") as file:
        if sum(block.count(b"\n") for block in iter(partial(file.read, 2**20), b"")) > MAX_ROWS + _MAX_HEADER_ROW:
            raise UserError(f"{path} has more rows than the limit for a table ({MAX_ROWS:,}).")
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        hint = f", or name its encoding, as in {encoding_key}=cp1252 or {encoding_key}=utf-16" if encoding_key else ""
        raise UserError(f"{path} is not {encoding} text. Save it as CSV (UTF-8){hint}.") from None


def _parse_text_rows(path: Path, text: str, header_spec: HeaderSpec) -> tuple[Rows, tuple[int, int]]:
    """Parse `text` with the separator that yields the preferred key column and then the most columns."""
    lines = list(islice(io.StringIO(text[:100_000]), _MAX_HEADER_ROW))
    is_delimited = not set(_SEPARATORS).isdisjoint("".join(lines))
    candidates = []
    for separator in _SEPARATORS if is_delimited else ", ":
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        if position := header_spec.find_header(rows):
            candidates.append((position, -len(rows[position[1]]), separator))
    if not candidates:
        raise header_spec.build_missing_error(path, [line.strip() for line in lines if line.strip()])
    position, _, separator = min(candidates, key=lambda candidate: candidate[:2])
    return parse_records(path, text, separator, position[1]), position
