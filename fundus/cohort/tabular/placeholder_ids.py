"""Detect placeholders, such as N/A, that would merge different patients under one id."""

import re
from collections import Counter

import pandas as pd

from fundus.cohort.patient_keys import get_patient_key

_PLACEHOLDER = re.compile(
    r"[\W_]*(?:n\W{0,2}[ad]|nan|none|null|nil|unk(?:nown)?|missing|pending|tb[acd]|anon(?:ym\w*)?|x{3,}|ditto|same|blank"
    r"|empty|redacted|removed|(?:not|no)[ _-][a-z ]+|(?:unknown|anonymous)[ _-]?(?:patient|id))?[\W_]*"
    r"|#(?:ref|value|name|num|div/0|spill|calc)[!?]|err:\d+|-\d+"
)
_SENTINEL_DIGITS = re.compile(r"0+|9{2,}|8{3,}|(\d)\1{3,}|0*1234(?:5|56|567|5678|567890?)?|(?:9?8?7?6)?54321")
_MIN_OUTLIER_RATIO = 4  # of the row count of a uniquely formatted id to that of every other id
_SEX_COLUMN = re.compile(r"(?:patient[ _]?)?(?:sex|gender)")
_AGE_COLUMN = re.compile(r"(?:patient[ _]?)?age(?:[ _(].*)?")
_MIN_MINORITY_SEX_COUNT = 3  # fewer rows may be a typing error at one visit
_MIN_MINORITY_SEX_SHARE = 0.25
_MAX_AGE_IQR = 15  # years; regular visits reach it after 30 years of follow-up
_DOMINANT_SHAPE_SHARE = 0.8
_EYE_COUNT = 2


def find_placeholders(rows: pd.DataFrame) -> set[str]:
    """Return the values of `rows["patient"]` that stand for a missing id.

    A high row count alone is not sufficient, because a patient may have many visits.
    """
    keys = {value: get_patient_key(value) for value in rows["patient"].unique() if value}
    placeholders = {value for value, key in keys.items() if _PLACEHOLDER.fullmatch(key)}
    for find_values in (_find_repeated_words, _find_mixed_demographics, _find_frequent_sentinels):
        keys = {value: key for value, key in keys.items() if value not in placeholders}
        if keys:
            placeholders |= find_values(rows[rows["patient"].isin(keys.keys())], keys)
    return placeholders


def _find_repeated_words(rows: pd.DataFrame, keys: dict[str, str]) -> set[str]:
    """Return the repeated values without digits, among ids that otherwise follow one numbered format."""
    shapes = {value: re.sub(r"\d+", "0", key) for value, key in keys.items()}
    numbered_shapes = Counter(shape for shape in shapes.values() if "0" in shape)
    if max(numbered_shapes.values(), default=0) < _DOMINANT_SHAPE_SHARE * len(shapes):
        return set()
    counts = rows["patient"].value_counts()
    return {value for value in counts.index[counts > min(counts.median(), _EYE_COUNT)] if "0" not in shapes[value]}


def _find_mixed_demographics(rows: pd.DataFrame, keys: dict[str, str]) -> set[str]:
    """Return the ids with over twice the median row count whose sexes or ages cannot be those of one person."""
    counts = rows["patient"].value_counts()
    is_mixed = pd.Series(False, counts.index)
    for column in filter(_SEX_COLUMN.fullmatch, rows):
        initials = rows[column].str[:1].str.casefold()
        sexes = initials[initials != ""].value_counts().index[:2]
        if len(sexes) == 2:
            minority_counts = pd.concat([(initials == sex).groupby(rows["patient"]).sum() for sex in sexes], axis=1)
            min_counts = (_MIN_MINORITY_SEX_SHARE * counts).clip(lower=_MIN_MINORITY_SEX_COUNT)
            is_mixed |= minority_counts.min(axis=1).reindex(counts.index) >= min_counts
    for column in filter(_AGE_COLUMN.fullmatch, rows):
        ages = pd.to_numeric(rows[column], errors="coerce").astype(float)
        if ages.quantile(0.9) < 120:  # in years, not in months or days
            groups = ages.where(ages.between(1, 120)).groupby(rows["patient"])
            has_wide_range = (groups.quantile(0.75) - groups.quantile(0.25) > _MAX_AGE_IQR) & (groups.nunique() > 3)
            is_mixed |= has_wide_range.reindex(counts.index)
    return set(counts.index[is_mixed & (counts > 2 * counts.median())])


def _find_frequent_sentinels(rows: pd.DataFrame, keys: dict[str, str]) -> set[str]:
    """Return the unusual ids that have more rows than any ordinary id, and over twice the median.

    Unusual are digits such as `P0000` or `123456`, a word among ids with digits, and a unique format on very many rows.
    """
    counts = rows["patient"].value_counts()
    digits = {value: re.sub(r"\D", "", key) for value, key in keys.items()}
    unusual_ids = {value for value in keys if _SENTINEL_DIGITS.fullmatch(digits[value])}
    if sum(map(bool, digits.values())) >= _DOMINANT_SHAPE_SHARE * len(keys):
        unusual_ids |= {value for value in keys if not digits[value]}
    if len(counts) > 2 and counts.iloc[0] >= _MIN_OUTLIER_RATIO * max(counts.iloc[1], _EYE_COUNT):
        formats = {value: re.sub(r"[a-z]", "a", re.sub(r"\d", "0", key)) for value, key in keys.items()}
        format_counts = Counter(formats.values())
        is_uniform = max(format_counts.values()) >= _DOMINANT_SHAPE_SHARE * len(keys)
        if format_counts[formats[counts.index[0]]] == 1 and (is_uniform or not digits[counts.index[0]]):
            unusual_ids.add(counts.index[0])
    is_unusual = counts.index.isin(unusual_ids)
    if is_unusual.all():
        return set()
    max_expected_count = max(counts[~is_unusual].max(), 2 * counts[~is_unusual].median())
    return set(counts.index[is_unusual & (counts > max_expected_count)])
