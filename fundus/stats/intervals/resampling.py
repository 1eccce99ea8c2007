"""Patient-level bootstrap. A resample is a weight vector: the number of times that each patient was drawn.

No data is copied or sorted per resample. Each count is a sparse (bin, patient) matrix that is built once, and its
product with a block of weights evaluates the count in many resamples.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from fundus.stats.predictions import FloatArray

Weights = NDArray[np.floating]  # (patient, resample)


class PatientBootstrap:
    """Equal `patient_indices` and `seed` give equal resamples, which makes comparisons of predictions paired."""

    def __init__(self, patient_indices: NDArray[np.intp], resample_count: int, seed: int = 0) -> None:
        unique_patients, self._patient_indices = np.unique(patient_indices, return_inverse=True)
        self._patient_count, self._resample_count, self._seed = len(unique_patients), resample_count, seed

    def build_count_matrix(
        self, bin_count: int, row_indices: NDArray[Any], bin_indices: NDArray[Any], increment: Any = 1
    ) -> csr_array:
        """Return the (bin, patient) matrix that adds `increment` to the bin of each row in `row_indices`."""
        increments = np.broadcast_to(
            np.asarray(increment, np.float32 if np.isscalar(increment) else float), len(row_indices)
        )
        return csr_array(
            (increments, (bin_indices, self._patient_indices[row_indices])), shape=(bin_count, self._patient_count)
        )

    def evaluate_statistics(self, statistics: Sequence[Callable[[Weights], NDArray[Any]]]) -> list[FloatArray]:
        """Return each statistic's values. The last axis has the original sample first, then each resample."""
        with np.errstate(invalid="ignore", divide="ignore"):
            blocks = [[statistic(weights) for statistic in statistics] for weights in self._iter_weight_blocks()]
        return [np.concatenate(block_values, axis=-1, dtype=float) for block_values in zip(*blocks, strict=True)]

    def _iter_weight_blocks(self) -> Iterator[Weights]:
        yield np.ones((self._patient_count, 1))
        rng, block_size = np.random.default_rng(self._seed), max(32, 200_000 // self._patient_count)
        for start in range(0, self._resample_count, block_size):
            counts = np.empty((min(block_size, self._resample_count - start), self._patient_count), np.uint8)
            if self._patient_count < 1000:  # for few patients, one call per block is faster than one per resample
                row_offsets = self._patient_count * np.arange(len(counts))[:, None]
                flat_indices = rng.integers(self._patient_count, size=counts.shape) + row_offsets
                counts[:] = np.bincount(flat_indices.ravel(), minlength=counts.size).reshape(counts.shape)
            else:
                for resample_counts in counts:
                    sampled_patients = rng.integers(self._patient_count, size=self._patient_count)
                    resample_counts[:] = np.bincount(sampled_patients, minlength=self._patient_count)
            yield counts.T.astype(np.float32, order="C")
