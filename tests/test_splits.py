import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fundus.cohort.cohort import Cohort
from fundus.cohort.patient_keys import assign_person_keys
from fundus.cohort.splits.limits import SampleLimits
from fundus.cohort.splits.splitting import SplitConfig
from fundus.core.errors import UserError

ROW_STRATEGY = st.lists(
    st.tuples(st.integers(0, 40), st.sampled_from(["normal", "dr", "amd", "dr|erm", ""])), min_size=1
)


def split_rows(rows, split_column=None, **overrides):
    table = pd.DataFrame([(f"{index}.jpg", str(patient), label) for index, (patient, label) in enumerate(rows)])
    table.columns = ["image", "patient", "label"]
    settings = {"split_seed": 0, "test_fraction": 0.2, "val_fraction": 0.15, "folds": 5, "fold": None} | overrides
    table = table.assign(_path="", _sheet="sheet", _row=table.index)
    return SplitConfig(**settings).assign_splits(
        Cohort(table if split_column is None else table.assign(split=split_column), "sheet")
    )


def get_patient_splits(cohort):
    return dict(zip(cohort.table["patient"], cohort.table["split"], strict=True))


LARGE_COHORT_ROWS = [
    (patient, label) for patient, label in enumerate(["normal"] * 700 + ["dr"] * 260 + ["amd"] * 30 + ["rvo"] * 10)
] * 2


@given(ROW_STRATEGY, st.randoms(use_true_random=False))
def test_split_is_by_patient_and_independent_of_row_order(rows, random):
    cohort = split_rows(rows)
    assert cohort.table.groupby("patient")["split"].nunique().max() == 1
    assert get_patient_splits(split_rows(random.sample(rows, len(rows)))) == get_patient_splits(cohort)


@given(ROW_STRATEGY)
def test_every_finding_has_a_training_patient_unless_a_holdout_would_be_empty(rows):
    table = split_rows(rows).table
    patient_counts = table.groupby("split")["patient"].transform("nunique")
    table = table[(table["split"] == "train") | (patient_counts > 1)]
    assert {"dr", "amd", "erm"} & set("|".join(table["label"]).split("|")) <= set(
        "|".join(table["label"][table["split"] == "train"]).split("|")
    )


@pytest.mark.parametrize("method", ["stable", "stratified"])
def test_findings_are_split_proportionally(method):
    table = split_rows(LARGE_COHORT_ROWS, split_method=method).table.drop_duplicates("patient")
    counts = pd.crosstab(table["label"], table["split"])[["test", "train", "val"]]
    expected = np.outer(counts.sum(axis=1), [0.2, 0.68, 0.12])
    tolerance = 1.2 if method == "stratified" else 3 * np.sqrt(expected)
    assert (np.abs(counts - expected) <= tolerance).all(axis=None)


@given(ROW_STRATEGY)
def test_three_patients_fill_every_split(rows):
    rows = [*rows, (41, "rvo"), (42, "myopia")]
    assert set(split_rows(rows).table["split"]) == {"train", "val", "test"}


@pytest.mark.parametrize("seed", range(8))
def test_small_cohort_fills_every_split_and_keeps_unique_findings_in_train(seed):
    table = split_rows(list(enumerate(["dr|amd", "dr", "amd", "erm", "rvo"])), split_seed=seed).table
    assert set(table["split"]) == {"train", "val", "test"}
    assert {"erm", "rvo"} <= set(table["label"][table["split"] == "train"])


def test_split_description_says_by_image_without_patient_ids():
    description = split_rows([(f"{index}.jpg", "dr") for index in range(20)]).splitting
    assert "by image" in description
    assert "by patient" not in description
    assert "may share a patient" in description


def count_moved_patients(before, after):
    return sum(after[patient] != split_name for patient, split_name in before.items() if patient in after)


def make_rows(seed, patient_count):
    """One row for each patient. `rvo` has 3 patients and `amd` has 6."""
    labels = ["rvo"] * 3 + ["amd"] * 6 + list(np.random.default_rng(seed).choice(["normal", "dr"], patient_count - 9))
    return list(enumerate(labels))


