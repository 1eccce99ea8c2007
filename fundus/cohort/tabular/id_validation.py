"""Detect patient ids that would merge different patients, or spread one patient over several splits."""

import re
from collections.abc import Iterable
from string import ascii_lowercase

import pandas as pd
from scipy.special import bdtrc

from fundus.cohort.cohort import create_row_locator
from fundus.cohort.patient_keys import get_patient_key
from fundus.cohort.tabular import laterality
from fundus.core.errors import UserError, format_truncated_list

_GROUPED_DIGITS = re.compile(r"\d{1,3}([,.' ])\d{3}(?:\1\d{3})*")
_TEXT_MARKER = re.compile(r"""^(?:['#]|="(?=.*"$))(\d+)"?$""")
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_EXPONENT = re.compile(r"\d+[.,]\d+e[+-]?\d+|\d+e\+\d+", re.IGNORECASE)
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DATE = re.compile(rf"\d\d?-{_MONTH}(?:-\d+)?|{_MONTH}-\d\d|(?:19|20)\d\d-[01]\d-[0-3]\d(?: [\d:]+)?")
# (significant digits, minimum id length): Excel stores 15 digits, and displays 6 of a number with 12 or more.
_ROUNDINGS = ((15, 16), (6, 12))
_MAX_CHANCE_OF_ZEROS = 1e-4
_EYE_TOKEN = re.compile(rf"(?<![a-z])({laterality.EYE_PATTERN})(?:[ _-]?eye)?(?![a-z])")
_SEPARATORS = re.compile(r"[\s_.,:/\\#()\[\]\u2010-\u2015-]+")
VERBATIM_HINT = "If the ids are correct as they are, give datamodule.id_format=verbatim."


def strip_number_formatting(patient_id: str) -> str:
    """Remove leading zeros, thousands separators and the text markers in `'007`, `#007` and `="007"`."""
    patient_id = _TEXT_MARKER.sub(r"\1", patient_id)
    if _GROUPED_DIGITS.fullmatch(patient_id):
        patient_id = re.sub(r"\D", "", patient_id)
    return _LEADING_ZEROS.sub("", patient_id)


def find_spelling_conflicts(patient_ids: Iterable[str]) -> list[tuple[str, str]]:
    """Return the pairs of distinct ids that differ only in number formatting, such as `000123` and `123`."""
    first_spellings: dict[str, str] = {}
    conflicts = []
    for patient_id in dict.fromkeys(patient_ids):
        first = first_spellings.setdefault(get_patient_key(strip_number_formatting(patient_id)), patient_id)
        if first != patient_id and get_patient_key(first) != get_patient_key(patient_id):
            conflicts.append((first, patient_id))
    return conflicts


def find_separator_conflicts(patient_ids: Iterable[str]) -> list[tuple[str, str]]:
    """Return the pairs of ids that differ only in separators, such as `P-12` and `P12`, but not `1-12` and `11-2`."""
    first_spellings: dict[str, str] = {}
    conflicts = []
    for patient_id in dict.fromkeys(patient_ids):
        key = get_patient_key(patient_id)
        numbers = re.findall(r"\d+", key)
        unpadded_key = _remove_separators(re.sub(r"\d+", r"<\g<0>>", _LEADING_ZEROS.sub("", key)))
        for first in [first_spellings.setdefault(form, patient_id) for form in (_remove_separators(key), unpadded_key)]:
            first_key = get_patient_key(first)
            first_numbers = re.findall(r"\d+", first_key)
            has_other_grouping = min(len(numbers), len(first_numbers)) > 1 and (
                list(map(int, numbers)) != list(map(int, first_numbers))
            )
            if first_key != key and not has_other_grouping:
                conflicts.append((first, patient_id))
                break
    return conflicts


def _remove_separators(text: str) -> str:
    return _SEPARATORS.sub("", text)


