"""Assemble the module, the datamodule and the callbacks of one stage."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping
from numpy.typing import NDArray
from torch import nn

from fundus.cohort.task import Task
from fundus.models.network import Network
from fundus.training.callbacks import EpochSeeder, StepAccelerator, StopRequests
from fundus.training.checkpoint import EpochSelection
from fundus.training.components import (
    build_callbacks,
    build_factory,
    build_loss,
    build_metrics,
    build_scheduler_factory,
)
from fundus.training.data.balance import Balance, compute_balance
from fundus.training.data.datamodule import FundusDataModule
from fundus.training.data.dataset import Examples
from fundus.training.hardware.hardware import Hardware
from fundus.training.losses import AuxiliaryLoss, BatchLoss, DistillationLoss
from fundus.training.methods.adaptation import DomainAdaptationModule
from fundus.training.module import ClassificationModule
from fundus.training.objectives import MultilabelObjective, get_objective
from fundus.training.optimizers import freeze_layers
from fundus.training.specs.settings import ComponentSettings
from fundus.training.specs.stage import Stage


@dataclass(frozen=True)
class StageBuilder:
    """Builds new objects for each stage, so that no callback or metric carries state from an earlier one."""

    stage: Stage
    task: Task  # with the member's own classes
    settings: ComponentSettings
    hardware: Hardware

    def get_epoch_selection(self, val: Examples) -> EpochSelection:
        """Where no class has both outcomes in `val`, the AUROC is undefined and the loss takes its place."""
        monitor, mode = self.settings.monitor, self.settings.monitor_mode
        if monitor in ("val/auroc", "val/auprc") and not ((val.targets == 0).any(0) & (val.targets == 1).any(0)).any():
            return EpochSelection(self.stage.keep, "val/loss", "min")
        if mode == "auto":
            metrics = build_metrics(self.settings.metrics, get_objective(self.task), len(self.task.classes))
            metric = metrics.get(monitor.partition("/")[2])
            mode = "min" if "loss" in monitor or getattr(metric, "higher_is_better", True) is False else "max"
        return EpochSelection(self.stage.keep, monitor, mode)

    def count_steps_per_epoch(self, datamodule: FundusDataModule) -> int:
        """Optimizer steps, after `trainer.limit_train_batches`."""
        accumulation_steps = self.hardware.settings.accumulate_grad_batches
        step_count = datamodule.sampling.count_steps(datamodule.datasets["train"].examples, datamodule.batch_size)
        batch_count = step_count * accumulation_steps
        limit = self.hardware.settings.get_extra("limit_train_batches", 1.0)
        batch_count = min(batch_count, limit) if isinstance(limit, int) else int(batch_count * limit)
        return max(1, math.ceil(batch_count / accumulation_steps))

    def build_module(
        self, network: Network, datamodule: FundusDataModule, balance: Balance, selection: EpochSelection
    ) -> ClassificationModule:
        stage, settings, objective = self.stage, self.settings, get_objective(self.task)
        freeze_layers(network, stage)
        label_loss = build_loss(settings.loss, objective, balance.class_weights)
        arguments: dict[str, Any] = {
            "optimizer": build_factory(stage.optimizer),
            "scheduler": build_scheduler_factory(stage, self.count_steps_per_epoch(datamodule), selection.mode),
            "scheduler_interval": stage.scheduler_interval if stage.scheduler else "step",
            "monitor": selection.monitor,
            "metrics": build_metrics(settings.metrics, objective, len(self.task.classes)),
            "head_lr": stage.head_lr,
            "layer_decay": stage.layer_decay,
        }
        if stage.adapt:
            return DomainAdaptationModule(
                network,
                self.task,
                loss=label_loss,
                backbone_steps=stage.adapt.repeats,
                batches_per_scheduler_step=self.hardware.settings.accumulate_grad_batches,
                seed=datamodule.seed,
                gradient_clip_val=self.hardware.settings.gradient_clip_val,
                **arguments,
            )
        loss: BatchLoss = label_loss
        if stage.distil:
            loss = DistillationLoss(label_loss, stage.distil.temperature, stage.distil.weight)
        elif (auxiliary_targets := datamodule.datasets["train"].examples.auxiliary_targets) is not None:
            loss = AuxiliaryLoss(label_loss, objective.count_decisions(len(self.task.classes)))
            arguments["auxiliary_head"] = _build_auxiliary_head(network, auxiliary_targets)
        mixing = build_factory(settings.mixing)() if settings.mixing else None
        return ClassificationModule(network, self.task, loss=loss, mixing=mixing, **arguments)

    def select_training_examples(self, examples: Examples, unlabeled_digests: NDArray[np.bytes_]) -> Examples:
        if self.stage.uses_target:
            return examples.append_unlabeled(unlabeled_digests)
        return examples if self.stage.auxiliary and not self.stage.distil else replace(examples, auxiliary_targets=None)

    def build_callbacks(self, datamodule: FundusDataModule, selection: EpochSelection) -> list[Callback]:
        image_shape = datamodule.datasets["train"].partition.preprocess.shape
        step_count = self.stage.epochs * self.count_steps_per_epoch(datamodule)
        callbacks = [
            EpochSeeder(datamodule.seed),
            StepAccelerator(self.hardware, image_shape, step_count),
            StopRequests(),
            *build_callbacks(self.settings.callbacks, selection.monitor, selection.mode),
        ]
        if self.stage.patience and not any(isinstance(callback, EarlyStopping) for callback in callbacks):
            callbacks.append(EarlyStopping(selection.monitor, patience=self.stage.patience, mode=selection.mode))
        return callbacks


def _build_auxiliary_head(network: Network, targets: NDArray[np.float32]) -> nn.Linear:
    """It starts by predicting each finding's frequency."""
    head = nn.Linear(network.head.in_features, targets.shape[1])
    head.weight.data.zero_()
    head.bias.data = torch.from_numpy(compute_balance(targets, MultilabelObjective()).prior_logits.astype(np.float32))
    return head
