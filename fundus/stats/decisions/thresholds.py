"""Select each detector's decision threshold on validation data."""

from collections.abc import Mapping

import numpy as np

from fundus.stats.aggregation import aggregate_detectors, list_assessed_diseases
from fundus.stats.decisions.calibration import find_scarce_classes
from fundus.stats.decisions.referral import (
    compute_referral_rates,
    find_validation_fault,
    select_referral_thresholds,
    split_by_disease,
    tabulate_budget_thresholds,
)
from fundus.stats.decisions.threshold_candidates import (
    compute_auroc,
    compute_fraction_below,
    find_sensitivity_threshold,
    list_candidate_thresholds,
)
from fundus.stats.predictions import FloatArray, Predictions
from fundus.stats.settings import Threshold, ThresholdRule
from fundus.stats.task_statistics import get_task_statistics

FIXED_HALF_METHOD = "fixed at 0.5"

_ACCURATE_AUROC = 0.9  # the minimum AUROC at which `detector_sensitivity` is enforced
_UNTUNED_THRESHOLD = Threshold(value=0.5, method="default, for want of data", tuned=False)


def choose_thresholds(
    val: Predictions, rule: ThresholdRule, inherited: Mapping[str, Threshold] | None = None
) -> dict[str, Threshold]:
    """Return a threshold for each of the task's detectors, or thresholds that record a validation fault.

    `select_detector_thresholds` implements the rules.
    `inherited` thresholds are an earlier model's. They are kept, or lowered where `rule` requires a sensitivity.
    """
    statistics = get_task_statistics(val.task)
    if not np.isnan(val.y).all() and (fault := find_validation_fault(val)):
        return statistics.create_fault_thresholds(val.task, rule, fault)
    inherited = {name: threshold for name, threshold in (inherited or {}).items() if not threshold.fault}
    return statistics.select_thresholds(val, rule, inherited)


def select_detector_thresholds(
    val: Predictions, rule: ThresholdRule, inherited: Mapping[str, Threshold]
) -> dict[str, Threshold]:
    if rule.rule == "half":
        return {**dict.fromkeys(val.classes, Threshold(value=0.5, method=FIXED_HALF_METHOD)), **inherited}
    scarce = find_scarce_classes(val)
    thresholds = {name: _select_class_threshold(val, name, rule, name in scarce) for name in val.classes}
    for name, threshold in inherited.items():
        if not (rule.rule == "sensitivity" and thresholds[name].value < threshold.value):
            thresholds[name] = threshold
    if rule.rule == "referral" and rule.together:
        return thresholds | _select_referral_rule_thresholds(val, rule, thresholds, set(inherited))
    if rule.together is True or (rule.together == "auto" and rule.rule == "youden"):
        joint_thresholds = _select_joint_thresholds(val, rule, thresholds)
        thresholds |= {name: threshold for name, threshold in joint_thresholds.items() if name not in inherited}
    return thresholds


def _select_class_threshold(val: Predictions, name: str, rule: ThresholdRule, scarce: bool) -> Threshold:
    scores, is_positive = val.get_labeled_scores(val.classes.index(name))
    rule = rule.resolve_class_band(name)
    if rule.rule == "referral" and name not in val.task.diseases:
        rule = rule.model_copy(update={"rule": "youden"})
    if (sensitivity := rule.target_sensitivity) and is_positive.any():
        value = find_sensitivity_threshold(scores, is_positive, sensitivity)
        return _create_threshold(value, f"sensitivity {sensitivity:g}", scarce)
    if is_positive.all():
        return _UNTUNED_THRESHOLD
    if rule.rule == "sensitivity":
        method = f"fixed at 0, which alone ensures sensitivity {sensitivity:g} (too few patients)"
        return Threshold(value=0, method=method, tuned=False, scarce=True)
    candidates = list_candidate_thresholds(scores)
    specificities = compute_fraction_below(scores[~is_positive], candidates)
    if scarce:
        value = candidates[np.argmax(specificities >= rule.scarce_specificity)]
        return _create_threshold(value, f"a specificity of at least {rule.scarce_specificity:g}", scarce)
    sensitivities = 1 - compute_fraction_below(scores[is_positive], candidates)
    return Threshold(
        value=candidates[_find_best_index(sensitivities, specificities, rule)], method=_describe_rule(rule)
    )


