"""Resolve the `auto` settings for this machine."""

import importlib.util
from dataclasses import dataclass
from typing import Literal

import torch

from fundus.core.errors import UserError
from fundus.core.parallel import count_available_cores
from fundus.models.cuda_check import require_usable_gpu
from fundus.models.devices import choose_device
from fundus.training.specs.settings import TrainerSettings

Precision = Literal["bf16-mixed", "16-mixed", "32-true"]

_MIN_STEPS_TO_COMPILE = 5000


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    devices: int  # on each node
    precision: Precision
    worker_count: int  # for each device
    micro_batch_size: int  # images that one device takes at once
    settings: TrainerSettings

    @classmethod
    def from_settings(cls, settings: TrainerSettings, batch_size: int, workers: int | Literal["auto"]) -> "Hardware":
        if settings.accelerator != "cpu":
            require_usable_gpu()
        accelerator = choose_device(settings.accelerator).type
        devices = _resolve_device_count(settings.devices, accelerator)
        micro_batch = settings.get_micro_batch_size(batch_size, devices)
        if workers == "auto":  # on a CPU the network needs every core, and augmenting costs it about 2%
            workers = min(12, count_available_cores() // devices - 1) if accelerator == "cuda" else 0
        return cls(
            accelerator, devices, _resolve_precision(settings, accelerator), max(workers, 0), micro_batch, settings
        )

    @property
    def rank_count(self) -> int:
        return self.devices * self.settings.num_nodes

    def should_compile(self, step_count: int) -> bool:
        """`auto` leaves DDP uncompiled: torch.compile is known to fail with SyncBatchNorm."""
        if self.settings.compile != "auto":
            return self.settings.compile
        if self.accelerator != "cuda" or self.rank_count > 1 or importlib.util.find_spec("triton") is None:
            return False
        return torch.cuda.get_device_capability() >= (8, 0) and step_count >= _MIN_STEPS_TO_COMPILE

    @property
    def synchronizes_batch_norm(self) -> bool:
        return self.accelerator == "cuda" and self.rank_count > 1 and self.settings.get_extra("sync_batchnorm", True)

    @property
    def uses_cuda_graphs(self) -> bool:
        """A graph overwrites its gradient buffers, so it cannot accumulate, and it cannot hold SyncBatchNorm."""
        is_single_step = self.rank_count == 1 and self.settings.accumulate_grad_batches == 1
        return self.settings.cuda_graphs and self.accelerator == "cuda" and is_single_step

    def __str__(self) -> str:
        noun = "device" if self.rank_count == 1 else "devices"
        return f"{self.rank_count} {self.accelerator} {noun}, precision {self.precision}"


def _resolve_device_count(requested: int | Literal["auto"], accelerator: str) -> int:
    if accelerator == "cpu":
        if requested == "auto":
            raise UserError("trainer.devices=auto requires a GPU, and there is none. Give an integer.")
        return requested
    available_count = torch.cuda.device_count() if accelerator == "cuda" else 1
    if requested != "auto" and requested > available_count:
        raise UserError(f"trainer.devices={requested}, but torch finds {available_count} GPU(s).")
    return available_count if requested == "auto" else requested


def _resolve_precision(settings: TrainerSettings, accelerator: str) -> Precision:
    if settings.precision != "auto":
        return "32-true" if settings.precision == 32 else settings.precision
    if accelerator == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "bf16-mixed" if accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported() else "32-true"
