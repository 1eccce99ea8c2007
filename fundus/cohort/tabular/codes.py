"""Values that a rule must not compare until the user defines them: sentinel codes, and words that no rule names."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from fundus.cohort.labels.label import NORMAL, UNGRADABLE, normalize_text
from fundus.cohort.tabular.rules import Comparison, parse_number
from fundus.cohort.tabular.sentinels import find_sentinels
from fundus.core.errors import UserError, format_truncated_list

_SEPARATOR = " == "
_OPPOSITE_WORDS = {"present": "absent", "absent": "present", "positive": "negative", "negative": "positive"}


def is_code_key(key: str) -> bool:
    """Whether a key of the label map has the form `COLUMN == VALUE`."""
    return _SEPARATOR in key


def apply_code_definitions(
    cells: pd.Series, comparisons: Sequence[Comparison], label_map: Mapping[str, str]
) -> tuple[pd.Series, pd.Series]:
    """Return the column with the label map's replacements, and for each cell its map key if undefined, else "".

    `comparisons` are those of the rules on this column. A value that one of them names is defined.
    """
    key_prefix = comparisons[0].column + _SEPARATOR
    named_values = {_normalize_value(comparison.value) for comparison in comparisons}
    values_by_cell = {cell: _normalize_value(cell) for cell in cells.unique() if cell}
    values = set(values_by_cell.values())
    definitions = {
        value: meaning
        for key, meaning in label_map.items()
        if key.startswith(key_prefix) and (value := _normalize_value(key.removeprefix(key_prefix))) in values
    }
    if all(map(_is_number, named_values)):
        suspect_values = _find_suspect_numbers(values, comparisons) - named_values
        valid_meanings = set(filter(_is_number, definitions.values()))
        expected = "a number"
    else:
        defined_words = named_values | _list_implied_words(comparisons)
        suspect_values = values - defined_words
        confirmed_words = {meaning for value, meaning in definitions.items() if _normalize_value(meaning) == value}
        valid_meanings = defined_words | confirmed_words
        expected = (
            f"one of {format_truncated_list(map(repr, sorted(defined_words)), 20)}, a value that is mapped to itself"
        )
    for value, meaning in definitions.items():
        if meaning not in ("", UNGRADABLE) and meaning not in valid_meanings:
            raise UserError(
                f"datamodule.label_map maps '{key_prefix}{value}' to {meaning!r}, which the rules on column "
                f"{comparisons[0].column!r} cannot compare. Map it to {expected}, unknown or ungradable."
            )
    undefined_values = suspect_values - definitions.keys()
    replacements = {cell: definitions.get(value, cell) for cell, value in values_by_cell.items()}
    keys = {cell: key_prefix + value if value in undefined_values else "" for cell, value in values_by_cell.items()}
    return cells.map({"": ""} | replacements), cells.map({"": ""} | keys)


def _is_number(value: str) -> bool:
    return not math.isnan(parse_number(value))


def _normalize_value(cell: str) -> str:
    """Return one spelling for `9`, `9.0` and `9,0`."""
    number = parse_number(normalize_text(cell))
    return normalize_text(cell) if math.isnan(number) else f"{number:.15g}"


def _list_implied_words(comparisons: Sequence[Comparison]) -> set[str]:
    """Return the opposites of the named words, and `normal` if the comparisons can only make it a negative."""
    words = {_OPPOSITE_WORDS[comparison.value] for comparison in comparisons if comparison.value in _OPPOSITE_WORDS}
    if all(
        comparison.operator != "!=" and comparison.value not in ("absent", "negative") for comparison in comparisons
    ):
        words.add(NORMAL)
    return words


def _find_suspect_numbers(values: set[str], comparisons: Sequence[Comparison]) -> set[str]:
    values_by_number = {parse_number(value): value for value in values if _is_number(value)}
    thresholds = [parse_number(comparison.value) for comparison in comparisons if comparison.operator[0] in "<>"]
    return {values_by_number[number] for number in find_sentinels(values_by_number.keys(), thresholds)}
