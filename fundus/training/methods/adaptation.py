"""Domain adaptation by maximum classifier discrepancy (Saito et al., CVPR 2018)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fundus.cohort.task import Task
from fundus.models.network import Network
from fundus.training.data.dataset import Batch
from fundus.training.module import ClassificationModule


class DomainAdaptationModule(ClassificationModule):
    """One backbone and two heads. A batch's first half is labeled source, and its second half unlabeled target.

    The heads are linear, so their mean is one head, which the network takes before each validation.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        *,
        backbone_steps: int = 2,
        batches_per_scheduler_step: int = 1,
        seed: int = 0,
        gradient_clip_val: float | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(network, task, **arguments)
        self.automatic_optimization = False
        self.backbone_steps, self.gradient_clip_val = backbone_steps, gradient_clip_val
        self.batches_per_scheduler_step = batches_per_scheduler_step
        weight, bias = network.head.requires_grad_(False).parameters()
        offset = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        offset *= weight.std() / 2 + 1e-3  # identical heads would have no discrepancy to maximize
        self.weights = nn.Parameter(torch.stack([weight + offset, weight - offset]))
        self.biases = nn.Parameter(torch.stack([bias, bias]))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        source_batch = Batch(*(field[: len(field) // 2] for field in batch))
        loss = self.minimize_source_loss(self.compute_features(batch.images)[0], source_batch)
        source_features, target_features = self.compute_features(batch.images)
        self.maximize_discrepancy(source_features, source_batch, target_features)
        for step in range(self.backbone_steps):
            self.minimize_discrepancy(self.compute_features(batch.images)[1] if step else target_features)
        interval = (
            self.batches_per_scheduler_step if self.scheduler_interval == "step" else self.trainer.num_training_batches
        )
        scheduler: Any = self.lr_schedulers()
        if scheduler and not isinstance(scheduler, ReduceLROnPlateau) and (batch_idx + 1) % interval == 0:
            scheduler.step()
        return loss

    def compute_features(self, images: Tensor) -> tuple[Tensor, ...]:
        """Of source and target, in one pass: normalized separately, neither would match BatchNorm's statistics."""
        return self.network.compute_head_features(self.network.compute_embeddings(images)).chunk(2)

    def minimize_source_loss(self, source_features: Tensor, source_batch: Batch) -> Tensor:
        """Step 1: the backbone and both heads learn the labels."""
        logits = self._apply_heads(source_features)
        loss = self._take_optimizer_step(self._compute_source_loss(logits, source_batch))
        self.record_step(loss, torch.stack(logits).mean(dim=0), source_batch.targets)
        return loss

    def maximize_discrepancy(self, source_features: Tensor, source_batch: Batch, target_features: Tensor) -> Tensor:
        """Step 2: the heads alone learn to disagree on the target, while staying correct on the source."""
        source_loss = self._compute_source_loss(self._apply_heads(source_features.detach()), source_batch)
        discrepancy = self._compute_discrepancy(self._apply_heads(target_features.detach()))
        return self._take_optimizer_step(source_loss - discrepancy)

    def minimize_discrepancy(self, target_features: Tensor) -> Tensor:
        """Step 3: the backbone alone learns to make the heads agree."""
        return self._take_optimizer_step(self._compute_discrepancy(self._apply_heads(target_features, frozen=True)))

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.gradient_clip_val:  # Lightning clips only under automatic optimization
            nn.utils.clip_grad_norm_(self.parameters(), self.gradient_clip_val)

    def on_validation_epoch_start(self) -> None:
        self.network.head.load_state_dict({"weight": self.weights.mean(dim=0), "bias": self.biases.mean(dim=0)})

    def _apply_heads(self, features: Tensor, frozen: bool = False) -> list[Tensor]:
        weights, biases = (self.weights.detach(), self.biases.detach()) if frozen else (self.weights, self.biases)
        with torch.autocast(features.device.type, enabled=False):
            return [functional.linear(features, *head) for head in zip(weights, biases, strict=True)]

    def _compute_source_loss(self, logits: list[Tensor], batch: Batch) -> Tensor:
        return torch.stack([self.loss(head_logits, batch) for head_logits in logits]).mean()

    def _compute_discrepancy(self, logits: list[Tensor]) -> Tensor:
        first, second = map(self.objective.compute_probabilities, logits)
        return (first - second).abs().mean()

    def _take_optimizer_step(self, loss: Tensor) -> Tensor:
        """A parameter that `loss` does not depend on has no gradient, so neither momentum nor decay moves it."""
        optimizer: Any = self.optimizers()
        optimizer.zero_grad(set_to_none=True)
        self.manual_backward(loss)
        optimizer.step()
        return loss.detach()