def _select_referral_rule_thresholds(
    val: Predictions, rule: ThresholdRule, class_thresholds: dict[str, Threshold], inherited: set[str]
) -> dict[str, Threshold]:
    """Tune jointly for the referral sensitivity. A detector with no positives keeps its per-class threshold."""
    outcomes = {name: val.get_labeled_scores(val.classes.index(name)) for name in val.task.diseases}
    if len(outcomes) < 2 or not all(map(np.any, split_by_disease(val))):
        return {}
    max_thresholds = {
        name: find_sensitivity_threshold(*outcome, rule.detector_sensitivity)
        for name, outcome in outcomes.items()
        if rule.detector_sensitivity and compute_auroc(*outcome) >= _ACCURATE_AUROC
    }
    fixed_thresholds = {
        name: min(class_thresholds[name].value, max_thresholds.get(name, np.inf))
        for name, (_, is_positive) in outcomes.items()
        if name in inherited or not is_positive.any()
    }
    if len(fixed_thresholds) == len(outcomes):
        return {}
    assert rule.target_sensitivity
    thresholds = {}
    for name, value in select_referral_thresholds(
        val, rule.target_sensitivity, max_thresholds, fixed_thresholds
    ).items():
        if name in fixed_thresholds and value == class_thresholds[name].value:
            continue
        method = f"{_describe_rule(rule)}, chosen together"
        if value == max_thresholds.get(name):
            method = f"sensitivity {rule.detector_sensitivity:g}, the minimum for an accurate detector"
        thresholds[name] = _create_threshold(value, method, class_thresholds[name].scarce or name in inherited)
    return thresholds


def _select_joint_thresholds(
    val: Predictions, rule: ThresholdRule, class_thresholds: dict[str, Threshold]
) -> dict[str, Threshold]:
    """The detectors share a budget of false positives, and `rule` selects its size.

    Under Youden's rule, and where a scarce class has a specificity rule, no threshold is below its per-class value.
    """
    if (referrals := aggregate_detectors(val)) is None or find_scarce_classes(referrals):
        return {}
    class_names = list_assessed_diseases(val)
    specificity_rule_classes = [
        name for name in class_names if class_thresholds[name].scarce and rule.rule != "sensitivity"
    ]
    min_thresholds = [
        class_thresholds[name].value if rule.rule == "youden" or name in specificity_rule_classes else 0
        for name in class_names
    ]
    table = np.maximum(tabulate_budget_thresholds(val, class_names, 501), np.array(min_thresholds)[:, None])
    if rule.rule == "youden":  # a weak model's index is flat, and its maximum may have a low specificity
        rule = rule.model_copy(update={"rule": "specificity_band", "band": (rule.least_together, 1.0)})
    best_index = _find_best_index(*compute_referral_rates(val, class_names, table), rule)
    method = f"{_describe_rule(rule)}, chosen together"
    return {
        name: class_thresholds[name].model_copy(update={"value": float(row[best_index])})
        if name in specificity_rule_classes
        else _create_threshold(row[best_index], method, class_thresholds[name].scarce)
        for name, row in zip(class_names, table, strict=True)
    }


def _create_threshold(value: float, method: str, scarce: bool) -> Threshold:
    return Threshold(value=value, method=f"{method} (too few patients)" if scarce else method, scarce=scarce)


def _find_best_index(sensitivity: FloatArray, specificity: FloatArray, rule: ThresholdRule) -> int:
    """Return the index that violates `rule` least. Break ties by its objective, then by the highest threshold."""
    violation, objective = np.zeros(len(sensitivity)), sensitivity + specificity
    if rule.target_sensitivity:
        violation, objective = np.maximum(rule.target_sensitivity - sensitivity, 0), specificity + 1e-9 * sensitivity
    if rule.rule == "specificity_band":
        violation = np.abs(specificity - specificity.clip(*rule.band))
    return int(np.lexsort((objective.round(12), -violation.round(12)))[-1])


def _describe_rule(rule: ThresholdRule) -> str:
    if rule.target_sensitivity:
        return f"a referral sensitivity of {rule.target_sensitivity:g}"
    if rule.rule == "specificity_band":
        return f"Youden's index within specificity {rule.band[0]:g} to {rule.band[1]:g}"
    return "Youden's index"
