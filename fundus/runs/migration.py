"""Migrate a run directory of format 1 to the current format, in memory.

A stored run lacks the settings that were added after it. They are filled in from the schema, so only a default that
changes behavior needs an entry here. `inference.identity` and `training.checkpoint` cover bundles and checkpoints.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fundus.core.files import compute_fingerprint, read_json
from fundus.core.spec import Spec
from fundus.runs.setting_defaults import fill_defaults

FORMAT = 2

SpecT = TypeVar("SpecT", bound=Spec)

_SCORING = ("cohort.csv", "excluded.csv", "predictions.csv", "context.json", "metrics.json", "report.html", "tables")
# Format 1 lists no outputs. These are the ones that each command always wrote.
_FORMAT_1_OUTPUTS = {
    "train": (*_SCORING, "bundle/bundle.json", "bundle/member-0.safetensors"),
    "evaluate": _SCORING,
    "predict": ("predictions.csv",),
    "report": ("report.html", "tables"),
    "join": ("bundle/bundle.json", "bundle/member-0.safetensors"),
}
# Both texts describe the same weights.
_REWORDED_LICENCES = {
    "its authors' terms, at github.com/justinengelmann/RETFound_Green": (
        "its authors' Custom Non-Commercial Research Licence, so not for companies or industry-involved projects"
    ),
}


class ChangedDefault(NamedTuple):
    """A setting for which one command gave `former` in format 1, and gives `current` now."""

    key: str
    former: Any
    current: Any


THRESHOLD_DEFAULTS = (
    ChangedDefault("thresholds.rule", "youden", "referral"),
    ChangedDefault("thresholds.sensitivity", 0.9, None),
)
_RETFOUND_DEFAULTS = (
    ChangedDefault("backbone.arguments", {}, {"global_pool": "avg"}),
    ChangedDefault("backbone.drop_path", 0.0, 0.2),
    ChangedDefault("recipe.stages.finetune.head_lr", 1e-3, None),
    ChangedDefault("recipe.stages.finetune.keep_early", 0.25, 0.0),
    ChangedDefault("recipe.stages.finetune.layer_decay", None, 0.65),
    ChangedDefault("recipe.stages.finetune.optimizer.lr", 2e-5, 3.125e-4),
    ChangedDefault("recipe.stages.finetune.optimizer.weight_decay", 0.01, 0.05),
)
_ABSENT = object()


def read_state(file: Path) -> dict[str, Any]:
    """Return the content of a `run.json` in the current format."""
    state: dict[str, Any] = read_json(file, FORMAT)
    if state["format"] == FORMAT:
        return state
    added_keys = {
        "migrated_from": 1,
        "split_method": "stratified",
        "supplementary_data": None,  # unknown
        "outputs": list(_FORMAT_1_OUTPUTS.get(state["command"], ())),
    }
    return added_keys | state | {"format": FORMAT}


def is_migrated(state: Mapping[str, Any]) -> bool:
    """Whether the run was started in format 1."""
    return "migrated_from" in state


def migrate_settings(settings: dict[str, Any], schema: type[Spec]) -> dict[str, Any]:
    """Return dumped settings of any format in one form, in which equal settings compare equal."""
    migrated: dict[str, Any] = _reword_licences(fill_defaults(settings, schema))
    return migrated


def restore_former_defaults(config: SpecT, state: Mapping[str, Any]) -> SpecT:
    """Return `config` as its command was composed when it started the run of `state`."""
    if not is_migrated(state):
        return config
    stored = migrate_settings(state["experiment"], type(config))
    is_retfound = _get_value(stored, "backbone.title") == "RETFound"
    for key, former, current in THRESHOLD_DEFAULTS + (_RETFOUND_DEFAULTS if is_retfound else ()):
        if _get_value(stored, key) == former and _get_value(config, key) == current:
            config = _replace_value(config, key, former)
    return config


def apply_current_defaults(settings: dict[str, Any], defaults: Iterable[ChangedDefault]) -> dict[str, Any]:
    """Return the `settings` of a migrated run with each former default replaced by the current one."""
    for key, former, current in defaults:
        if _get_value(settings, key) == former:
            settings = _replace_value(settings, key, current)
    return settings


def find_used_defaults(settings: Sequence[dict[str, Any]]) -> list[ChangedDefault]:
    """List the threshold settings that have their current default in any of `settings`."""
    return [
        default
        for default in THRESHOLD_DEFAULTS
        if any(_get_value(values, default.key) == default.current for values in settings)
    ]


class Format1Inputs(NamedTuple):
    """The inputs of a command whose format 1 fingerprint covers less than the current one."""

    fingerprint: str
    files: Iterable[Path]  # those that `fingerprint` does not cover whole

    def match_run(self, directory: Path, state: Mapping[str, Any]) -> bool:
        if not (is_migrated(state) and state["finished"] and state["data"] == self.fingerprint):
            return False
        finish_time = (directory / "run.json").stat().st_mtime_ns
        return all(file.stat().st_mtime_ns <= finish_time for file in self.files if file.is_file())


def compute_metadata_fingerprint(bundle_identity: str, root: Path, names: Sequence[str]) -> str:
    """The format 1 fingerprint of `predict`: the bundle's identity, and each file's size and mtime."""
    metadata: dict[str, tuple[int, int] | None] = dict.fromkeys(names)
    for name in names:
        with suppress(OSError):
            status = os.stat(root / name)
            metadata[name] = status.st_size, status.st_mtime_ns
    return compute_fingerprint([bundle_identity, metadata])


def _reword_licences(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    reworded = {key: _reword_licences(value) for key, value in values.items()}
    if isinstance(licence := reworded.get("licence"), str):
        reworded["licence"] = _REWORDED_LICENCES.get(licence, licence)
    return reworded


def _get_value(settings: Any, dotted_key: str) -> Any:
    for name in dotted_key.split("."):
        settings = settings.get(name, _ABSENT) if isinstance(settings, dict) else getattr(settings, name, _ABSENT)
    return settings


def _replace_value(settings: Any, dotted_key: str, value: Any) -> Any:
    name, _, inner_key = dotted_key.partition(".")
    update = {name: _replace_value(_get_value(settings, name), inner_key, value) if inner_key else value}
    return settings | update if isinstance(settings, dict) else settings.model_copy(update=update)
