"""Build a stage's loss, metrics, callbacks, optimizer and scheduler from their `_target_` configs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from hydra.utils import get_object, instantiate
from lightning import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torchmetrics import Metric

from fundus.core.errors import UserError
from fundus.training.losses import SupervisedLoss
from fundus.training.objectives import UNKNOWN_LABEL, Objective
from fundus.training.specs.settings import Component, LossSettings
from fundus.training.specs.stage import Stage


@contextmanager
def report_errors(key: str) -> Iterator[None]:
    """Turn whatever the user's `_target_` raises into an error that names the config `key`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise UserError(f"Cannot use {key}: {type(cause).__name__}: {cause}") from error


def get_parameter_names(config: Component) -> set[str]:
    target = get_object(config["_target_"])
    has_own_new = inspect.isclass(target) and "__new__" in vars(target)  # as torchmetrics' task wrappers
    return set(inspect.signature(target.__new__ if has_own_new else target).parameters)


def build_factory(config: Component, **offered: Any) -> "partial[Any]":
    """Also pass each `offered` argument that the target names and `config` does not set."""
    accepted = {name: offered[name] for name in get_parameter_names(config) & offered.keys() if name not in config}
    return partial(instantiate(config, _partial_=True, _convert_="all"), **accepted)


def build_loss(settings: LossSettings, objective: Objective, class_weights: NDArray[np.float64]) -> SupervisedLoss:
    weights = {objective.class_weight_argument: torch.tensor(class_weights).float()}
    if (config := settings.component) is None:
        loss: Any = objective.default_loss(**weights)
    else:
        if (class_weights != 1).any() and objective.class_weight_argument not in get_parameter_names(
            config
        ) - config.keys():
            raise UserError(
                f"balance=weights needs a loss with the argument {objective.class_weight_argument}, which "
                f"{config['_target_']} lacks or has been given. Use balance=sampling."
            )
        if isinstance(given_weights := config.get(objective.class_weight_argument), int | float | list):
            weights = {objective.class_weight_argument: torch.tensor(given_weights).float()}
            config = {key: value for key, value in config.items() if key not in weights}
        factory = build_factory(config, task=objective.name, **weights)
        loss = factory() if inspect.isclass(get_object(config["_target_"])) else factory
    if isinstance(loss, nn.Module) and objective.class_weight_argument in dict(loss.named_buffers()):
        name = objective.class_weight_argument  # derived from the data, so it stays out of checkpoints
        loss.register_buffer(name, getattr(loss, name), persistent=False)
    return SupervisedLoss(objective, loss, settings.label_smoothing)


def build_metrics(configs: Mapping[str, Component], objective: Objective, class_count: int) -> dict[str, Metric]:
    arguments = objective.get_metric_arguments(class_count) | {"ignore_index": UNKNOWN_LABEL}
    return {name: build_factory(config, **arguments)() for name, config in configs.items()}


def build_callbacks(configs: Mapping[str, Component], monitor: str, mode: Literal["min", "max"]) -> list[Callback]:
    """A callback whose config has `monitor: null` gets the run's `monitor` and its `mode`."""
    callbacks = []
    for name, config in configs.items():
        if "monitor" in config and config["monitor"] is None:
            config = config | {"monitor": monitor, "mode": mode}
        with report_errors(f"callbacks.{name}"):
            callback = build_factory(config)()
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks.{name}: {config['_target_']} must be a subclass of lightning.Callback.")
        _reject_unvalidated_averaging(name, callback)
        callbacks.append(callback)
    return callbacks


def _reject_unvalidated_averaging(name: str, callback: Callback) -> None:
    """A bundle holds the weights that were validated, so an average must be in place at every validation."""
    if isinstance(callback, StochasticWeightAveraging):
        raise UserError(
            f"callbacks.{name}: StochasticWeightAveraging applies its average after the last validation, so the bundle "
            "would not hold it. Use callbacks=ema, or lightning.pytorch.callbacks.WeightAveraging."
        )
    if getattr(callback, "update_starting_at_step", None):
        raise UserError(
            f"callbacks.{name}: until update_starting_at_step, Lightning would validate the initial weights. Drop it."
        )


def build_scheduler_factory(
    stage: Stage, steps_per_epoch: int, mode: Literal["min", "max"]
) -> Callable[[Optimizer], LRScheduler]:
    """From the stage's `scheduler` class if it has one, and otherwise from its `schedule` function."""
    if stage.scheduler is None:
        schedule = build_factory(stage.schedule)
        return partial(LambdaLR, lr_lambda=lambda step: schedule(step / steps_per_epoch, stage.epochs))
    length = stage.epochs * (steps_per_epoch if stage.scheduler_interval == "step" else 1)
    offered: dict[str, Any] = dict.fromkeys(["total_steps", "total_iters", "T_max"], length)
    if stage.scheduler["_target_"].endswith("ReduceLROnPlateau"):
        offered["mode"] = mode
    return build_factory(stage.scheduler, **offered)
