"""`datamodule=joined`: the concatenation of several cohorts."""

import re
from dataclasses import replace
from typing import Annotated, Literal

import pandas as pd
from pydantic import Field

from fundus.cohort.cohort import Cohort, create_row_locator
from fundus.cohort.labels.label import NORMAL, Label
from fundus.cohort.notes import Note, get_note_kind
from fundus.cohort.sources.directory_source import DirectorySource
from fundus.cohort.sources.phantom_source import PhantomSource
from fundus.cohort.sources.public_source import PublicDatasetSource
from fundus.cohort.sources.source import CohortSource
from fundus.cohort.sources.table_source import TableSource
from fundus.cohort.splits.predefined_splits import RANDOM_SPLIT_VALUE
from fundus.cohort.tabular.codes import is_code_key
from fundus.cohort.tabular.dates import parse_dates
from fundus.cohort.tabular.id_validation import validate_joined_ids
from fundus.core.errors import UserError, format_truncated_list

SingleSource = Annotated[
    PhantomSource | TableSource | DirectorySource | PublicDatasetSource, Field(discriminator="kind")
]
_COHORT_KEY_PREFIX = re.compile(
    r"datamodule\.(?=columns|missing_ids|id_format|pa(th|tient)_|images|encoding|tab\b|sides|findings|rules|ungradable)"
)


class JoinedSource(CohortSource):
    kind: Literal["joined"]
    cohorts: dict[str, SingleSource] = Field(min_length=2)
    own_ids: tuple[str, ...]  # cohorts with an independent id namespace; public datasets always have one

    def read(self) -> Cohort:
        cohort = self._concatenate_cohorts({name: self._read_cohort(name) for name in self.cohorts})
        validate_joined_ids(cohort.table)
        return cohort

    def read_unlabeled(self) -> Cohort:
        return self._concatenate_cohorts({name: source.read_unlabeled() for name, source in self.cohorts.items()})

    def apply_model_rules(self, rules: dict[str, str]) -> "JoinedSource":
        return self.model_copy(
            update={"cohorts": {name: source.apply_model_rules(rules) for name, source in self.cohorts.items()}}
        )

    def _concatenate_cohorts(self, cohorts: dict[str, Cohort]) -> Cohort:
        if unknown_names := set(self.own_ids) - cohorts.keys():
            raise UserError(
                f"datamodule.own_ids names {format_truncated_list(sorted(unknown_names))}, "
                f"but the cohorts are {format_truncated_list(cohorts)}."
            )
        cohorts = {name: self._apply_shared_label_map(cohort) for name, cohort in sorted(cohorts.items())}
        diseases_by_cohort = {name: _collect_diseases(cohort) for name, cohort in cohorts.items()}
        all_diseases = set().union(*diseases_by_cohort.values())
        tables, excluded, index_offset = [], [], 0
        for name, cohort in cohorts.items():
            table = self._qualify_rows(name, cohort.table).assign(
                label=_mark_unknown_diseases(cohort, all_diseases - diseases_by_cohort[name])
            )
            tables.append(table.set_axis(table.index + index_offset))
            excluded.append(
                cohort.excluded.assign(image=f"{name}/" + cohort.excluded["image"]).rename(index_offset.__add__)
            )
            index_offset += len(cohort.table) + len(cohort.excluded)
        table = pd.concat(tables)
        table = table.fillna({name: "" for name in table if name != "_row"} | {"_row": 0})
        rules = [rule for cohort in cohorts.values() for rule in cohort.rules.items()]
        return Cohort(
            table.astype({"_row": int} if "_row" in table else {}).sort_values(["patient", "image"], kind="stable"),
            " and ".join(cohort.source for cohort in cohorts.values()),
            by_columns=any(cohort.by_columns for cohort in cohorts.values()),
            roles={name: role for cohort in cohorts.values() for name, role in cohort.roles.items()},
            self_mapped=self.self_mapped.union(*(cohort.self_mapped for cohort in cohorts.values())),
            multi_directory_images=tuple(
                paths for cohort in cohorts.values() for paths in cohort.multi_directory_images
            ),
            rules=dict(rules) if len(dict(rules)) == len(set(rules)) else {},
            roots=tuple(root for cohort in cohorts.values() for root in cohort.roots),
            excluded=pd.concat(excluded),
            notes=tuple(
                Note(f"Cohort {name}: {note}", get_note_kind(note))
                for name, cohort in cohorts.items()
                for note in cohort.notes
            ),
        )

    def _read_cohort(self, name: str) -> Cohort:
        """Read one cohort with the shared codes and roles. The rest of the shared label map applies afterwards."""
        source = self.cohorts[name]
        codes = {key: meaning for key, meaning in self.label_map.items() if is_code_key(key)}
        definitions = {"label_map": codes | source.label_map, "roles": self.roles | source.roles}
        try:
            return source.model_copy(update=definitions).read()
        except UserError as error:
            raise UserError(_COHORT_KEY_PREFIX.sub(f"datamodule.cohorts.{name}.", str(error))) from None

    def _apply_shared_label_map(self, cohort: Cohort) -> Cohort:
        labels = {
            text: str(Label.parse(text).apply_label_map(self.label_map)) for text in cohort.table["label"].unique()
        }
        # The shared label map cannot restore excluded rows.
        cohort = replace(cohort, excluded=cohort.excluded.assign(_source_label=""))
        return cohort.assign_columns(_source_label=cohort.table["label"], label=cohort.table["label"].map(labels))

    def _qualify_rows(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """Prefix image names and independent patient ids with the cohort `name`, and fill `site` and `split`."""
        patient, image = table["patient"], table["image"]
        has_own_ids = name in self.own_ids or self.cohorts[name].kind in ("public", "phantom")
        if self.test_after and "date" in table:  # each cohort may have its own date format
            table = table.assign(
                date=parse_dates(
                    table["date"], self.cohorts[name].date_order or self.date_order, create_row_locator(table)
                )
            )
        return table.assign(
            image=f"{name}/" + image,
            patient=patient.mask((patient == image) | (has_own_ids & (patient != "")), f"{name}/" + patient),
            cohort=name,
            _cohort=name,
            site=table.get("site", name),
            split=table["split"] if "split" in table and (table["split"] != "").any() else RANDOM_SPLIT_VALUE,
        )


def _collect_diseases(cohort: Cohort) -> set[str]:
    return {name for text in cohort.table["label"].unique() for name in Label.parse(text).diseases}


def _mark_unknown_diseases(cohort: Cohort, ungraded_diseases: set[str]) -> pd.Series:
    """Return the labels with `ungraded_diseases` as unknown, unless a label states that the whole eye is normal."""

    def extend_label(label: Label) -> str:
        if not label.present or (label.present == {NORMAL} and not cohort.by_columns):
            return str(label)
        return str(Label(label.present, label.unknown | ungraded_diseases))

    return cohort.table["label"].map({text: extend_label(Label.parse(text)) for text in cohort.table["label"].unique()})
