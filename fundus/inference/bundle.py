"""The stored model: `bundle.json` and one safetensors file per ensemble member."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from fundus.cohort.task import Task
from fundus.core.errors import UserError
from fundus.core.files import read_json, write_atomic, write_json
from fundus.core.spec import Spec
from fundus.imaging.preprocess import Preprocess
from fundus.imaging.quality import Quality
from fundus.inference.identity import compute_identity
from fundus.inference.scope import Scope
from fundus.models.spec import Architecture
from fundus.stats.probabilities import Calibration
from fundus.stats.settings import Threshold

FORMAT = 2


def read_verified_bytes(path: Path, sha256: str) -> bytes:
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} is damaged or belongs to another bundle: its SHA-256 differs. Copy the bundle again.")
    return content


class Member(Spec):
    architecture: Architecture
    preprocess: Preprocess
    classes: tuple[str, ...]
    mirrored: bool = False  # test-time augmentation: logits are averaged with those of a horizontal flip
    weights: str = Field(pattern=r"^[\w-]+\.safetensors$")
    sha256: str

    @classmethod
    def save_weights(cls, directory: Path, index: int, weights: bytes, **fields: Any) -> "Member":
        member = cls(weights=f"member-{index}.safetensors", sha256=hashlib.sha256(weights).hexdigest(), **fields)
        directory.mkdir(exist_ok=True)
        write_atomic(directory / member.weights, weights)
        return member

    def read_weights(self, directory: Path) -> bytes:
        return read_verified_bytes(directory / self.weights, self.sha256)


class Bundle(Spec):
    format: int = FORMAT
    task: Task
    members: tuple[Member, ...] = Field(min_length=1)
    combine: Literal["mean_logit"] = "mean_logit"
    calibration: dict[str, Calibration] = {}  # by class
    thresholds: dict[str, Threshold] = {}  # by class; a multiclass model needs none
    scope: Scope | None = None  # the image statistics that the model accepts
    provenance: dict[str, Any] = {}

    @field_validator("format")
    @classmethod
    def _migrate_format(cls, stored_format: int) -> int:
        """The fields that an earlier format lacks take their defaults."""
        if stored_format > FORMAT:
            raise ValueError(
                f"{stored_format} is newer than the {FORMAT} that this version reads; upgrade fundus-suite"
            )
        return FORMAT

    @field_validator("task")
    @classmethod
    def _migrate_roles(cls, task: Task) -> Task:
        """A bundle that was stored without roles gets the default ones."""
        return task.fill_roles({})

    @classmethod
    def load(cls, directory: Path) -> "Bundle":
        path = directory / "bundle.json"
        if not path.is_file():
            subdirectory = directory / "bundle"
            suggestion = subdirectory if subdirectory.is_dir() else "RUN/bundle, where RUN is a finished run"
            raise UserError(f"{directory} contains no bundle.json. Set bundle={suggestion}.")
        return cls.parse(read_json(path, FORMAT), str(path))

    def save(self, directory: Path) -> None:
        write_json(directory / "bundle.json", self.model_dump(mode="json"))

    def copy_weights(self, source: Path, destination: Path) -> None:
        destination.mkdir(exist_ok=True)
        for member in self.members:
            write_atomic(destination / member.weights, member.read_weights(source))

    def check_image(self, quality: Quality) -> tuple[str, str]:
        """Return the image's status and the reason, which is empty for `ok`."""
        return (self.scope or Scope()).check_image(quality)

    @property
    def identity(self) -> str:
        """A fingerprint that is equal for bundles with equal predictions."""
        return compute_identity(self, self.task)

    def combine_logits(self, logits: Sequence[NDArray[np.float32]]) -> NDArray[np.float64]:
        """Average each class's logit over the members that output that class."""
        logit_sums = np.zeros((len(logits[0]), len(self.task.classes)))
        member_counts = np.zeros(len(self.task.classes))
        for member, member_logits in zip(self.members, logits, strict=True):
            columns = [self.task.classes.index(name) for name in member.classes]
            logit_sums[:, columns] += member_logits
            member_counts[columns] += 1
        return logit_sums / member_counts
