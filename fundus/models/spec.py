"""Network configuration and architecture records, importable without torch."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from fundus.core.spec import Spec

LOCAL_FILE_PREFIX = "local-file:"


class BackboneConfig(Spec):
    """The `backbone` config group."""

    name: str
    pretrained: bool = True
    dropout: float = Field(0.0, ge=0, lt=1)  # before the last layer
    drop_path: float = Field(0.0, ge=0, lt=1)  # the rate of stochastic depth at the last block
    noise: float = Field(0.0, ge=0)  # the standard deviation of Gaussian noise before the last layer, in training
    hidden: int = Field(0, ge=0)  # the width of a hidden layer in the head
    weights: str | None = None  # a file or `hf-hub:OWNER/MODEL/FILE`, overriding timm's; the fields below describe it
    title: str = "the backbone"
    licence: str | None = None
    pretrained_on: tuple[str, ...] = ()  # public datasets
    arguments: dict[str, Any] = {}  # keyword arguments of the timm model
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None

    @field_validator("weights")
    @classmethod
    def _add_local_file_prefix(cls, weights: str | None) -> str | None:
        """Mark a local path by a prefix like timm's `local-dir:`, by which it is redacted from the bundle."""
        if not weights or weights.startswith(("hf-hub:", "local-")):
            return weights
        return f"{LOCAL_FILE_PREFIX}{Path(weights).expanduser().absolute()}"


class Architecture(Spec):
    """The arguments that rebuild a network offline."""

    name: str  # in timm's registry, with the tag of its weights
    arguments: dict[str, Any]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    pretrained: bool
    licence: str | None
    hidden: int = 0
