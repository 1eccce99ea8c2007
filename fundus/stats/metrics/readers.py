"""Compare human readers with the model on the images that they graded."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fundus.cohort.labels.label import BINARY_SPELLINGS, NORMAL, UNGRADABLE, Label, normalize_text
from fundus.cohort.labels.roles import VOCABULARY
from fundus.cohort.task import Task
from fundus.core.errors import UserError, format_truncated_list
from fundus.stats.intervals.estimate import compute_paired_difference
from fundus.stats.metrics.classification import estimate_metrics
from fundus.stats.predictions import FloatArray, Predictions


def parse_reader_answers(rows: pd.DataFrame, column: str, task: Task, label_map: Mapping[str, str]) -> FloatArray:
    """Return 1, 0 or NaN per row and class. A cell contains a label or, for a single-class model, yes or no."""
    if column not in rows:
        raise UserError(
            f"readers: column {column!r} does not exist. The columns are {format_truncated_list(rows.columns, 20)}."
        )
    vocabulary = {*task.classes, *task.parents, *VOCABULARY, *Label.parse("|".join(label_map.values())).names}
    # An answer outside the classes is negative for every class.
    multilabel_task = task.model_copy(update={"kind": "multilabel"})
    unknown_target, targets_by_text = [np.nan] * len(task.classes), {}
    for row_number, text in rows[column].fillna("").sort_index().drop_duplicates().items():
        label, answer = Label.parse(text).apply_label_map(label_map), BINARY_SPELLINGS.get(normalize_text(text), "?")
        if len(task.classes) == 1 and answer != "?" and normalize_text(text) not in label_map:
            targets_by_text[text] = [float(answer)]
        elif label.names <= vocabulary:
            target = (multilabel_task if isinstance(task.encode_label(label), str) else task).encode_label(label)
            targets_by_text[text] = unknown_target if isinstance(target, str) else target
        else:
            examples = dict.fromkeys([NORMAL, *task.classes, "other", UNGRADABLE])
            raise UserError(
                f"Row {row_number}: reader {column!r} answered {text!r}, which is not a defined label. "
                f"Write one of {format_truncated_list(examples, 20)}, or leave it blank."
            )
    return np.array([targets_by_text[text] for text in rows[column].fillna("")], float)


def compare_reader_with_model(predictions: Predictions, answers: FloatArray, resample_count: int) -> dict[str, Any]:
    """Return per class the metrics of the reader, those of the model on the same images, and model minus reader."""
    graded = replace(predictions, y=np.where(np.isnan(answers), np.nan, predictions.y))
    model_metrics = estimate_metrics(graded, resample_count).classes
    reader_metrics = estimate_metrics(graded.replace_decisions(answers == 1), resample_count).classes
    return {
        name: {
            metric: {
                "reader": reader_metrics[name][metric].to_record(),
                "model": model_metrics[name][metric].to_record(),
                "difference": compute_paired_difference([model_metrics[name][metric]], [reader_metrics[name][metric]]),
            }
            for metric in ("sensitivity", "specificity")
        }
        for name in predictions.classes
    }
