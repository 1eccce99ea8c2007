"""A stage of training and its methods, described without torch."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fundus.core.spec import Spec
from fundus.stats.settings import ColumnNames as Names
from fundus.training.specs.settings import Component


class HardExampleSettings(Spec):
    """Hard example mining: oversample the images with the largest error at the start of the stage."""

    findings: Names = ()  # the findings that are confused with the classes; by default every image is a candidate
    share: float = Field(0.25, gt=0, le=1)  # of the candidates that count as hard
    draws: float = Field(0.5, gt=0, lt=1)  # the share of the samples that go to them


class AdaptationSettings(Spec):
    """Maximum classifier discrepancy (Saito et al., CVPR 2018), towards the run's `target` images."""

    repeats: PositiveInt = 2  # of the third step, which moves the backbone


class DistillationSettings(Spec):
    """Knowledge distillation from the mean logits of earlier members."""

    teachers: tuple[str, ...] = Field(min_length=1)
    temperature: PositiveFloat = 2.0
    weight: float = Field(0.5, gt=0, le=1)  # of the teachers in the loss; the labels have the rest
    on_target: bool = False  # also on the run's unlabelled `target` images


class Stage(Spec):
    """One `Trainer.fit`, starting from the weights that the previous stage selected."""

    epochs: PositiveInt
    train: Literal["all", "head"] = "all"
    keep_early: float = Field(0.0, ge=0, le=1)  # layer freezing: the share of blocks, from the input on
    balance: Literal["none", "weights", "sampling"] = "none"
    patience: PositiveInt | None = None
    optimizer: Component
    schedule: Component  # a function from the epoch to a factor on the learning rate
    scheduler: Component | None = None  # a torch scheduler, in place of `schedule`
    scheduler_interval: Literal["step", "epoch"] = "step"
    layer_decay: float | None = Field(None, gt=0, le=1)  # each block's learning rate, relative to the next one's
    # Images sampled per epoch: all of them (None), a number, or all of them clipped to (minimum, maximum).
    epoch_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    auxiliary: bool = False  # also learn the cohort's findings that are not classes
    head_lr: PositiveFloat | None = None  # the learning rate of the new layers, if the backbone's is too low
    keep: Literal["best", "last"] = "best"
    only_for: Names = ()  # networks with none of these classes skip the stage
    rollback_after: float | None = Field(None, ge=0, lt=1)  # the share of blocks that keep what they learned
    hard: HardExampleSettings | None = None
    adapt: AdaptationSettings | None = None
    distil: DistillationSettings | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.adapt and (self.distil or self.train == "head"):
            raise ValueError("adapt needs a stage of its own, in which the backbone trains")
        if self.patience and self.keep == "last":
            raise ValueError("patience needs keep=best")
        return self

    def resolve_epoch_size(self, image_count: int) -> Self:
        """Replace the bounds in `epoch_size` by the size for `image_count` training images, or None for all."""
        if not isinstance(self.epoch_size, tuple):
            return self
        epoch_size = min(max(image_count, self.epoch_size[0]), self.epoch_size[1])
        return self.model_copy(update={"epoch_size": None if epoch_size == image_count else epoch_size})

    @property
    def uses_target(self) -> bool:
        return bool(self.adapt or (self.distil and self.distil.on_target))
