"""Losses on logits and targets, and the wrappers that apply any such loss to a `Batch`."""

from collections.abc import Callable
from typing import Literal

import torch
from timm.loss import AsymmetricLossMultiLabel, AsymmetricLossSingleLabel
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from fundus.training.data.dataset import Batch
from fundus.training.objectives import MultilabelObjective, Objective

Loss = Callable[[Tensor, Tensor], Tensor]
TaskName = Literal["multilabel", "multiclass"]


class FocalLoss(nn.Module):
    """Lin et al., ICCV 2017. `alpha` is the weight of a detector's positives; negatives get `1 - alpha`."""

    def __init__(self, task: TaskName, gamma: float = 2.0, alpha: float | None = None) -> None:
        super().__init__()
        if alpha is not None and task == "multiclass":
            raise ValueError("alpha weights positives against negatives, which needs a multilabel model")
        self.task, self.gamma, self.alpha = task, gamma, alpha

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.task == "multilabel":
            return sigmoid_focal_loss(logits, targets, -1 if self.alpha is None else self.alpha, self.gamma, "mean")
        log_probabilities = logits.log_softmax(dim=1)
        focusing = (1 - log_probabilities.exp()).clamp_min(1e-12) ** self.gamma
        return -(targets * focusing * log_probabilities).sum(dim=1).mean()


class AsymmetricLoss(nn.Module):
    """Ridnik et al., ICCV 2021: timm's losses, as means and for fractional targets. `clip` applies to detectors."""

    def __init__(self, task: TaskName, gamma_neg: float = 4.0, gamma_pos: float = 1.0, clip: float = 0.05) -> None:
        super().__init__()
        self.task = task
        self.multilabel_loss = AsymmetricLossMultiLabel(gamma_neg, gamma_pos, clip)
        self.multiclass_loss = AsymmetricLossSingleLabel(gamma_pos, gamma_neg, eps=0, reduction="none")

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.task == "multilabel":
            return self.multilabel_loss(logits, targets) / logits.numel()
        labels = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
        losses_by_label = torch.stack([self.multiclass_loss(logits, column) for column in labels.T], dim=1)
        return (targets * losses_by_label).sum(dim=1).mean()


class BatchLoss(nn.Module):
    """A loss whose `forward` takes the logits and the whole `Batch`."""


class SupervisedLoss(BatchLoss):
    """Applies `loss` to the known labels.

    Unknown labels still count in the loss's mean, so that a batch's parts average to the whole under DDP.
    """

    def __init__(self, objective: Objective, loss: Loss | None = None, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.objective, self.label_smoothing = objective, label_smoothing
        self.loss = objective.default_loss() if loss is None else loss

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        return self.compute_loss(logits, batch.targets)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.label_smoothing:
            targets = self.objective.smooth_targets(targets, self.label_smoothing)
        return self.loss(*self.objective.mask_unknown(logits, targets))


class DistillationLoss(BatchLoss):
    """Hinton et al., 2015: `weight` on the teachers' softened predictions, and the rest on `label_loss`."""

    def __init__(self, label_loss: SupervisedLoss, temperature: float, weight: float) -> None:
        super().__init__()
        self.label_loss, self.temperature, self.weight = label_loss, temperature, weight
        self.teacher_loss = label_loss.objective.default_loss()

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        soft_targets = self.label_loss.objective.compute_probabilities(batch.teacher_logits / self.temperature)
        teacher_loss = self.temperature**2 * self.teacher_loss(logits / self.temperature, soft_targets)
        return self.weight * teacher_loss + (1 - self.weight) * self.label_loss(logits, batch)


class AuxiliaryLoss(BatchLoss):
    """Adds cross-entropy on the auxiliary targets, whose logits follow those of the classes.

    Each auxiliary target weighs as much as one of the task's `decision_count` independent decisions.
    """

    def __init__(self, label_loss: SupervisedLoss, decision_count: int) -> None:
        super().__init__()
        self.label_loss, self.decision_count = label_loss, decision_count
        self.auxiliary_loss = SupervisedLoss(MultilabelObjective())

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        class_logits, auxiliary_logits = logits.split([batch.targets.shape[1], batch.auxiliary_targets.shape[1]], dim=1)
        weight = auxiliary_logits.shape[1] / self.decision_count
        auxiliary_loss = self.auxiliary_loss.compute_loss(auxiliary_logits, batch.auxiliary_targets)
        return (self.label_loss(class_logits, batch) + weight * auxiliary_loss) / (1 + weight)
