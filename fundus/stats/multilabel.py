"""Calibration, thresholds and metrics of a `MultilabelTask`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fundus.cohort.task import Task
from fundus.stats.decisions.calibration import fit_logit_scaling
from fundus.stats.decisions.thresholds import FIXED_HALF_METHOD, select_detector_thresholds
from fundus.stats.intervals.resampling import PatientBootstrap
from fundus.stats.metrics.curves import label_confusion_matrix
from fundus.stats.predictions import BoolArray, FloatArray, Predictions
from fundus.stats.predictions_file import PredictionsFile
from fundus.stats.settings import Threshold, ThresholdRule, ValidationFault
from fundus.stats.task_statistics import MetricGroup, TaskStatistics


class MultilabelStatistics(TaskStatistics):
    calibration_method = "Platt scaling"

    def fit_calibration(self, logits: FloatArray, val: Predictions, is_scarce: BoolArray) -> list[tuple[float, float]]:
        def fit_columns(columns: slice | list[int]) -> tuple[float, float]:
            targets = val.y[:, columns]
            shared_offset = np.ones((targets.shape[1], 1))
            slope, offsets = fit_logit_scaling(
                logits[:, columns],
                targets,
                shared_offset,
                activation=val.task.compute_probabilities,
                log_partition=lambda scaled_logits: ~np.isnan(targets) * np.logaddexp(0, scaled_logits),
            )
            return slope, offsets[0]

        pooled_fit = fit_columns(slice(None))
        return [pooled_fit if scarce else fit_columns([column]) for column, scarce in enumerate(is_scarce)]

    def select_thresholds(
        self, val: Predictions, rule: ThresholdRule, inherited: Mapping[str, Threshold]
    ) -> dict[str, Threshold]:
        return select_detector_thresholds(val, rule, inherited)

    def create_fault_thresholds(self, task: Task, rule: ThresholdRule, fault: ValidationFault) -> dict[str, Threshold]:
        if rule.rule == "half":
            return dict.fromkeys(task.classes, Threshold(value=0.5, method=FIXED_HALF_METHOD, tuned=False, fault=fault))
        always_positive = Threshold(value=0, method="fixed at 0, which refers every image", tuned=False, fault=fault)
        never_positive = Threshold(value=1, method="fixed at 1", tuned=False, fault=fault)
        return {name: always_positive if name in task.diseases else never_positive for name in task.classes}

    def create_joint_metrics(self, predictions: Predictions, bootstrap: PatientBootstrap) -> list[MetricGroup]:
        return []

    def compute_confusion_matrices(self, predictions: Predictions) -> list[pd.DataFrame]:
        return [
            label_confusion_matrix(
                np.array([labels == 0, labels == 1], int) @ np.c_[~decisions, decisions], [f"not {name}", name]
            )
            for name, labels, decisions in zip(
                predictions.classes, predictions.y.T, predictions.decisions.T, strict=True
            )
        ]

    def tabulate_confusion(self, predictions: Predictions) -> list[dict[str, str | int]]:
        matrix_indices = {
            "True positives": (1, 1),
            "False negatives": (1, 0),
            "False positives": (0, 1),
            "True negatives": (0, 0),
        }
        return [
            {"Class": name, **{title: int(matrix.to_numpy()[index]) for title, index in matrix_indices.items()}}
            for name, matrix in zip(predictions.classes, self.compute_confusion_matrices(predictions), strict=True)
        ]

    def read_targets(self, file: PredictionsFile) -> FloatArray:
        return file.y

    def describe_classes(self, task: Task) -> str:
        quantifier = "each of" if len(task.classes) > 1 else "the class"
        return f"{quantifier} {', '.join(task.classes)}"
