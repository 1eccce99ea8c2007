"""The cohort: the normalized table that every data source produces."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from fundus.cohort.labels.label import NORMAL, Label
from fundus.cohort.labels.roles import DISEASE, HEALTHY, Role
from fundus.core.tables import write_csv

RowLocator = Callable[[Hashable], str]

CONTRADICTORY_LABEL_REASON = "labelled both normal and diseased"
_EXCLUDED_COLUMNS = ["image", "_path", "_source_label"]


def create_row_locator(table: pd.DataFrame) -> RowLocator:
    """Return a function that formats a row's source location for an error message."""
    return lambda row: f"{table['_sheet'][row]}, row {table['_row'][row]}" if "_row" in table else table["image"][row]


@dataclass(frozen=True)
class Cohort:
    """One row per image, indexed in source order. A removed row is always recorded in `excluded`.

    Beside the user's columns, `table` has `image`, `patient` and `label` as text, `_path`, `_source_label` (the
    label before the label map) and `_written` (that label, or the grades behind it, for display). Rows from a table
    file have `_sheet` and `_row`. Columns that start with `_` are not saved.
    """

    table: pd.DataFrame
    source: str
    by_columns: bool = False  # findings came from 0/1 columns, so `normal` rules out only those findings
    roles: dict[str, Role] = field(default_factory=dict)  # by finding, as declared in the label map
    self_mapped: frozenset[str] = frozenset()  # findings that the label map maps to themselves
    multi_directory_images: tuple[tuple[str, ...], ...] = ()  # the paths of each image in several class directories
    rules: dict[str, str] = field(default_factory=dict)  # by finding: the rule that derived it from grades
    roots: tuple[Path, ...] = ()  # the image directories
    excluded: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=[*_EXCLUDED_COLUMNS, "reason"]))
    notes: tuple[str, ...] = ()  # shown in reports; must contain no file name or patient id
    splitting: str = ""  # description of the split method, for reports

    def exclude_rows(self, reasons: pd.Series) -> "Cohort":
        """Move the rows with a non-null entry in `reasons` to `excluded`."""
        reasons = reasons.reindex(self.table.index).dropna()
        if reasons.empty:
            return self
        removed_rows = self.table.reindex(reasons.index, columns=_EXCLUDED_COLUMNS).assign(reason=reasons)
        excluded = pd.concat([self.excluded, removed_rows]) if len(self.excluded) else removed_rows
        return replace(self, table=self.table.drop(reasons.index), excluded=excluded)

    def exclude_where(self, mask: pd.Series, reason: str) -> "Cohort":
        return self.exclude_rows(pd.Series(reason, index=mask.index[mask], dtype=object))

    def exclude_contradictory(self) -> "Cohort":
        """Exclude the rows whose label has both a healthy finding and a disease."""
        roles = self.roles | {NORMAL: HEALTHY}

        def is_contradictory(label: Label) -> bool:
            has_healthy_finding = any(roles.get(name) == HEALTHY for name in label.present)
            return has_healthy_finding and any(roles.get(name, DISEASE) == DISEASE for name in label.diseases)

        labels = [text for text in self.table["label"].unique() if is_contradictory(Label.parse(text))]
        return self.exclude_where(self.table["label"].isin(labels), CONTRADICTORY_LABEL_REASON)

    def assign_columns(self, **columns: object) -> "Cohort":
        return replace(self, table=self.table.assign(**columns))

    def add_notes(self, *notes: str) -> "Cohort":
        return replace(self, notes=(*self.notes, *notes))

    def save_tables(self, output_directory: Path) -> None:
        leading_columns = ["image", "patient", "label", "split"]
        other_columns = [name for name in self.table if name not in leading_columns and not name.startswith("_")]
        write_csv(output_directory / "cohort.csv", self.table[leading_columns + other_columns])
        write_csv(output_directory / "excluded.csv", self.excluded[["image", "reason"]].sort_index())
