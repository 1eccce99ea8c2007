"""Apply a task to a cohort."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import NORMAL, UNGRADABLE, Label
from fundus.cohort.labels.label_map import format_meaning
from fundus.cohort.labels.roles import ABNORMAL, DISEASE, HEALTHY, Role
from fundus.cohort.task import Task
from fundus.core.errors import UserError, format_truncated_list

MAX_CLASSES = 1000


class MissingFindingsError(UserError):
    """The cohort is valid, but has no images of a finding that the run requires."""


@dataclass(frozen=True)
class TargetEncoder:
    """Maps each label of a cohort to a target vector, or to an exclusion reason."""

    task: Task
    by_label: dict[str, list[float] | str]
    renamed_labels: dict[str, str]  # each label after `map_non_diseases`

    @classmethod
    def from_cohort(cls, cohort: Cohort, task: Task) -> "TargetEncoder":
        labels = {text: Label.parse(text) for text in cohort.table["label"].unique()}
        roles = get_declared_roles(cohort, task)
        task = (task if task.classes else _infer_task_classes(task, list(labels.values()))).fill_roles(roles)
        non_diseases = map_non_diseases(roles, task)
        renamed = (
            {text: str(label.apply_label_map(non_diseases)) for text, label in labels.items()} if non_diseases else {}
        )
        labels |= {
            text: Label.parse(new_text) for old_text, new_text in renamed.items() for text in (old_text, new_text)
        }
        by_label = {text: task.encode_label(label) for text, label in labels.items()}
        for name in _list_detectors_without_positives(task, labels):
            for text, label in labels.items():
                if _is_absence_uncertain(label, cohort, task):
                    by_label[text] = _mask_class(by_label[text], task.classes.index(name))
        return cls(task, by_label, renamed)

    def filter_cohort(self, cohort: Cohort) -> Cohort:
        """Exclude the rows whose label has no target, and apply `renamed_labels`."""
        reasons = {text: target for text, target in self.by_label.items() if isinstance(target, str)}
        cohort = cohort.exclude_rows(cohort.table["label"].map(reasons))
        return cohort.assign_columns(label=cohort.table["label"].map(lambda text: self.renamed_labels.get(text, text)))

    def build_matrix(self, table: pd.DataFrame) -> NDArray[np.float32]:
        return build_label_matrix(table["label"], self.by_label, len(self.task.classes))

    def describe_label(self, label: str) -> str:
        target = self.by_label[label]
        if isinstance(target, str):
            return f"excluded: {target}"
        values = dict(zip(self.task.classes, target, strict=True))
        roles = {name: role for name, role in self.task.roles.items() if role != DISEASE and name != NORMAL}
        positives = ", ".join(format_meaning(name, roles) for name, value in values.items() if value == 1)
        unknown = ", ".join(name for name, value in values.items() if math.isnan(value))
        negative_description = f"not {self.task.classes[0]}" if len(values) == 1 else "no class"
        return (positives or negative_description) + (f" (unknown: {unknown})" if unknown else "")

    def summarize_labels(self, cohort: Cohort) -> list[tuple[str, int, str]]:
        """Return (source label, image count, target description) tuples by descending count."""
        counts = cohort.table.groupby(["_written", "label"]).size().sort_values(ascending=False, kind="stable")
        return [
            (source_label or "(blank)", int(count), self.describe_label(label))
            for (source_label, label), count in counts.items()
        ]


def build_label_matrix(
    labels: pd.Series, targets_by_label: Mapping[str, list[float] | str], class_count: int
) -> NDArray[np.float32]:
    """Return the targets, shaped (images, classes). A label that maps to an exclusion reason gives a row of NaN."""
    unknown_row = [math.nan] * class_count
    rows = [unknown_row if isinstance(target := targets_by_label[label], str) else target for label in labels]
    return np.array(rows, np.float32).reshape(len(labels), class_count)


def get_declared_roles(cohort: Cohort, task: Task) -> dict[str, Role]:
    """The roles that the label map declares. Mapping a label to itself declares a disease.

    That shorthand does not apply to a class in a cohort with no `normal` label, where the model would refer everyone.
    """
    diseases = cohort.self_mapped - {NORMAL, UNGRADABLE}
    if not any(NORMAL in Label.parse(text).present for text in cohort.table["label"].unique()):
        diseases = diseases - set(task.classes) if task.classes else frozenset()
    roles: dict[str, Role] = dict.fromkeys(diseases, DISEASE)
    return roles | cohort.roles


def map_non_diseases(roles: Mapping[str, Role], task: Task) -> dict[str, str]:
    """A label map for findings outside the classes: `normal` for a healthy one, and blank for one that is neither."""
    return {
        finding: NORMAL if role == HEALTHY else ""
        for finding, role in roles.items()
        if role != DISEASE and set(task.get_lineage(finding)).isdisjoint(task.classes)
    }


def _infer_task_classes(task: Task, labels: list[Label]) -> Task:
    classes = task.infer_classes(labels)
    if not task.min_class_count <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"The labels give {len(classes):,} classes ({format_truncated_list(classes)}), "
            f"and a {task.kind} model takes "
            f"{task.min_class_count} to {MAX_CLASSES:,}. Check the label column, or give model.classes=."
        )
    return task.model_copy(update={"classes": tuple(classes)})


def _list_detectors_without_positives(task: Task, labels: dict[str, Label]) -> set[str]:
    observed_findings = {
        name for label in labels.values() for finding in label.present for name in task.get_lineage(finding)
    }
    return set(task.detectors) - observed_findings - {ABNORMAL, NORMAL}


def _is_absence_uncertain(label: Label, cohort: Cohort, task: Task) -> bool:
    """Whether `label` fails to rule out a class that has no positives in the cohort.

    A 0/1 column that is absent or all zeros is no evidence. Nor is a finding that the model does not
    know, for it may be this class under another name.
    """
    if cohort.by_columns:
        return True
    return any(set(task.get_lineage(finding)).isdisjoint(task.classes) for finding in task.get_diseases(label))


def _mask_class(target: list[float] | str, index: int) -> list[float] | str:
    if isinstance(target, str):
        return target
    values = [math.nan if position == index else value for position, value in enumerate(target)]
    return "label unknown" if all(map(math.isnan, values)) else values
