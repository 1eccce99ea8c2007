"""The settings of the trainer, the logger and the replaceable components, validated without torch."""

import difflib
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from fundus.core.errors import UserError
from fundus.core.spec import Spec

# The arguments of `lightning.Trainer` that are no field of `TrainerSettings`. A test compares them with its signature.
COSMETIC_TRAINER_ARGUMENTS = {
    *("enable_progress_bar", "enable_model_summary", "enable_autolog_hparams", "log_every_n_steps", "profiler"),
    *("num_sanity_val_steps", "detect_anomaly", "strategy", "inference_mode", "suggest_integrations"),
}
PASSED_TRAINER_ARGUMENTS = COSMETIC_TRAINER_ARGUMENTS | {
    *("min_epochs", "max_steps", "min_steps", "max_time", "limit_train_batches", "gradient_clip_algorithm"),
    *("deterministic", "benchmark", "plugins", "sync_batchnorm", "reload_dataloaders_every_n_epochs"),
}
_VALIDATED_EVERY_EPOCH = "the selected weights and the resume state come from validating at the end of each epoch"
_SCORED_FROM_BUNDLE = "the test set is scored from the saved bundle; use datamodule.limit.test or score_test=false"
REJECTED_TRAINER_ARGUMENTS = {
    "callbacks": "each stage needs new callbacks; use callbacks=NAME or +callbacks.NAME._target_=CLASS",
    "logger": "one logger follows all stages; use logger=NAME or logger._target_=CLASS",
    "enable_checkpointing": "resuming and the bundle depend on the checkpoints",
    "barebones": "it disables the checkpoints and the metrics that select an epoch",
    "default_root_dir": "a run writes only into its own directory; use out=",
    "model_registry": "it would upload checkpoints",
    "use_distributed_sampler": "the samplers already shard, so that a step is the same on any number of devices",
    "fast_dev_run": "it writes no checkpoint, so there would be no bundle; use experiment=smoke",
    "overfit_batches": "it would select the epoch on a part of the data; use datamodule.limit.train",
    "limit_val_batches": "the bundle would not reproduce the validation metric; use datamodule.limit.val",
    "limit_test_batches": _SCORED_FROM_BUNDLE,
    "limit_predict_batches": _SCORED_FROM_BUNDLE,
    "val_check_interval": f"{_VALIDATED_EVERY_EPOCH}; shorten the stage's epoch_size",
    "check_val_every_n_epoch": f"{_VALIDATED_EVERY_EPOCH}; lengthen the stage's epoch_size",
}
_HARMLESS_VALUES = {"check_val_every_n_epoch": 1, "enable_checkpointing": True, "fast_dev_run": False}
_PRECISION_ALIASES = {"16": "16-mixed", "bf16": "bf16-mixed"}
_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true")


def _require_target(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("_target_"), str):
        raise ValueError("needs a _target_: the import path of a class or function")
    return config


Component = Annotated[dict[str, Any], AfterValidator(_require_target)]  # a Hydra config to instantiate


