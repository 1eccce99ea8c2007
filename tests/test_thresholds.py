import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score, roc_curve

from fundus import load
from fundus.imaging.phantom.camera import draw
from fundus.stats.decisions.calibration import fit_class_calibrations
from fundus.stats.decisions.thresholds import choose_thresholds
from fundus.stats.settings import Threshold, ThresholdRule, describe_fault
from tests.helpers import build_predictions, run_cli


def simulate_detectors(positive_counts, separations, image_count=1000):
    """Return calibrated probabilities and labels. A separation is the class distance in standard deviations."""
    rng = np.random.default_rng(0)
    labels = np.stack([rng.permutation(image_count) < count for count in positive_counts], axis=1)
    separations = np.array(separations)
    scores = rng.normal(size=labels.shape) + labels * separations
    prior = logit(np.maximum(positive_counts, 1) / image_count)
    return expit(prior + separations * (scores - separations / 2)), labels


def compute_tuned_decisions(probabilities, labels, inherited=None, **options):
    thresholds = choose_thresholds(build_predictions(probabilities, labels), ThresholdRule(**options), inherited)
    return probabilities >= [threshold.value for threshold in thresholds.values()], thresholds


@pytest.mark.parametrize(("options", "expected"), [({}, 0.8), ({"sensitivity": 0.95}, 0.95)])
def test_single_detector_reaches_referral_sensitivity_at_maximum_specificity(options, expected):
    probabilities, labels = simulate_detectors([300], [1])
    decisions, _ = compute_tuned_decisions(probabilities, labels, **options)
    false_positive_rates, true_positive_rates, _ = roc_curve(labels[:, 0], probabilities[:, 0], drop_intermediate=False)
    assert decisions[labels].mean() >= expected
    assert decisions[~labels].mean() == pytest.approx(false_positive_rates[true_positive_rates >= expected].min())


def test_referral_rule_reaches_referral_and_detector_sensitivities():
    probabilities, labels = simulate_detectors([250, 40, 30, 5, 0], [1, 2.1, 1.2, 2.6, 1])
    decisions, thresholds = compute_tuned_decisions(probabilities, labels)
    is_diseased, is_referred = labels.any(axis=1), decisions.any(axis=1)
    assert 0.8 <= is_referred[is_diseased].mean() < 0.81
    for column in (1, 3):
        assert roc_auc_score(labels[:, column], probabilities[:, column]) >= 0.9
        assert decisions[labels[:, column], column].mean() >= 0.7
    assert (
        is_referred[~is_diseased].mean()
        < compute_tuned_decisions(probabilities, labels, together=False)[0].any(axis=1)[~is_diseased].mean()
    )
    assert [name for name, threshold in thresholds.items() if "too few" in threshold.method] == ["c4", "c5"]


def test_accurate_rare_detector_keeps_minimum_sensitivity():
    probabilities, labels = simulate_detectors([400, 12], [4, 2.2])
    assert roc_auc_score(labels[:, 1], probabilities[:, 1]) >= 0.9
    assert compute_tuned_decisions(probabilities, labels, detector_sensitivity=0)[0][labels[:, 1], 1].mean() < 0.7
    assert compute_tuned_decisions(probabilities, labels)[0][labels[:, 1], 1].mean() >= 0.7


def test_referral_rule_compensates_for_inherited_threshold():
    probabilities, labels = simulate_detectors([100, 9], [1.5, 0.5])
    inherited = {"c2": Threshold(value=0.99, method="earlier")}
    decisions, thresholds = compute_tuned_decisions(probabilities, labels, inherited)
    assert thresholds["c2"] == inherited["c2"]
    assert decisions.any(axis=1)[labels.any(axis=1)].mean() >= 0.8


@pytest.mark.parametrize("inherited", [None, {"c2": Threshold(value=0.99, method="earlier")}])
@pytest.mark.parametrize("case_count", [0, 1, 8])
def test_sensitivity_rule_holds_for_rare_class(case_count, inherited):
    probabilities, labels = simulate_detectors([200, case_count], [1, 1])
    decisions, thresholds = compute_tuned_decisions(probabilities, labels, inherited, rule="sensitivity")
    assert decisions[labels[:, 1], 1].all()
    assert "sensitivity 0.9 (too few patients)" in thresholds["c2"].method


@pytest.mark.parametrize("rule", ["referral", "youden", "sensitivity", "specificity_band"])
@pytest.mark.parametrize("fault", ["collapsed", "no_positives"])
def test_validation_fault_refers_every_image(fault, rule):
    probabilities, labels = simulate_detectors([100, 50] if fault == "collapsed" else [0, 0], [1, 1])
    if fault == "collapsed":
        probabilities = np.random.default_rng(0).normal(0.76, 1e-5, probabilities.shape)
    _, thresholds = compute_tuned_decisions(probabilities, labels, rule=rule)
    assert {(threshold.value, threshold.tuned, threshold.fault) for threshold in thresholds.values()} == {
        (0, False, fault)
    }


def test_inverted_model_flattened_by_calibration_is_described_as_no_better_than_chance():
    probabilities, labels = simulate_detectors([10_000], [1], 20_000)
    logits = -logit(probabilities)
    calibration = fit_class_calibrations(logits, build_predictions(expit(logits), labels))["c1"]
    decisions, thresholds = compute_tuned_decisions(expit(calibration.slope * logits + calibration.intercept), labels)
    assert decisions.all()
    assert "no better than chance" in describe_fault(thresholds)


def test_narrow_scores_with_high_auroc_are_not_a_fault():
    probabilities, labels = simulate_detectors([100], [2])
    assert compute_tuned_decisions(0.5 + probabilities * 1e-5, labels)[1]["c1"].tuned


def test_collapsed_multiclass_model_passes_no_image(run, tmp_path):
    labels = np.eye(2)[np.arange(40) % 2]
    val = build_predictions([[0.76, 0.24]] * 40, labels, kind="multiclass")
    fault_threshold = choose_thresholds(val, ThresholdRule())["c2"]
    model = load(shutil.copytree(run / "bundle", tmp_path / "bundle"))
    unreachable_threshold = fault_threshold.model_copy(update={"value": 1.1})
    model.bundle = model.bundle.model_copy(update={"thresholds": {"abnormal": unreachable_threshold}})
    result = model.predict(draw(seed=1).image)
    assert (result.decision, result.priority >= 1) == ("withheld", True)
    assert "no better than chance" in result.reason


@pytest.mark.parametrize(
    ("scale", "expected"), [(1, "sensitivity 0.80, at the cost of a specificity"), (0, "passes no image")]
)
def test_terminal_and_report_describe_thresholds(scale, expected, tmp_path, capsys):
    probabilities, labels = simulate_detectors([100], [1], 300)
    rows = {"image": range(300), "patient": range(300), "split": "val"}
    rows |= {"p_dr": 0.3 + scale * probabilities[:, 0] / 2, "y_dr": labels[:, 0].astype(int)}
    pd.DataFrame(rows).to_csv(tmp_path / "scores.csv", index=False)
    run_cli("report", f"predictions={tmp_path / 'scores.csv'}", "resamples=100", f"out={tmp_path / 'out'}")
    assert expected in " ".join(capsys.readouterr().out.split())
    assert expected in (tmp_path / "out/report.html").read_text()
