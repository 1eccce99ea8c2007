"""The split method and the defaults of a stored run, so that the same command reproduces the run."""

from pathlib import Path
from typing import Any

import yaml

from fundus.cohort.cohort import Cohort
from fundus.cohort.splits.split_assignment import SplitMethod
from fundus.config.commands import EvaluateConfig, TrainConfig
from fundus.runs.migration import is_migrated, read_state, restore_former_defaults
from fundus.runs.run_directory import RunDirectory
from fundus.runs.run_results import read_run_table


def restore_stored_defaults(config: TrainConfig) -> TrainConfig:
    """Return `config` with the defaults that the run in `out` was started with, so that it resumes unchanged."""
    run = _inspect_output_directory(config)
    return restore_former_defaults(config, run.state) if run.has_results else config


def resolve_split_method(config: TrainConfig | EvaluateConfig, cohort: Cohort, model_run: Path | None) -> SplitMethod:
    """Return `datamodule.split_method` or, if it is null, the method of a run whose split this one must match.

    That is the run in `out`, another job of its sweep, or `model_run` (the bundle's run) if it split `cohort`.
    """
    if config.datamodule.split_method:
        return config.datamodule.split_method
    run = _inspect_output_directory(config)
    if run.state.get("data") and run.state["command"] == run.command and not run.list_changed_settings():
        return _get_method(run.state)
    if isinstance(config, TrainConfig) and config.sweep and (state := _find_sweep_state(config.out.parent)):
        return _get_method(state)
    if model_run and (state := _read_started_state(model_run)) and state["command"] == "train":
        used_rows = read_run_table(model_run / "cohort.csv")
        if len(used_rows.merge(cohort.table[["image", "patient"]])) > len(used_rows) / 2:
            return _get_method(state)
    return "stable"


def record_split_method(run: RunDirectory, method: SplitMethod) -> None:
    """Call this before the run is bound to its data."""
    if run.is_writable:
        run.update_state(split_method=method)


def is_finished_legacy_run(config: TrainConfig | EvaluateConfig) -> bool:
    """Whether `out` holds a finished run of a version that required no statement about patient overlap."""
    run = _inspect_output_directory(config)
    return run.is_finished and is_migrated(run.state)


def _inspect_output_directory(config: TrainConfig | EvaluateConfig) -> RunDirectory:
    return RunDirectory("train" if isinstance(config, TrainConfig) else "evaluate", config).load_state()


def _read_started_state(directory: Path) -> dict[str, Any]:
    """Return the content of `run.json`, or an empty dict if there is no run that was bound to its data."""
    state = read_state(directory / "run.json") if (directory / "run.json").is_file() else {}
    return state if state.get("data") else {}


def _get_method(state: dict[str, Any]) -> SplitMethod:
    return state["split_method"]


def _find_sweep_state(sweep_directory: Path) -> dict[str, Any]:
    """Return the run state of the sweep's first started job whose `datamodule.split_method` is null, or `{}`."""
    for config_path in sorted(sweep_directory.glob("*/config.yaml")):
        if (state := _read_started_state(config_path.parent)) and state["command"] == "train":
            settings = yaml.safe_load(config_path.read_text("utf-8"))
            if settings["sweep"] and not settings["datamodule"].get("split_method"):
                return state
    return {}
