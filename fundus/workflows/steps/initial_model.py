"""`fundus train init=BUNDLE`: fine-tune or recalibrate a trained model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fundus.cohort.cohort import Cohort
from fundus.cohort.splits.predefined_splits import parse_split_column
from fundus.config.commands import TrainConfig
from fundus.core.errors import UserError, format_truncated_list
from fundus.inference.bundle import Bundle
from fundus.runs.stored_split import is_finished_legacy_run
from fundus.stats.decisions.calibration import MIN_CLASS_PATIENTS, find_scarce_classes
from fundus.stats.predictions import Predictions
from fundus.stats.probabilities import Calibration
from fundus.training.specs.recipe import MemberRecipe
from fundus.workflows.steps.overlap import find_model_run, has_complete_overlap_record, require_overlap_check

_LEARNING_RATE_FACTOR = 0.2  # the fine-tuning learning rate, relative to the initial model's last one
_INHERITED_THRESHOLD_METHOD = "the earlier model's choice, as was its calibration (too few patients)"


@dataclass(frozen=True)
class InitialModel:
    """The bundle that `init` names."""

    bundle_directory: Path
    bundle: Bundle
    run_directory: Path | None  # the run that produced the bundle, if available

    @classmethod
    def from_config(cls, config: TrainConfig) -> "InitialModel | None":
        if not config.init:
            return None
        bundle = Bundle.load(config.init)
        run = find_model_run(config.init, bundle, config)
        require_overlap_check(bundle, run, config)
        return cls(config.init, bundle, run)

    def plan_members(self, config: TrainConfig, classes: tuple[str, ...]) -> dict[str, MemberRecipe]:
        """Return a recipe for each network, with the augmentation and stages of `config`. Empty for recalibration."""
        task = self.bundle.task
        if config.model.kind != task.kind or (config.is_recalibration_only and classes != task.classes):
            raise UserError(
                f"{self.bundle_directory} is a {task.kind} model for {format_truncated_list(task.classes, 20)}. "
                "Drop model=."
            )
        if config.is_recalibration_only:
            return {}
        members = {}
        for index, (member, recipe) in enumerate(
            zip(self.bundle.members, self.bundle.provenance["members"], strict=True)
        ):
            if member_classes := [name for name in classes if name in member.classes or member.classes == task.classes]:
                values = recipe | {
                    "classes": member_classes,
                    "augment": config.augment,
                    "stages": self._resolve_stages(config, recipe),
                }
                member_recipe = MemberRecipe.parse(values | {"start": None, "init": index})
                members[f"network {index + 1}"] = member_recipe.resolve_stages(config.trainer.max_epochs)
        if missing_classes := set(classes).difference(*(member.classes for member in members.values())):
            raise UserError(
                f"{self.bundle_directory} has a network for each class, "
                f"and none for {format_truncated_list(sorted(missing_classes))}."
            )
        return members

    @staticmethod
    def _resolve_stages(config: TrainConfig, recipe: dict[str, Any]) -> dict[str, Any]:
        """A stage with `optimizer.lr=null` gets a fraction of the learning rate of the last stage of `recipe`."""
        stages = config.recipe.model_dump()["stages"]
        last_stage = list(recipe["stages"].values())[-1]
        last_learning_rate = (
            last_stage["optimizer"].get("lr", 1e-3) if "Adam" in last_stage["optimizer"]["_target_"] else 1e-3
        )
        for stage in stages.values():
            if stage["optimizer"].get("lr", 0) is None:
                stage["optimizer"]["lr"] = _LEARNING_RATE_FACTOR * last_learning_rate
                if last_stage.get("head_lr") and not stage["head_lr"]:
                    stage["head_lr"] = _LEARNING_RATE_FACTOR * last_stage["head_lr"]
                stage["layer_decay"] = stage["layer_decay"] or last_stage.get("layer_decay")
        return stages

    def restore_scarce_classes(self, recalibrated_bundle: Bundle, val: Predictions) -> Bundle:
        """Restore the initial calibration and threshold of each detector that has too few patients in `val`."""
        scarce_class_names = find_scarce_classes(val)
        if len(scarce_class_names) == len(val.classes):
            raise UserError(
                f"Recalibrating requires {MIN_CLASS_PATIENTS} patients with a class and as many without, outside test."
            )
        restored_classes = [name for name in scarce_class_names if name in recalibrated_bundle.task.detectors]
        calibrations = {name: self.bundle.calibration.get(name, Calibration()) for name in restored_classes}
        thresholds = {
            name: self.bundle.thresholds[name].model_copy(update={"method": _INHERITED_THRESHOLD_METHOD})
            for name in restored_classes
        }
        return recalibrated_bundle.model_copy(
            update={
                "calibration": recalibrated_bundle.calibration | calibrations,
                "thresholds": recalibrated_bundle.thresholds | thresholds,
            }
        )

    @property
    def provenance(self) -> dict[str, Any]:
        return {
            "before": self.bundle.provenance,
            "eyes_known": bool(self.run_directory) and has_complete_overlap_record(self.bundle),
        }

    def assign_calibration_rows(self, cohort: Cohort, source_cohort: Cohort, config: TrainConfig) -> Cohort:
        """Move `train` into `val`, since nothing is trained.

        Without the model's run, rows that the table marks `train` beside a `val` of its own may be the model's
        training images, and are excluded. `source_cohort` is `cohort` before it was split.
        """
        is_unchecked = not self.run_directory and not is_finished_legacy_run(config)
        if is_unchecked and (parse_split_column(source_cohort).table["split"] == "val").any():
            cohort = cohort.exclude_where(cohort.table["split"] == "train", "in split train, and overlap is unchecked")
            return cohort.add_notes("The model was only recalibrated, on the validation set.")
        return cohort.assign_columns(split=cohort.table["split"].replace("train", "val")).add_notes(
            "The model was only recalibrated, on all patients outside the test set."
        )
