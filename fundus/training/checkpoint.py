"""A stage's resume state and its selected weights, kept in one file so that they cannot disagree."""

import io
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from fundus.core.errors import UserError
from fundus.core.files import write_atomic

EpochRow = dict[str, Any]  # a row of history.csv


@dataclass(frozen=True)
class EpochSelection:
    """Selects the last epoch, or the best by `monitor` with ties broken by the validation loss."""

    keep: Literal["best", "last"]
    monitor: str
    mode: Literal["min", "max"]

    def select_epoch(self, history: list[EpochRow]) -> int:
        if self.keep == "last":
            return len(history) - 1

        def get_rank(epoch: int) -> tuple[float, float]:
            # Rounded, so that float32 noise does not decide between equal scores.
            score = float(f"{history[epoch][self.monitor]:.6g}") * (1 if self.mode == "max" else -1)
            return -math.inf if math.isnan(score) else score, -history[epoch]["val/loss"]

        return max(range(len(history)), key=get_rank)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes pass through the system's temporary directory, and so across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()  # torch would hide a full disk behind an error of its own
        torch.save(checkpoint, buffer)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(Path(path), buffer.getbuffer())

    def load_checkpoint(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return _migrate_checkpoint(super().load_checkpoint(*arguments, **options))


def _migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has other names for `StageCheckpoint` and for the auxiliary head."""
    if state := checkpoint["callbacks"].pop("Keeper", None):
        checkpoint["callbacks"][StageCheckpoint.__name__] = state
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {
            f"auxiliary_{key}" if key.startswith("head.") else key: value for key, value in weights
        }
    return checkpoint


class StageCheckpoint(Checkpoint):
    """Writes `resume_file` after each epoch, and replaces it by `result_file` when the stage ends.

    `result_file` has the selected epoch's weights and every epoch's metrics. The weights are copied during
    validation, which is the only time that weight averaging leaves the validated ones in the network.
    """

    def __init__(self, stem: Path, selection: EpochSelection, on_epoch: Callable[[list[EpochRow]], None]) -> None:
        self.resume_file, self.result_file = stem.with_suffix(".ckpt"), stem.with_suffix(".safetensors")
        self.selection, self.on_epoch = selection, on_epoch
        self.history: list[EpochRow] = []
        self.selected_weights: dict[str, Tensor] = {}
        self._validated_weights: dict[str, Tensor] = {}

    def load_result(self) -> None:
        with safetensors.safe_open(self.result_file, "pt") as file:
            self.history = json.loads(file.metadata()["history"])
        self.selected_weights = safetensors.torch.load(self.result_file.read_bytes())

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.selected_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.selected_weights = state_dict["history"], state_dict["best"]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:
            weights = pl_module.get_submodule("network").state_dict()
            self._validated_weights = {name: value.to("cpu", copy=True).contiguous() for name, value in weights.items()}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        row = {name: value.item() for name, value in trainer.callback_metrics.items() if name != "step"}
        if self.selection.monitor not in row:
            raise UserError(f"monitor={self.selection.monitor} is not logged. Choose from {', '.join(row)}.")
        self.history.append(dict(sorted(row.items(), key=lambda item: not item[0].startswith("train/"))))
        if self.selection.select_epoch(self.history) == len(self.history) - 1:
            self.selected_weights = self._validated_weights
        if _is_last_epoch(trainer):
            self._save_result(trainer)
        else:
            trainer.save_checkpoint(self.resume_file, weights_only=False)
        if trainer.is_global_zero:
            self.on_epoch(self.history)
        trainer.strategy.barrier()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.history:
            raise UserError("A callback or a trainer.* limit stopped the stage before its first epoch.")
        if self.resume_file.exists():  # training was stopped between two epochs
            self._save_result(trainer)

    def _save_result(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            write_atomic(
                self.result_file, safetensors.torch.save(self.selected_weights, {"history": json.dumps(self.history)})
            )
            self.resume_file.unlink(missing_ok=True)


def _is_last_epoch(trainer: Trainer) -> bool:
    epoch_count = trainer.current_epoch + 1
    may_stop = epoch_count >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
    return epoch_count == trainer.max_epochs or (trainer.should_stop and may_stop)
