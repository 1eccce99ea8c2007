"""Build and run Lightning's `Trainer`."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from hydra.utils import instantiate
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fundus.core.errors import UserError
from fundus.training.callbacks import STOPPED_MESSAGE, FailureRecorder
from fundus.training.checkpoint import AtomicCheckpointIO, StageCheckpoint
from fundus.training.hardware.cpu_steps import patch_for_cpu
from fundus.training.hardware.hardware import Hardware

# One node may fill its pixel cache for hours while the others wait. A failed rank ends the job without this timeout.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=24)
_IGNORED_WARNINGS = (
    *("many workers", "in eval mode at the start", "LeafSpec", "srun", "manual opt", "predict returned None"),
    *("Synchronization debug mode", "smaller than the logging interval", "sync_dist=True"),
)


def build_trainer(
    hardware: Hardware, callbacks: list[Callback], find_unused_parameters: bool = False, **arguments: Any
) -> Trainer:
    """`arguments` go to `Trainer`."""
    strategy = arguments.pop("strategy", "auto")
    find_unused_parameters |= strategy == "ddp_find_unused_parameters_true"
    ddp = DDPStrategy(find_unused_parameters=find_unused_parameters, timeout=_PROCESS_GROUP_TIMEOUT)
    defaults: dict[str, Any] = {
        "enable_progress_bar": sys.stdout.isatty(),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(
        accelerator=hardware.accelerator,
        devices=hardware.devices,
        num_nodes=hardware.settings.num_nodes,
        strategy="auto" if hardware.rank_count == 1 else ddp,
        callbacks=[FailureRecorder(), *callbacks],
        # With this environment, each node starts its own ranks, even under Slurm.
        plugins=[AtomicCheckpointIO(), LightningEnvironment(), *arguments.pop("plugins", [])],
        use_distributed_sampler=False,
        **defaults | arguments,
    )


def get_fit_arguments(hardware: Hardware, automatic_optimization: bool) -> dict[str, Any]:
    """The user's `trainer.*` as arguments of `Trainer`. Under manual optimization, the module clips gradients."""
    settings = hardware.settings
    arguments = dict(instantiate(settings.model_extra, _convert_="all")) | {"precision": hardware.precision}
    arguments.pop("sync_batchnorm", None)  # already applied, with timm's conversion
    if automatic_optimization:
        return arguments | settings.model_dump(include={"accumulate_grad_batches", "gradient_clip_val"})
    return arguments | {"find_unused_parameters": True}


def run_stage(
    module: LightningModule,
    datamodule: LightningDataModule,
    hardware: Hardware,
    *,
    callbacks: list[Callback],
    checkpoint: StageCheckpoint,
    logger: Logger,
    epoch_count: int,
) -> None:
    """One `Trainer.fit`, resumed from `checkpoint` if that has a file."""
    arguments = get_fit_arguments(hardware, module.automatic_optimization)
    if not arguments.get("deterministic"):
        arguments.setdefault("benchmark", hardware.accelerator == "cuda")
    resume_file = checkpoint.resume_file
    on_cpu, bfloat16 = hardware.accelerator == "cpu", hardware.precision == "bf16-mixed"
    with silence_lightning(), patch_for_cpu(module, bfloat16) if on_cpu else nullcontext():
        arguments |= {"logger": logger, "max_epochs": epoch_count, "default_root_dir": resume_file.parent}
        trainer = build_trainer(hardware, [*callbacks, checkpoint], **arguments)
        trainer.fit(module, datamodule, ckpt_path=resume_file if resume_file.exists() else None)


def run_prediction(module: LightningModule, datamodule: LightningDataModule, hardware: Hardware) -> None:
    with silence_lightning():
        trainer = build_trainer(hardware, [], logger=False, enable_checkpointing=False, inference_mode=False)
        trainer.predict(module, datamodule, return_predictions=False)


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Silence Lightning's advice, and turn SIGTERM, on which it would exit with code 0, into an error."""
    for logger_name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*({'|'.join(_IGNORED_WARNINGS)}).*")
        try:
            yield
        except SIGTERMException:
            raise UserError(STOPPED_MESSAGE) from None
