"""Split delimited text into records, and detect stray quotes that would merge rows or cells."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from fundus.core.errors import UserError

_REMEDY = (
    'A cell that starts with " continues up to the next ". Delete the quote, or replace a ditto mark with the value '
    "that it stands for. If the cell is intact, save the table as xlsx."
)


def parse_records(path: Path, text: str, separator: str, header_index: int) -> Iterator[Sequence[str]]:
    """Yield the records of `text`. `header_index` counts records, from 0."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    first_line, column_count, is_padded = 1, 0, False
    try:
        for index, record in enumerate(reader):
            if index == header_index:
                column_count = len(record)
                is_padded = f"{separator} " in text.split("\n", first_line)[first_line - 1]
            elif index > header_index and reader.line_num > first_line:
                if any(_has_merged_rows(cell, separator, column_count, is_padded) for cell in record):
                    raise UserError(
                        f'{path}, line {first_line}: a stray quote (") merges lines {first_line} to {reader.line_num} '
                        f"into one row.\n{_REMEDY}"
                    )
            elif len(record) < column_count and any(cell.strip(" ")[:1] == separator for cell in record):
                raise UserError(f'{path}, line {first_line}: stray quotes (") merge several cells into one.\n{_REMEDY}')
            yield record
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {first_line}: a quote is left open or misplaced ({error}).\n{_REMEDY}") from None


def _has_merged_rows(cell: str, separator: str, column_count: int, is_padded: bool) -> bool:
    """Whether a quoted `cell` holds table rows rather than text with line breaks.

    A separator before a space is punctuation, unless the header is padded in the same way (`is_padded`).
    """
    if "\n" not in cell:
        return False
    separator_count = cell.count(separator)
    if not is_padded and separator in ",;":
        separator_count -= cell.count(f"{separator} ")
    starts_with_lone_quote = cell.lstrip(" ")[0] in ("\n", separator)
    return separator_count >= column_count - 1 or (starts_with_lone_quote and separator in cell)
