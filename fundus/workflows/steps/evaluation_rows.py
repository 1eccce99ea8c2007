"""Select the rows that `fundus evaluate` scores."""

from dataclasses import replace

from fundus.cohort.cohort import Cohort
from fundus.cohort.notes import Note, NoteKind
from fundus.cohort.sources.public_source import PublicDatasetSource
from fundus.cohort.splits.predefined_splits import SPLITS, UNASSIGNED
from fundus.config.commands import EvaluateConfig
from fundus.core.errors import UserError, format_truncated_list


def select_evaluation_rows(cohort: Cohort, config: EvaluateConfig) -> Cohort:
    """Exclude the rows that the `split` column, `split_from`, a site or a date puts outside `config.score_splits`."""
    source = config.datamodule
    if source.fold is not None:
        raise UserError(
            f"fundus evaluate draws no folds, so datamodule.fold={source.fold} cannot select rows. To score the test "
            "fold of a run, replace it with datamodule.split_from=RUN."
        )
    cohort = _fill_missing_patient_ids(cohort)
    has_split_setting = bool(source.split_from or source.test_site or source.test_after or source.test_last_year)
    # A public dataset's predefined split does not apply to a model that was trained elsewhere.
    is_unsplit_public_set = isinstance(source, PublicDatasetSource) and not has_split_setting
    score_splits = config.score_splits or (SPLITS if is_unsplit_public_set else ("test",))
    if set(score_splits) == set(SPLITS):
        return assign_all_to_test(cohort)
    assigned_cohort, _ = source.assign_predefined(cohort)
    splits = assigned_cohort.table["split"]
    reasons = ("in split " + splits + ", which is not scored")[~splits.isin([*score_splits, UNASSIGNED])]
    selected_cohort = assigned_cohort.exclude_rows(reasons)
    if source.split_from:
        selected_cohort = selected_cohort.exclude_where(splits == UNASSIGNED, "not in the run of datamodule.split_from")
    if selected_cohort.table.empty and len(cohort.table):
        raise UserError(
            f"No row of {cohort.source} is in split {' or '.join(score_splits)}; its splits are "
            f"{format_truncated_list(sorted(set(splits) - {UNASSIGNED}))}. To score every row, "
            "give 'score_splits=[train,val,test]'."
        )
    if excluded_count := len(cohort.table) - len(selected_cohort.table):
        selected_cohort = selected_cohort.add_notes(
            f"Only split {' and '.join(score_splits)} is scored; {excluded_count:,} other images are excluded "
            "('score_splits=[train,val,test]' scores every split)."
        )
    return assign_all_to_test(selected_cohort)


def assign_all_to_test(cohort: Cohort) -> Cohort:
    cohort = _fill_missing_patient_ids(cohort).assign_columns(split="test")
    return replace(cohort, splitting="All were test images for a model that had been trained beforehand.")


def _fill_missing_patient_ids(cohort: Cohort) -> Cohort:
    patients, images = cohort.table["patient"], cohort.table["image"]
    if missing_count := int((patients == "").sum()):
        cohort = cohort.add_notes(
            Note(
                f"{missing_count:,} images have no patient id, and each counts as its own patient.",
                NoteKind.INFERRED_PATIENTS,
            )
        )
    return cohort.assign_columns(patient=patients.mask(patients == "", images))
