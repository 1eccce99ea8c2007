"""Build and call each `_target_` once on dummy data, so that a mistake is reported before any image is cached."""

import inspect
from collections.abc import Iterable

import numpy as np
import torch
from hydra.utils import get_class

from fundus.cohort.task import Task
from fundus.core.errors import UserError
from fundus.training import components
from fundus.training.components import report_errors
from fundus.training.data.augment import Augmenter
from fundus.training.data.dataset import Batch
from fundus.training.data.mixing import mix_batch
from fundus.training.hardware.hardware import Hardware
from fundus.training.metrics import BUILT_IN_METRICS, compute_user_metrics
from fundus.training.objectives import get_objective
from fundus.training.specs.recipe import MemberRecipe
from fundus.training.specs.settings import ComponentSettings, LoggerSettings
from fundus.training.specs.stage import Stage
from fundus.training.trainer import build_trainer, get_fit_arguments, silence_lightning


def validate_trainer_arguments(hardware: Hardware) -> None:
    if hardware.settings.model_extra:
        with report_errors("trainer"), silence_lightning():
            build_trainer(hardware, [], logger=False, **get_fit_arguments(hardware, automatic_optimization=True))


def validate_components(
    settings: ComponentSettings, logger: LoggerSettings, task: Task, members: Iterable[MemberRecipe]
) -> None:
    if config := logger.component:
        with report_errors("logger"):  # it is not built, because a logger may create a run on its server
            inspect.signature(get_class(config["_target_"])).bind_partial(
                **{key: None for key in config if not key.startswith("_")}
            )
    components.build_callbacks(settings.callbacks, settings.monitor, "max")
    for member in members:
        Augmenter(member.augment)
        _validate_monitor(settings, member)
        _validate_batch_components(settings, task, member)
        for name, stage in member.stages.items():
            _validate_optimization(stage, f"recipe.stages.{name}")


def _validate_monitor(settings: ComponentSettings, member: MemberRecipe) -> None:
    """A callback may log further metrics, so with callbacks the name is checked after the first epoch."""
    names = [f"{split}/{name}" for split in ("val", "train") for name in (*BUILT_IN_METRICS, *settings.metrics)]
    if len(member.classes) > 1:
        names += [f"val/auroc/{name}" for name in member.classes]
    if settings.monitor not in names and not settings.callbacks:
        raise UserError(f"monitor={settings.monitor} is not logged. Choose from {', '.join(names)}.")


def _validate_batch_components(settings: ComponentSettings, task: Task, member: MemberRecipe) -> None:
    objective, class_count = get_objective(task), len(member.classes)
    targets = torch.eye(max(class_count, 2))[:, :class_count].repeat(2, 1)
    logits, no_columns = torch.zeros_like(targets, requires_grad=True), targets[:, :0]
    images = torch.zeros(len(targets), 16, 16, 3, dtype=torch.uint8)
    batch = Batch(images, targets, torch.arange(len(targets)), no_columns, no_columns)
    is_weighted = any(stage.balance == "weights" for stage in member.stages.values())
    with report_errors("loss"):
        loss = components.build_loss(settings.loss, objective, np.full(class_count, 2.0 if is_weighted else 1.0))
        loss(logits, batch).backward()
        if logits.grad is None or not logits.grad.any() or not logits.grad.isfinite().all():
            raise ValueError(
                f"its gradient is zero or not finite for this {task.kind} model of {class_count} output(s)"
            )
    if settings.mixing:
        with report_errors("mixing"):
            mix_batch(batch, components.build_factory(settings.mixing)())
    for name, config in settings.metrics.items():
        with report_errors(f"metrics.{name}"):
            metrics = components.build_metrics({name: config}, objective, class_count)
            probabilities = objective.compute_probabilities(targets - 0.5)
            float(compute_user_metrics(metrics, objective, probabilities, targets)[name])


def _validate_optimization(stage: Stage, key: str) -> None:
    with report_errors(f"{key}.optimizer"):
        parameters = [{"params": [torch.nn.Parameter(torch.zeros(2, 2))]}]
        optimizer = components.build_factory(stage.optimizer)(parameters)
    with report_errors(f"{key}.{'scheduler' if stage.scheduler else 'schedule'}"):
        components.build_scheduler_factory(stage, 100, "max")(optimizer)
