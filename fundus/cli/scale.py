"""Shrink a training config to its `scale`. The stages stay; what they work on gets smaller."""

from collections.abc import Collection, Iterator
from typing import Any

from pydantic import PositiveInt

from fundus.core.spec import Spec

Change = tuple[dict[str, Any], str, Any]  # where, the dotted key, and its new value


class Scale(Spec):
    """Each number is a cap."""

    size: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    epochs: PositiveInt | None = None
    epoch_size: PositiveInt | None = None
    adaptation_size: PositiveInt | None = None  # `epoch_size` for adaptation, where an image costs several times more
    decay_every: PositiveInt | None = None  # epochs between a schedule's steps
    limit: dict[str, PositiveInt] = {}
    resamples: PositiveInt | None = None
    pictures: bool = True  # the figures of each run's own report, and its errors.html
    relatives: dict[str, str] = {}  # by timm architecture; `any` stands for all others
    pretrained: bool = True

    def changes(self, values: dict[str, Any]) -> Iterator[Change]:
        yield from _caps(values, "", resamples=self.resamples)
        if not self.pictures:
            yield from [(values, "gallery", 0), (values, "figures", False)]
        yield from _caps(values["datamodule"], "datamodule.", batch_size=self.batch_size)
        yield from _caps(values["datamodule"]["limit"], "datamodule.limit.", **self.limit)
        yield from self._of_network(values, "")
        yield from self._of_stages(values["recipe"], "recipe.")
        for name, member in values["recipe"]["members"].items():
            yield from self._of_network(member, f"recipe.members.{name}.")
            yield from self._of_stages(member, f"recipe.members.{name}.")

    def _of_network(self, node: dict[str, Any], prefix: str) -> Iterator[Change]:
        if "size" in node.get("preprocess", {}):
            yield from _caps(node["preprocess"], f"{prefix}preprocess.", size=self.size)
        if name := node.get("backbone", {}).get("name"):
            relative = self.relatives.get(name.split(".")[0], self.relatives.get("any", name))
            yield node["backbone"], f"{prefix}backbone.name", relative
        if "backbone" in node and not self.pretrained:
            yield node["backbone"], f"{prefix}backbone.pretrained", False

    def _of_stages(self, node: dict[str, Any], prefix: str) -> Iterator[Change]:
        for name, stage in node.get("stages", {}).items():
            if not stage:
                continue
            key = f"{prefix}stages.{name}."
            images = self.epoch_size if stage.get("adapt") is None else self.adaptation_size
            yield from _caps(stage, key, epoch_size=images, epochs=self.epochs if "epochs" in stage else None)
            if "every" in stage.get("schedule", {}):
                yield from _caps(stage["schedule"], f"{key}schedule.", every=self.decay_every)


def _caps(node: dict[str, Any], prefix: str, **caps: int | None) -> Iterator[Change]:
    for name, cap in caps.items():
        value = node.get(name)
        if cap and (value is None or isinstance(value, list) or (isinstance(value, int | float) and value > cap)):
            yield node, prefix + name, cap


def shrink(values: dict[str, Any], given: Collection[str]) -> None:
    """A key that the user has `given` keeps its value."""
    scale = Scale.parse(values["scales"].get(values["scale"], {}), f"scales.{values['scale']}")
    for node, key, value in list(scale.changes(values)):
        if key not in given:
            node[key.rpartition(".")[2]] = value
