"""Make the user's own `_target_` modules usable from a command line."""

import sys
from pathlib import Path

from fundus.cli.commands import CONF
from fundus.cli.overrides import Override
from fundus.core.errors import UserError


def extend_import_path(config_directory: Path | None) -> None:
    """Append, so that a file in these directories cannot shadow an installed package."""
    directories = [Path.cwd()]
    if config_directory:
        directories += [config_directory.resolve(), config_directory.resolve().parent]
    sys.path += [str(directory) for directory in dict.fromkeys(directories) if str(directory) not in sys.path]


def with_custom_datamodule(overrides: list[Override]) -> list[Override]:
    """`datamodule._target_=` implies `datamodule=custom`."""
    keys = {override.key for override in overrides}
    if "datamodule._target_" in keys and "datamodule" not in keys:
        return [Override("datamodule", "custom"), *overrides]
    return overrides


def reject_shadowed_choices(overrides: list[Override], config_directory: Path | None) -> None:
    """Hydra would silently prefer a built-in file to the user's file of the same name."""
    if not config_directory or config_directory.resolve() == CONF:
        return
    for override in overrides:
        for file in (config_directory / override.key).glob("*.yaml"):
            is_chosen = file.stem in (override.text or "").strip("[]").replace(" ", "").split(",")
            if is_chosen and (CONF / override.key / file.name).exists():
                raise UserError(f"{file} has the name of the built-in {override.key}={file.stem}. Rename it.")
