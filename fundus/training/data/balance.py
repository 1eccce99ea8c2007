"""Per-class loss weights and per-image sampling probabilities that offset class imbalance."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fundus.training.objectives import Objective


@dataclass(frozen=True)
class Balance:
    class_weights: NDArray[np.float64]
    sampling_probabilities: NDArray[np.float64] | None  # None shuffles the images instead
    prior_logits: NDArray[np.float64]  # of a network that knows only each class's frequency
    logit_adjustment: NDArray[np.float64]  # what the weights and the sampling add to a trained network's logits


def compute_balance(
    targets: NDArray[np.float32],
    objective: Objective,
    method: str = "none",
    hard_indices: NDArray[np.intp] | None = None,
    hard_share: float = 0,
) -> Balance:
    """The images at `hard_indices` get `hard_share` of the samples, on top of their part in the rest."""
    class_weights = objective.compute_class_weights(targets) if method == "weights" else np.ones(targets.shape[1])
    uniform = np.full(len(targets), 1 / len(targets))
    probabilities = _compute_balanced_probabilities(targets) if method == "sampling" else None
    if hard_indices is not None:
        probabilities = (1 - hard_share) * (uniform if probabilities is None else probabilities)
        probabilities[hard_indices] += hard_share / len(hard_indices)
    prior_logits = objective.compute_prior_logits(targets, uniform)
    sampled_logits = objective.compute_prior_logits(targets, uniform if probabilities is None else probabilities)
    return Balance(class_weights, probabilities, prior_logits, sampled_logits + np.log(class_weights) - prior_logits)


def _compute_balanced_probabilities(targets: NDArray[np.float32]) -> NDArray[np.float64]:
    """Equal in total for each group of images: those with no class, and those that share their rarest class."""
    positive = targets == 1
    rarest_class = np.where(positive, positive.sum(axis=0), np.inf).argmin(axis=1)
    groups = np.where(positive.any(axis=1), 1 + rarest_class, 0)
    probabilities = 1 / np.bincount(groups)[groups]
    return probabilities / probabilities.sum()
