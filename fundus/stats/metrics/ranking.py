"""Rank-based metrics, vectorized over bootstrap resamples."""

import numpy as np

from fundus.stats.intervals.resampling import PatientBootstrap, Weights
from fundus.stats.predictions import FloatArray


class RankingMetrics:
    """Counts rows in one bin per distinct positive score, descending, since the ROC curve rises only at those."""

    def __init__(self, scores: FloatArray, labels: FloatArray, bootstrap: PatientBootstrap, specificity: float) -> None:
        positive_rows, negative_rows = np.flatnonzero(labels == 1), np.flatnonzero(labels == 0)
        edges, positive_bins = np.unique(-scores[positive_rows], return_inverse=True)
        edges = np.append(edges, np.inf)  # a last bin for the negatives that score below every positive
        negative_bins = np.searchsorted(edges, -scores[negative_rows])
        is_tied = edges[negative_bins] == -scores[negative_rows]
        self._positive_counter = bootstrap.build_count_matrix(len(edges), positive_rows, positive_bins)
        self._negative_counter = bootstrap.build_count_matrix(len(edges), negative_rows, negative_bins)
        self._tie_counter = (
            bootstrap.build_count_matrix(len(edges), negative_rows[is_tied], negative_bins[is_tied])
            if is_tied.any()
            else None
        )
        self._max_false_positive_rate = 1 - specificity

    def __call__(self, weights: Weights) -> FloatArray:
        """Return the AUROC, the average precision and the sensitivity at `specificity` for each resample."""
        bin_positives = self._positive_counter @ weights
        true_positives = _accumulate_in_place(bin_positives.copy())
        false_positives = _accumulate_in_place(self._negative_counter @ weights)
        positive_count, negative_count = true_positives[-1].astype(float), false_positives[-1].astype(float)
        pair_count = positive_count * negative_count

        discordant_pairs = np.einsum("kr,kr->r", bin_positives, false_positives).astype(float)
        if self._tie_counter is not None:
            discordant_pairs -= np.einsum("kr,kr->r", bin_positives, self._tie_counter @ weights) / 2
        auroc = 1 - discordant_pairs / pair_count

        max_false_positives = np.floor(self._max_false_positive_rate * negative_count + 1e-9)
        bin_counts = np.count_nonzero(false_positives <= max_false_positives.astype(false_positives.dtype), axis=0)
        detected_count = np.where(bin_counts > 0, true_positives[bin_counts - 1, np.arange(len(bin_counts))], 0)
        sensitivity = detected_count / positive_count

        # These steps overwrite both cumulative arrays to avoid allocations.
        predicted_positives = np.add(false_positives, true_positives, out=false_positives)
        np.maximum(predicted_positives, 1, out=predicted_positives)
        precision = np.divide(true_positives, predicted_positives, out=true_positives)
        average_precision = np.einsum("kr,kr->r", bin_positives, precision) / positive_count
        return np.where(pair_count > 0, [auroc, average_precision, sensitivity], np.nan)


def _accumulate_in_place(counts: Weights) -> Weights:
    return np.cumsum(counts, axis=0, out=counts)
