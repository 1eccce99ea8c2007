"""Detect shortcuts: measure how well a non-retinal trait predicts a label."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from fundus.cohort.task import MultilabelTask
from fundus.core.files import compute_fingerprint
from fundus.stats.intervals.estimate import MetricRecord
from fundus.stats.metrics.classification import estimate_metrics
from fundus.stats.predictions import FloatArray, Predictions

SHORTCUT_FOLD_COUNT = 5
STRONG_SHORTCUT_AUROC = 0.6  # a shortcut is strong if the lower confidence bound of its AUROC exceeds this

_MIN_OUTCOME_PATIENTS = 10  # required of both the positives and the negatives of a label
_MAX_CATEGORY_COUNT = 50


class Shortcut(NamedTuple):
    trait: str
    label: str
    auroc: MetricRecord

    @property
    def is_strong(self) -> bool:
        return self.auroc["low"] is not None and self.auroc["low"] > STRONG_SHORTCUT_AUROC


def estimate_shortcuts(
    confounders: Mapping[str, pd.DataFrame],
    labels: Mapping[str, FloatArray],
    patient_ids: pd.Series,
    resample_count: int,
) -> Iterator[Shortcut]:
    """Yield the AUROC of a decision tree per non-constant trait and label, cross-validated by patient."""
    fold_indices = np.array(
        [int(compute_fingerprint(patient_id), 16) % SHORTCUT_FOLD_COUNT for patient_id in patient_ids]
    )
    usable_labels = {
        name: targets
        for name, targets in labels.items()
        if min(patient_ids[targets == outcome].nunique() for outcome in (0, 1)) >= _MIN_OUTCOME_PATIENTS
    }
    rows, targets = pd.DataFrame({"patient": patient_ids}), np.array(list(usable_labels.values())).T
    task = MultilabelTask(classes=tuple(usable_labels))
    for trait, columns in confounders.items():
        if usable_labels and len(columns.drop_duplicates()) > 1:
            features = _encode_features(columns)
            scores = np.column_stack(
                [_predict_out_of_fold(features, class_targets, fold_indices) for class_targets in targets.T]
            )
            for label, estimates in estimate_metrics(
                Predictions.from_probabilities(rows, task, scores, targets, {}), resample_count
            ).classes.items():
                yield Shortcut(trait, label, estimates["auroc"].to_record())


def _encode_features(columns: pd.DataFrame) -> FloatArray:
    """Keep numeric columns, and one-hot encode the most frequent values of the others."""
    categorical = columns.select_dtypes(exclude="number")
    indicators = [
        categorical[name] == value
        for name in categorical
        for value in categorical[name].value_counts().index[:_MAX_CATEGORY_COUNT]
    ]
    return np.column_stack([columns.select_dtypes("number"), *indicators]).astype(np.float32)


def _predict_out_of_fold(features: FloatArray, targets: FloatArray, fold_indices: FloatArray) -> FloatArray:
    """Return out-of-fold scores in [0, 1].

    Each fold's training prevalence is subtracted, since it correlates negatively with the held-out labels.
    """
    scores = np.zeros(len(targets))
    for fold in np.unique(fold_indices):
        if (is_training_row := (fold_indices != fold) & ~np.isnan(targets)).any():
            tree = DecisionTreeRegressor(max_leaf_nodes=32, min_samples_leaf=10, random_state=0)
            tree.fit(features[is_training_row], targets[is_training_row])
            scores[fold_indices == fold] = (
                tree.predict(features[fold_indices == fold]) - targets[is_training_row].mean()
            )
    return (1 + scores.round(9)) / 2
