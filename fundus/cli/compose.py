"""Overrides into a command's config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fundus.cli.commands import typed_config
from fundus.cli.overrides import expand
from fundus.cli.values import compose_values, name_job


def compose(command: str, arguments: Sequence[str] = (), config_dir: Path | None = None) -> Any:
    """The typed config that `fundus COMMAND ARGUMENTS` would run, for use from Python."""
    return compose_jobs(command, list(arguments), False, config_dir)[0]


def compose_jobs(command: str, arguments: list[str], sweep: bool, config_dir: Path | None) -> list[Any]:
    """Every job's config, so that a mistake in the last job stops the first."""
    if command == "reproduce":
        from fundus.cli.study import compose_study

        return [compose_study(arguments, config_dir)]
    jobs = expand(arguments, sweep)
    composed = [compose_values(command, overrides, config_dir) for overrides in jobs]
    if command == "train":
        for values, overrides in zip(composed, jobs, strict=True):
            name_job(values, overrides, sweep)
    return [typed_config(command, values) for values in composed]
