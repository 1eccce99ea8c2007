import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score

from fundus.stats.analysis import compute_split_metrics
from fundus.stats.metrics.ages import parse_ages
from fundus.stats.metrics.classification import estimate_metrics
from fundus.stats.metrics.subgroups import assign_subgroups
from fundus.stats.settings import AnalysisConfig
from tests.helpers import build_predictions


def build_rows(**columns):
    rows = pd.DataFrame(columns, dtype=object)
    return rows.assign(image=rows.index.astype(str), patient=rows.index.astype(str))


@pytest.mark.parametrize(
    ("expected_group", "ages"),
    [
        ("70 and over", ["90+", ">89", "≥ 90", "90 or older", "085Y", "70,5", ">69"]),
        ("under 50", ["<18", "006M", "0", "49 years"]),
        ("unknown", ["999", "-1", "999.0", "888", "60+", "<65", "n/a", "inf"]),
    ],
)
def test_age_formats_map_to_expected_group(expected_group, ages):
    groups = assign_subgroups(build_rows(age=ages * 5 + ["55"] * 5), None)["age"]
    assert groups.tolist() == [expected_group] * len(ages) * 5 + ["50 to under 60"] * 5


def test_age_bands_are_kept_and_missing_value_codes_are_ignored():
    groups = assign_subgroups(build_rows(age=["40-59"] * 9 + ["60+"] * 6 + ["999"] * 5), None)["age"]
    assert groups.value_counts().to_dict() == {"40-59": 9, "60+": 6, "unknown": 5}
    assert parse_ages(pd.Series(["40", "60", "90+", "999", "999", "-1"])).median() == 60


@pytest.mark.parametrize("column", ["site", "referrer"])
def test_subgroups_under_five_patients_are_merged(column):
    groups = ["north"] * 40 + ["jane doe"] * 8 + ["south"] * 12
    patients = [*range(40), *[40, 41, 42, 43] * 2, *range(44, 56)]
    splits = ["test"] * 52 + ["val"] * 8
    scored = build_predictions(np.linspace(0, 1, 60), np.arange(60) % 2, patients, split=splits, **{column: groups})
    metrics = compute_split_metrics(scored, scored.rows, AnalysisConfig(resamples=100, subgroups=[column]), {})
    sizes = {
        split: {group: summary["counts"]["patients"] for group, summary in metrics[split]["subgroups"][column].items()}
        for split in metrics
    }
    assert sizes == {"test": {"north": 40, "all others": 8}, "val": {"south": 8}}
    assert "jane" not in json.dumps(metrics)


def test_macro_averages_cover_classes_with_both_outcomes():
    labels = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]])
    decisions = np.array([[1, 0, 0], [0, 0, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0]])
    overall = estimate_metrics(build_predictions(decisions, labels), 0).overall
    expected_specificity = np.mean(
        [recall_score(labels[:, column], decisions[:, column], pos_label=0) for column in (0, 1)]
    )
    assert overall["specificity"].value == pytest.approx(expected_specificity)
    assert {tuple(estimate.to_record()["classes"]) for estimate in overall.values()} == {("c1", "c2")}
    assert overall["ppv"].to_record()["value"] is None  # c2 is never predicted
