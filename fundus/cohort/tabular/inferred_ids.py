"""Detect ids, inferred from file names, that identify an acquisition instead of a patient."""

import math
import re
from collections.abc import Iterable, Iterator

import pandas as pd

from fundus.cohort.patient_keys import get_patient_key
from fundus.cohort.tabular.id_validation import VERBATIM_HINT
from fundus.core.errors import UserError

# The parts of a file name that differ between one patient's acquisitions: a date, a time, a visit or a field.
_ACQUISITION_TOKEN = re.compile(
    r"(?<!\d)(?:(?:19|20)\d\d([._-]?)(?:0[1-9]|1[0-2])\1[0-3]\d|[0-3]\d([._-]?)[0-3]\d\2(?:19|20)\d\d)"
    r"(?:[t _-]?[0-2]\d[._-]?[0-5]\d(?:[._-]?[0-5]\d)?)?(?!\d)"
    r"|(?<=[ _-])(?:(?:visit|v|month|week|year|field)[ _-]?\d\d?|baseline|follow-?up|macula|dis[ck])(?![^\W_])"
)
_SHORT_DATE = re.compile(r"(?<=[ _-])(?:\d\d(?:0[1-9]|1[0-2])(?:[0-2]\d|3[01])|(?:[0-2]\d|3[01])[0-3]\d{3})(?!\d).*")
_MIN_SHORT_DATE_SHARE = 0.95
_MIN_PAIRED_SHARE = 0.5
_MIN_PREFIX_COUNT = 3
_MAX_IDS_PER_PREFIX = 4  # on average; a prefix with more ids is taken for a site, as in `101_001`
_MAX_CONSTANT_ID_IMAGE_COUNT = 20


def find_acquisition_conflict(patient_ids: Iterable[str]) -> tuple[str, str] | None:
    """Return two ids that differ only in an acquisition token (date, time, visit or retinal field), or None."""
    keys = list(dict.fromkeys(map(get_patient_key, patient_ids)))
    remainders = [_ACQUISITION_TOKEN.sub("", key) for key in keys]
    # Six digits may also be a serial number, so they are a date only if nearly all ids have one after a varying prefix.
    prefixes = [_SHORT_DATE.sub("", key) for key in keys if _SHORT_DATE.search(key)]
    if len(prefixes) >= _MIN_SHORT_DATE_SHARE * len(keys) and len(set(prefixes)) >= _get_min_patient_count(len(keys)):
        remainders = [_SHORT_DATE.sub("", remainder) for remainder in remainders]
    first_keys: dict[str, str] = {}
    for key, remainder in zip(keys, remainders, strict=True):
        if re.search(r"[^\W_]{2}|\d", remainder) and first_keys.setdefault(remainder, key) != key:
            return first_keys[remainder], key
    return None


def _get_min_patient_count(id_count: int) -> float:
    """Return how many distinct values a part of `id_count` ids needs to be a patient rather than a site or a year."""
    return max(_MIN_PREFIX_COUNT, math.sqrt(id_count) / 2)


def _iter_partial_ids(keys: pd.Series, separator: str, include_suffixes: bool) -> Iterator[pd.Series]:
    """Yield `keys` truncated to their leading or trailing tokens. A part without digits, or a date, is not used."""
    tokens = {key: re.split(separator, key) for key in keys.unique()}

    def truncate_key(key: str, token_slice: slice) -> str:
        partial_id = "_".join(tokens[key][token_slice])
        return partial_id if re.search(r"\d", _ACQUISITION_TOKEN.sub("", partial_id)) else key

    for length in range(1, max(map(len, tokens.values()))):
        for token_slice in [slice(length), slice(-length, None)] if include_suffixes else [slice(length)]:
            yield keys.map({key: truncate_key(key, token_slice) for key in tokens})


def _find_counter_conflict(keys: pd.Series) -> tuple[str, str] | None:
    """Return two ids that share a part which looks like the real id, as `12_0023` and `12_0024` share `12`.

    `keys` has one id per image. Either the ids pair few images and the part pairs most, or the part is a prefix with a
    few ids each, as with a visit number.
    """
    id_count = keys.nunique()
    has_few_pairs = keys.duplicated(keep=False).mean() < _MIN_PAIRED_SHARE
    min_count = _get_min_patient_count(id_count)
    if not has_few_pairs:
        min_count = max(min_count, id_count / _MAX_IDS_PER_PREFIX)
    # Hyphens also structure valid ids (`123-45-6789`), so they separate tokens only where the ids are already suspect.
    for partial_ids in _iter_partial_ids(keys, r"[ _.-]+" if has_few_pairs else r"[ _]+", has_few_pairs):
        pairs_most = partial_ids.duplicated(keep=False).mean() >= _MIN_PAIRED_SHARE
        if pairs_most and min_count <= partial_ids.nunique() < id_count:
            distinct_ids = partial_ids[~keys.duplicated()]
            shared_id = distinct_ids[distinct_ids.duplicated()].iloc[0]
            first, second = keys[partial_ids == shared_id].unique()[:2]
            return first, second
    return None


def validate_inferred_ids(rows: pd.DataFrame, is_from_path: bool) -> None:
    """Raise a UserError if ids read from file names identify an image or a visit rather than a patient."""
    rows = rows.drop_duplicates("image")
    if len(rows) < 2:
        return
    keys = rows["patient"].map(get_patient_key)
    if not keys.duplicated().any():
        problem = f"pair no two of {len(rows):,} images: {rows['image'].iloc[0]} gives {rows['patient'].iloc[0]!r}"
    elif conflict := find_acquisition_conflict(rows["patient"]):
        problem = f"include a date, a visit or a field: {conflict[0]!r} and {conflict[1]!r} would be two patients"
    elif conflict := _find_counter_conflict(keys):
        problem = f"appear to include a counter or a time: {conflict[0]!r} and {conflict[1]!r} would be two patients"
    elif keys.nunique() == 1 and len(keys) > _MAX_CONSTANT_ID_IMAGE_COUNT and keys.iloc[0].isalpha():
        problem = f"are {rows['patient'].iloc[0]!r} for all {len(rows):,} images"
    else:
        return
    raise UserError(
        f"The patient ids that datamodule.{'path' if is_from_path else 'patient'}_pattern reads from the file names "
        f"{problem}. The split would not be by patient.\nAdd a patient column, or say which part of the "
        "path is the id: for 12_20240312_090001_OD.jpg, give 'datamodule.path_pattern={patient}_*'. "
        f"{VERBATIM_HINT[:-1]}, as for a cohort with one image per patient."
    )
