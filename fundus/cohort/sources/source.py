"""The base class of cohort sources: the shared `datamodule` settings, and the conversion of rows to a cohort."""

import os
from abc import abstractmethod
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import Label
from fundus.cohort.labels.label_map import parse_label_map, read_label_map
from fundus.cohort.labels.roles import Role
from fundus.cohort.notes import Note, NoteKind
from fundus.cohort.sources.file_metadata import compile_path_pattern
from fundus.cohort.splits.limits import SampleLimits
from fundus.cohort.splits.splitting import SplitConfig
from fundus.cohort.tabular.codes import is_code_key
from fundus.imaging.quality import QualityDefect

CONFLICTING_ROWS_REASON = "listed more than once, with different labels or patients"


class CohortSource(SplitConfig):
    label_map: dict[str, str]
    roles: dict[str, Role] = {}  # by finding; parsed from the `(ROLE)` suffixes in `label_map`
    limit: SampleLimits = SampleLimits()
    exclude_poor: tuple[QualityDefect, ...] = ()
    max_lost: float = Field(ge=0, le=1)
    batch_size: PositiveInt
    num_workers: NonNegativeInt | Literal["auto"]

    @model_validator(mode="before")
    @classmethod
    def _parse_label_map(cls, values: Any) -> Any:
        setting = values.get("label_map") if isinstance(values, dict) else None
        if isinstance(setting, str):
            pairs = read_label_map(Path(setting))
        elif isinstance(setting, dict) and all(isinstance(text, str) for pair in setting.items() for text in pair):
            pairs = list(setting.items())
        else:
            return values  # field validation reports the wrong type
        label_map, roles = parse_label_map(pairs)
        return values | {"label_map": label_map, "roles": values.get("roles", {}) | roles}

    @property
    def self_mapped(self) -> frozenset[str]:
        return frozenset(label for label, meaning in self.label_map.items() if label == meaning)

    @field_validator("path_pattern", check_fields=False)
    @classmethod
    def _validate_path_pattern(cls, pattern: str | None) -> str | None:
        if pattern:
            compile_path_pattern(pattern)
        return pattern

    @abstractmethod
    def read(self) -> Cohort:
        """Return the cohort, sorted by patient and image so that the source's row order has no effect."""

    def read_unlabeled(self) -> Cohort:
        """As `read`, but labels are not required."""
        return self.read()

    def apply_model_rules(self, rules: dict[str, str]) -> "CohortSource":
        """Return a source with a model's `rules`, if this one has their columns and no labels of its own."""
        return self

    def _build_cohort(self, rows: pd.DataFrame, root: Path, source: str, by_columns: bool = False) -> Cohort:
        rows = rows.reset_index(drop=True)
        labels = {text: Label.parse(text).apply_label_map(self.label_map) for text in rows["label"].unique()}
        table = rows.assign(
            _source_label=rows["label"],
            _written=rows.get("_shown", rows["label"]),
            label=rows["label"].map({text: str(label) for text, label in labels.items()}),
            _path=[os.path.join(root, image) for image in rows["image"]],
        ).drop(columns=["_shown", "_fault", "_untagged"], errors="ignore")
        cohort = Cohort(
            table.sort_values(["patient", "image"], kind="stable"),
            source,
            by_columns=by_columns,
            roots=(root,),
            roles=self.roles,
            self_mapped=self.self_mapped,
        )
        if unused_labels := sorted(
            label for label in self.label_map.keys() - _collect_label_names(rows) if not is_code_key(label)
        ):
            cohort = cohort.add_notes(
                Note(f"The label map names labels that no image has: {', '.join(unused_labels)}.", NoteKind.WARNING)
            )
        cohort = cohort.exclude_where(table["image"] == "", "no file name")
        cohort = cohort.exclude_rows(rows["_fault"]) if "_fault" in rows else cohort
        return cohort.exclude_contradictory()


def _collect_label_names(rows: pd.DataFrame) -> set[str]:
    return {name for text in rows["label"].unique() for name in Label.parse(text).names}


def exclude_duplicate_rows(cohort: Cohort) -> Cohort:
    """Keep one row per file. If the rows of a file differ in patient or label, exclude them all."""
    table = cohort.table.assign(_path=cohort.table["_path"].map(os.path.normpath))
    is_duplicate = table.duplicated(["_path", "patient", "label"])
    distinct_row_paths = table["_path"][~is_duplicate]
    has_conflict = table["_path"].isin(distinct_row_paths[distinct_row_paths.duplicated()])
    cohort = cohort.exclude_where(has_conflict, CONFLICTING_ROWS_REASON)
    return cohort.exclude_where(is_duplicate, "repeats an earlier row")
