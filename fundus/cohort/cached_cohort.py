"""A cohort whose images are in the pixel cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fundus.cohort.cohort import Cohort
from fundus.imaging import quality
from fundus.imaging.cache import PixelCache
from fundus.imaging.preprocess import Preprocess


@dataclass(frozen=True)
class CachedCohort:
    """`digests` and `failures` have the index of `cohort.table`."""

    cohort: Cohort
    cache: PixelCache
    digests: pd.Series  # the key of each row's pixels; empty if its file cannot be opened
    failures: pd.Series  # the reason that decoding failed; None on success

    @property
    def table(self) -> pd.DataFrame:
        return self.cohort.table

    @property
    def readable_rows(self) -> pd.DataFrame:
        return self.table[self.failures.isna()]

    def get_digests(self, rows: pd.DataFrame) -> list[str]:
        return list(self.digests[rows.index])

    def replace_cohort(self, cohort: Cohort) -> "CachedCohort":
        """Return a copy for `cohort`, whose rows must be a subset of the current rows."""
        index = cohort.table.index
        return replace(self, cohort=cohort, digests=self.digests[index], failures=self.failures[index])

    def exclude_unusable(self, exclude_poor: Collection[quality.QualityDefect]) -> "CachedCohort":
        """Exclude unreadable images and, with `exclude_poor`, those of poor quality."""
        cohort = self.cohort.exclude_rows(self.failures)
        if exclude_poor:
            flaws = [
                result.describe_defect(exclude_poor)
                for result in self.cache.load_qualities(self.get_digests(cohort.table))
            ]
            cohort = cohort.exclude_rows(pd.Series(flaws, cohort.table.index, object))
        return self.replace_cohort(cohort)


def cache_images(
    cohort: Cohort,
    cache: PixelCache,
    preprocessings: Sequence[Preprocess],
    exclude_poor: Collection[quality.QualityDefect] = (),
) -> CachedCohort:
    """With no `preprocessings`, only compute digests. `exclude_poor` adds the view that quality is assessed on."""
    if preprocessings and exclude_poor:
        preprocessings = [*preprocessings, quality.QUALITY_PREPROCESS]
    entries = cache.fill_partitions([Path(path) for path in cohort.table["_path"]], preprocessings)
    digests = pd.Series([entry.digest for entry in entries], cohort.table.index, object)
    failures = pd.Series([entry.failure for entry in entries], cohort.table.index, object)
    return CachedCohort(cohort, cache, digests, failures)
