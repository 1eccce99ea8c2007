"""Find the numbers in a column that may be codes for a missing value rather than grades or measurements."""

import re
from collections.abc import Collection

_SENTINEL_PATTERN = re.compile(r"-[178]|-?(9+(\.9+)?|9+[678]|77+(\.7+)?|88+(\.8+)?)")
_ETDRS_UNGRADABLE = 90
_FIVE_GRADE_UNGRADABLE = 5  # DDR and DeepDRiD append it to the grades 0 to 4
_MAX_GRADE_COUNT = 12  # distinct integers in a column that is treated as a grading scale
_MAX_USUAL_GRADE = 4
_MIN_NEGATIVE_COUNT = 3  # distinct negative integers, sentinels aside, in a column of signed measurements
_MIN_OUTLIER_SAMPLE = 4  # distinct values needed to estimate a range
_MAX_GAP_RATIO = 3  # of the gap before an outlier to the range of the values inside it


def find_sentinels(numbers: Collection[float], thresholds: Collection[float]) -> set[float]:
    """Return the distinct `numbers` outside the column's valid range. `thresholds` are those of its rules."""
    regular = sorted(number for number in numbers if not _is_conventional_code(number, numbers))
    is_signed = _is_signed_measurement(regular, thresholds)
    if not is_signed and _is_grading_scale(regular):
        minimum, maximum = 0.0, _find_last_grade(regular)
    else:
        inliers = _remove_outliers([number for number in regular if is_signed or number >= 0], thresholds)
        minimum, maximum = min([0.0, *inliers]), max([0.0, *inliers])
    if is_signed:
        minimum = min([minimum, *thresholds])
        for number in sorted(numbers, reverse=True):
            if minimum - 1 <= number < minimum:  # -7 and -8 continue a series that reaches -6
                minimum = number
    return {number for number in numbers if not minimum <= number <= maximum}


def _is_conventional_code(number: float, numbers: Collection[float]) -> bool:
    if number == _ETDRS_UNGRADABLE:
        return number - 1 not in numbers
    return _SENTINEL_PATTERN.fullmatch(f"{number:.15g}") is not None


def _is_signed_measurement(numbers: list[float], thresholds: Collection[float]) -> bool:
    negatives = [number for number in numbers if number < 0]
    return (
        any(threshold < 0 for threshold in thresholds)
        or len(negatives) >= _MIN_NEGATIVE_COUNT
        or not all(number.is_integer() for number in negatives)
    )


def _is_grading_scale(numbers: list[float]) -> bool:
    are_integers = all(number.is_integer() for number in numbers)
    return are_integers and len(numbers) <= _MAX_GRADE_COUNT and (0 in numbers or 1 in numbers)


def _find_last_grade(sorted_grades: list[float]) -> float:
    """Return the highest grade before the first gap above `_MAX_USUAL_GRADE`."""
    last_grade = 0.0
    for grade in sorted_grades:
        if grade <= _MAX_USUAL_GRADE or grade == last_grade + 1:
            last_grade = max(last_grade, grade)
    if last_grade == _FIVE_GRADE_UNGRADABLE and 0 in sorted_grades:
        return _MAX_USUAL_GRADE
    return last_grade


def _remove_outliers(sorted_numbers: list[float], thresholds: Collection[float]) -> list[float]:
    """Grow a range from the central half of the values and the thresholds, until only large gaps remain."""
    if len(sorted_numbers) < _MIN_OUTLIER_SAMPLE:
        return sorted_numbers
    start = (len(sorted_numbers) + 1) // 4
    end = len(sorted_numbers) - start
    while True:
        bounds = [sorted_numbers[start], sorted_numbers[end - 1], *thresholds]
        minimum, maximum = min(bounds), max(bounds)
        max_gap = _MAX_GAP_RATIO * (maximum - minimum)
        if start > 0 and minimum - sorted_numbers[start - 1] <= max_gap:
            start -= 1
        elif end < len(sorted_numbers) and sorted_numbers[end] - maximum <= max_gap:
            end += 1
        else:
            return sorted_numbers[start:end]
