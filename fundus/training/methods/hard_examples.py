"""Hard example mining: find the training images on which a network's error is largest."""

import math

import numpy as np
from numpy.typing import NDArray

from fundus.training.data.dataset import Examples
from fundus.training.objectives import Objective
from fundus.training.specs.stage import HardExampleSettings


def find_candidates(examples: Examples, settings: HardExampleSettings, objective: Objective) -> NDArray[np.intp]:
    """The images with any of the findings that `settings` names, and a detector's own positives."""
    if not settings.findings:
        return np.arange(len(examples.digests))
    masks = [
        objective.find_detector_positives(examples.targets),
        *map(examples.findings.__getitem__, settings.findings),
    ]
    return np.flatnonzero(np.any(masks, axis=0))


def select_hardest(probabilities: NDArray[np.float32], targets: NDArray[np.float32], share: float) -> NDArray[np.intp]:
    """Rows are ranked among those with the same targets, or a rare class would fill the selection alone."""
    errors = np.nansum(np.abs(probabilities - targets), axis=1)
    group_ids = np.unique(np.nan_to_num(targets, nan=-1), axis=0, return_inverse=True)[1].ravel()
    groups = [np.flatnonzero(group_ids == group_id) for group_id in np.unique(group_ids)]
    return np.concatenate(
        [rows[np.argsort(-errors[rows], kind="stable")[: math.ceil(share * len(rows))]] for rows in groups]
    )
