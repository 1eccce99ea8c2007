"""Parse the dates of a table column, in any common format."""

import re
from typing import Literal

import pandas as pd

from fundus.cohort.cohort import RowLocator
from fundus.core.errors import UserError

DateOrder = Literal["dmy", "mdy"]

_YEAR_LAST = re.compile(r"(?:[^\W\d]+\W+)?(\d\d?)([./ -]) ?(\d\d?)\2 ?\d\d(\d\d)?(?!\d)")
_YEAR_LAST_WITHOUT_SEPARATORS = re.compile(r"^(?!(?:19|20)\d\d[01]\d[0-3]\d$)(\d\d)(\d\d)((?:19|20)\d\d)$")
_TIME = re.compile(r"[T ,]+\d{1,2}:\d\d.*$")


def parse_dates(cells: pd.Series, date_order: DateOrder | None, locate_row: RowLocator) -> pd.Series:
    """Return each cell as an ISO date, or blank. The order of day and month is inferred once for the whole column."""
    cells = cells.str.replace("_", "-").str.replace(_YEAR_LAST_WITHOUT_SEPARATORS, r"\1/\2/\3", regex=True)
    first_rows = {text: row for row, text in cells[cells != ""].drop_duplicates().items()}
    components = {
        text: (int(match[1]), int(match[3]), match[2]) for text in first_rows if (match := _YEAR_LAST.match(text))
    }
    day_first = any(first > 12 or separator == "." for first, _, separator in components.values())
    month_first = any(second > 12 for _, second, _ in components.values())
    ambiguous_dates = [
        text for text, (first, second, _) in components.items() if first != second and max(first, second) <= 12
    ]
    if ambiguous_dates and not date_order and day_first == month_first:
        example = ambiguous_dates[0]
        raise UserError(
            f"{locate_row(first_rows[example])}: {example!r} is ambiguous: the day or the month may be first. "
            "Give datamodule.date_order=dmy or datamodule.date_order=mdy."
        )
    day_first = date_order == "dmy" if date_order else day_first
    iso_dates = {"": ""}
    for text, row in first_rows.items():
        timestamp = pd.to_datetime(
            _TIME.sub("", text), errors="coerce", format="mixed", dayfirst=day_first and text in components
        )
        if not 1900 <= timestamp.year <= 2200 or re.fullmatch(r"\d{5,7}", text):
            raise UserError(f"{locate_row(row)}: {text!r} is no date. Write it as 2019-12-31.")
        iso_dates[text] = timestamp.strftime("%Y-%m-%d")
    return cells.map(iso_dates)
