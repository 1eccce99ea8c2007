"""Simulated cohorts with a known AUROC and sensitivity."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from fundus.cohort.task import MultilabelTask
from fundus.stats.predictions import Predictions

TASK = MultilabelTask(classes=("abnormal",))
SCORE_THRESHOLD = 0.7  # the simulated model's decision threshold


def compute_separation(auroc: float) -> float:
    return np.sqrt(2) * norm.ppf(auroc)


def simulate_labels(
    rng: np.random.Generator, patient_count: int, positive_count: int, eye_count: int = 2
) -> np.ndarray:
    """The first `positive_count` patients are positive in one eye, and in the other with probability 0.8."""
    y = np.zeros((patient_count, eye_count))
    y[:positive_count] = rng.random((positive_count, eye_count)) < 0.8
    y[:positive_count, 0] = 1
    return y


def simulate_noise(rng: np.random.Generator, shape: tuple[int, ...], correlation: float = 0.7) -> np.ndarray:
    return np.sqrt(correlation) * rng.normal(size=(shape[0], 1)) + np.sqrt(1 - correlation) * rng.normal(size=shape)


def build_predictions(y: np.ndarray, scores: np.ndarray, by_image: bool = False) -> Predictions:
    patients = np.arange(y.size) // (1 if by_image else y.shape[1])
    p = 1 / (1 + np.exp(SCORE_THRESHOLD - scores.reshape(-1, 1)))
    return Predictions(pd.DataFrame(index=range(y.size)), TASK, p, y.reshape(-1, 1), p >= 0.5, patients)
