import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit, softmax
from sklearn.metrics import roc_curve

from fundus.stats.decisions.calibration import fit_calibration_line, fit_class_calibrations
from fundus.stats.decisions.thresholds import choose_thresholds
from fundus.stats.settings import ThresholdRule
from tests.helpers import (
    QUICK,
    SMOKE,
    build_predictions,
    get_table_overrides,
    read_text_table,
    run_cli,
    write_edited_table,
)


def simulate_calibrated_logits(prevalences, image_count=3000):
    rng = np.random.default_rng(0)
    logits = logit(prevalences) - 1 + 2 * rng.normal(size=(image_count, len(prevalences)))
    return logits, (rng.random(logits.shape) < expit(logits)).astype(float)


def tune_thresholds(probabilities, labels, rule="youden", **options):
    return choose_thresholds(build_predictions(probabilities, labels), ThresholdRule(rule=rule, **options))


def compute_referrals(probabilities, labels, **options):
    thresholds = tune_thresholds(probabilities, labels, **options)
    return (probabilities >= [threshold.value for threshold in thresholds.values()]).any(axis=1)


def test_threshold_rules_select_expected_roc_point():
    logits, labels = simulate_calibrated_logits([0.3])
    probabilities, labels = expit(logits[:, 0]).round(2), labels[:, 0]
    false_positive_rates, true_positive_rates, _ = roc_curve(labels, probabilities, drop_intermediate=False)

    def compute_operating_point(**options):
        decisions = probabilities >= tune_thresholds(probabilities, labels, **options)["c1"].value
        return decisions[labels == 1].mean(), decisions[labels == 0].mean()

    assert np.subtract(*compute_operating_point()) == pytest.approx((true_positive_rates - false_positive_rates).max())
    assert compute_operating_point(rule="sensitivity", sensitivity=0.95)[1] == pytest.approx(
        false_positive_rates[true_positive_rates >= 0.95].min()
    )
    best_index_in_band = (true_positive_rates - false_positive_rates)[
        (false_positive_rates >= 0.02) & (false_positive_rates <= 0.1)
    ].max()
    assert np.subtract(*compute_operating_point(rule="specificity_band", band=(0.9, 0.98))) == pytest.approx(
        best_index_in_band
    )


def test_joint_thresholds_reduce_false_referrals():
    logits, labels = simulate_calibrated_logits([0.05] * 5)
    probabilities, is_diseased = expit(logits), labels.any(axis=1)

    def compute_referral_point(**options):
        is_referred = compute_referrals(probabilities, labels, **options)
        return is_referred[is_diseased].mean(), is_referred[~is_diseased].mean()

    joint_point, separate_point = compute_referral_point(), compute_referral_point(together=False)
    assert separate_point[1] > 0.5
    assert joint_point[1] < 0.35
    assert np.subtract(*joint_point) > np.subtract(*separate_point) + 0.1
    assert compute_referral_point(rule="sensitivity", sensitivity=0.9, together=True)[0] == pytest.approx(
        0.905, abs=0.005
    )


def test_joint_thresholds_keep_minimum_specificity_for_weak_detectors():
    rng = np.random.default_rng(0)
    labels = (rng.random((1000, 5)) < 0.1).astype(float)
    probabilities = np.where(labels, rng.uniform(0.4, 0.52, labels.shape), rng.uniform(0, 0.52, labels.shape))
    for options, expect_low_specificity in [({"least_together": 0}, True), ({}, False)]:
        is_referred = compute_referrals(probabilities, labels, **options)
        assert (is_referred[~labels.any(axis=1)].mean() > 0.3) == expect_low_specificity


