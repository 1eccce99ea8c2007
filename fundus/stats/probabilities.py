"""Calibration parameters, and decisions from stored thresholds."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from fundus.cohort.task import Task
from fundus.core.spec import Spec
from fundus.stats.settings import Threshold


def compute_decisions(
    probabilities: NDArray[np.float64], task: Task, thresholds: Mapping[str, Threshold]
) -> NDArray[np.bool_]:
    return task.predict_classes(probabilities, {name: threshold.value for name, threshold in thresholds.items()})


class Calibration(Spec):
    """One class's logit becomes `slope * logit + intercept`."""

    slope: PositiveFloat = 1.0
    intercept: float = 0.0
    method: Literal["own", "pooled", "none", "off"] = "none"  # none: too few validation patients; off: disabled
