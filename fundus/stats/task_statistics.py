"""The part of each task type that needs SciPy or pandas: calibration, thresholds and test metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import ClassVar, Protocol

import pandas as pd

from fundus.cohort.task import Task
from fundus.stats.intervals.estimate import Estimate
from fundus.stats.intervals.resampling import PatientBootstrap, Weights
from fundus.stats.predictions import BoolArray, FloatArray, Predictions
from fundus.stats.predictions_file import PredictionsFile
from fundus.stats.settings import Threshold, ThresholdRule, ValidationFault


class MetricGroup(Protocol):
    """Metrics that are computed from the same weighted counts."""

    def __call__(self, weights: Weights) -> FloatArray: ...

    def create_estimates(self, values: FloatArray) -> dict[str, Estimate]: ...


class TaskStatistics(ABC):
    calibration_method: ClassVar[str]  # as the report's methods paragraph names it
    decision_rule: ClassVar[str | None] = None  # a sentence for that paragraph, unless thresholds describe the rule

    @abstractmethod
    def fit_calibration(self, logits: FloatArray, val: Predictions, is_scarce: BoolArray) -> list[tuple[float, float]]:
        """Return each class's slope and intercept. `is_scarce` marks classes with too few patients to fit alone."""

    @abstractmethod
    def select_thresholds(
        self, val: Predictions, rule: ThresholdRule, inherited: Mapping[str, Threshold]
    ) -> dict[str, Threshold]:
        """Return the thresholds by class, tuned on `val`."""

    @abstractmethod
    def create_fault_thresholds(self, task: Task, rule: ThresholdRule, fault: ValidationFault) -> dict[str, Threshold]:
        """Return thresholds that record `fault`, so that the screener passes no image."""

    @abstractmethod
    def create_joint_metrics(self, predictions: Predictions, bootstrap: PatientBootstrap) -> list[MetricGroup]:
        """Return the metrics over all classes together. They replace macro averages of the same name."""

    @abstractmethod
    def compute_confusion_matrices(self, predictions: Predictions) -> list[pd.DataFrame]:
        """Return image counts, with labels in rows and decisions in columns."""

    @abstractmethod
    def tabulate_confusion(self, predictions: Predictions) -> list[dict[str, str | int]]:
        """Return the confusion matrices as the rows of one report table."""

    @abstractmethod
    def read_targets(self, file: PredictionsFile) -> FloatArray:
        """Return the targets of another program's predictions. Raise UserError if they do not fit the task type."""

    @abstractmethod
    def describe_classes(self, task: Task) -> str:
        """Return the phrase that completes "labelled for" in the methods paragraph."""


def get_task_statistics(task: Task) -> TaskStatistics:
    statistics_class: type[TaskStatistics] = resolve_name(task.statistics_class)
    return statistics_class()
