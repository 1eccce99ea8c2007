"""Calibration, thresholds and metrics of a `MulticlassTask`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special

from fundus.cohort.task import Task
from fundus.stats.decisions.calibration import fit_logit_scaling
from fundus.stats.intervals.resampling import PatientBootstrap
from fundus.stats.metrics.classification import MulticlassMetrics
from fundus.stats.metrics.curves import label_confusion_matrix
from fundus.stats.predictions import BoolArray, FloatArray, Predictions
from fundus.stats.predictions_file import PredictionsFile
from fundus.stats.settings import Threshold, ThresholdRule, ValidationFault
from fundus.stats.task_statistics import MetricGroup, TaskStatistics


class MulticlassStatistics(TaskStatistics):
    calibration_method = "one temperature and an offset for each class"
    decision_rule = "The decision is the likeliest class."

    def fit_calibration(self, logits: FloatArray, val: Predictions, is_scarce: BoolArray) -> list[tuple[float, float]]:
        # The offsets sum to zero. Otherwise their mean would act as an offset for the scarce classes.
        centering = np.eye(len(is_scarce)) - np.outer(~is_scarce, ~is_scarce) / max((~is_scarce).sum(), 1)
        slope, offsets = fit_logit_scaling(
            logits,
            val.y,
            centering[:, ~is_scarce],
            activation=val.task.compute_probabilities,
            log_partition=lambda scaled_logits: special.logsumexp(scaled_logits, axis=1),
        )
        return [(slope, offset) for offset in offsets]

    def select_thresholds(
        self, val: Predictions, rule: ThresholdRule, inherited: Mapping[str, Threshold]
    ) -> dict[str, Threshold]:
        return {}

    def create_fault_thresholds(self, task: Task, rule: ThresholdRule, fault: ValidationFault) -> dict[str, Threshold]:
        return dict.fromkeys(task.diseases, Threshold(value=0, method="not used", tuned=False, fault=fault))

    def create_joint_metrics(self, predictions: Predictions, bootstrap: PatientBootstrap) -> list[MetricGroup]:
        return [MulticlassMetrics(predictions, bootstrap)]

    def compute_confusion_matrices(self, predictions: Predictions) -> list[pd.DataFrame]:
        counts = (predictions.y == 1).astype(int).T @ predictions.decisions.astype(int)
        return [label_confusion_matrix(counts, list(predictions.classes))]

    def tabulate_confusion(self, predictions: Predictions) -> list[dict[str, str | int]]:
        [matrix] = self.compute_confusion_matrices(predictions)
        return [
            {"Label": str(label), **{f"Called {name}": int(count) for name, count in row.items()}}
            for label, row in matrix.iterrows()
        ]

    def read_targets(self, file: PredictionsFile) -> FloatArray:
        return file.read_multiclass_targets()

    def describe_classes(self, task: Task) -> str:
        return f"one of {', '.join(task.classes)}"
