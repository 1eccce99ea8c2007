"""Quality exclusion, cohort subsampling and the temporal test split."""

import cv2
import numpy as np
import pytest

from fundus.cli.compose import compose
from fundus.core.errors import UserError
from fundus.imaging import quality
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.phantom.camera import draw
from tests.helpers import (
    QUICK,
    build_source,
    encode_image,
    get_table_overrides,
    read_text_table,
    run_cli,
    write_edited_table,
)
from tests.planning import build_plan

ALL_FLAWS = ["blurred", "disc", "macula"]


def make_flawed_image(flaw, seed):
    """A right eye, with its disc near (197, 122) and its fovea near (118, 128)."""
    image = draw(seed=seed).image
    field, (y, x) = image.any(axis=2), np.indices(image.shape[:2])
    hazy = (
        cv2.GaussianBlur(image, (0, 0), 6) * 1.0 / np.maximum(cv2.GaussianBlur(field * 1.0, (0, 0), 6), 0.01)[..., None]
    )
    mask, replacement = {
        None: (x < 0, 0),
        "minor blur": (x < 60, hazy),
        "blurred": (x < 165, hazy),
        "disc": (np.hypot(x - 197, y - 122) < 32, np.median(image[field & (x > 170)], axis=0)),
        "macula": (np.hypot(x - 118, y - 128) < 45, 12),
    }[flaw]
    return np.where((mask & field)[..., None], replacement, image).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("flaw", [None, "minor blur", *ALL_FLAWS])
def test_quality_check_reports_only_the_injected_flaw(flaw, seed):
    assessment = quality.assess_quality(
        quality.QUALITY_PREPROCESS(Photograph(encode_image(make_flawed_image(flaw, seed))))
    )
    assert [check for check in ALL_FLAWS if assessment.describe_defect([check])] == (
        [flaw] if flaw in ALL_FLAWS else []
    )


def test_poor_images_are_excluded_with_their_reason(sheet, tmp_path):
    (tmp_path / "poor.png").write_bytes(encode_image(make_flawed_image("macula", 0)))
    overrides = write_edited_table(
        sheet, tmp_path, lambda rows: rows.replace({rows["image"][0]: str(tmp_path / "poor.png")})
    )
    run_cli("train", *QUICK, *overrides, "datamodule.exclude_poor=[macula]", f"out={tmp_path / 'run'}")
    excluded = read_text_table(tmp_path / "run/excluded.csv").set_index("image")["reason"]
    assert excluded[str(tmp_path / "poor.png")] == "poor quality: the macula is not visible"
    assert len(excluded) < 5


def test_train_limit_keeps_patients_findings_and_other_splits(sheet):
    full_cohort, limited_cohort = (
        build_plan(compose("train", [*get_table_overrides(sheet), *limit])).cohort
        for limit in ([], ["datamodule.limit.train=50"])
    )
    train, limited_train = (cohort.table.query("split == 'train'") for cohort in (full_cohort, limited_cohort))
    assert 46 <= len(limited_train) <= 56
    assert set(limited_train.groupby("patient").size()) == {2}
    assert set("|".join(limited_train["label"]).split("|")) == set("|".join(train["label"]).split("|"))
    assert limited_cohort.table.query("split != 'train'").equals(full_cohort.table.query("split != 'train'"))
    assert len(limited_cohort.excluded) == len(train) - len(limited_train)


def test_per_label_limit_applies_to_model_classes(sheet):
    plan = build_plan(
        compose("train", [*get_table_overrides(sheet), "model=five_category", "datamodule.limit.per_label=9"])
    )
    counts = plan.targets.build_matrix(plan.cohort.table.query("split == 'train'")).sum(axis=0)
    assert (counts[0], counts[2], counts.max()) == (9, 9, 9)  # myopia comes under eight labels


def split_visits(tmp_path, *dates):
    rows = [
        f"{patient}-{visit}.jpg,{patient},normal,{date}"
        for patient in range(20)
        for visit, date in enumerate(dates[patient % len(dates)])
    ]
    datamodule = build_source(
        tmp_path, "\n".join(["image,patient,label,date", *rows]), "datamodule.test_last_year=true"
    )
    return datamodule.assign_splits(datamodule.read())


def test_the_test_set_is_the_patients_first_seen_in_the_last_year(tmp_path):
    cohort = split_visits(tmp_path, ["2017-03-01", "2019-05-01"], ["31/12/2018"], ["2 Jan 2019"], ["", "2019-02-02"])
    assert {int(patient) for patient in cohort.table.query("split == 'test'")["patient"]} == {2, 6, 10, 14, 18}
    assert "2019" in cohort.splitting


def test_last_year_split_falls_back_to_random_and_rejects_invalid_dates(tmp_path):
    assert "20% of patients" in split_visits(tmp_path, ["2019-01-01"]).splitting
    with pytest.raises(UserError, match="row 3: '43511' is no date"):
        split_visits(tmp_path, ["2019-01-01"], ["43511"])
