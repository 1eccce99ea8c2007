"""Parse the age formats of label tables and DICOM headers."""

import math
import re

import pandas as pd

AGE_EDGES = (50, 60, 70)

_MAX_AGE = 120  # larger and negative values are codes for a missing age
_NUMBER = r"(\d+(?:[.,]\d+)?)"
_YEARS = r"\s*(?:y|yo|yrs?|years?(?: old)?|岁)?\s*"
_EXACT = re.compile(_NUMBER + _YEARS)
_DICOM_SHORT_UNIT = re.compile(r"(\d{3})([mwd])")
_UNITS_PER_YEAR = {"m": 12, "w": 52.18, "d": 365.25}
_AT_LEAST = re.compile(rf"(?:>=|≥)\s*{_NUMBER}{_YEARS}|{_NUMBER}{_YEARS}(?:\+|(?:and|or) (?:over|older|above)){_YEARS}")
_ABOVE = re.compile(rf"(?:>|over|above)\s*{_NUMBER}{_YEARS}")
_BELOW = re.compile(rf"(?:<|under|below)\s*{_NUMBER}{_YEARS}")
_BAND = re.compile(rf"\d+\s*(?:[-\u2013~]|to)\s*\d+{_YEARS}|\d0'?s")


def parse_ages(cells: pd.Series) -> pd.Series:
    """Parse ages in years, with NaN where unknown.

    An open range such as `90+` becomes its nearest whole age if it lies within one group of `AGE_EDGES`.
    """
    texts = _normalize_cells(cells)
    return texts.map({text: _parse_age(text) for text in texts.unique()}).astype(float)


def is_banded(cells: pd.Series) -> bool:
    """Return whether the column mainly contains age groups, such as `40-49` or `elderly`, instead of ages."""
    texts = _normalize_cells(cells)
    exact_count = (texts.str.fullmatch(_EXACT) | texts.str.fullmatch(_DICOM_SHORT_UNIT)).sum()
    return bool(texts.str.fullmatch(_BAND).sum() >= exact_count)


def _normalize_cells(cells: pd.Series) -> pd.Series:
    return cells.fillna("").astype(object).str.strip().str.lower()


def _parse_age(text: str) -> float:
    age = math.nan
    if match := _EXACT.fullmatch(text):
        age = _extract_number(match)
    elif match := _DICOM_SHORT_UNIT.fullmatch(text):
        age = int(match[1]) / _UNITS_PER_YEAR[match[2]]
    elif match := _AT_LEAST.fullmatch(text) or _ABOVE.fullmatch(text):
        lowest_age = _extract_number(match) + (1 if match.re is _ABOVE else 0)
        age = lowest_age if lowest_age >= AGE_EDGES[-1] else math.nan
    elif (match := _BELOW.fullmatch(text)) and _extract_number(match) <= AGE_EDGES[0]:
        age = _extract_number(match) - 1
    return age if 0 <= age <= _MAX_AGE else math.nan


def _extract_number(match: re.Match[str]) -> float:
    return float(next(filter(None, match.groups())).replace(",", "."))