@pytest.mark.parametrize("settings", [{}, {"fold": 1}], ids=["holdout", "fold"])
@pytest.mark.parametrize("seed", range(4))
def test_label_edits_and_new_patients_move_few_patients(seed, settings):
    rows = make_rows(seed, 330)
    before = get_patient_splits(split_rows(rows[:300], split_seed=seed, **settings))
    assert count_moved_patients(before, get_patient_splits(split_rows(rows, split_seed=seed, **settings))) <= 0.02 * 300
    for patient, label in [(0, "amd"), (4, "normal"), (20, "rvo"), (21, "dr|erm"), (22, "")]:
        edited_rows = [*rows[:patient], (patient, label), *rows[patient + 1 : 300]]
        assert (
            count_moved_patients(before, get_patient_splits(split_rows(edited_rows, split_seed=seed, **settings))) <= 3
        )


@pytest.mark.parametrize("seed", range(8))
def test_a_rare_finding_reaches_every_split_and_fold(seed):
    rows = make_rows(seed, 20)
    table = split_rows(rows, split_seed=seed).table
    assert set(table["split"][table["label"] == "rvo"]) == {"train", "val", "test"}
    for fold in range(3):
        table = split_rows(rows, split_seed=seed, folds=3, fold=fold).table
        assert set(table["split"][table["label"] == "amd"]) == {"train", "val", "test"}


def test_dropping_leading_zeros_keeps_the_split():
    rows = make_rows(0, 50)
    padded_splits = get_patient_splits(split_rows([(f"{patient:05}", label) for patient, label in rows]))
    assert {str(int(patient)): name for patient, name in padded_splits.items()} == get_patient_splits(split_rows(rows))


def test_a_label_edit_keeps_a_limited_test_set():
    rows = make_rows(0, 600)
    before, after = (
        set(SampleLimits(test=40).apply_split_limits(split_rows(variant), 0).table.query("split == 'test'")["patient"])
        for variant in (rows, [(0, "dr"), *rows[1:]])
    )
    assert len(before) == 40
    assert len(before - after) <= 3


def test_linked_patients_share_a_split_without_moving_others():
    rows = make_rows(0, 200)
    table = split_rows(rows).table.drop(columns="split")
    settings = SplitConfig(split_seed=0, test_fraction=0.2, val_fraction=0.15, folds=5, fold=None)
    before = get_patient_splits(split_rows(rows))
    first, second = (
        next(patient for patient in reversed(before) if before[patient] == name) for name in ("train", "test")
    )
    after = get_patient_splits(
        settings.assign_splits(
            assign_person_keys(Cohort(table, "sheet"), pd.DataFrame({"a": [int(first)], "b": [int(second)]}))
        )
    )
    assert after[first] == after[second]
    assert count_moved_patients(before, after) == 1


def test_split_depends_on_split_seed():
    assert get_patient_splits(split_rows(LARGE_COHORT_ROWS, split_seed=1)) != get_patient_splits(
        split_rows(LARGE_COHORT_ROWS)
    )


def test_folds_score_each_patient_once():
    tested = [
        patient
        for fold in range(5)
        for patient, split_name in get_patient_splits(split_rows(LARGE_COHORT_ROWS, fold=fold)).items()
        if split_name == "test"
    ]
    assert sorted(map(int, tested)) == list(range(1000))


def test_predefined_split_is_kept_and_val_is_sampled_from_train():
    split_column = ["Test" if patient % 4 == 0 else "training" for patient, _ in LARGE_COHORT_ROWS]
    actual = get_patient_splits(split_rows(LARGE_COHORT_ROWS, split_column))
    assert {int(patient) for patient, split_name in actual.items() if split_name == "test"} == set(range(0, 1000, 4))
    assert list(actual.values()).count("val") == pytest.approx(0.15 * 750, abs=30)  # 3 standard deviations


def test_folds_exclude_a_predefined_test_set():
    cohort = split_rows(
        LARGE_COHORT_ROWS, ["test" if patient % 4 == 0 else "train" for patient, _ in LARGE_COHORT_ROWS], fold=0
    )
    assert not any(int(patient) % 4 == 0 for patient in get_patient_splits(cohort))
    assert len(cohort.excluded) == 500


@pytest.mark.parametrize(("first_id", "second_id"), [("P1", "p1"), ("7", "7.0"), ("Zoe\u0308", "Zo\xeb")])
def test_patient_in_two_predefined_splits_is_rejected(first_id, second_id):
    with pytest.raises(UserError, match=rf"patient {first_id} is in train \(row 0, 0.jpg\) and test \(row 1"):
        split_rows([(first_id, "dr"), (second_id, "dr")], ["train", "test"])


def test_unknown_split_name_is_rejected():
    with pytest.raises(UserError, match="row 1: the split is 'tset'"):
        split_rows([(1, "dr"), (2, "dr")], ["train", "tset"])
