"""Derive labels from a table's 0/1 columns and from rules on its grades."""

import pandas as pd
from pydantic import field_validator

from fundus.cohort.cohort import RowLocator
from fundus.cohort.labels.label import BINARY_SPELLINGS, NORMAL, UNGRADABLE, Label, normalize_text
from fundus.cohort.labels.roles import HEALTHY, NEITHER
from fundus.cohort.sources.source import CohortSource
from fundus.cohort.tabular.codes import apply_code_definitions
from fundus.cohort.tabular.rules import Rule
from fundus.core.errors import UserError

_MAX_DISPLAYED_COMBINATIONS = 12


class ColumnLabelSource(CohortSource):
    findings: list[str] | None
    rules: dict[str, str] = {}  # by finding
    ungradable: str | None = None  # a rule; the other rules skip the rows that match it

    @field_validator("rules")
    @classmethod
    def _parse_rules(cls, rules: dict[str, str]) -> dict[str, str]:
        for rule in rules.values():
            Rule.parse(rule)
        return {normalize_text(name): normalize_text(rule) for name, rule in rules.items()}

    @field_validator("ungradable")
    @classmethod
    def _validate_ungradable_rule(cls, rule: str | None) -> str | None:
        if rule:
            Rule.parse(rule)
        return rule

    @property
    def by_columns(self) -> bool:
        return bool(self.findings or self.rules)

    def get_label_columns(self) -> dict[str, str]:
        """Map each column that labels are derived from to the config key that references it."""
        rules = [("rules", rule) for rule in self.rules.values()] + [("ungradable", self.ungradable)]
        compared_columns = {
            comparison.column: key for key, rule in rules if rule for comparison in Rule.parse(rule).comparisons
        }
        return compared_columns | dict.fromkeys(map(normalize_text, self.findings or []), "findings")

    def assign_labels(self, rows: pd.DataFrame, table: pd.DataFrame, locate_row: RowLocator) -> pd.DataFrame:
        """Add `label`, `_codes` (undefined codes, one per line) and, for few distinct grades, `_shown` to `rows`."""
        is_ungradable = pd.Series(False, table.index)
        if self.ungradable:
            is_ungradable = Rule.parse(self.ungradable).evaluate_rows(table, None) == "1"
        if self.by_columns:
            values, undefined_codes = self._apply_code_definitions(table[~is_ungradable])
            is_ungradable |= values.reindex(table.index).eq(UNGRADABLE).any(axis=1)
            gradable = table.assign(**values)[~is_ungradable]
            rows = rows.assign(
                label=self._compute_labels(gradable, locate_row),
                _codes=undefined_codes.reindex(table.index, fill_value=""),
            )
        rows = rows.assign(label=rows["label"].mask(is_ungradable, UNGRADABLE))
        columns = list(self.get_label_columns())
        if self.rules and len(columns) <= 2 and len(table[columns].drop_duplicates()) <= _MAX_DISPLAYED_COMBINATIONS:
            captions = [f"{column} " + table[column].replace("", "blank") for column in columns]
            rows["_shown"] = [", ".join(cells) for cells in zip(*captions, strict=True)]
        return rows

    def _apply_code_definitions(self, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
        """Return the compared columns after the label map, and each row's undefined codes."""
        comparisons = [comparison for rule in self.rules.values() for comparison in Rule.parse(rule).comparisons]
        values, undefined_codes = pd.DataFrame(index=table.index), pd.Series("", table.index, object)
        for column in dict.fromkeys(comparison.column for comparison in comparisons):
            column_comparisons = [comparison for comparison in comparisons if comparison.column == column]
            values[column], keys = apply_code_definitions(table[column], column_comparisons, self.label_map)
            undefined_codes += keys.map(lambda key: f"{key}\n" if key else "").astype(object)
        return values, undefined_codes

    def _compute_labels(self, table: pd.DataFrame, locate_row: RowLocator) -> pd.Series:
        answers = {
            name: _parse_binary_column(table[name], locate_row) for name in map(normalize_text, self.findings or [])
        }
        answers |= {name: Rule.parse(rule).evaluate_rows(table, locate_row) for name, rule in self.rules.items()}
        rows = list(zip(*answers.values(), strict=True))
        labels = {row: self._format_label(dict(zip(answers, row, strict=True))) for row in set(rows)}
        return pd.Series([labels[row] for row in rows], table.index, object)

    def _format_label(self, answers: dict[str, str]) -> str:
        present, absent, unknown = (frozenset(name for name in answers if answers[name] == value) for value in "10?")
        meanings = {name: self.label_map.get(name, name) for name in answers}
        healthy = {name for name in answers if meanings[name] == NORMAL and name in ("n", NORMAL)}
        healthy |= {name for name in answers if self.roles.get(meanings[name]) == HEALTHY}
        neither = {name for name in answers if self.roles.get(meanings[name]) == NEITHER}
        if present <= neither and healthy & absent:
            present |= {"other"}  # not normal, yet none of the named findings
        elif present and present <= neither and unknown <= neither and absent - neither:
            present |= {NORMAL}  # every disease column is 0
        return str(Label(present, unknown - {UNGRADABLE})) or NORMAL


def _parse_binary_column(cells: pd.Series, locate_row: RowLocator) -> pd.Series:
    answers = cells.str.casefold().map(BINARY_SPELLINGS)
    if invalid_rows := list(cells.index[answers.isna()]):
        raise UserError(
            f"{locate_row(invalid_rows[0])}: column {cells.name!r} holds {cells[invalid_rows[0]]!r}. "
            "A finding's column takes 1, 0, or a blank for unknown. "
            f"For grades, give a rule: 'datamodule.rules={{FINDING: {cells.name} >= 2}}'."
        )
    return answers
