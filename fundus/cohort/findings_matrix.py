"""Targets for every finding of a cohort, whether or not a model has it as a class."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fundus.cohort.labels.label import Label
from fundus.cohort.labels.roles import DISEASE, Role
from fundus.cohort.targets import build_label_matrix
from fundus.cohort.task import ABNORMAL, MultilabelTask, Task

_MAX_FINDING_COUNT = 60
_MIN_IMAGES_PER_VALUE = 10  # positives, and also negatives, that an auxiliary target needs


def build_findings_matrix(
    table: pd.DataFrame, parents: dict[str, str], roles: Mapping[str, Role] | None = None
) -> pd.DataFrame:
    """Return 1, 0 or NaN per image for `abnormal` and each of the most frequent findings."""
    labels = {text: Label.parse(text) for text in table["label"].unique()}
    counts = table["label"].map(lambda text: sorted(labels[text].diseases)).explode().value_counts()
    classes = tuple(dict.fromkeys([ABNORMAL, *sorted(counts.index[:_MAX_FINDING_COUNT])]))
    default_roles: dict[str, Role] = dict.fromkeys(classes, DISEASE)
    task = MultilabelTask(classes=classes, parents=parents, roles={**default_roles, **(roles or {})})
    targets = {text: task.encode_label(label) for text, label in labels.items()}
    return pd.DataFrame(build_label_matrix(table["label"], targets, len(classes)), table.index, classes, float)


def build_auxiliary_targets(table: pd.DataFrame, task: Task, classes: tuple[str, ...]) -> NDArray[np.float32] | None:
    """Return targets for the frequent findings outside `classes`, or None if there are none."""
    matrix = build_findings_matrix(table, task.parents, task.roles).T.drop_duplicates().T
    matrix = matrix.loc[
        :, (matrix.eq(1).sum() >= _MIN_IMAGES_PER_VALUE) & (matrix.eq(0).sum() >= _MIN_IMAGES_PER_VALUE)
    ]
    matrix = matrix.drop(columns=list(classes), errors="ignore")
    return matrix.to_numpy(np.float32, copy=True) if set(matrix.columns) - {ABNORMAL} else None
