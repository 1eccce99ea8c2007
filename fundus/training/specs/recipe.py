"""The networks of a run and their stages, as settings that need no torch."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from fundus.cohort.labels.label import normalize_text
from fundus.cohort.task import Task, TaskSpec
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.spec import Spec
from fundus.imaging.preprocess import Preprocess
from fundus.imaging.steps import Step
from fundus.models.spec import BackboneConfig
from fundus.training.specs.stage import Stage


class AugmentSettings(Spec):
    transforms: dict[str, dict[str, Any] | None]  # albumentations' class names and their arguments


class MemberRecipe(Spec):
    backbone: BackboneConfig
    preprocess: Preprocess
    augment: AugmentSettings
    classes: tuple[str, ...]
    stages: dict[str, Stage] = Field(min_length=1)
    start: str | None = None  # an earlier member, whose trained weights this one starts from
    kept: bool = True  # whether it is saved in the bundle; a teacher need not be
    mirrored: bool = False  # test-time augmentation: average the logits of each image and its mirror image
    init: int | None = None  # the member of the run's `init` bundle that it starts from

    @field_validator("stages", mode="before")
    @classmethod
    def _drop_null_stages(cls, stages: dict[str, Any]) -> dict[str, Any]:
        return {name: stage for name, stage in stages.items() if stage is not None}

    def resolve_epoch_sizes(self, image_count: int) -> Self:
        stages = {name: stage.resolve_epoch_size(image_count) for name, stage in self.stages.items()}
        return self.model_copy(update={"stages": stages})

    def resolve_stages(self, max_epochs: int | None) -> Self:
        """Keep the stages that apply to its classes, capped at `max_epochs`. Random weights are never frozen."""
        stages = {}
        for name, stage in self.stages.items():
            if not stage.only_for or set(stage.only_for) & set(self.classes):
                epochs = min(stage.epochs, max_epochs or stage.epochs)
                keep_early = stage.keep_early if self.backbone.pretrained else 0.0
                stages[name] = stage.model_copy(update={"epochs": epochs, "keep_early": keep_early})
        if not stages:
            raise UserError(f"Every stage's only_for excludes the network for {format_truncated_list(self.classes)}.")
        return self.model_copy(update={"stages": stages})


class ModelSettings(TaskSpec):
    """The `model` settings: a task, and how its classes are distributed over networks."""

    independent: bool = False  # one network per class, in place of heads on one backbone
    steps: dict[str, tuple[Step, ...]] = {}  # an independent detector's own preprocessing steps

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        task = self.task
        if self.independent and not task.supports_class_subsets:
            raise ValueError("independent detectors need a multilabel model, such as ovr")
        if self.steps and not self.independent:
            raise ValueError("steps by class need model.independent=true")
        if 0 < len(self.classes) < task.min_class_count:
            raise ValueError(f"a {self.kind} model needs at least {task.min_class_count} classes")
        return self

    @property
    def task(self) -> Task:
        return Task.model_validate(self.model_dump(include=set(TaskSpec.model_fields)))


class Recipe(Spec):
    stages: dict[str, Stage]
    members: dict[str, dict[str, Any]] = Field(min_length=1)  # each as its differences from the run's settings

    def plan_members(self, model: ModelSettings, classes: tuple[str, ...], **shared: Spec) -> dict[str, MemberRecipe]:
        """Every network to train, by name. `shared` has the run's backbone, preprocess and augment settings."""
        defaults: dict[str, Any] = {key: spec.model_dump() for key, spec in shared.items()}
        defaults |= {"classes": classes, "stages": self.model_dump()["stages"]}
        members: dict[str, MemberRecipe] = {}
        for name, overrides in self.members.items():
            values = _merge_recursively(_select_inherited(defaults, overrides), overrides)
            member = MemberRecipe.parse(values, f"recipe.members.{name}")
            _validate_dependencies(name, member, members)
            members[name] = member
        bundled_classes = {name for member in members.values() if member.kept for name in member.classes}
        trained_classes = {name for member in members.values() for name in member.classes}
        has_subsets = any(member.classes != classes for member in members.values())
        if not (bundled_classes == trained_classes == set(classes)) or (
            has_subsets and not model.task.supports_class_subsets
        ):
            raise UserError(
                "The classes of the kept recipe.members must make up the model's: "
                f"{format_truncated_list(classes, 20)}."
            )
        return _split_into_detectors(members, model, classes) if model.independent else members


def _select_inherited(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A member with its own `backbone.name` inherits no setting that describes the run's backbone."""
    if not (isinstance(backbone := overrides.get("backbone"), dict) and "name" in backbone):
        return defaults
    general_keys = ("pretrained", "dropout", "noise", "hidden")
    return defaults | {"backbone": {key: value for key, value in defaults["backbone"].items() if key in general_keys}}


def _merge_recursively(defaults: Any, overrides: Any) -> Any:
    if isinstance(defaults, dict) and isinstance(overrides, dict):
        return defaults | {key: _merge_recursively(defaults.get(key), value) for key, value in overrides.items()}
    return overrides


def _validate_dependencies(name: str, member: MemberRecipe, earlier_members: dict[str, MemberRecipe]) -> None:
    """A member's `start` and teachers must be trained before it."""
    teachers = [teacher for stage in member.stages.values() if stage.distil for teacher in stage.distil.teachers]
    for source in filter(None, [member.start, *teachers]):
        if source not in earlier_members or not set(member.classes) <= set(earlier_members[source].classes):
            raise UserError(f"recipe.members.{name} learns from {source}, which is no earlier member with its classes.")
    if member.start and _get_architecture_key(member) != _get_architecture_key(earlier_members[member.start]):
        raise UserError(
            f"recipe.members.{name} starts from {member.start}, so it needs its backbone, size and classes."
        )


def _get_architecture_key(member: MemberRecipe) -> object:
    return member.backbone.name, member.backbone.hidden, member.preprocess.size, member.classes


def _split_into_detectors(
    members: dict[str, MemberRecipe], model: ModelSettings, classes: tuple[str, ...]
) -> dict[str, MemberRecipe]:
    steps_by_class = {normalize_text(class_name): steps for class_name, steps in model.steps.items()}
    if unknown_classes := steps_by_class.keys() - set(classes):
        raise UserError(
            f"model.steps names {format_truncated_list(sorted(unknown_classes))}, "
            f"but the classes are {format_truncated_list(classes, 20)}."
        )
    detectors = {}
    for member_name, member in members.items():
        for class_name in member.classes:
            name = class_name if len(members) == 1 else f"{member_name} {class_name}"
            detectors[name] = _build_detector(member, class_name, steps_by_class)
    return detectors


def _build_detector(member: MemberRecipe, class_name: str, steps_by_class: dict[str, tuple[Step, ...]]) -> MemberRecipe:
    """The member's network for one class. Its `start` and teachers are the other members' networks for that class."""
    values = member.model_dump()
    values.update(classes=(class_name,), start=member.start and f"{member.start} {class_name}")
    values["preprocess"]["steps"] = steps_by_class.get(class_name, member.preprocess.steps)
    for distillation in filter(None, (stage["distil"] for stage in values["stages"].values())):
        distillation["teachers"] = [f"{teacher} {class_name}" for teacher in distillation["teachers"]]
    return MemberRecipe.parse(values)
