"""The resolved configs of the commands that read a cohort or its results. The defaults are in `conf/`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from fundus.cohort.labels.roles import Role
from fundus.cohort.sources.custom_source import CustomSource
from fundus.cohort.sources.directory_source import DirectorySource
from fundus.cohort.sources.joined_source import JoinedSource
from fundus.cohort.sources.phantom_source import PhantomSource
from fundus.cohort.sources.public_source import PublicDatasetSource
from fundus.cohort.sources.table_source import TableSource
from fundus.cohort.sources.target_config import TargetDomainConfig
from fundus.config.base import Device, RunConfig
from fundus.config.launcher import LocalLauncherSettings, SubmititSettings
from fundus.core.files import compute_fingerprint
from fundus.core.spec import AbsolutePath
from fundus.imaging.preprocess import Preprocess
from fundus.models.spec import BackboneConfig
from fundus.stats.settings import AnalysisConfig, ColumnNames, ThresholdRule
from fundus.training.specs.recipe import AugmentSettings, MemberRecipe, ModelSettings, Recipe
from fundus.training.specs.settings import ComponentSettings, LoggerSettings, TrainerSettings

LauncherSettings = Annotated[LocalLauncherSettings | SubmititSettings, Field(discriminator="kind")]
DatamoduleSettings = Annotated[
    PhantomSource | TableSource | DirectorySource | PublicDatasetSource | JoinedSource | CustomSource,
    Field(discriminator="kind"),
]

_SHAREABLE_KEYS = (
    *("seed", "model", "backbone", "preprocess", "augment", "recipe", "trainer", "thresholds"),
    *("calibrate", "scale"),
)
_SHAREABLE_DATAMODULE_KEYS = {
    *("kind", "batch_size", "split_seed", "split_method", "fold", "folds", "val_fraction", "test_fraction"),
    *("test_last_year", "limit", "exclude_poor"),
}


class ScoringConfig(RunConfig, AnalysisConfig):
    gallery: NonNegativeInt  # the number of false negatives, and of false positives, in errors.html
    figures: bool


class OverlapConfig(ScoringConfig):
    """The user's statements about patient overlap between the cohort and a bundle's training data."""

    run: AbsolutePath | None = None  # the run directory that produced the bundle
    new_cohort: bool = False  # the bundle was trained or tuned on none of the patients to be scored
    shared_ids: bool | None = None  # whether an id means the same person here and in `run`

    def dump_experiment_settings(self) -> dict[str, Any]:
        """Omit the overlap statements: they only select rows, which the run's input fingerprint covers."""
        return {
            key: value
            for key, value in super().dump_experiment_settings().items()
            if key not in ("new_cohort", "shared_ids")
        }


