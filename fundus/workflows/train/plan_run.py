"""Resolve the split, the members and the target images, without reading any image."""

import math
from dataclasses import dataclass

import pandas as pd

from fundus.cohort.cohort import Cohort
from fundus.cohort.targets import MissingFindingsError, TargetEncoder
from fundus.config.commands import TrainConfig
from fundus.core.errors import format_truncated_list
from fundus.imaging.preprocess import Preprocess
from fundus.training.specs.recipe import MemberRecipe
from fundus.workflows.steps.pretraining import iter_pretraining_notes
from fundus.workflows.steps.target_domain import list_target_images
from fundus.workflows.train.read_cohort import SourceCohort
from fundus.workflows.train.split_cohort import CohortSplit, split_cohort

MemberRecipes = dict[str, MemberRecipe]


@dataclass(frozen=True)
class CohortAudit:
    links: pd.DataFrame  # the pairs of images of the same eye
    source_digests: list[str]  # of the images that were searched


@dataclass(frozen=True)
class TrainingPlan:
    source: SourceCohort
    split: CohortSplit
    cohort: Cohort  # the rows of `split.cohort` that the run uses, with its notes
    members: MemberRecipes
    target_rows: pd.DataFrame  # the unlabeled images
    config_warning: str | None
    audit: CohortAudit | None = None  # None until `audit_cohort`, which may change the split

    @property
    def targets(self) -> TargetEncoder:
        return self.split.targets

    @property
    def preprocessings(self) -> list[Preprocess]:
        initial_model = self.source.initial_model
        members = initial_model.bundle.members if initial_model and not self.members else self.members.values()
        return [member.preprocess for member in members]


def plan_run(config: TrainConfig, source: SourceCohort) -> TrainingPlan:
    split = split_cohort(config, source)
    cohort, targets, initial_model = split.cohort, split.targets, source.initial_model
    members = (
        initial_model.plan_members(config, targets.task.classes)
        if initial_model
        else config.plan_members(targets.task.classes)
    )
    train_count = int((cohort.table["split"] == "train").sum())
    members = {name: member.resolve_epoch_sizes(train_count) for name, member in members.items()}
    backbones = [config.backbone, *(member.backbone for member in members.values())]
    cohort = cohort.add_notes(*iter_pretraining_notes(backbones, config.datamodule))
    stages = [stage for member in members.values() for stage in member.stages.values()]
    train_labels = cohort.table["label"][cohort.table["split"] == "train"]
    hard_findings = {name for stage in stages if stage.hard for name in stage.hard.findings}
    if missing_findings := sorted(
        name for name in hard_findings if not targets.task.match_finding(train_labels, name).any()
    ):
        raise MissingFindingsError(
            f"A stage mines hard examples of {format_truncated_list(missing_findings)}, which no training image has."
        )
    max_stage_epochs = max((stage.epochs for stage in stages), default=math.inf)
    warning = None
    if (config.trainer.max_epochs or 0) > max_stage_epochs:
        warning = (
            f"trainer.max_epochs is only an upper limit. To train for more than {max_stage_epochs} epochs, "
            "set recipe.stages.<name>.epochs."
        )
    if config.scale != "paper":
        cohort = cohort.add_notes(f"This run is at a reduced scale: {config.scale}.")
    if not config.score_test:
        cohort = cohort.add_notes("The test set was left unscored. fundus evaluate scores it, given the same table.")
    return TrainingPlan(source, split, cohort, members, list_target_images(config, split.full_cohort, members), warning)


def validate_training_setup(config: TrainConfig, plan: TrainingPlan) -> None:
    """Check the devices and every `_target_` before any image is cached. This is the first step to import torch."""
    from fundus.training.hardware.hardware import Hardware
    from fundus.training.preflight import validate_components, validate_trainer_arguments

    hardware = Hardware.from_settings(config.trainer, config.datamodule.batch_size, config.datamodule.num_workers)
    validate_trainer_arguments(hardware)
    validate_components(config, config.logger, plan.targets.task, plan.members.values())
