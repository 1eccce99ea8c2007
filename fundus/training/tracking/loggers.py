"""The run's Lightning logger, and the final results that are sent to it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from fundus.core.errors import UserError
from fundus.stats.predictions import Predictions
from fundus.training.components import build_factory, report_errors
from fundus.training.specs.settings import LoggerSettings

_FINAL_METRICS = ("auroc", "auprc", "sensitivity", "specificity", "ppv", "npv", "f1", "accuracy", "kappa", "brier")


@contextmanager
def open_logger(
    settings: LoggerSettings, run_directory: Path, run_id: str, hyperparameters: dict[str, Any]
) -> Iterator[Logger]:
    """One logger follows all of a run's stages. `hyperparameters` must be safe to leave the machine."""
    logger = _build_logger(settings, run_directory, run_id)
    status = "failed"
    try:
        logger.log_hyperparams(hyperparameters)
        yield logger
        status = "success"
    finally:
        logger.finalize(status)
        if isinstance(logger, WandbLogger):  # which would otherwise merge the jobs of a sweep into one run
            logger.experiment.finish(exit_code=int(status == "failed"))


def _build_logger(settings: LoggerSettings, run_directory: Path, run_id: str) -> Logger:
    if config := settings.component:
        given_fields = settings.model_dump(exclude={"kind"}, exclude_unset=True)
        with report_errors("logger"):
            return build_factory(config | given_fields, save_dir=str(run_directory))()
    if settings.kind == "wandb":
        from fundus.training.tracking.wandb_run import start_wandb_run

        return WandbLogger(save_dir=run_directory, experiment=start_wandb_run(settings, run_directory, run_id))
    if settings.kind == "tensorboard":
        try:
            return TensorBoardLogger(run_directory, name="tensorboard", version="", default_hp_metric=False)
        except ModuleNotFoundError:
            raise UserError("logger=tensorboard needs TensorBoard: pip install tensorboard") from None
    return DummyLogger()  # history.csv is always written


def log_results(logger: Logger, split: str, predictions: Predictions, metrics: dict[str, Any], step: int) -> None:
    """`metrics` is the split's entry in metrics.json."""
    values = {f"final/{split}/{name}": metrics["overall"][name]["value"] for name in _FINAL_METRICS}
    logger.log_metrics({key: math.nan if value is None else value for key, value in values.items()}, step)
    if isinstance(logger, WandbLogger):
        from fundus.training.tracking.wandb_run import log_curves

        log_curves(logger.experiment, split, predictions)
