"""The `predictions.csv` of `fundus predict`, which is appended row by row so that a killed run can resume."""

import csv
import io
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path

from fundus.core.files import open_atomic
from fundus.core.tables import escape_formula, unescape_formula
from fundus.inference.screener import Screening

DIGEST_COLUMN = "sha256"

Row = dict[str, str]

_SCREENING_COLUMNS = ("status", "decision", "reason", "priority", "clarity")


def build_row(name: str, screening: Screening, digest: str) -> Row:
    cells = {f"p_{class_name}": value for class_name, value in screening.probabilities.items()}
    cells |= {column: getattr(screening, column) for column in _SCREENING_COLUMNS}
    formatted_cells = {column: str(value) for column, value in cells.items() if value is not None}
    return {"image": name, **formatted_cells, DIGEST_COLUMN: digest}


class ScreeningFile:
    """One row for each of `names`, in that order."""

    def __init__(self, path: Path, classes: Sequence[str], names: Sequence[str]) -> None:
        self.path, self.names = path, names
        self.counts = Counter[tuple[str, str]]()  # the rows written, by status and decision
        self._columns = ["image", "patient", "split", *(f"p_{name}" for name in classes), *_SCREENING_COLUMNS]
        self.has_digests = next(self._read_records(), None) != self._columns

    @property
    def _header(self) -> list[str]:
        return [*self._columns, DIGEST_COLUMN] if self.has_digests else self._columns

    def read_rows(self, finished: bool) -> Iterator[Row]:
        """Yield the rows up to the first invalid one. Unless `finished`, omit the last, which may be truncated."""
        records, header = self._read_records(), self._header
        if next(records, None) != header:
            return
        for name, (record, _) in zip(self.names, pairwise(chain(records, [[]] if finished else [])), strict=False):
            cells = [unescape_formula(cell) for cell in record]
            if len(cells) != len(header) or _encode_line(cells[:1]) != _encode_line([name]):
                return
            yield dict(zip(header, cells, strict=True))

    def rewrite_rows(self, row_count: int, replaced_names: Container[str], replacements: Iterator[Row]) -> None:
        """Atomically keep the first `row_count` rows, taking those of `replaced_names` from `replacements`."""
        with open_atomic(self.path) as file:
            file.write(_encode_line(self._header))
            for name, row in zip(self.names, islice(self.read_rows(finished=True), row_count), strict=False):
                file.write(self._encode_row(next(replacements) if name in replaced_names else row))

    def append_rows(self, rows: Iterable[Row]) -> None:
        with open(self.path, "ab") as file:
            for row in rows:
                file.write(self._encode_row(row))
                file.flush()
            os.fsync(file.fileno())

    def discard_rows(self) -> None:
        self.path.unlink()
        self.has_digests = True

    def _encode_row(self, row: Row) -> bytes:
        self.counts[row["status"], row["decision"]] += 1
        return _encode_line([row.get(column, "") for column in self._header])

    def _read_records(self) -> Iterator[list[str]]:
        with (
            suppress(FileNotFoundError, csv.Error),
            open(self.path, encoding="utf-8", errors="replace", newline="") as file,
        ):
            yield from csv.reader(file)


def _encode_line(cells: Sequence[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(map(escape_formula, cells))  # the default CRLF terminator makes it quote both CR and LF
    return f"{text.getvalue()[:-2]}\n".encode(errors="backslashreplace")
