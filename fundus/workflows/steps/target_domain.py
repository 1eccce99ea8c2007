"""The unlabeled target-domain images that a run adapts to, which it records in `target.csv`."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fundus.cohort.cached_cohort import CachedCohort
from fundus.cohort.cohort import Cohort
from fundus.cohort.notes import Note, NoteKind
from fundus.cohort.sources.target_config import TargetDomainConfig
from fundus.config.commands import TrainConfig
from fundus.core.errors import UserError
from fundus.core.tables import write_csv
from fundus.imaging.cache import PixelCache
from fundus.imaging.preprocess import Preprocess
from fundus.runs.run_directory import RunDirectory
from fundus.training.specs.recipe import MemberRecipe


class CachedTargetImages(NamedTuple):
    rows: pd.DataFrame  # `reason` is empty for the images that are used
    digests: list[str]  # of the used images


def list_target_images(config: TrainConfig, cohort: Cohort, members: dict[str, MemberRecipe]) -> pd.DataFrame:
    """`cohort` still has the images that the task will exclude, so that the selection is independent of labels."""
    if _list_target_preprocessings(members):
        return config.target.read(cohort)
    if config.target != TargetDomainConfig():
        raise UserError("target.* is given, but no stage of the recipe adapts. Add recipe=adapt.")
    return pd.DataFrame(columns=["image", "source", "_path", "reason"])


def _list_target_preprocessings(members: dict[str, MemberRecipe]) -> list[Preprocess]:
    return [
        member.preprocess for member in members.values() if any(stage.uses_target for stage in member.stages.values())
    ]


def cache_target_images(rows: pd.DataFrame, members: dict[str, MemberRecipe], cache: PixelCache) -> CachedTargetImages:
    entries = cache.fill_partitions([Path(path) for path in rows["_path"]], _list_target_preprocessings(members))
    if entries and all(entry.failure for entry in entries):
        raise UserError(f"No target image can be read. The first is {rows['_path'].iloc[0]}: {entries[0].failure}.")
    failures = [entry.failure or "" for entry in entries]
    reasons = [reason or failure for reason, failure in zip(rows["reason"], failures, strict=True)]
    digests = [entry.digest for entry, reason in zip(entries, reasons, strict=True) if not reason]
    return CachedTargetImages(rows.assign(reason=reasons), digests)


def record_target_images(cached: CachedCohort, target: CachedTargetImages, run: RunDirectory) -> CachedCohort:
    """Write `target.csv`, and add a note that counts the test images among the target images, by digest."""
    if target.rows.empty:
        return cached
    if run.is_writable:
        write_csv(run.path / "target.csv", target.rows[["image", "source", "reason"]])
    used_digests, test_digests = target.digests, cached.digests[cached.table["split"] == "test"]
    note = f"The model was adapted to {len(used_digests):,} unlabeled images."
    if excluded_count := len(target.rows) - len(used_digests):
        note += f" Another {excluded_count:,} were excluded or could not be read."
    if test_overlap_count := int(test_digests.isin(used_digests).sum()):
        note += (
            f" {test_overlap_count:,} of the {len(test_digests):,} test images were among them, "
            "so the results are transductive."
        )
    kind = NoteKind.WARNING if test_overlap_count or excluded_count else NoteKind.INFORMATION
    return cached.replace_cohort(cached.cohort.add_notes(Note(note, kind)))
