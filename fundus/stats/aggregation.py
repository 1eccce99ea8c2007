"""Aggregate predictions over detectors, and over the images of an eye or a patient."""

from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fundus.cohort.labels.roles import HEALTHY
from fundus.cohort.tabular.laterality import normalize_eyes
from fundus.cohort.task import MultilabelTask
from fundus.stats.predictions import BoolArray, FloatArray, Predictions

ANY_DETECTOR = "any detector"

_FULL_DATE_PATTERN = r"\w+\W+\w+\W+\d+|\d{8}"  # any other text, such as M6, is a visit name


def get_disease_mask(predictions: Predictions) -> BoolArray:
    """Return for each class whether a positive decision refers the image."""
    return np.isin(predictions.classes, predictions.task.diseases)


def list_assessed_diseases(predictions: Predictions) -> list[str]:
    """Return the disease classes for which at least one image is labeled."""
    is_assessed = get_disease_mask(predictions) & ~np.isnan(predictions.y).all(axis=0)
    return list(compress(predictions.classes, is_assessed))


def aggregate_detectors(predictions: Predictions) -> Predictions | None:
    """Reduce the disease detectors to one class, or return None if there are not several or none is assessed.

    The decision is positive if that of any detector is, and the label is positive if that of any assessed disease is.
    """
    columns = [predictions.classes.index(name) for name in list_assessed_diseases(predictions)]
    if len(predictions.task.detectors) < 2 or not columns:
        return None
    disease_mask = get_disease_mask(predictions)
    labels = _decode_unknown_labels(_encode_unknown_labels(predictions.y[:, columns]).max(axis=1, keepdims=True))
    probabilities = predictions.p[:, disease_mask].max(axis=1, keepdims=True)
    decisions = predictions.decisions[:, disease_mask].max(axis=1, keepdims=True)
    task = MultilabelTask(classes=(ANY_DETECTOR,))
    return Predictions(predictions.rows, task, probabilities, labels, decisions, predictions.patient_indices)


def aggregate_by_level(predictions: Predictions) -> dict[str, Predictions]:
    """Aggregate by eye and by patient, where the columns identify them. Visits are aggregated separately."""
    rows = predictions.rows.reset_index(drop=True)
    visit_keys = [pd.Series(predictions.patient_indices)]
    if "date" in rows:
        visit_keys.append(_normalize_dates(rows["date"]))
    aggregated = {}
    if "eye" in rows and (rows["eye"] != "").any():
        eye_keys = normalize_eyes(rows["eye"])
        aggregated["eye"] = _aggregate_groups(predictions, [*visit_keys, eye_keys.mask(eye_keys == "", rows["image"])])
    if (rows["patient"] != rows["image"]).any():
        aggregated["patient"] = _aggregate_groups(predictions, visit_keys)
    return aggregated


def _aggregate_groups(predictions: Predictions, keys: list[pd.Series]) -> Predictions:
    """Return one row per group of `keys`: the minimum over its images for a healthy class, and else the maximum."""
    group_indices = keys[0].groupby(keys).ngroup().to_numpy()
    if predictions.task.ordered:
        return _aggregate_grades(predictions, group_indices)
    order = np.argsort(group_indices, kind="stable")
    group_starts = np.flatnonzero(np.diff(group_indices[order], prepend=-1))
    is_healthy_class = np.array([predictions.task.get_role(name) == HEALTHY for name in predictions.classes])

    def reduce_groups(values: FloatArray) -> FloatArray:
        maxima, minima = (ufunc.reduceat(values[order], group_starts) for ufunc in (np.maximum, np.minimum))
        return np.where(is_healthy_class, minima, maxima)

    first_rows = order[group_starts]
    return Predictions(
        predictions.rows.iloc[first_rows],
        MultilabelTask(classes=predictions.classes, roles=predictions.task.roles),
        reduce_groups(predictions.p),
        _decode_unknown_labels(reduce_groups(_encode_unknown_labels(predictions.y))),
        reduce_groups(predictions.decisions.astype(float)) > 0,
        predictions.patient_indices[first_rows],
    )


def _aggregate_grades(predictions: Predictions, group_indices: NDArray[np.intp]) -> Predictions:
    """Return per group the highest labeled grade, and the prediction of the image with the highest predicted grade."""
    grades = np.arange(len(predictions.classes))

    def find_maximum_rows(values: FloatArray) -> NDArray[np.intp]:
        return pd.Series(np.nan_to_num(values, nan=np.inf)).groupby(group_indices).idxmax().to_numpy()

    predicted_grades = predictions.decisions @ grades + predictions.p @ grades / len(
        grades
    )  # the expectation breaks ties
    aggregated = predictions[find_maximum_rows(predicted_grades)]
    return replace(aggregated, y=predictions.y[find_maximum_rows(predictions.y @ grades)])


def _normalize_dates(dates: pd.Series) -> pd.Series:
    """Convert dates to ISO 8601 and drop the time of day. Text that is not a date is kept."""
    days = dates.str.replace(r"[T ]+\d{1,2}:\d\d.*$", "", regex=True)
    unique_days = pd.Series(days.unique())
    full_dates = unique_days.where(unique_days.str.fullmatch(_FULL_DATE_PATTERN))
    iso_dates = pd.to_datetime(full_dates, format="mixed", errors="coerce", utc=True).dt.strftime("%F")
    return days.map(dict(zip(unique_days, iso_dates.fillna(unique_days), strict=True)))


def _encode_unknown_labels(labels: FloatArray) -> FloatArray:
    """Replace NaN by 0.5, so that the maximum of several labels is their three-valued logical OR."""
    return np.nan_to_num(labels, nan=0.5)


def _decode_unknown_labels(labels: FloatArray) -> FloatArray:
    return np.where(labels == 0.5, np.nan, labels)
