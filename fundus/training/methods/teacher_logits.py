"""A trained network's logits on training images, computed in float32 and sharded over ranks."""

import numpy as np
from lightning import LightningModule
from numpy.typing import NDArray
from torch import Tensor

from fundus.imaging.cache import CachePartition
from fundus.models.network import Network
from fundus.training.data.datamodule import FundusDataModule
from fundus.training.data.dataset import Batch, CachedImageDataset, Examples
from fundus.training.hardware.distributed import Columns, gather_unique_rows
from fundus.training.hardware.hardware import Hardware
from fundus.training.trainer import run_prediction


class LogitsModule(LightningModule):
    """After `Trainer.predict`, `logits` has a row for each image, on every rank."""

    logits: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self._outputs: list[Columns] = []

    def predict_step(self, batch: Batch) -> None:
        self._outputs.append((batch.indices, self.network(batch.images)))

    def on_predict_epoch_end(self) -> None:
        (self.logits,) = gather_unique_rows(self._outputs)


def compute_logits(
    network: Network, partition: CachePartition, digests: NDArray[np.bytes_], hardware: Hardware
) -> Tensor:
    """Without augmentation. Every rank must call it."""
    dataset = CachedImageDataset(Examples(digests, np.empty((len(digests), 0), np.float32)), partition)
    module = LogitsModule(network)
    datamodule = FundusDataModule(
        {"test": dataset}, hardware.micro_batch_size * hardware.rank_count, hardware.worker_count
    )
    run_prediction(module, datamodule, hardware)
    return module.logits
