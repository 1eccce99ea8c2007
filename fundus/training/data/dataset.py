"""Cached images with their targets, read a batch at a time."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from fundus.imaging.cache import CachePartition
from fundus.training.data.augment import Augmenter

BatchSamples = NDArray[np.int64]  # a row per image: its index, and the seed of its augmentation


class Batch(NamedTuple):
    images: Tensor  # uint8, shaped (images, height, width, 3)
    targets: Tensor  # float32, shaped (images, classes); NaN where the label is unknown
    indices: Tensor  # into the split
    teacher_logits: Tensor  # with no columns unless the stage distills
    auxiliary_targets: Tensor  # with no columns unless the stage learns them


@dataclass(frozen=True)
class Examples:
    """A split as plain arrays, which forked workers share where they would copy Python objects."""

    digests: NDArray[np.bytes_]
    targets: NDArray[np.float32]
    findings: dict[str, NDArray[np.bool_]] = field(default_factory=dict)  # which images have each, class or not
    auxiliary_targets: NDArray[np.float32] | None = None  # for the findings that are not classes
    teacher_logits: NDArray[np.float32] | None = None
    unlabeled_count: int = 0  # the last so many images are from the target domain

    def append_unlabeled(self, digests: NDArray[np.bytes_]) -> Self:
        unknown_targets = np.full((len(digests), self.targets.shape[1]), np.nan, np.float32)
        digests, targets = np.r_[self.digests, digests], np.r_[self.targets, unknown_targets]
        return replace(
            self, digests=digests, targets=targets, auxiliary_targets=None, unlabeled_count=len(unknown_targets)
        )


class CachedImageDataset(Dataset[Batch]):
    def __init__(self, examples: Examples, partition: CachePartition, augmenter: Augmenter | None = None) -> None:
        self.examples, self.partition, self.augmenter = examples, partition, augmenter

    def __len__(self) -> int:
        return len(self.examples.digests)

    def __getitem__(self, samples: BatchSamples) -> Batch:
        examples, indices = self.examples, samples[:, 0]
        images = [self.partition.read_pixels(digest.decode()) for digest in examples.digests[indices]]
        if self.augmenter:
            images = [self.augmenter(image, seed) for image, seed in zip(images, samples[:, 1].tolist(), strict=True)]

        def select_rows(values: NDArray[np.float32] | None) -> Tensor:
            return torch.empty(len(indices), 0) if values is None else torch.from_numpy(values[indices])

        return Batch(
            images=torch.from_numpy(np.stack(images)),
            targets=select_rows(examples.targets),
            indices=torch.tensor(indices),
            teacher_logits=select_rows(examples.teacher_logits),
            auxiliary_targets=select_rows(examples.auxiliary_targets),
        )
