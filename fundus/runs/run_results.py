"""The inputs of a report: predictions, and the metadata in their run directory."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import model_validator

from fundus.cohort.labels.label import BINARY_SPELLINGS, Label, normalize_text
from fundus.cohort.labels.roles import Role, has_builtin_role
from fundus.cohort.notes import NoteKind, migrate_note_kinds
from fundus.cohort.task import Task
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import read_json, write_json
from fundus.core.spec import Spec
from fundus.core.tables import unescape_formula
from fundus.inference.bundle import Bundle
from fundus.stats.aggregation import aggregate_by_level
from fundus.stats.decisions.thresholds import choose_thresholds
from fundus.stats.predictions import Predictions
from fundus.stats.predictions_file import PredictionsFile
from fundus.stats.settings import Threshold, ThresholdRule
from fundus.stats.task_statistics import get_task_statistics


class RunContext(Spec):
    """The content of `context.json`: the report inputs that are not in the run's CSV files."""

    command: Literal["train", "evaluate"]
    bundle: Bundle
    notes: tuple[str, ...]
    label_map: dict[str, str]
    content: str  # a hash of the images and their labels
    splitting: str  # a description of the split method
    note_kinds: dict[str, NoteKind]  # by the text of a note or of `splitting`

    @model_validator(mode="before")
    @classmethod
    def _add_note_kinds(cls, values: Any) -> Any:
        if isinstance(values, dict) and "note_kinds" not in values:
            return values | {"note_kinds": migrate_note_kinds(values.get("notes", ()), values.get("splitting", ""))}
        return values

    def select_notes(self, kind: NoteKind) -> list[str]:
        return [note for note, note_kind in self.note_kinds.items() if note_kind is kind]

    def write_json(self, run_directory: Path) -> None:
        write_json(run_directory / "context.json", self.model_dump(mode="json"))


@dataclass(frozen=True)
class RunResults:
    """The predictions of one run or file, with their thresholds, cohort and training history."""

    predictions: Predictions
    thresholds: dict[str, Threshold]
    cohort: pd.DataFrame  # every image that was used, scored or not
    context: RunContext | None = None
    exclusion_counts: pd.Series = field(default_factory=pd.Series)  # a count for each reason
    history: pd.DataFrame | None = None
    ungradable: Predictions | None = None  # images that have a status, but no scores

    @classmethod
    def from_run_directory(cls, run_directory: Path) -> "RunResults":
        predictions_file = PredictionsFile(run_directory / "predictions.csv")
        context = RunContext.parse(read_json(run_directory / "context.json"), str(run_directory / "context.json"))
        cohort = read_run_table(run_directory / "cohort.csv")
        if (
            predictions_file.classes != context.bundle.task.classes
            or not predictions_file.rows["image"].isin(cohort["image"]).all()
        ):
            raise UserError(
                f"{predictions_file.path} no longer has its run's classes and images. "
                "Copy it to another directory and report on the copy."
            )
        rows, cohort = (
            _join_missing_columns(predictions_file.rows, cohort),
            _join_missing_columns(cohort, predictions_file.rows),
        )
        history_path = run_directory / "history.csv"
        predictions = Predictions.from_probabilities(
            rows, context.bundle.task, predictions_file.p, predictions_file.y, context.bundle.thresholds
        )
        return cls(
            predictions.apply_relit_decisions(predictions_file.read_relit_decisions()),
            context.bundle.thresholds,
            cohort,
            context,
            read_run_table(run_directory / "excluded.csv")["reason"].value_counts(),
            pd.read_csv(history_path, dtype={"member": str}) if history_path.exists() else None,
            _load_unscored_rows(run_directory / "ungradable.csv", context.bundle.task),
        )

    @classmethod
    def from_predictions_file(
        cls,
        file: PredictionsFile,
        kind: str,
        ordered: bool,
        rule: ThresholdRule,
        roles: Mapping[str, Role] | None = None,
    ) -> "RunResults":
        """Load another program's predictions. Thresholds are selected on their `val` rows, if any."""
        if kind == "auto":
            kind = "multiclass" if ordered or file.is_multiclass else "multilabel"
        settings = {"kind": kind, "classes": file.classes, "ordered": ordered}
        roles = {normalize_text(name): role for name, role in (roles or {}).items()}
        if unknown_classes := sorted(roles.keys() - set(file.classes)):
            raise UserError(
                f"roles names {format_truncated_list(unknown_classes)}, "
                f"but {file.path} has the classes {format_truncated_list(file.classes, 20)}."
            )
        task = Task.parse(settings | {"roles": roles}, str(file.path))
        if rule != ThresholdRule() and not task.supports_thresholds:
            raise UserError(f"{file.path} has exclusive classes, which take no threshold. Add task=multilabel.")
        y = get_task_statistics(task).read_targets(file)
        thresholds = choose_thresholds(
            Predictions.from_probabilities(file.rows, task, file.p, y, {}).select_split("val"), rule
        )
        return cls(Predictions.from_probabilities(file.rows, task, file.p, y, thresholds), thresholds, file.rows)

    @property
    def label_map(self) -> dict[str, str]:
        """The label map for reader annotations, extended with every finding in the run's cohort."""
        if not self.context:
            return {}
        findings = Label.parse("|".join(self.cohort["label"].unique())).names - BINARY_SPELLINGS.keys()
        return {name: name for name in findings} | self.context.label_map


def require_class_roles(run_results: RunResults) -> None:
    """Raise UserError if a metric depends on the role of a class that is neither built in nor named in `roles`."""
    predictions = run_results.predictions
    task = predictions.task
    classes_without_role = [name for name in task.classes if name not in task.roles and not has_builtin_role(name)]
    if not classes_without_role or task.ordered:
        return
    if len(task.detectors) > 1 or aggregate_by_level(predictions):
        example = shlex.quote("roles=" + json.dumps(dict.fromkeys(classes_without_role, "ROLE"), ensure_ascii=False))
        raise UserError(
            "Figures for screening, eyes and patients need the role of the classes "
            f"{format_truncated_list(map(repr, classes_without_role), 20)}.\n"
            f"Add this to any roles that you gave, with each ROLE replaced by disease, healthy or neither:\n  {example}"
        )


def _load_unscored_rows(path: Path, task: Task) -> Predictions | None:
    """Load the rows at `path` as predictions with NaN probabilities and targets, if the file exists."""
    if not path.exists():
        return None
    rows = read_run_table(path)
    nan_matrix = np.full((len(rows), len(task.classes)), np.nan)
    return Predictions.from_probabilities(rows, task, nan_matrix, nan_matrix, {})


def _join_missing_columns(table: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    return table.join(other.set_index("image").drop(columns=table.columns, errors="ignore"), on="image").fillna("")


def read_run_table(path: Path) -> pd.DataFrame:
    """Read a CSV file that fundus wrote, with every cell as a string and spreadsheet escaping removed."""
    table = pd.read_csv(path, dtype=object, keep_default_na=False)
    table.index += 2  # spreadsheet row numbers: 1-based, after the header
    return table.map(lambda cell: unescape_formula(cell).strip()).rename(columns=unescape_formula)
