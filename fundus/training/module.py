"""The `LightningModule` that trains one network for one stage."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torchmetrics import Metric

from fundus.cohort.task import Task
from fundus.core.errors import UserError
from fundus.models.network import Network
from fundus.training.data.dataset import Batch
from fundus.training.data.mixing import MixingTransform, mix_batch
from fundus.training.hardware.distributed import Columns, gather_columns, gather_unique_rows
from fundus.training.losses import BatchLoss, Loss, SupervisedLoss
from fundus.training.metrics import compute_ranking_metrics, compute_user_metrics
from fundus.training.objectives import get_objective
from fundus.training.optimizers import OptimizerFactory, build_optimizer, set_training_mode

_DEFAULT_OPTIMIZER = partial(torch.optim.AdamW, lr=1e-3)
_STEPS_BETWEEN_LOSS_CHECKS = 100  # reading the loss makes the host wait for the GPU


class ClassificationModule(LightningModule):
    """Logs `train/`, `val/` and `test/` metrics once per epoch, computed over all ranks with each image once.

    `loss` takes logits and targets, unless it is a `BatchLoss`. `val/loss` and `test/loss` are always the task's
    unweighted cross-entropy, so runs with different losses are comparable. `auxiliary_head` shares the features of the
    network's head in training. A `ReduceLROnPlateau` scheduler follows the metric `monitor`.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        *,
        loss: Loss | BatchLoss | None = None,
        optimizer: OptimizerFactory = _DEFAULT_OPTIMIZER,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        scheduler_interval: Literal["step", "epoch"] = "step",
        monitor: str = "val/loss",
        metrics: Mapping[str, Metric] | None = None,
        mixing: MixingTransform | None = None,
        auxiliary_head: nn.Module | None = None,
        head_lr: float | None = None,
        layer_decay: float | None = None,
    ) -> None:
        super().__init__()
        self.network, self.auxiliary_head, self.task, self.objective = (
            network,
            auxiliary_head,
            task,
            get_objective(task),
        )
        self.loss = loss if isinstance(loss, BatchLoss) else SupervisedLoss(self.objective, loss)
        self.optimizer_factory, self.head_lr, self.layer_decay = optimizer, head_lr, layer_decay
        self.scheduler_factory, self.scheduler_interval, self.monitor = scheduler, scheduler_interval, monitor
        self.metrics, self.mixing = dict(metrics or {}), mixing
        self.accelerated_forward: Callable[[Tensor], Tensor] | None = None  # replaces `compute_training_logits`
        self._train_outputs: list[Columns] = []
        self._evaluation_outputs: list[Columns] = []
        self._epoch_start_time = 0.0

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def compute_training_logits(self, images: Tensor) -> Tensor:
        """The classes' logits, followed by the auxiliary head's."""
        if self.auxiliary_head is None:
            return self.network(images)
        features = self.network.compute_head_features(self.network.compute_embeddings(images))
        with torch.autocast(features.device.type, enabled=False):
            return torch.cat([self.network.head(features), self.auxiliary_head(features)], dim=1)

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.optimizer_factory, self, self.network.backbone, self.head_lr, self.layer_decay)
        if self.scheduler_factory is None:
            return optimizer
        scheduler: dict[str, Any] = {
            "scheduler": self.scheduler_factory(optimizer),
            "interval": self.scheduler_interval,
        }
        if isinstance(scheduler["scheduler"], ReduceLROnPlateau):
            scheduler |= {"interval": "epoch", "monitor": self.monitor}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def on_train_epoch_start(self) -> None:
        set_training_mode(self.network)
        self._train_outputs.clear()
        self._epoch_start_time = time.perf_counter()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self.mixing:
            batch = mix_batch(batch, self.mixing)
        logits = (self.accelerated_forward or self.compute_training_logits)(batch.images)
        loss = self.loss(logits, batch)
        self.record_step(loss, logits[:, : len(self.task.classes)], batch.targets)
        return loss

    def record_step(self, loss: Tensor, logits: Tensor, targets: Tensor) -> None:
        """Keep a step's outputs on the device until the epoch ends. A CUDA graph reuses the memory of `logits`."""
        if len(self._train_outputs) % _STEPS_BETWEEN_LOSS_CHECKS == 0:
            _require_finite(loss)
        self._train_outputs.append((loss.detach()[None], logits.detach().clone(), targets))

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        """Log after the epoch's last step, so that every callback sees the values and validation is not timed."""
        trainer = self.trainer
        may_stop = trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (
            trainer.min_steps or 0
        )
        if batch_idx + 1 < trainer.num_training_batches and not (trainer.should_stop and may_stop):
            return
        losses, logits, targets = gather_columns(self._train_outputs)
        values = {
            "loss": _require_finite(losses.mean()),
            "images_per_second": len(targets) / (time.perf_counter() - self._epoch_start_time),
            "lr": trainer.optimizers[0].param_groups[0]["lr"],
        }
        self._log_epoch("train", values, logits, targets)

    def on_train_epoch_end(self) -> None:
        """Lightning would step a plateau scheduler after the checkpoint is written, so a resume would lose the step."""
        if isinstance(scheduler := self.lr_schedulers(), ReduceLROnPlateau):
            scheduler.step(self.trainer.callback_metrics[self.monitor].item())

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluation_outputs.append((batch.indices, self(batch.images), batch.targets))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Probabilities before calibration, which belongs to the bundle."""
        return self.objective.compute_probabilities(self(batch.images))

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, split: str) -> None:
        logits, targets = gather_unique_rows(self._evaluation_outputs)
        self._evaluation_outputs.clear()
        loss = SupervisedLoss(self.objective).compute_loss(_require_finite(logits), targets)
        self._log_epoch(split, {"loss": loss}, logits, targets)

    def _log_epoch(self, split: str, values: dict[str, Any], logits: Tensor, targets: Tensor) -> None:
        probabilities = self.objective.compute_probabilities(logits)
        values["accuracy"] = self.objective.compute_accuracy(probabilities, targets)
        values |= compute_ranking_metrics(probabilities, targets, self.task.classes if split != "train" else ())
        shard = slice(self.global_rank, None, self.trainer.world_size)  # torchmetrics joins the shards again
        inputs = probabilities[shard].to(self.device), targets[shard].to(self.device)
        values |= compute_user_metrics(self.metrics, self.objective, *inputs)
        for name, value in values.items():
            # Loggers get the same keys for every model, so they do not get `auroc/CLASS`.
            options: dict[str, Any] = {"on_step": False, "on_epoch": True, "reduce_fx": "max", "batch_size": 1}
            self.log(f"{split}/{name}", float(value), logger="/" not in name, **options)


def _require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise UserError(
            "The loss is no longer finite, so the run has failed and no bundle is written.\n"
            "Lower the stage's optimizer.lr, or set trainer.gradient_clip_val=1."
        )
    return values
