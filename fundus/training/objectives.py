"""The part of each task type that needs torch: its activation, default loss and metric inputs."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchmetrics.functional import classification

from fundus.cohort.task import Task

UNKNOWN_LABEL = -1  # in integer targets; float targets use NaN
_CONFIDENT_LOGIT = 100.0


class Objective(ABC):
    """Logits and targets have the shape (images, classes). Targets are probabilities, or NaN where unknown."""

    name: ClassVar[str]  # as torchmetrics names the task
    default_loss: ClassVar[type[nn.Module]]
    class_weight_argument: ClassVar[str]  # the loss's argument for `balance=weights`

    @abstractmethod
    def compute_probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def smooth_targets(self, targets: Tensor, amount: float) -> Tensor: ...

    @abstractmethod
    def compute_accuracy(self, probabilities: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def get_metric_arguments(self, class_count: int) -> dict[str, Any]:
        """The constructor arguments of a torchmetrics classification metric."""

    @abstractmethod
    def get_metric_inputs(self, probabilities: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Predictions and integer labels, shaped as torchmetrics expects them."""

    @abstractmethod
    def compute_class_weights(self, targets: NDArray[np.float32]) -> NDArray[np.float64]:
        """The loss weights that offset each class's frequency."""

    @abstractmethod
    def compute_prior_logits(self, targets: NDArray[np.float32], weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """The best constant logits, when each image is sampled with its probability in `weights`."""

    @abstractmethod
    def find_detector_positives(self, targets: NDArray[np.float32]) -> NDArray[np.bool_]:
        """The images that the network must detect, as opposed to assign a class to."""

    @abstractmethod
    def count_decisions(self, class_count: int) -> int:
        """The number of independent terms that the default loss averages for an image."""

    @abstractmethod
    def _get_placeholder_targets(self, targets: Tensor) -> Tensor:
        """Any valid targets of the same shape."""

    def mask_unknown(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Replace each unknown label by a constant, correct prediction, so that any loss ignores it."""
        unknown, placeholders = targets.isnan(), self._get_placeholder_targets(targets)
        confident_logits = (2 * placeholders - 1) * _CONFIDENT_LOGIT
        return torch.where(unknown, confident_logits, logits), torch.where(unknown, placeholders, targets)


class MultilabelObjective(Objective):
    name = "multilabel"
    default_loss = nn.BCEWithLogitsLoss
    class_weight_argument = "pos_weight"

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def smooth_targets(self, targets: Tensor, amount: float) -> Tensor:
        return targets * (1 - amount) + amount / 2

    def compute_accuracy(self, probabilities: Tensor, targets: Tensor) -> Tensor:
        return classification.binary_accuracy(probabilities, binarize_targets(targets), ignore_index=UNKNOWN_LABEL)

    def get_metric_arguments(self, class_count: int) -> dict[str, Any]:
        return {"task": "binary"} if class_count == 1 else {"task": self.name, "num_labels": class_count}

    def get_metric_inputs(self, probabilities: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return probabilities.squeeze(1), binarize_targets(targets).squeeze(1)

    def compute_class_weights(self, targets: NDArray[np.float32]) -> NDArray[np.float64]:
        return (targets == 0).sum(axis=0) / (targets == 1).sum(axis=0)

    def compute_prior_logits(self, targets: NDArray[np.float32], weights: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.log(weights @ (targets == 1)) - np.log(weights @ (targets == 0))

    def find_detector_positives(self, targets: NDArray[np.float32]) -> NDArray[np.bool_]:
        return np.asarray((targets == 1).any(axis=1))

    def count_decisions(self, class_count: int) -> int:
        return class_count

    def _get_placeholder_targets(self, targets: Tensor) -> Tensor:
        return torch.zeros_like(targets)


class MulticlassObjective(Objective):
    name = "multiclass"
    default_loss = nn.CrossEntropyLoss
    class_weight_argument = "weight"

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def smooth_targets(self, targets: Tensor, amount: float) -> Tensor:
        return targets * (1 - amount) + amount / targets.shape[1]

    def compute_accuracy(self, probabilities: Tensor, targets: Tensor) -> Tensor:
        inputs, class_count = self.get_metric_inputs(probabilities, targets), targets.shape[1]
        return classification.multiclass_accuracy(*inputs, class_count, average="micro", ignore_index=UNKNOWN_LABEL)

    def get_metric_arguments(self, class_count: int) -> dict[str, Any]:
        return {"task": self.name, "num_classes": class_count}

    def get_metric_inputs(self, probabilities: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return probabilities, targets.argmax(dim=1).masked_fill(targets.isnan().any(dim=1), UNKNOWN_LABEL)

    def compute_class_weights(self, targets: NDArray[np.float32]) -> NDArray[np.float64]:
        return len(targets) / targets.shape[1] / (targets == 1).sum(axis=0)

    def compute_prior_logits(self, targets: NDArray[np.float32], weights: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.log(weights @ (targets == 1))

    def find_detector_positives(self, targets: NDArray[np.float32]) -> NDArray[np.bool_]:
        return np.zeros(len(targets), bool)

    def count_decisions(self, class_count: int) -> int:
        return 1

    def _get_placeholder_targets(self, targets: Tensor) -> Tensor:
        return torch.eye(1, targets.shape[1], device=targets.device).expand_as(targets)


def get_objective(task: Task) -> Objective:
    objective_class: type[Objective] = resolve_name(task.objective_class)
    return objective_class()


def binarize_targets(targets: Tensor) -> Tensor:
    """0, 1 or `UNKNOWN_LABEL`. A target that mixup has made fractional is rounded."""
    return targets.nan_to_num(UNKNOWN_LABEL).round().long()
