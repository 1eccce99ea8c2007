"""Statistics of withheld images: those that the model abstains from classifying as normal."""

from typing import Any

import numpy as np
import pandas as pd

from fundus.cohort.labels.label import Label
from fundus.stats.metrics.published_metrics import estimate_proportion
from fundus.stats.predictions import BoolArray, Predictions
from fundus.stats.status import OK, WITHHELD_STATUSES


def get_withheld_mask(rows: pd.DataFrame) -> BoolArray | None:
    """Return the mask of withheld rows, or None if `status` is missing or contains other values than statuses."""
    if "status" not in rows or not rows["status"].isin([OK, *WITHHELD_STATUSES]).all():
        return None
    return (rows["status"] != OK).to_numpy()


def summarize_withheld(predictions: Predictions, resample_count: int) -> dict[str, Any]:
    """Return the proportion of withheld images, and the count for each status."""
    status = predictions.rows["status"]
    counts = {name: int((status == name).sum()) for name in WITHHELD_STATUSES}
    return estimate_proportion(predictions, (status != OK).to_numpy(), resample_count).to_record() | counts


def compute_finding_masks(predictions: Predictions) -> dict[str, BoolArray]:
    """Return a row mask per finding in the `label` column or, if that column is missing, per class with positives."""
    if "label" not in predictions.rows:
        return {
            name: class_labels == 1
            for name, class_labels in zip(predictions.classes, predictions.y.T, strict=True)
            if (class_labels == 1).any()
        }
    label_indices, unique_labels = pd.factorize(predictions.rows["label"])
    finding_sets = [Label.parse(text).present for text in unique_labels]
    return {
        name: np.array([name in findings for findings in finding_sets])[label_indices]
        for name in sorted(set().union(*finding_sets))
    }
