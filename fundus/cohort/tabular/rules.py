"""A rule turns columns into a finding: `grade >= 2`, or `grade >= 2 or oedema == yes`."""

import operator
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from fundus.cohort.cohort import RowLocator
from fundus.cohort.labels.label import BINARY_SPELLINGS, normalize_text
from fundus.core.errors import UserError

_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_COMPARISON_PATTERN = re.compile(rf"([^<>=!]+?) ?({'|'.join(_OPERATORS)}) ?([^<>=!]+)")
_UNKNOWN = 0.5  # three-valued logic: "and" is the minimum of its operands, and "or" the maximum


class Comparison(NamedTuple):
    column: str
    operator: str
    value: str


@dataclass(frozen=True)
class Rule:
    any_of: tuple[tuple[Comparison, ...], ...]  # "and" binds more tightly than "or"

    @classmethod
    def parse(cls, text: str) -> "Rule":
        def parse_comparison(clause: str) -> Comparison:
            if not (match := _COMPARISON_PATTERN.fullmatch(clause)):
                raise ValueError(f"{text!r} is no rule. Write one as: grade >= 2 or oedema == yes")
            comparison = Comparison(match[1], match[2], match[3].strip("'\""))
            if comparison.operator not in ("=", "==", "!=") and np.isnan(parse_number(comparison.value)):
                raise ValueError(
                    f"{text!r}: {comparison.operator} needs a number. For words, write grade == a or grade == b"
                )
            return comparison

        return cls(
            tuple(tuple(map(parse_comparison, term.split(" and "))) for term in normalize_text(text).split(" or "))
        )

    @property
    def comparisons(self) -> list[Comparison]:
        return [comparison for conjunction in self.any_of for comparison in conjunction]

    def evaluate_rows(self, table: pd.DataFrame, locate_row: RowLocator | None) -> pd.Series:
        """Return `1`, `0`, or `?` (undetermined because of a blank cell) for each row.

        Text in a numeric comparison raises UserError, or is false if `locate_row` is None.
        """
        conjunction_values = [
            np.min(
                [_evaluate_comparison(comparison, table[comparison.column], locate_row) for comparison in conjunction],
                axis=0,
            )
            for conjunction in self.any_of
        ]
        return pd.Series(np.max(conjunction_values, axis=0), table.index).map({1: "1", 0: "0", _UNKNOWN: "?"})


def parse_number(text: str) -> float:
    """NaN for text that is neither a number nor a spelling of yes or no."""
    text = BINARY_SPELLINGS.get(text, text).replace(",", ".")
    return float(text) if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d\d?)?", text) else np.nan


def _evaluate_comparison(comparison: Comparison, cells: pd.Series, locate_row: RowLocator | None) -> pd.Series:
    threshold, truth_values = parse_number(comparison.value), {"": _UNKNOWN}
    for row, cell in cells[cells != ""].drop_duplicates().items():
        if np.isnan(threshold):
            truth_values[cell] = float(_OPERATORS[comparison.operator](normalize_text(cell), comparison.value))
        elif not np.isnan(number := parse_number(normalize_text(cell))):
            truth_values[cell] = float(_OPERATORS[comparison.operator](number, threshold))
        elif not locate_row:
            truth_values[cell] = 0.0
        else:
            raise UserError(
                f"{locate_row(row)}: column {comparison.column!r} holds {cell!r}, and the rule {' '.join(comparison)} "
                f"needs a number. Map '{comparison.column} == VALUE' to a number or to unknown in "
                "datamodule.label_map, or name such words in datamodule.ungradable."
            )
    return cells.map(truth_values).astype(float)