def find_eye_conflicts(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the pairs of ids in `rows["patient"]` that differ only in the eye, such as `12_L` and `12_R`.

    A letter is not an eye if the `eye` column contradicts it (sites `L` and `R`) or it is in a series (`12K`, `12L`).
    """
    ids_by_key = {get_patient_key(patient_id): patient_id for patient_id in rows["patient"].unique()}
    stated_eyes = laterality.normalize_eyes(rows.get("eye", pd.Series("", rows.index)))
    ids_by_eye = {eye: set(rows["patient"][stated_eyes == eye]) for eye in (laterality.LEFT, laterality.RIGHT)}
    ids_by_remainder = {_SEPARATORS.sub(" ", key).strip(): patient_id for key, patient_id in ids_by_key.items()}
    conflicts = []
    for key, patient_id in ids_by_key.items():
        for match in _EYE_TOKEN.finditer(key):
            prefix, suffix = key[: match.start()], key[match.end() :]
            fellow_eye = (
                laterality.RIGHT
                if laterality.EYE_ALIASES.get(match[1], match[1]) == laterality.LEFT
                else laterality.LEFT
            )
            remainder = _SEPARATORS.sub(" ", f"{prefix} {suffix}").strip()
            is_series = any(prefix + letter + suffix in ids_by_key for letter in ascii_lowercase if letter not in "lr")
            if is_series or patient_id in ids_by_eye[fellow_eye]:
                continue
            if (first := ids_by_remainder.setdefault(remainder, patient_id)) != patient_id:
                conflicts.append((first, patient_id))
    return conflicts


def validate_id_format(rows: pd.DataFrame) -> None:
    """Raise a UserError if a spreadsheet has damaged the ids in `rows["patient"]`, or one patient has several."""
    patient_ids = list(rows["patient"].unique())

    def locate_id(patient_id: str) -> str:
        return create_row_locator(rows)((rows["patient"] == patient_id).idxmax())

    for damaged_ids, damage in [
        (list(filter(_EXPONENT.fullmatch, patient_ids)), "in exponent notation"),
        (_find_rounded_ids(patient_ids), "rounded to trailing zeros"),
        (list(filter(_SPREADSHEET_DATE.fullmatch, patient_ids)), "formatted as dates"),
    ]:
        if damaged_ids:
            raise UserError(
                f"{locate_id(damaged_ids[0])}: patient ids are {damage}: "
                f"{format_truncated_list(damaged_ids, 3)}. A spreadsheet has "
                "converted them, so different patients may now share an id.\nExport the ids again from their source, "
                "with the column formatted as text. To read them from the file names or DICOM tags instead, give "
                f"datamodule.columns.patient=null. {VERBATIM_HINT}"
            )
    if conflicts := find_spelling_conflicts(patient_ids):
        raise UserError(
            f"{locate_id(conflicts[0][1])}: patient ids differ only in leading zeros or number formatting, as after "
            f"editing in a spreadsheet: {_format_conflicts(conflicts)}. One patient could be in two splits.\n"
            "If each pair is one patient, give datamodule.id_format=ignore_zeros. "
            "If they are different patients, give datamodule.id_format=verbatim."
        )
    for conflicts, difference, remedy in [
        (find_separator_conflicts(patient_ids), "separators", "Write each patient's id in one way"),
        (find_eye_conflicts(rows), "the eye", "Remove the eye from the ids"),
    ]:
        if conflicts:
            raise UserError(
                f"{locate_id(conflicts[0][1])}: patient ids differ only in {difference}: "
                f"{_format_conflicts(conflicts)}. One patient could be in two splits.\n{remedy}. {VERBATIM_HINT}"
            )


def validate_joined_ids(rows: pd.DataFrame) -> None:
    """Raise a UserError if two cohorts in `rows["_cohort"]` write one id with different formatting.

    Ids that are prefixed with their cohort's name (`own_ids`) are not compared.
    """
    cohort_names = rows.groupby("patient")["_cohort"].agg(frozenset).to_dict()
    shared_ids = [value for value, names in cohort_names.items() if not value.startswith(f"{min(names)}/")]
    ignore_zeros = "give datamodule.cohorts.{0}.id_format=ignore_zeros datamodule.cohorts.{1}.id_format=ignore_zeros"
    for find_conflicts, difference, remedy in [
        (find_spelling_conflicts, "leading zeros or number formatting", ignore_zeros),
        (find_separator_conflicts, "separators", "write the ids in the same way in both tables"),
    ]:
        conflicts = [(a, b) for a, b in find_conflicts(shared_ids) if cohort_names[a].isdisjoint(cohort_names[b])]
        if conflicts:
            first, second = (min(cohort_names[patient_id]) for patient_id in conflicts[0])
            raise UserError(
                f"The patient ids of the cohorts {first} and {second} differ only in {difference}: "
                f"{_format_conflicts(conflicts)}.\nIf each pair is one patient, {remedy.format(first, second)}. "
                f"If the cohorts number their patients independently, give 'datamodule.own_ids=[{second}]'."
            )


def _format_conflicts(conflicts: list[tuple[str, str]]) -> str:
    return format_truncated_list((f"{first!r} and {second!r}" for first, second in conflicts), 3)


def _find_rounded_ids(patient_ids: list[str]) -> list[str]:
    """Return the long numeric ids that end in zeros, if a binomial test finds too many of them for chance."""
    numeric_ids = [patient_id for patient_id in patient_ids if patient_id.isdecimal()]
    for digit_count, min_length in _ROUNDINGS:
        for length in sorted({len(patient_id) for patient_id in numeric_ids if len(patient_id) >= min_length}):
            group = [patient_id for patient_id in numeric_ids if len(patient_id) == length]
            rounded = [patient_id for patient_id in group if not patient_id[digit_count:].strip("0")]
            chance = bdtrc(len(rounded) - 1, len(group), 10.0 ** (digit_count - length))
            if len(rounded) > 1 and chance < _MAX_CHANCE_OF_ZEROS:
                return rounded
    return []
