"""Split the cohort by patient, and select the rows that the task has targets for."""

from dataclasses import dataclass

from fundus.cohort.cohort import Cohort
from fundus.cohort.splits.split_assignment import SplitMethod
from fundus.cohort.targets import MissingFindingsError, TargetEncoder
from fundus.config.commands import TrainConfig
from fundus.core.errors import UserError, format_truncated_list
from fundus.runs.stored_split import resolve_split_method
from fundus.workflows.steps.cohort_preparation import apply_task
from fundus.workflows.steps.overlap import SEEN_PATIENT_REASON
from fundus.workflows.train.read_cohort import SourceCohort


@dataclass(frozen=True)
class CohortSplit:
    full_cohort: Cohort  # including the rows that the task excludes
    cohort: Cohort
    targets: TargetEncoder
    method: SplitMethod


def split_cohort(config: TrainConfig, source_cohort: SourceCohort) -> CohortSplit:
    source, unsplit_cohort, initial_model = config.datamodule, source_cohort.cohort, source_cohort.initial_model
    split_method = resolve_split_method(config, unsplit_cohort, initial_model.run_directory if initial_model else None)
    full_cohort = source.model_copy(update={"split_method": split_method}).assign_splits(unsplit_cohort)
    full_cohort = source.limit.apply_split_limits(full_cohort, source.split_seed, split_method)
    if initial_model and config.is_recalibration_only:
        full_cohort = initial_model.assign_calibration_rows(full_cohort, unsplit_cohort, config)
    cohort, targets = apply_task(full_cohort, config.model.task, config)
    row_targets = cohort.table["label"].map({label: str(target) for label, target in targets.by_label.items()})
    cohort = source.limit.apply_label_limit(cohort, row_targets, source.split_seed)
    if not config.is_recalibration_only:
        require_examples(cohort, targets)
    if unknown_classes := config.thresholds.bands.keys() - set(targets.task.classes):
        raise UserError(
            f"thresholds.bands names {format_truncated_list(sorted(unknown_classes))}, "
            "which is not a class of the model."
        )
    return CohortSplit(full_cohort, cohort, targets, split_method)


def require_examples(cohort: Cohort, targets: TargetEncoder) -> None:
    """Raise unless `train` has a positive and a negative image of each class, and `val` is not empty."""
    target_matrix = targets.build_matrix(cohort.table[cohort.table["split"] == "train"])
    for target_value, relation in [(1, "has"), (0, "is known to be without")]:
        if missing_classes := [
            name
            for name, class_targets in zip(targets.task.classes, target_matrix.T, strict=True)
            if target_value not in class_targets
        ]:
            raise MissingFindingsError(
                f"No training image {relation} the class {format_truncated_list(missing_classes, 20)}.\nChoose "
                "classes with "
                "'model.classes=[...]', or rename labels with 'datamodule.label_map={OLD: NEW}'."
            )
    if not (cohort.table["split"] == "val").any():
        if (cohort.excluded["reason"] == SEEN_PATIENT_REASON).any():
            raise UserError(
                f"No image of {cohort.source} is left for validation: the model of init= was trained or tuned on "
                "every patient in val. Add patients that it has not seen, or raise datamodule.val_fraction."
            )
        raise UserError(
            f"No image of {cohort.source} is left for validation: there are too few patients "
            f"({cohort.table['patient'].nunique()}). Add some, or raise datamodule.val_fraction."
        )
