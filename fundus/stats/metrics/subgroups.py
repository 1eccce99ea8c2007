"""Assign images to subgroups by any column, and keep identifying columns out of reports."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from fundus.cohort.labels.label import normalize_text
from fundus.cohort.patient_keys import get_patient_keys
from fundus.core.errors import UserError, format_truncated_list
from fundus.stats.metrics.ages import AGE_EDGES, is_banded, parse_ages

_DEFAULT_COLUMNS = ("sex", "gender", "age", "site", "camera")
_UNKNOWN_GROUP = "unknown"
MIN_GROUP_PATIENTS = 5  # a smaller group is not named, as its name could identify a patient

_OTHER_GROUP = "all others"
_MAX_GROUP_COUNT = 24
_CATEGORICAL_COLUMNS = ("site", "camera", "label")  # never binned, and never treated as identifiers
_SEX_ABBREVIATIONS = {"f": "female", "m": "male"}


def assign_subgroups(rows: pd.DataFrame, columns: tuple[str, ...] | None) -> dict[str, pd.Series]:
    """Return each row's group as a categorical series, by column. `columns=None` selects the default columns."""
    groups_by_column = {}
    for column in [name for name in _DEFAULT_COLUMNS if name in rows] if columns is None else columns:
        if column not in rows or column.startswith("_"):
            visible_columns = [name for name in rows if not name.startswith("_")]
            raise UserError(
                f"subgroups: column {column!r} does not exist. "
                f"The columns are {format_truncated_list(visible_columns, 20)}."
            )
        groups = _assign_groups(rows, column)
        if groups is not None:
            groups_by_column[column] = groups
        elif columns is not None:
            raise UserError(f"subgroups: column {column!r} could identify patients. Remove it from subgroups.")
    return groups_by_column


def merge_small_groups(groups: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """Merge the groups of fewer than `MIN_GROUP_PATIENTS` patients in `rows`, and all but the 24 largest."""
    patient_counts = _count_patients(groups.mask(groups.isin([_OTHER_GROUP, _UNKNOWN_GROUP])), rows)
    large_groups = patient_counts[patient_counts >= MIN_GROUP_PATIENTS].index[:_MAX_GROUP_COUNT]
    named_groups = [name for name in groups.cat.categories if name in large_groups]
    values = groups.astype(object).fillna(_UNKNOWN_GROUP)
    values = values.where(values.isin([*named_groups, _UNKNOWN_GROUP]), _OTHER_GROUP)
    return values.astype(
        pd.CategoricalDtype([*named_groups, _OTHER_GROUP, _UNKNOWN_GROUP])
    ).cat.remove_unused_categories()


def _count_patients(groups: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """Count each group's patients, largest group first. An image with no patient id counts as one patient."""
    patients = get_patient_keys(rows).where(rows["patient"] != "", rows["image"])
    counts = patients.groupby(groups.to_numpy(object)).nunique()
    return counts.sort_values(ascending=False, kind="stable")


def _assign_groups(rows: pd.DataFrame, column: str) -> pd.Series | None:
    """Return each row's group, or None if `column` could identify patients."""
    if column in ("image", "patient"):
        return None
    values = rows[column].fillna("").map(normalize_text)
    values = values.where((values != "") & (values != _UNKNOWN_GROUP))
    numbers = pd.to_numeric(values.fillna("").str.replace(",", "."), errors="coerce")
    is_numeric = numbers.count() > 0.9 * values.count() and numbers.nunique() > 10
    if column == "age" and not is_banded(values):
        groups = _bin_numbers(parse_ages(values), AGE_EDGES)
    elif is_numeric and column not in _CATEGORICAL_COLUMNS:
        quartiles = numbers.quantile([0.25, 0.5, 0.75]).map("{:.3g}".format).astype(float)
        groups = _bin_numbers(numbers, np.unique(quartiles).tolist())
    else:
        values = values.replace(_SEX_ABBREVIATIONS) if column in ("sex", "gender") else values
        values = values.mask(numbers.notna() & parse_ages(values).isna()) if column == "age" else values
        max_unique_count = max(4, rows["patient"][values.notna()].nunique() / 3)
        if values.nunique() > max_unique_count and column not in _CATEGORICAL_COLUMNS:
            return None
        groups = values.astype("category")
    return merge_small_groups(groups, rows)


def _bin_numbers(numbers: pd.Series, edges: Sequence[float]) -> pd.Series:
    names = [f"under {edges[0]:g}", *(f"{low:g} to under {high:g}" for low, high in pairwise(edges))]
    return pd.cut(numbers, [-np.inf, *edges, np.inf], right=False, labels=[*names, f"{edges[-1]:g} and over"])