class TrainerSettings(Spec):
    """Any other key is an argument of `lightning.Trainer`."""

    model_config = ConfigDict(extra="allow")

    accelerator: Literal["auto", "cpu", "gpu"]
    devices: PositiveInt | Literal["auto"]
    num_nodes: PositiveInt = 1
    precision: Literal["auto", "bf16-mixed", "16-mixed", "32-true", 32]
    compile: bool | Literal["auto"]
    cuda_graphs: bool = False
    max_epochs: PositiveInt | None
    accumulate_grad_batches: PositiveInt
    gradient_clip_val: PositiveFloat | None

    @field_validator("accelerator", "devices", mode="before")
    @classmethod
    def _resolve_lightning_aliases(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError("give a count, and choose the GPUs with CUDA_VISIBLE_DEVICES")
        return "gpu" if value in ("cuda", "mps") else "auto" if value == -1 else value

    @field_validator("precision", mode="before")
    @classmethod
    def _resolve_precision_alias(cls, precision: Any) -> Any:
        return _PRECISION_ALIASES.get(str(precision), precision)

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless_values(cls, values: Any) -> Any:
        """A rejected argument is accepted at Lightning's default value."""
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if (name, value) not in _HARMLESS_VALUES.items()}

    @model_validator(mode="after")
    def _validate_extra_arguments(self) -> Self:
        for name in self.model_extra or {}:
            if name in REJECTED_TRAINER_ARGUMENTS:
                raise ValueError(f"trainer.{name} cannot be set: {REJECTED_TRAINER_ARGUMENTS[name]}")
            if name not in PASSED_TRAINER_ARGUMENTS:
                matches = difflib.get_close_matches(name, [*type(self).model_fields, *PASSED_TRAINER_ARGUMENTS], n=1)
                hint = f" Did you mean trainer.{matches[0]}?" if matches else ""
                raise ValueError(f"trainer.{name} is no argument of lightning.Trainer.{hint}")
        if self.get_extra("max_steps", -1) > 0 and (self.get_extra("min_epochs", 0) or self.get_extra("min_steps", 0)):
            raise ValueError("trainer.max_steps with min_epochs or min_steps would end a stage without validation")
        if (strategy := self.get_extra("strategy", "auto")) not in _STRATEGIES:
            raise ValueError(
                f"trainer.strategy={strategy} cannot be used: a checkpoint needs the whole network in a rank that is "
                f"started from the command line. Choose from {', '.join(_STRATEGIES)}"
            )
        return self

    def get_extra(self, name: str, default: Any) -> Any:
        value = (self.model_extra or {}).get(name)
        return default if value is None else value

    def get_micro_batch_size(self, batch_size: int, devices: int) -> int:
        """The images that one device takes at once, given the global `batch_size` and the `devices` of each node."""
        rank_count = devices * self.num_nodes
        micro_batch_size, remainder = divmod(batch_size, rank_count * self.accumulate_grad_batches)
        if remainder or micro_batch_size < 2:
            raise UserError(
                f"datamodule.batch_size={batch_size} is global. It must divide into equal parts of at least 2 "
                f"over {rank_count} device(s) and trainer.accumulate_grad_batches={self.accumulate_grad_batches}."
            )
        return micro_batch_size


class _OptionalComponent(Spec):
    """The keys that are no field are a `_target_` and its arguments."""

    model_config = ConfigDict(extra="allow")

    @property
    def component(self) -> Component | None:
        return self.model_extra or None

    @model_validator(mode="after")
    def _validate_component(self) -> Self:
        if self.model_extra and "_target_" not in self.model_extra:
            raise ValueError(f"unknown key {next(iter(self.model_extra))}; a class's arguments need its _target_")
        return self


class LossSettings(_OptionalComponent):
    """Without a `_target_`, the task's cross-entropy."""

    label_smoothing: float = Field(default=0.0, ge=0, lt=1)


class LoggerSettings(_OptionalComponent):
    """A built-in `kind`, or any Lightning logger as a `_target_`."""

    kind: Literal["csv", "tensorboard", "wandb"] = "csv"
    project: str | None = None
    entity: str | None = None
    mode: Literal["offline", "online", "disabled"] = "offline"
    name: str | None = None
    group: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _unwrap_named_logger(cls, values: Any) -> Any:
        """Also accept `NAME: {_target_: ...}`, the layout of lightning-hydra-template."""
        entries = list(values.values()) if isinstance(values, dict) else []
        return entries[0] if len(entries) == 1 and isinstance(entries[0], dict) else values


class ComponentSettings(Spec):
    """What every stage of a run shares."""

    loss: LossSettings = LossSettings()
    mixing: Component | None = None
    metrics: dict[str, Component] = {}
    callbacks: dict[str, Component] = {}
    monitor: str = "val/auroc"  # the logged metric that selects a stage's epoch
    monitor_mode: Literal["auto", "min", "max"] = "auto"

    @field_validator("mixing", mode="before")
    @classmethod
    def _normalize_mixing(cls, config: Any) -> Any:
        if isinstance(config, dict) and isinstance(config.get("alpha"), int):  # on which torchvision fails
            return config | {"alpha": float(config["alpha"])}
        return config or None

    @field_validator("metrics", "callbacks", mode="before")
    @classmethod
    def _drop_null_entries(cls, configs: Any) -> Any:
        if not isinstance(configs, dict):
            return configs or {}
        return {name: config for name, config in configs.items() if config is not None}
