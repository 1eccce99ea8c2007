import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, mannwhitneyu
from sklearn import metrics as sk

from experiments.benchmarks import intervals
from fundus.stats.intervals.estimate import (
    Estimate,
    apply_holm_correction,
    compute_paired_difference,
    compute_predictive_value,
    create_metric_record,
)
from fundus.stats.intervals.resampling import PatientBootstrap
from fundus.stats.metrics import curves
from fundus.stats.metrics.classification import estimate_metrics
from tests.helpers import build_predictions

NAN = float("nan")
score_strategy = st.sampled_from([0.0, 0.25, 0.5, 1.0]) | st.floats(0, 1)
row_strategy = st.lists(
    st.tuples(score_strategy, st.sampled_from([0, 1, NAN]), st.integers(0, 9)), min_size=1, max_size=40
)


def compute_sklearn_metrics(probabilities, labels, weights=None):
    """Return the reference value of each metric that is defined."""
    is_labeled = ~np.isnan(labels) & (True if weights is None else weights > 0)
    probabilities, labels, decisions = (
        probabilities[is_labeled],
        labels[is_labeled].astype(int),
        (probabilities[is_labeled] >= 0.5).astype(int),
    )
    weight_kwargs = {"sample_weight": None if weights is None else weights[is_labeled]}
    expected = {}
    if len(labels):
        expected["accuracy"] = sk.accuracy_score(labels, decisions, **weight_kwargs)
        expected["brier"] = sk.brier_score_loss(labels, probabilities, pos_label=1, labels=[0, 1], **weight_kwargs)
        for label, recall, precision in [(1, "sensitivity", "ppv"), (0, "specificity", "npv")]:
            expected[recall] = sk.recall_score(labels, decisions, pos_label=label, zero_division=NAN, **weight_kwargs)
            expected[precision] = sk.precision_score(
                labels, decisions, pos_label=label, zero_division=NAN, **weight_kwargs
            )
    if labels.any():
        expected["f1"] = sk.f1_score(labels, decisions, **weight_kwargs)
    if 0 < labels.sum() < len(labels):
        false_positive_rates, true_positive_rates, _ = sk.roc_curve(
            labels, probabilities, drop_intermediate=False, **weight_kwargs
        )
        expected |= {
            "auroc": sk.roc_auc_score(labels, probabilities, **weight_kwargs),
            "auprc": sk.average_precision_score(labels, probabilities, **weight_kwargs),
        }
        expected |= {
            "kappa": sk.cohen_kappa_score(labels, decisions, **weight_kwargs),
            "sensitivity_at_specificity": true_positive_rates[false_positive_rates <= 0.25].max(),
        }
    return {name: value for name, value in expected.items() if not np.isnan(value)}


def get_defined_values(estimates, draw_index=0):
    values = {name: estimate.draws[draw_index] for name, estimate in estimates.items() if name != "referral_rate"}
    return {name: value for name, value in values.items() if not np.isnan(value)}


@given(row_strategy)
def test_binary_metrics_and_resamples_match_sklearn(rows):
    probabilities, labels, patients = np.array(rows, float).T
    scored = build_predictions(probabilities, labels, patients=patients)
    estimates = estimate_metrics(scored, 1, specificity=0.75).classes["c1"]
    assert get_defined_values(estimates) == pytest.approx(compute_sklearn_metrics(probabilities, labels), abs=1e-9)
    (weights,) = PatientBootstrap(scored.patient_indices, 1).evaluate_statistics([lambda weights: weights])
    assert weights[:, 1].sum() == len(set(patients))
    assert get_defined_values(estimates, 1) == pytest.approx(
        compute_sklearn_metrics(probabilities, labels, weights[scored.patient_indices, 1]), abs=1e-5
    )
    for record in (estimate.to_record() for estimate in estimates.values()):
        assert record["value"] is None or -1 <= record["low"] <= record["value"] <= record["high"] <= 1


