"""One class per task type. A task turns findings into targets (1, 0, or NaN for unknown) and logits into decisions.

This module imports only NumPy and pydantic, so that a bundle loads quickly. Each task class names the classes that
hold its torch code and its SciPy and pandas code, and those are imported on use.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ModelWrapValidatorHandler, field_validator, model_validator

from fundus.cohort.labels.label import NORMAL, UNGRADABLE, Label, normalize_text
from fundus.cohort.labels.roles import ABNORMAL as ABNORMAL
from fundus.cohort.labels.roles import DISEASE, HEALTHY, Role, get_default_role
from fundus.core.spec import Spec


class TaskSpec(Spec):
    """The stored fields of a task."""

    kind: Literal["multiclass", "multilabel"]  # a key of `TASK_CLASSES`
    classes: tuple[str, ...] = ()  # empty until they are taken from a cohort
    ordered: bool = False  # the classes are grades in ascending order
    parents: dict[str, str] = {}  # a finding counts as its parent where it is no class itself
    rest: str | None = None  # the fallback class for diseases that are not classes
    roles: dict[str, Role] = {}  # by class; complete once the task is applied to a cohort or is in a bundle

    @field_validator("classes")
    @classmethod
    def _validate_classes(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        classes = tuple(map(normalize_text, classes))
        if len(set(classes)) < len(classes) or "" in classes:
            raise ValueError("class names must be non-empty and unique")
        if UNGRADABLE in classes:
            raise ValueError("'ungradable' is reserved for unusable images and cannot be a class")
        return classes


class Task(TaskSpec, ABC):
    """`Task.parse`, and a pydantic field of this type, return the subclass that `kind` names."""

    objective_class: ClassVar[str]  # import path of its `Objective`: default loss and training metrics
    statistics_class: ClassVar[str]  # import path of its `TaskStatistics`: calibration, thresholds and test metrics
    min_class_count: ClassVar[int]
    supports_thresholds: ClassVar[bool] = False  # `thresholds.*` affects its decisions
    supports_class_subsets: ClassVar[bool] = False  # a network may output only some of its classes
    supports_multiple_labels: ClassVar[bool] = False  # an image may belong to several classes

    @model_validator(mode="wrap")
    @classmethod
    def _select_subclass(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Any:
        if cls is Task and isinstance(values, Mapping):
            return TASK_CLASSES[TaskSpec.model_validate(values).kind].model_validate(values)
        return handler(values)

    @model_validator(mode="after")
    def _validate_hierarchy_and_order(self) -> Self:
        for finding in self.parents:
            self.get_lineage(finding)
        if self.ordered and (self.supports_multiple_labels or not self.classes):
            raise ValueError("ordered classes must be exclusive, and be listed in their order")
        return self

    @abstractmethod
    def infer_classes(self, labels: Sequence[Label]) -> list[str]:
        """Return the classes for a cohort with these labels, for use when `classes` is empty."""

    @abstractmethod
    def compute_probabilities(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        """Apply the activation to the last axis, in float64 so that confident scores keep their order."""

    @abstractmethod
    def predict_classes(self, probabilities: NDArray[np.float64], thresholds: Mapping[str, float]) -> NDArray[np.bool_]:
        """Return the decisions, with the shape (images, classes) of `probabilities`."""

    @abstractmethod
    def compute_disease_score(self, probabilities: NDArray[np.float64]) -> float:
        """Reduce one image's class probabilities to a value from 0 to 1 that ranks it for referral."""

    @abstractmethod
    def compute_attribution_weights(self, class_indicator: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the weights on the logits whose sum a heatmap explains, given a one-hot `class_indicator`."""

    @abstractmethod
    def _encode_target(self, label: Label, values: list[float]) -> list[float] | str:
        """Turn the per-class `values` of `label` into a target, or return the reason for excluding it."""

    @property
    def detectors(self) -> tuple[str, ...]:
        """The classes that are calibrated and thresholded independently of the others."""
        return ()

    @property
    def diseases(self) -> tuple[str, ...]:
        """The classes that refer an image."""
        return tuple(name for name in self.classes if self.get_role(name) == DISEASE)

    def get_role(self, finding: str) -> Role:
        """The role of the finding's class. A finding outside the classes is a disease, unless it is `normal`."""
        class_name = next((name for name in self.get_lineage(finding) if name in self.classes), None)
        if class_name is None:
            return HEALTHY if finding == NORMAL else DISEASE
        return self.roles.get(class_name) or get_default_role(class_name)

    def get_diseases(self, label: Label) -> set[str]:
        return {finding for finding in label.diseases if self.get_role(finding) == DISEASE}

    def fill_roles(self, declared: Mapping[str, Role]) -> Self:
        """A copy with a role for every class: the nearest known one in its lineage, else the default."""
        known = {**declared, **self.roles}
        roles = {
            name: next(
                (known[ancestor] for ancestor in self.get_lineage(name) if ancestor in known), get_default_role(name)
            )
            for name in self.classes
        }
        return self.model_copy(update={"roles": roles})

    @property
    def fallback_class(self) -> str | None:
        """The class for findings that match no other class, if the task has one."""
        return next((name for name in (ABNORMAL, self.rest) if name in self.classes), None)

    def get_lineage(self, finding: str) -> list[str]:
        """Return `finding` followed by its ancestors in `parents`."""
        ancestors = [finding]
        while ancestors[-1] in self.parents:
            ancestors.append(self.parents[ancestors[-1]])
            if ancestors[-1] in ancestors[:-1]:
                raise ValueError(f"{ancestors[-1]} is its own parent")
        return ancestors

    def match_finding(self, labels: Collection[str], finding: str) -> NDArray[np.bool_]:
        """Return a mask of the `labels` that contain `finding` or a descendant. `finding` need not be a class."""
        matches = {
            text: any(finding in self.get_lineage(name) for name in Label.parse(text).present) for text in set(labels)
        }
        return np.array([matches[text] for text in labels], bool)

    def encode_label(self, label: Label) -> list[float] | str:
        """Return one target value per class, or the reason for excluding an image with `label`."""
        if UNGRADABLE in label.present:
            return UNGRADABLE
        values = [self._encode_class(name, label) for name in self.classes]
        if all(map(math.isnan, values)):
            return "label unknown"
        return self._encode_target(label, values)

    def _encode_class(self, name: str, label: Label) -> float:
        if not label.present and not label.unknown:
            return math.nan
        if name in (ABNORMAL, NORMAL):
            roles = set(map(self.get_role, label.present))
            return float((DISEASE in roles) == (name == ABNORMAL)) if roles & {DISEASE, HEALTHY} else math.nan
        if any(name in self.get_lineage(finding) for finding in label.present):
            return 1.0
        # An ancestor of the class does not rule the class out.
        has_ancestor = not label.present.isdisjoint([*self.get_lineage(name)[1:], ABNORMAL])
        return math.nan if has_ancestor or any(name in self.get_lineage(other) for other in label.unknown) else 0.0


class MultilabelTask(Task):
    """Each class is a binary detector with a sigmoid output and its own threshold."""

    kind: Literal["multilabel"] = "multilabel"

    objective_class = "fundus.training.objectives.MultilabelObjective"
    statistics_class = "fundus.stats.multilabel.MultilabelStatistics"
    min_class_count = 1
    supports_thresholds = True
    supports_class_subsets = True
    supports_multiple_labels = True

    @property
    def detectors(self) -> tuple[str, ...]:
        return self.classes

    def infer_classes(self, labels: Sequence[Label]) -> list[str]:
        return _list_diseases(labels)

    def compute_probabilities(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(invalid="ignore"):  # NaN stays NaN
            return np.exp(logits - np.logaddexp(0, logits))

    def predict_classes(self, probabilities: NDArray[np.float64], thresholds: Mapping[str, float]) -> NDArray[np.bool_]:
        return probabilities >= [thresholds.get(name, 0.5) for name in self.classes]

    def compute_disease_score(self, probabilities: NDArray[np.float64]) -> float:
        return float(probabilities[np.isin(self.classes, self.diseases)].max(initial=0))

    def compute_attribution_weights(self, class_indicator: NDArray[np.float32]) -> NDArray[np.float32]:
        return class_indicator

    def _encode_target(self, label: Label, values: list[float]) -> list[float] | str:
        return values


class MulticlassTask(Task):
    """Each image has one class. The output is a softmax, and the decision is the most probable class."""

    kind: Literal["multiclass"] = "multiclass"

    objective_class = "fundus.training.objectives.MulticlassObjective"
    statistics_class = "fundus.stats.multiclass.MulticlassStatistics"
    min_class_count = 2

    def infer_classes(self, labels: Sequence[Label]) -> list[str]:
        diseases = _list_diseases([label for label in labels if len(label.present) == 1])
        return [NORMAL, *diseases] if any(label.present == {NORMAL} for label in labels) else diseases

    def compute_probabilities(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(invalid="ignore"):  # NaN stays NaN
            return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))

    def predict_classes(self, probabilities: NDArray[np.float64], thresholds: Mapping[str, float]) -> NDArray[np.bool_]:
        return probabilities.argmax(axis=1)[:, None] == np.arange(len(self.classes))

    def compute_disease_score(self, probabilities: NDArray[np.float64]) -> float:
        return float(probabilities[np.isin(self.classes, self.diseases)].sum())

    def compute_attribution_weights(self, class_indicator: NDArray[np.float32]) -> NDArray[np.float32]:
        return class_indicator - class_indicator.mean()  # softmax depends only on differences between logits

    def _encode_target(self, label: Label, values: list[float]) -> list[float] | str:
        if any(map(math.isnan, values)):
            return "label unknown, or not precise enough for these classes"
        label_classes = {self._get_finding_class(finding) for finding in label.present}
        if None in label_classes or not label_classes:
            return "has a finding outside the model's classes"
        if len(label_classes) > 1:
            return "has findings of more than one class"
        return [float(name in label_classes) for name in self.classes]

    def _get_finding_class(self, finding: str) -> str | None:
        fallback = None if finding == NORMAL else self.fallback_class
        return next((name for name in self.get_lineage(finding) if name in self.classes), fallback)


TASK_CLASSES: dict[str, type[Task]] = {"multilabel": MultilabelTask, "multiclass": MulticlassTask}


def _list_diseases(labels: Sequence[Label]) -> list[str]:
    return sorted({name for label in labels if label.diseases == label.present for name in label.diseases})
