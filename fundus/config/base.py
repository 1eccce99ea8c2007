"""The configs of the commands that read no cohort. This module must not import pandas, for a fast start."""

from typing import Any, Literal

from pydantic import Field

from fundus.core.spec import AbsolutePath, Spec
from fundus.stats.settings import ColumnNames
from fundus.training.specs.settings import COSMETIC_TRAINER_ARGUMENTS

Device = Literal["auto", "cpu", "gpu"]

# Paths, hardware and presentation. They do not affect the result, so a run may be resumed with other values.
_SOURCE_RUNTIME_SETTINGS = dict.fromkeys(
    ["path", "images", "save_to", "encoding", "num_workers", "max_lost", "split_from"], True
)
RUNTIME_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["out", "logger", "sweep", "bundle", "images", "predictions", "runs", "device", "gallery"], True),
    **{
        key: _SOURCE_RUNTIME_SETTINGS | {"cohorts": {"__all__": _SOURCE_RUNTIME_SETTINGS}}
        for key in ("datamodule", "against")
    },
    "trainer": {"accelerator", "devices", "num_nodes", "compile", "cuda_graphs", *COSMETIC_TRAINER_ARGUMENTS},
    "target": {"path"},
    **dict.fromkeys(["launcher", "figures", "run", "init"], True),
}


class RunConfig(Spec):
    out: AbsolutePath

    def dump_experiment_settings(self) -> dict[str, Any]:
        """Dump the settings that determine the result."""
        return self.model_dump(mode="json", exclude=RUNTIME_SETTINGS)


class PredictConfig(RunConfig):
    bundle: AbsolutePath
    images: AbsolutePath
    device: Device


class ExportConfig(RunConfig):
    bundle: AbsolutePath


class ServeConfig(RunConfig):
    bundle: AbsolutePath | None
    images: AbsolutePath | None
    port: int = Field(ge=0, le=65535)
    device: Device
    reviewers: ColumnNames | None
    graders: ColumnNames | None
    rule: Literal["adjudication", "majority"] | None
    diagnoses: ColumnNames | None
    signs: ColumnNames | None
    path_pattern: str | None
    patient_pattern: str | None
    usual: dict[str, str]


class JoinConfig(RunConfig):
    runs: AbsolutePath


class CacheConfig(Spec):
    clear: bool