def test_calibration_inverts_affine_distortion_and_pools_scarce_class():
    logits, labels = simulate_calibrated_logits([0.3, 0.2, 0.0005])
    assert labels[:, 2].sum() < 10
    fits = fit_class_calibrations(3 * logits + 1.5, build_predictions(expit(logits), labels))
    assert [fit.method for fit in fits.values()] == ["own", "own", "pooled"]
    assert np.allclose([(fit.slope, fit.intercept) for fit in fits.values()], (1 / 3, -0.5), atol=0.1, rtol=0.1)
    scarce_threshold = tune_thresholds(expit(logits), labels, together=False)["c3"]
    assert "too few patients" in scarce_threshold.method
    assert (expit(logits[labels[:, 2] == 0, 2]) < scarce_threshold.value).mean() == pytest.approx(0.95, abs=0.001)


def test_calibration_is_identity_with_too_few_positives():
    logits, labels = simulate_calibrated_logits([0.001], 60)
    assert fit_class_calibrations(logits, build_predictions(expit(logits), labels))["c1"].model_dump() == {
        "slope": 1,
        "intercept": 0,
        "method": "none",
    }


def test_multiclass_calibration_recovers_temperature_and_offsets():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(3000, 3))
    labels = rng.multinomial(1, softmax(logits, axis=1))
    distorted_logits = 2 * logits + [2, 0, 0]
    fits = fit_class_calibrations(
        distorted_logits, build_predictions(softmax(distorted_logits, axis=1), labels, kind="multiclass")
    ).values()
    calibrated_probabilities = softmax(
        distorted_logits * [fit.slope for fit in fits] + [fit.intercept for fit in fits], axis=1
    )
    assert np.abs(calibrated_probabilities - softmax(logits, axis=1)).mean() < 0.015


def test_calibration_line_matches_statsmodels_with_clustered_errors():
    logits, labels = simulate_calibrated_logits([0.3], 600)
    distorted_logits, labels, patients = 1.5 * logits[:, 0] + 0.4, labels[:, 0], np.arange(600) // 2
    records = fit_calibration_line(build_predictions(expit(distorted_logits), labels, patients), 0)
    for name, design, offset in [
        ("slope", sm.add_constant(distorted_logits), None),
        ("intercept", np.ones(600), distorted_logits),
    ]:
        fit = sm.GLM(labels, design, sm.families.Binomial(), offset).fit(
            cov_type="cluster", cov_kwds={"groups": patients}
        )
        expected = [fit.params[-1], *fit.conf_int()[-1]]
        assert list(records[f"calibration_{name}"].values()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("balance", ["sampling", "weights"])
def test_probabilities_stay_calibrated_after_balancing(balance, sheet, tmp_path):
    run_cli(
        "train",
        *SMOKE,
        *get_table_overrides(sheet),
        "model=ovr",
        f"recipe.stages.finetune.balance={balance}",
        f"out={tmp_path}",
    )
    scores = pd.read_csv(tmp_path / "predictions.csv")
    assert scores.filter(regex="^p_").mean(axis=None) == pytest.approx(
        scores.filter(regex="^y_").mean(axis=None), abs=0.04
    )


def test_bundle_is_independent_of_test_labels(sheet, tmp_path):
    rows = read_text_table(sheet)
    rows["split"] = np.array(["train", "val", "train", "val", "test"])[pd.factorize(rows["patient"])[0] % 5]
    changed_rows = rows.assign(label=rows["label"].mask(rows["split"] == "test", rows["label"][::-1].to_numpy()))
    assert ((rows["label"] == "normal") != (changed_rows["label"] == "normal")).any()

    def train_bundle(label_table, directory):
        directory.mkdir()
        # With the default learning rate, the smoke model's logits stay nearly constant and no threshold is tuned.
        overrides = [
            *write_edited_table(sheet, directory, lambda _: label_table),
            "recipe.stages.finetune.optimizer.lr=0.03",
        ]
        run_cli("train", *QUICK, *overrides, f"out={directory / 'run'}")
        return json.loads((directory / "run/bundle/bundle.json").read_text())

    bundle = train_bundle(rows, tmp_path / "original")
    assert bundle["thresholds"]["abnormal"]["tuned"]
    assert bundle["calibration"]["abnormal"]["method"] == "own"
    assert train_bundle(changed_rows, tmp_path / "changed") == bundle