class TrainConfig(OverlapConfig, ComponentSettings):
    seed: NonNegativeInt
    sweep: bool  # whether this run is a job of a sweep
    datamodule: DatamoduleSettings
    model: ModelSettings
    backbone: BackboneConfig
    preprocess: Preprocess
    augment: AugmentSettings
    recipe: Recipe
    trainer: TrainerSettings
    logger: LoggerSettings
    launcher: LauncherSettings
    thresholds: ThresholdRule
    calibrate: bool = True
    init: AbsolutePath | None = None
    score_test: bool = True
    target: TargetDomainConfig = TargetDomainConfig()
    scale: str = "paper"  # already applied to the other settings

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.thresholds != ThresholdRule() and not self.model.task.supports_thresholds:
            raise ValueError(
                "this model predicts the most probable class, so thresholds.* has no effect; try model=multilabel"
            )
        learning_rates = [stage.optimizer.get("lr", 0) for stage in self.recipe.stages.values()]
        if self.is_recalibration_only and not self.calibrate:
            raise ValueError("the recipe has no training stage, so it requires calibrate=true")
        if not self.init and (self.is_recalibration_only or None in learning_rates):
            raise ValueError("this recipe starts from a trained model; give init=BUNDLE")
        if not self.init and (self.run or self.new_cohort or self.shared_ids is not None):
            raise ValueError("run=, new_cohort= and shared_ids= require init=BUNDLE")
        if self.trainer.devices != "auto":
            self.trainer.get_micro_batch_size(self.datamodule.batch_size, self.trainer.devices)
        return self

    @property
    def is_recalibration_only(self) -> bool:
        return not (self.recipe.stages or any(member.get("stages") for member in self.recipe.members.values()))

    @model_validator(mode="before")
    @classmethod
    def _fit_trainer_to_allocation(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values["launcher"].get("kind") == "local":
            return values
        return values | {
            "trainer": SubmititSettings.parse(values["launcher"], "the launcher").fit_trainer(values["trainer"])
        }

    def plan_members(self, classes: tuple[str, ...]) -> dict[str, MemberRecipe]:
        shared_settings = {"backbone": self.backbone, "preprocess": self.preprocess, "augment": self.augment}
        members = self.recipe.plan_members(self.model, classes, **shared_settings)
        return {name: member.resolve_stages(self.trainer.max_epochs) for name, member in members.items()}

    def dump_shareable_settings(self) -> dict[str, Any]:
        """Dump the allow-listed settings, which contain no path, column name or pattern and may be uploaded."""
        allowed: dict[str, Any] = {
            **dict.fromkeys([*_SHAREABLE_KEYS, *ComponentSettings.model_fields], True),
            "datamodule": _SHAREABLE_DATAMODULE_KEYS,
            "target": {"test", "share"},
        }
        values = redact_local_paths(self.model_dump(mode="json", include=allowed))
        values |= {name: _hash_text(values[name]) for name in ("loss", "mixing", "metrics", "callbacks")}
        values["trainer"] |= {name: _hash_text(values["trainer"][name]) for name in self.trainer.model_extra or {}}
        return values


_PLAIN_ARGUMENTS = ("_target_", "monitor", "mode", "logging_interval", "reduction", "average")


def _hash_text(value: Any) -> Any:
    """Hash strings outside `_PLAIN_ARGUMENTS`, since an argument of a user's class may be a path or a name."""
    if isinstance(value, dict):
        return {key: item if key in _PLAIN_ARGUMENTS else _hash_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_hash_text, value))
    return compute_fingerprint(value)[:8] if isinstance(value, str) else value


def redact_local_paths(value: Any) -> Any:
    """Replace each reference to a local file or directory in the nested settings `value` with its hash."""
    if isinstance(value, dict):
        return {key: redact_local_paths(item) for key, item in value.items()}
    is_local_path = isinstance(value, str) and value.lower().startswith("local") and ":" in value
    return f"local-dir-{compute_fingerprint(value)[:8]}" if is_local_path else value


class EvaluateConfig(OverlapConfig):
    bundle: AbsolutePath
    score_splits: tuple[Literal["train", "val", "test"], ...] | None = None
    device: Device
    datamodule: DatamoduleSettings


class CheckConfig(RunConfig):
    datamodule: DatamoduleSettings
    against: DatamoduleSettings | None
    model: ModelSettings
    preprocess: Preprocess
    resamples: int = Field(ge=100, le=100_000)


class ReportConfig(RunConfig, AnalysisConfig):
    predictions: AbsolutePath | None
    runs: AbsolutePath | None
    encoding: str
    task: Literal["auto", "multiclass", "multilabel"]
    ordered: bool
    roles: dict[str, Role] = {}
    thresholds: ThresholdRule

    @model_validator(mode="after")
    def _require_one_input(self) -> Self:
        if (self.predictions is None) == (self.runs is None):
            raise ValueError("give either predictions=FILE or runs=DIR")
        return self


class ExplainConfig(RunConfig):
    bundle: AbsolutePath
    device: Device
    images: AbsolutePath | None
    methods: tuple[Literal["gradcam", "lime", "features"], ...] = Field(min_length=1)
    classes: ColumnNames
    lime_samples: int = Field(ge=100, le=100_000)
    datamodule: DatamoduleSettings | None = None
    color_by: ColumnNames = Field(min_length=1)

    @model_validator(mode="after")
    def _require_one_input(self) -> Self:
        if (self.images is None) == (self.datamodule is None):
            raise ValueError("give either images=PATH for heatmaps, or datamodule=... for a t-SNE")
        return self