@given(st.lists(st.tuples(st.lists(st.integers(1, 3), min_size=4, max_size=4), st.integers(0, 2)), max_size=30))
def test_multiclass_metrics_match_sklearn_with_absent_class_and_unknown_label(rows):
    votes, true_classes = (np.array(column) for column in zip(*rows, ([1, 2, 2, 3], 0), ([3, 1, 1, 1], 2), strict=True))
    probabilities, label_kwargs = votes / votes.sum(axis=1, keepdims=True), {"labels": [0, 1, 2, 3]}
    scored = build_predictions(
        np.r_[probabilities, probabilities[:1]],
        np.r_[np.eye(4)[true_classes], [[NAN] * 4]],
        kind="multiclass",
        ordered=True,
    )
    overall, decisions, present_classes = (
        estimate_metrics(scored, 0).overall,
        probabilities.argmax(axis=1),
        sorted(set(true_classes)),
    )
    expected = {
        "accuracy": sk.accuracy_score(true_classes, decisions),
        "kappa": sk.cohen_kappa_score(true_classes, decisions, **label_kwargs),
        "kappa_quadratic": sk.cohen_kappa_score(true_classes, decisions, weights="quadratic", **label_kwargs),
        "top_2": sk.top_k_accuracy_score(true_classes, probabilities, k=2, **label_kwargs),
        "top_3": sk.top_k_accuracy_score(true_classes, probabilities, k=3, **label_kwargs),
        "brier": sk.brier_score_loss(true_classes, probabilities, **label_kwargs),
        "f1": sk.f1_score(true_classes, decisions, labels=present_classes, average="macro"),
        "auroc": np.mean(
            [sk.roc_auc_score(true_classes == column, probabilities[:, column]) for column in present_classes]
        ),
    }
    assert {name: overall[name].value for name in expected} == pytest.approx(expected, abs=1e-9)
    assert overall["auroc"].to_record()["classes"] == [f"c{column + 1}" for column in present_classes]


# The five-category paper's Tables 2-4, then its Table 5 in percent: sensitivity, specificity, F1, kappa and
# accuracy. Model 1's DR F1 and accuracy, and model 2's accuracy, are corrected from its misprints.
PUBLISHED_RESULTS = [
    (
        [[298, 0, 0, 1, 1], [0, 143, 1, 6, 12], [1, 8, 277, 21, 1], [0, 4, 3, 117, 2], [0, 27, 1, 12, 198]],
        "99.33 88.27 89.94 92.86 83.19  99.88 95.99 99.39 96.03 98.21  99.50 83.14 93.90 82.69 87.61  88.65 91.09",
    ),
    (
        [[298, 0, 0, 1, 1], [0, 142, 1, 2, 17], [0, 10, 269, 27, 2], [0, 2, 3, 120, 1], [0, 22, 0, 6, 210]],
        "99.33 87.65 87.34 95.24 88.24  100.00 96.50 99.52 96.43 97.66  99.67 84.02 92.60 85.11 89.55  89.33 91.62",
    ),
    (
        [[299, 0, 0, 0, 1], [0, 133, 2, 5, 22], [0, 6, 276, 23, 3], [0, 0, 2, 120, 4], [0, 22, 1, 12, 203]],
        "99.67 82.10 89.61 95.24 85.29  100.00 97.12 99.39 96.03 96.65  99.83 82.35 93.72 83.92 86.20  88.41 90.92",
    ),
]


@pytest.mark.parametrize(("confusion", "expected_percentages"), PUBLISHED_RESULTS)
def test_published_confusion_matrices_reproduce_published_metrics(confusion, expected_percentages):
    true_classes, decisions = np.divmod(np.repeat(np.arange(25), np.ravel(confusion)), 5)
    scored = build_predictions(np.eye(5)[decisions], np.eye(5)[true_classes], kind="multiclass")
    metrics = estimate_metrics(scored, 0)
    values = [
        estimates[metric] for metric in ("sensitivity", "specificity", "f1") for estimates in metrics.classes.values()
    ]
    values += [metrics.overall["kappa"], metrics.overall["accuracy"]]
    assert [f"{100 * estimate.value:.2f}" for estimate in values] == expected_percentages.split()
    assert curves.compute_confusion_tables(scored)[0].to_numpy().tolist() == confusion


