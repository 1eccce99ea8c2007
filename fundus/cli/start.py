"""What `init=BUNDLE` settles in a training config."""

from pathlib import Path
from typing import Any

from fundus.cli.overrides import Override
from fundus.core.errors import UserError


def with_recipe(overrides: list[Override]) -> list[Override]:
    given = {override.key: override for override in overrides}
    if "init" not in given or not given["init"].value:
        return overrides
    if fixed := [key for key in given if key.partition(".")[0] in ("backbone", "preprocess")]:
        raise UserError(f"With init=, the bundle settles the network and its preprocessing. Drop {fixed[0]}.")
    return overrides if "recipe" in given else [Override("recipe", "refine"), *overrides]


def from_bundle(values: dict[str, Any], given: set[str]) -> None:
    """Its task, unless `model=` is given; and for the record, its first network."""
    from fundus.inference.bundle import Bundle

    bundle = Bundle.load(Path(values["init"]).expanduser())
    if "model" not in given:
        task = bundle.task.model_dump(mode="json", exclude={"roles"})  # read from the bundle at intake
        values["model"] |= {key: value for key, value in task.items() if f"model.{key}" not in given}
    values |= {key: bundle.provenance["members"][0][key] for key in ("backbone", "preprocess")}
