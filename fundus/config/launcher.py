"""The `launcher` settings: where a sweep's jobs run."""

import re
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import ConfigDict, PositiveInt, model_validator

from fundus.core.errors import UserError
from fundus.core.spec import Spec

_GPU_GRES = re.compile(r"(?:^|,)(?:gres/)?gpu(?::(?!\d+(?:,|$))[^:,]+)?(?::(\d+))?(?=,|$)")  # gpu[:type][:count]


class LocalLauncherSettings(Spec):
    kind: Literal["local"]
    parallel: PositiveInt | Literal["auto"]


class SubmititSettings(Spec):
    """Every other key goes to Hydra's submitit launcher."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["slurm", "submitit_local"]
    nodes: PositiveInt | None = None
    gpus_per_node: int | None = None

    @property
    def gpu_count(self) -> int:
        """The GPUs on each node that the user's keys request. A job runs one Slurm task per node."""
        keys = self.model_extra or {}
        gres_counts = [int(count or 1) for count in _GPU_GRES.findall(str(keys.get("gres", "")))]
        task_count = str(keys.get("gpus_per_task", 0)).rpartition(":")[2]
        counts = {self.gpus_per_node or 0, sum(gres_counts), int(task_count)} - {0}
        if len(counts) > 1:
            raise UserError("The launcher's gpus_per_node, gres and gpus_per_task differ. Give only one of them.")
        return max(counts, default=0)

    def fit_trainer(self, trainer: dict[str, Any]) -> dict[str, Any]:
        """Return the `trainer` settings that use the whole allocation. Raise if they contradict it."""
        devices, node_count = trainer["devices"], trainer["num_nodes"]
        if self.nodes and node_count not in (1, self.nodes):
            raise UserError(f"trainer.num_nodes={node_count} contradicts launcher.nodes={self.nodes}. Drop one.")
        trainer = trainer | {"num_nodes": self.nodes or node_count}
        if self.gpu_count:
            if trainer["accelerator"] == "cpu" or devices not in (1, "auto", self.gpu_count):
                raise UserError(
                    f"The launcher requests {self.gpu_count} GPU(s) per node, which contradicts "
                    f"trainer.accelerator={trainer['accelerator']} trainer.devices={devices}. Change one of them."
                )
            return trainer | {"accelerator": "gpu", "devices": self.gpu_count}
        if self.kind != "slurm":
            return trainer
        if devices == "auto":
            raise UserError(
                "trainer.devices=auto does not tell Slurm how many GPUs to allocate. "
                "Give trainer.devices=N or launcher.gpus_per_node=N."
            )
        return trainer | {"accelerator": "gpu"} if devices != 1 and trainer["accelerator"] == "auto" else trainer

    @model_validator(mode="before")
    @classmethod
    def _with_file(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in values.items() if value is not None}
        if not (file := given.pop("file", None)):
            return given
        try:
            return dict(yaml.safe_load(Path(file).expanduser().read_text("utf-8")) or {}) | given
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise ValueError(f"file must be a YAML file with lines such as `partition: gpu` ({error})") from None