def test_perfect_score_interval_has_nonzero_width():
    labels = np.r_[np.ones(12), np.zeros(100)]
    records = {
        name: estimate.to_record()
        for name, estimate in estimate_metrics(build_predictions(labels, labels), 200).overall.items()
    }
    assert records["sensitivity"]["low"] == pytest.approx(binomtest(12, 12).proportion_ci(method="wilson").low)
    assert all(records[name]["low"] < 0.9 for name in ("auroc", "auprc", "f1", "kappa", "ppv"))


def test_duplicate_images_do_not_narrow_interval():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    probabilities = rng.beta(1 + labels, 2 - labels)
    original, duplicated = (
        estimate_metrics(
            build_predictions(
                probabilities.repeat(copy_count), labels.repeat(copy_count), np.arange(200).repeat(copy_count)
            ),
            300,
        )
        for copy_count in (1, 2)
    )
    assert duplicated.overall["auroc"].to_record()["low"] == pytest.approx(
        original.overall["auroc"].to_record()["low"], abs=1e-5
    )


def test_intervals_reach_coverage_and_paired_test_matches_delong_power():
    """A reduced version of `make bench ONLY=intervals`."""
    assert all(
        coverage >= 0.9 and width < 1.4 for coverage, width, _, _ in intervals.measure_coverage(15, 0.85, 150).values()
    )
    power, delong_power = intervals.measure_rejection_rates(1, 150, 0.80, 60)
    assert power == pytest.approx(delong_power, abs=0.1)


def test_between_seed_variance_increases_p_value():
    def create_seed_estimates(*values):
        return [Estimate(value + np.r_[0, np.linspace(-0.01, 0.01, 99)], 200) for value in values]

    baseline = [Estimate(np.full(100, 0.8), 200)]
    assert compute_paired_difference(create_seed_estimates(0.83, 0.83, 0.83), baseline)["p"] < 0.001
    assert compute_paired_difference(create_seed_estimates(0.78, 0.83, 0.88), baseline)["p"] > 0.2


def test_holm_correction_matches_example_and_skips_untested_comparisons():
    # Sorted and multiplied by 5 to 1: 0.05, 0.12, 0.12 (from 0.093), 1 (from 1.2), 1 (from 0.7).
    assert apply_holm_correction([0.031, None, 0.01, 0.7, 0.03, 0.6]) == pytest.approx([0.12, None, 0.05, 1, 0.12, 1])
    assert apply_holm_correction([None]) == [None]
    assert apply_holm_correction([]) == []


def test_predictive_value_follows_bayes_rule_with_interval_at_perfect_specificity():
    assert compute_predictive_value(create_metric_record(0.9, 0.8, 0.95), create_metric_record(0.8, 0.7, 0.9), 0.1)[
        "value"
    ] == pytest.approx(0.09 / 0.27)
    record = compute_predictive_value(create_metric_record(0.9, 0.8, 0.95), create_metric_record(1, 0.96, 1), 0.01)
    assert (record["value"], record["high"]) == (1, 1)
    assert record["low"] == pytest.approx(0.009 / (0.009 + 0.99 * 0.04), abs=0.005)


def test_curves_match_definitions():
    rng = np.random.default_rng(0)
    probabilities = rng.random(4000).round(2)
    labels = rng.random(4000) < probabilities
    assert np.trapezoid(*curves.compute_roc_curve(probabilities, labels)[::-1]) == pytest.approx(
        mannwhitneyu(probabilities[labels], probabilities[~labels])[0] / labels.sum() / (~labels).sum()
    )
    recall, precision = curves.compute_precision_recall_curve(probabilities, labels)
    thresholds = np.unique(probabilities)[::-1]
    assert recall == pytest.approx([0, *(np.mean(probabilities[labels] >= threshold) for threshold in thresholds)])
    assert precision == pytest.approx(
        [np.mean(labels[probabilities >= threshold]) for threshold in [thresholds[0], *thresholds]]
    )
    assert np.abs(np.subtract(*curves.compute_reliability_curve(probabilities, labels))).max() < 0.07
    assert curves.compute_net_benefit(probabilities, labels, np.array([0.2])) == pytest.approx(
        np.mean((probabilities >= 0.2) * np.where(labels, 1, -0.25))
    )
