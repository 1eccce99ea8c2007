import pandas as pd
import pytest

from fundus.cli.compose import compose
from fundus.cohort.tabular.dates import parse_dates
from fundus.core.errors import UserError
from tests.helpers import build_source


def split_rows(tmp_path, rows, *overrides):
    datamodule = build_source(tmp_path, rows.to_csv(index=False), *overrides)
    return datamodule.assign_splits(datamodule.read())


def make_patient_rows(count, **columns):
    ids = range(count)
    return pd.DataFrame({"image": [f"{index}.jpg" for index in ids], "patient": ids, "label": "dr"} | columns)


def get_split_patients(cohort, split_name):
    return set(cohort.table["patient"][cohort.table["split"] == split_name].astype(int))


def test_site_holdout_defines_the_test_set_and_excludes_overlapping_rows(tmp_path):
    rows = make_patient_rows(40, site=["North"] * 30 + ["south "] * 10)
    rows.loc[0, "patient"] = 39
    cohort = split_rows(tmp_path, rows, "datamodule.test_site=South", "datamodule.split_method=stratified")
    assert get_split_patients(cohort, "test") == set(range(30, 40))
    assert cohort.excluded[["image", "reason"]].to_numpy().tolist() == [["0.jpg", "its patient is also in test"]]
    assert len(get_split_patients(cohort, "val")) == 4
    with pytest.raises(UserError, match="north, south"):
        split_rows(tmp_path, rows, "datamodule.test_site=east")


def test_patients_first_seen_after_a_date_are_the_test_set(tmp_path):
    rows = make_patient_rows(40, date=["14/02/2020"] * 20 + ["01/06/2020"] * 10 + ["02/06/2020"] * 10)
    rows.loc[0, "patient"] = 39
    assert get_split_patients(split_rows(tmp_path, rows, "datamodule.test_after=2020-06-01"), "test") == set(
        range(30, 39)
    )


@pytest.mark.parametrize(
    "cells",
    [
        ["2020-02-01", "2020-02-13 10:30"],
        ["01/02/2020", "13/02/2020"],
        ["2/1/20", "2/13/20"],
        ["1.2.2020", "13 Feb 2020"],
        ["01022020", "Thu 13/02/2020"],
        ["20200201", "Feb 13, 2020"],
    ],
)
def test_date_order_is_inferred_per_column(cells):
    assert list(parse_dates(pd.Series([*cells, ""]), None, str)) == ["2020-02-01", "2020-02-13", ""]


def test_ambiguous_dates_require_date_order():
    with pytest.raises(UserError, match="day or the month may be first"):
        parse_dates(pd.Series(["01/02/2020"]), None, str)
    assert parse_dates(pd.Series(["01/02/2020"]), "mdy", str).item() == "2020-01-02"


def test_split_from_keeps_splits_when_a_cohort_grows(tmp_path):
    before = split_rows(tmp_path, make_patient_rows(100), "datamodule.split_seed=1")
    before.save_tables(tmp_path)
    after = split_rows(tmp_path, make_patient_rows(200), f"datamodule.split_from={tmp_path}")
    independent = split_rows(tmp_path, make_patient_rows(200))
    for split_name, count in [("train", 136), ("val", 24), ("test", 40)]:
        assert get_split_patients(before, split_name) <= get_split_patients(after, split_name)
        assert not get_split_patients(before, split_name) <= get_split_patients(independent, split_name)
        assert len(get_split_patients(after, split_name)) == pytest.approx(count, abs=3 * count**0.5)


def test_split_from_keeps_splits_when_a_cohort_is_joined(tmp_path):
    before = split_rows(tmp_path, make_patient_rows(60))
    before.save_tables(tmp_path)
    make_patient_rows(60, image=[f"b{index}.jpg" for index in range(60)]).to_csv(tmp_path / "b.csv")
    cohorts = [f"datamodule.cohorts.a={tmp_path / 'sheet.csv'}", f"datamodule.cohorts.b={tmp_path / 'b.csv'}"]
    overrides = ["datamodule=joined", *cohorts, "datamodule.own_ids=[a]", f"datamodule.split_from={tmp_path}"]
    joined = compose("train", overrides).datamodule
    after = joined.assign_splits(joined.read()).table.set_index("image")["split"]
    assert list(after["a/" + before.table["image"]]) == list(before.table["split"])
