"""The callbacks that every stage of `fundus train` has, besides its checkpoint."""

import gc
import random
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fundus.core.errors import UserError
from fundus.core.failures import record_failure
from fundus.training.hardware.acceleration import accelerate_forward
from fundus.training.hardware.hardware import Hardware
from fundus.training.optimizers import set_training_mode

STOPPED_MESSAGE = "The run was stopped. The same command goes on from its last epoch."


class FailureRecorder(Callback):
    """Records an exception before Lightning's teardown, which can block on a collective that never completes."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        record_failure(UserError(STOPPED_MESSAGE) if isinstance(exception, SIGTERMException) else exception)


class EpochSeeder(Callback):
    """Seeds the global generators for each epoch, so that it is the same whether or not the run was resumed."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed = int(np.random.SeedSequence((self.seed, trainer.global_step, trainer.global_rank)).generate_state(1)[0])
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)


class RunEpochLogger(Callback):
    """Sets the loggers' step to the epoch, counted over all of the run's members and stages."""

    def __init__(self, earlier_epoch_count: int) -> None:
        self.earlier_epoch_count = earlier_epoch_count

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log("step", float(self.earlier_epoch_count + trainer.current_epoch + 1))

    on_validation_epoch_end = on_train_epoch_end


class StopRequests(Callback):
    """Makes `trainer.should_stop` reliable.

    At `max_steps` it requests a stop, because Lightning would otherwise skip the last validation. It also saves a
    request that `min_epochs` or `min_steps` has deferred, which Lightning's checkpoint lacks.
    """

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if 0 < trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["should_stop"] = bool(trainer.should_stop)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        trainer.should_stop = checkpoint.get("should_stop", False)


class StepAccelerator(Callback):
    """Compiles the training step, or captures it in a CUDA graph, where `hardware` allows."""

    def __init__(self, hardware: Hardware, image_shape: tuple[int, ...], step_count: int) -> None:
        self.hardware, self.image_shape, self.step_count = hardware, image_shape, step_count

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Weight averaging keeps its copy on the device that the module has now, so move it there early."""
        pl_module.to(trainer.strategy.root_device)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Before the dataloader starts, because its pin-memory thread would invalidate the capture of a graph."""
        if not pl_module.automatic_optimization:
            return
        set_training_mode(pl_module.network)
        shape = (self.hardware.micro_batch_size, *self.image_shape)
        blank_batch = torch.zeros(shape, dtype=torch.uint8, device=pl_module.device)
        with trainer.precision_plugin.forward_context():
            pl_module.accelerated_forward = accelerate_forward(
                pl_module, pl_module.compute_training_logits, blank_batch, self.hardware, self.step_count
            )

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.accelerated_forward = None
        if self.hardware.uses_cuda_graphs:
            gc.collect()  # frees the graph now: collected later in a forked dataloader worker, it would crash that
