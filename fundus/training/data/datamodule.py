"""The `LightningDataModule` of a split cohort."""

from collections.abc import Mapping
from typing import Any

import cv2
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from fundus.training.data.dataset import Batch, BatchSamples, CachedImageDataset
from fundus.training.data.samplers import EpochBatchSampler, Sampling, SequentialBatchSampler

_MAX_READ_ONLY_WORKERS = 4  # without augmentation, a worker only reads files


class FundusDataModule(LightningDataModule):
    """`datasets` has any of `train`, `val` and `test`; prediction uses `test`.

    `batch_size` is the number of images in an optimizer step, over all ranks and accumulated batches.
    `accumulation_steps` overrides the trainer's `accumulate_grad_batches`, for manual optimization.
    """

    def __init__(
        self,
        datasets: Mapping[str, CachedImageDataset],
        batch_size: int = 16,
        num_workers: int = 0,
        seed: int = 0,
        sampling: Sampling | None = None,
        accumulation_steps: int | None = None,
    ) -> None:
        super().__init__()
        self.datasets, self.batch_size, self.num_workers, self.seed = datasets, batch_size, num_workers, seed
        self.sampling, self.accumulation_steps = sampling or Sampling(), accumulation_steps

    def sample_epoch(self, epoch: int) -> list[BatchSamples]:
        return self.sampling.sample_epoch(self.datasets["train"].examples, self.batch_size, self.seed, epoch)

    def train_dataloader(self) -> DataLoader[Batch]:
        def get_samples() -> list[BatchSamples]:
            # After a resume, workers start prefetching while `trainer.current_epoch` is still one too low.
            progress: Any = self.trainer and self.trainer.fit_loop.epoch_progress
            return self.sample_epoch(progress.total.processed if progress else 0)

        return self._build_dataloader("train", EpochBatchSampler(get_samples, *self._get_sharding()))

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._build_dataloader("val", SequentialBatchSampler(len(self.datasets["val"]), *self._get_sharding()))

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._build_dataloader("test", SequentialBatchSampler(len(self.datasets["test"]), *self._get_sharding()))

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self.test_dataloader()

    def _get_sharding(self) -> tuple[int, int, int]:
        """The size of one rank's batches, this rank, and the number of ranks."""
        if not self.trainer:
            return self.batch_size, 0, 1
        part_count = self.trainer.world_size * (self.accumulation_steps or self.trainer.accumulate_grad_batches)
        if self.batch_size % part_count:
            raise ValueError(f"batch_size={self.batch_size} must be divisible by devices x accumulation, {part_count}.")
        return self.batch_size // part_count, self.trainer.global_rank, self.trainer.world_size

    def _build_dataloader(self, split: str, sampler: Any) -> DataLoader[Batch]:
        dataset = self.datasets[split]
        worker_count = self.num_workers if dataset.augmenter else min(self.num_workers, _MAX_READ_ONLY_WORKERS)
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=sampler,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            worker_init_fn=_disable_opencv_threads,
            generator=torch.Generator(),  # or the number of workers would shift dropout's random numbers
        )


def _disable_opencv_threads(_: int) -> None:
    cv2.setNumThreads(0)
