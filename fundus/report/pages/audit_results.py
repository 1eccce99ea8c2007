"""What `fundus check` found, and what training would do with each finding."""

from dataclasses import dataclass

import pandas as pd

from fundus.audit.file_checks import MIN_PATIENTS_PER_CLASS
from fundus.audit.shortcuts import Shortcut
from fundus.cohort.cached_cohort import CachedCohort
from fundus.cohort.cohort import CONTRADICTORY_LABEL_REASON, Cohort
from fundus.cohort.sources.image_matching import NO_ROW_REASON
from fundus.cohort.sources.source import CONFLICTING_ROWS_REASON
from fundus.cohort.splits.predefined_splits import SPLIT_NAMES
from fundus.imaging.field import NO_FIELD_REASON
from fundus.imaging.formats.files import MISSING_FILE_REASON
from fundus.imaging.preprocess import Preprocess

PAIR_TITLES = {"same_photograph": "One photograph under two names", "same_eye": "One eye under two patient ids"}


@dataclass(frozen=True)
class AuditResults:
    """The results of every check on one cohort."""

    cohort: Cohort  # as `fundus train` would use it
    source: CachedCohort  # every row of the source
    training_errors: list[str]  # the errors that `fundus train` would raise
    unlisted_paths: list[str]
    crop_warnings: pd.Series  # the reason that a crop is doubtful, by row index
    links: pd.DataFrame  # with the row indices `a` and `b`
    overlap: pd.DataFrame | None
    class_sizes: pd.DataFrame
    labels: pd.DataFrame
    confounders: dict[str, pd.DataFrame]
    shortcuts: list[Shortcut]
    preprocess: Preprocess

    @property
    def source_table(self) -> pd.DataFrame:
        return self.source.table

    def select_failed_rows(self, *reasons: str) -> pd.DataFrame:
        return self.source_table[self.source.failures.isin(reasons)]

    @property
    def unreadable_rows(self) -> pd.DataFrame:
        return self.source_table[
            self.source.failures.notna() & ~self.source.failures.isin([MISSING_FILE_REASON, NO_FIELD_REASON])
        ]

    def select_excluded_rows(self, *reasons: str) -> pd.DataFrame:
        return self.cohort.excluded[self.cohort.excluded["reason"].isin(reasons)]

    @property
    def paths_without_row(self) -> list[str]:
        return [*self.unlisted_paths, *self.select_excluded_rows(NO_ROW_REASON)["_path"]]

    @property
    def label_conflict_pairs(self) -> pd.DataFrame:
        """The pairs of duplicate images whose labels differ."""
        links = self.links
        both_labeled = (links["label_a"] != "") & (links["label_b"] != "")
        return links[(links["kind"] == "same_photograph") & both_labeled & (links["label_a"] != links["label_b"])]

    @property
    def scored_split(self) -> str | None:
        return next((split for split in ("test", "val") if split in self.class_sizes), None)

    @property
    def is_small_class(self) -> pd.Series:
        """For each class, whether it has too few patients to evaluate."""
        return (
            self.class_sizes[self.scored_split] if self.scored_split else self.class_sizes.sum(axis=1)
        ) < MIN_PATIENTS_PER_CLASS

    def describe_row_outcome(self, row_index: int) -> str:
        """State what training would do with one row of the source."""
        if row_index in self.cohort.excluded.index:
            return f"excluded: {self.cohort.excluded['reason'][row_index]}"
        return f"used in {self.cohort.table['split'][row_index]}" if self.cohort.splitting else "not split"

    def describe_pair_outcomes(self, links: pd.DataFrame) -> str:
        """State how many of `links` cross the table's splits, and what training would do with them."""
        sentences = []
        if "split" in self.source_table:
            given_splits = self.source_table["split"].map(lambda name: SPLIT_NAMES.get(name.strip().casefold(), ""))
            first, second = (given_splits[links[end]].to_numpy() for end in "ab")
            if crossing_count := int(((first != second) & (first != "") & (second != "")).sum()):
                sentences.append(f"Pairs that the table puts in two splits: {crossing_count:,}.")
        if not self.cohort.splitting:
            return " ".join([*sentences, "The cohort could not be split, so no pair was resolved."])
        first_used, second_used = (
            self.cohort.table["split"].reindex(links[end]).reset_index(drop=True) for end in "ab"
        )
        both_used = first_used.notna() & second_used.notna()
        outcomes = {
            "both images would be used in one split": both_used & (first_used == second_used),
            "the two images would be used in different splits": both_used & (first_used != second_used),
            "one image would be excluded": first_used.isna() != second_used.isna(),
            "both images would be excluded": first_used.isna() & second_used.isna(),
        }
        sentences += [f"Pairs of which {text}: {pairs.sum():,}." for text, pairs in outcomes.items() if pairs.any()]
        return " ".join(sentences)

    def count_findings(self) -> dict[str, int]:
        overlap = (
            {} if self.overlap is None else {"Images also in the second cohort": self.overlap["image_a"].nunique()}
        )
        return {
            "Mistakes that stop fundus train": len(self.training_errors),
            "Rows with no file": len(self.select_failed_rows(MISSING_FILE_REASON)),
            "Files with no row": len(self.paths_without_row),
            "Unreadable files": len(self.unreadable_rows),
            "Failed or doubtful crops": len(self.select_failed_rows(NO_FIELD_REASON)) + len(self.crop_warnings),
            "Contradictory labels": len(self.select_excluded_rows(CONTRADICTORY_LABEL_REASON, CONFLICTING_ROWS_REASON))
            + len(self.label_conflict_pairs),
            "Classes too small to evaluate": int(self.is_small_class.sum()),
            **{f"{title} (pairs)": int((self.links["kind"] == kind).sum()) for kind, title in PAIR_TITLES.items()},
            **overlap,
            "Shortcuts": sum(shortcut.is_strong for shortcut in self.shortcuts),
        }
