"""Augmented training batches, from the second epoch on, against PIL and torchvision."""

from collections import deque
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode, v2

from experiments.benchmarks.support.common import BenchmarkContext, Rows, measure_median_seconds
from fundus.cli.compose import compose
from fundus.imaging.cache import PixelCache
from fundus.training.data.augment import Augmenter
from fundus.training.data.datamodule import FundusDataModule
from fundus.training.data.dataset import CachedImageDataset, Examples

WORKER_COUNT, BATCH_SIZE = 2, 16


class BaselineDataset(Dataset):
    """An optimized baseline: it resizes before augmenting and, like fundus, leaves normalization to the device."""

    def __init__(self, files: list[Path], image_size: int) -> None:
        self.files = files
        self.transform = v2.Compose(
            [
                v2.Resize((image_size, image_size)),
                v2.RandomHorizontalFlip(),
                v2.RandomAffine(20, scale=(0.95, 1.1), interpolation=InterpolationMode.BILINEAR),
                v2.ColorJitter(brightness=0.15),
                v2.PILToTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.open(self.files[index]).convert("RGB")), 0


def measure_rates(files: list[Path], image_size: int) -> list[float]:
    config, cache = compose("train", [f"preprocess.size={image_size}", "trainer=cpu"]), PixelCache()
    digests = np.array([entry.digest for entry in cache.fill_partitions(files, [config.preprocess])], "S32")
    examples = Examples(digests, np.zeros((len(files), 1), np.float32))
    dataset = CachedImageDataset(examples, cache.get_partition(config.preprocess), Augmenter(config.augment))
    dataloader = FundusDataModule({"train": dataset}, BATCH_SIZE, WORKER_COUNT).train_dataloader()
    baseline_dataloader = DataLoader(
        BaselineDataset(files, image_size), BATCH_SIZE, shuffle=True, num_workers=WORKER_COUNT, persistent_workers=True
    )
    return [
        len(files) / seconds
        for seconds in measure_median_seconds(lambda: deque(dataloader, 0), lambda: deque(baseline_dataloader, 0))
    ]


def run_cases(context: BenchmarkContext) -> Rows:
    yield "Images per second", "fundus", "Baseline", "Ratio"
    for title, files, image_size in context.select_cases(
        [
            ("At 512, from camera originals", context.originals * 2, 512),
            ("At 512, from pre-resized JPEGs", context.resize_originals(512) * 8, 512),
            ("At 224, from 256-pixel JPEGs", context.resize_originals(256) * context.scale_count(16, 1), 224),
        ]
    ):
        rate, baseline_rate = measure_rates(files, image_size)
        yield title, f"{rate:.0f}", f"{baseline_rate:.1f}", f"{rate / baseline_rate:.1f}"
