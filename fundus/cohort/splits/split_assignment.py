"""Assign patients to splits or folds, given each patient's findings."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Literal, TypeVar

from fundus.cohort.tabular.id_validation import strip_number_formatting
from fundus.core.files import compute_fingerprint

SplitMethod = Literal["stable", "stratified"]
Findings = dict[str, frozenset[str]]  # by patient
Group = TypeVar("Group", bound=Hashable)  # a split name or a fold index

_ANY_FINDING = ""  # every patient has it, so the minimum count also applies to the size of a split
_MIN_EXPECTED_RATIO = 0.5  # a split holds at least this ratio of a finding's expected patient count


def hash_patient(seed: int, purpose: str, patient: str) -> float:
    """Return a uniform value in [0, 1) that depends on no other patient and on no label.

    `007` and `7` have one value, so that a spreadsheet that drops leading zeros does not change the split.
    """
    return int(compute_fingerprint([seed, purpose, strip_number_formatting(patient)])[:13], 16) / 16**13


def assign_stable_splits(
    hashes: Mapping[str, float],
    findings: Findings,
    fixed_findings: Mapping[str, Findings],
    test_share: float,
    val_share: float,
) -> dict[str, str]:
    """Assign the patients in `findings` by their `hashes`. Both shares are fractions of these patients.

    `fixed_findings` holds, by split, the patients that count towards its minimums but cannot move. `test` and `val` are
    at opposite ends of the hash range, so that they do not compete for the same patient when a finding is rare.
    """
    ranges = {"train": (test_share, 1 - val_share), "test": (0, test_share), "val": (1 - val_share, 1)}
    splits = {
        patient: "test" if value < test_share else "val" if value >= 1 - val_share else "train"
        for patient, value in hashes.items()
    }
    return _fill_minimum_counts(
        splits,
        findings,
        {split: end - start for split, (start, end) in ranges.items() if end > start},
        lambda patient, split: abs(hashes[patient] - sum(ranges[split]) / 2),
        fixed_findings,
    )


def assign_stable_folds(findings: Findings, seed: int, fold_count: int) -> dict[str, int]:
    """Assign each patient to the fold for which its hash is lowest (rendezvous hashing)."""

    def hash_fold(patient: str, fold: int) -> float:
        return hash_patient(seed, f"fold {fold}", patient)

    folds = {patient: min((hash_fold(patient, fold), fold) for fold in range(fold_count))[1] for patient in findings}
    return _fill_minimum_counts(folds, findings, dict.fromkeys(range(fold_count), 1 / fold_count), hash_fold, {})


def _fill_minimum_counts(
    groups: dict[str, Group],
    findings: Findings,
    shares: Mapping[Group, float],
    compute_cost: Callable[[str, Group], float],
    fixed_findings: Mapping[Group, Findings],
) -> dict[str, Group]:
    """Move the patients of lowest cost into each group that has fewer than its minimum count of a finding.

    Groups are filled in the order of `shares`. A move never takes its source group below a minimum, except to give
    `train` a finding that it lacks.
    """
    groups = dict(groups)
    patients_by_finding: dict[str, list[str]] = defaultdict(list)
    counts: Counter[tuple[str, Group]] = Counter()
    for patient, names in findings.items():
        for name in (*names, _ANY_FINDING):
            patients_by_finding[name].append(patient)
            counts[name, groups[patient]] += 1
    for group, fixed in fixed_findings.items():
        counts.update((name, group) for names in fixed.values() for name in (*names, _ANY_FINDING))

    def count_surplus(name: str, group: Group) -> int:
        expected_count = shares[group] * len(patients_by_finding[name])
        return counts[name, group] - max(1, math.floor(_MIN_EXPECTED_RATIO * expected_count + 1e-9))

    def is_movable(patient: str) -> bool:
        return all(count_surplus(name, groups[patient]) > 0 for name in (*findings[patient], _ANY_FINDING))

    for group in shares:
        for name in sorted(patients_by_finding, reverse=True):  # _ANY_FINDING is last
            while count_surplus(name, group) < 0:
                outside = [patient for patient in patients_by_finding[name] if groups[patient] != group]
                candidates = list(filter(is_movable, outside))
                if not candidates and group == "train" and not counts[name, group]:
                    candidates = outside
                if not candidates:
                    break
                _, moved = min((compute_cost(patient, group), patient) for patient in candidates)
                _move_patient(moved, group, groups, findings, counts)
    return _fill_empty_groups(groups, findings, shares, compute_cost, counts)


def _fill_empty_groups(
    groups: dict[str, Group],
    findings: Findings,
    shares: Mapping[Group, float],
    compute_cost: Callable[[str, Group], float],
    counts: Counter[tuple[str, Group]],
) -> dict[str, Group]:
    """Move one patient into each empty group, even if that takes a finding below its minimum count.

    The patient is the one whose move removes the fewest findings from `train`. Updates `groups` and `counts` in place.
    """
    if len(findings) < len(shares):
        return groups

    def count_lost_findings(patient: str) -> int:
        group = groups[patient]
        return sum(counts[name, group] == 1 for name in findings[patient]) if group == "train" else 0

    for group in shares:
        if counts[_ANY_FINDING, group]:
            continue
        candidates = [patient for patient in groups if counts[_ANY_FINDING, groups[patient]] > 1]
        *_, moved = min((count_lost_findings(patient), compute_cost(patient, group), patient) for patient in candidates)
        _move_patient(moved, group, groups, findings, counts)
    return groups


def _move_patient(
    patient: str, group: Group, groups: dict[str, Group], findings: Findings, counts: Counter[tuple[str, Group]]
) -> None:
    for name in (*findings[patient], _ANY_FINDING):
        counts[name, groups[patient]] -= 1
        counts[name, group] += 1
    groups[patient] = group


def sample_stable(findings: Findings, seed: int, share: float) -> set[str]:
    """Select the `share` of patients with the lowest hashes, including the lowest for each finding."""
    ordered = sorted(findings, key=lambda patient: hash_patient(seed, "limit", patient))
    selected = set({name: patient for patient in reversed(ordered) for name in findings[patient]}.values())
    others = [patient for patient in ordered if patient not in selected]
    return selected.union(others[: max(0, round(share * len(ordered)) - len(selected))])


def sort_stratified(findings: Findings, seed: int, purpose: str) -> list[str]:
    """Sort patients by their findings, rarest first, and by hash where the findings are equal."""
    frequency = Counter(name for names in findings.values() for name in names)
    return sorted(
        findings,
        key=lambda patient: (
            sorted((frequency[name], name) for name in findings[patient]),
            compute_fingerprint([seed, purpose, patient]),
        ),
    )


def select_stratified_holdout(
    findings: Findings, train_findings: Findings, seed: int, split: str, share: float
) -> set[str]:
    """Select evenly spaced patients for `split`, skipping the first with each finding that `train` lacks."""
    selected: set[str] = set()
    trained_names = {name for names in train_findings.values() for name in names}
    for count, patient in enumerate(sort_stratified(findings, seed, split), 1):
        if findings[patient] <= trained_names and len(selected) + 0.5 <= share * count:
            selected.add(patient)
        else:
            trained_names |= findings[patient]
    return selected


def sample_stratified(findings: Findings, seed: int, max_rows: float, row_count: int) -> set[str]:
    """Select evenly spaced patients with about `max_rows` of `row_count` rows, and the first with each finding."""
    selected: set[str] = set()
    selected_names: set[str] = set()
    for count, patient in enumerate(sort_stratified(findings, seed, "limit"), 1):
        if not findings[patient] <= selected_names or len(selected) + 0.5 <= count * max_rows / row_count:
            selected.add(patient)
            selected_names |= findings[patient]
    return selected
