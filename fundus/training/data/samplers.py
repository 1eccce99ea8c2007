"""Which images each rank sees in each step. For training, that depends on the seed and the epoch alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from fundus.training.data.dataset import BatchSamples, Examples


@dataclass(frozen=True)
class Sampling:
    """How an epoch's training images are sampled."""

    epoch_size: int | None = None  # images per epoch; by default, the number of labeled images
    probabilities: NDArray[np.float64] | None = None  # of each labeled image; by default they are shuffled
    pair_domains: bool = False  # append as many unlabeled images to each batch, instead of mixing them in

    def count_steps(self, examples: Examples, batch_size: int) -> int:
        return math.ceil((self.epoch_size or len(examples.digests) - examples.unlabeled_count) / batch_size)

    def sample_epoch(self, examples: Examples, batch_size: int, seed: int, epoch: int) -> list[BatchSamples]:
        """One array, or one per domain. The last step is filled up from the first, so all have the same shape."""
        rng = np.random.default_rng((seed, epoch))
        unlabeled_count, sample_count = examples.unlabeled_count, self.count_steps(examples, batch_size) * batch_size
        labeled_count = len(examples.digests) - unlabeled_count
        if self.probabilities is None:
            domains = [np.resize(rng.permutation(labeled_count), sample_count)]
        else:
            domains = [rng.choice(labeled_count, sample_count, p=self.probabilities)]
        if unlabeled_count:
            unlabeled = labeled_count + np.resize(rng.permutation(unlabeled_count), sample_count)
            is_replaced = rng.random(sample_count) < min(unlabeled_count / len(examples.digests), 0.5)
            domains = [domains[0], unlabeled] if self.pair_domains else [np.where(is_replaced, unlabeled, domains[0])]
        return [np.c_[indices, rng.integers(2**62, size=sample_count)] for indices in domains]


class EpochBatchSampler(DistributedSampler[BatchSamples]):
    """One rank's training batches. As a `DistributedSampler`, it is not sharded again by Lightning.

    It asks for the epoch's samples when iteration starts, because after a resume Lightning calls `set_epoch` too late.
    """

    def __init__(
        self, get_samples: Callable[[], list[BatchSamples]], micro_batch_size: int, rank: int, world_size: int
    ) -> None:
        self._get_samples, self._shape, self.rank = get_samples, (-1, world_size, micro_batch_size, 2), rank
        self._batch_count = len(get_samples()[0]) // (world_size * micro_batch_size)

    def __iter__(self) -> Iterator[BatchSamples]:
        yield from np.hstack([samples.reshape(self._shape)[:, self.rank] for samples in self._get_samples()])

    def __len__(self) -> int:
        return self._batch_count


class SequentialBatchSampler(DistributedSampler[BatchSamples]):
    """One rank's share of a split, in order. A rank that would be idle repeats the first batch."""

    def __init__(self, image_count: int, batch_size: int, rank: int, world_size: int) -> None:
        indices = np.arange(image_count)[:, None]
        batches = [indices[start : start + batch_size] for start in range(0, image_count, batch_size)]
        self._batches = batches[rank::world_size] or batches[:1]

    def __iter__(self) -> Iterator[BatchSamples]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)
