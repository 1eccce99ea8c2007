"""Write CSV files with protection against spreadsheet formula injection."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from fundus.core.files import write_atomic

if TYPE_CHECKING:
    import pandas as pd

# A leading apostrophe marks a cell as text. Signed numbers, such as a refraction, are not escaped.
_FORMULA = re.compile(r"(?![+-]\d*[.,]?\d+\Z)'*[=+\-@\t\r]")


def escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def format_csv(table: "pd.DataFrame") -> str:
    escaped_table = table.copy()
    for column in table.select_dtypes(exclude="number"):
        escaped_table[column] = table[column].map(escape_formula)
    return escaped_table.rename(columns=escape_formula).to_csv(index=False, lineterminator="\n")


def write_csv(path: Path, table: "pd.DataFrame", *, private: bool = False) -> None:
    write_atomic(path, format_csv(table), private=private)
