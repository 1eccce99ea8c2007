"""Whether finished training runs had the same inputs, from the files in their directories."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fundus.config.commands import TrainConfig
from fundus.core.files import compute_fingerprint
from fundus.imaging.digests import compute_sha256
from fundus.inference.bundle import Bundle
from fundus.runs.migration import ChangedDefault, apply_current_defaults, is_migrated, migrate_settings, read_state
from fundus.runs.run_results import RunContext, RunResults, read_run_table

_RESULT_FILES = ("predictions.csv", "context.json", "cohort.csv", "excluded.csv", "history.csv", "ungradable.csv")
# The `data` of a `run.json` concatenates fingerprints of this length: of the target images if the run adapted, of the
# `init` bundle if it had one, and of the rows.
_FINGERPRINT_LENGTH = 16


def find_runs(directory: Path, commands: Container[str]) -> dict[Path, dict[str, Any]]:
    """Return the state of each run of one of `commands` at or below `directory`."""
    states = {file.parent: read_state(file) for file in sorted(directory.rglob("run.json"))}
    return {run: state for run, state in states.items() if state["command"] in commands}


def list_result_files(directory: Path) -> list[Path]:
    return [directory / name for name in _RESULT_FILES]


def compute_results_fingerprint(directory: Path) -> str:
    """Fingerprint every file of a run that a report is drawn from."""
    return compute_fingerprint([compute_sha256(path) for path in list_result_files(directory)])


@dataclass(frozen=True)
class RunInputs:
    directory: Path
    state: dict[str, Any]
    results: RunResults

    @property
    def _context(self) -> RunContext:
        assert self.results.context
        return self.results.context

    @property
    def bundle(self) -> Bundle:
        return self._context.bundle

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Without `datamodule.split_method`, since `has_same_cohort` compares the splits themselves."""
        settings = migrate_settings(self.bundle.provenance["settings"], TrainConfig)
        return settings | {"datamodule": settings["datamodule"] | {"split_method": None}}

    def get_command_settings(self, defaults: Iterable[ChangedDefault]) -> dict[str, Any]:
        """Return `settings` with the current value of each of `defaults`, as the run's command composes them now."""
        return apply_current_defaults(self.settings, defaults) if is_migrated(self.state) else self.settings

    @property
    def fold(self) -> int | None:
        return self.settings["datamodule"]["fold"]

    def has_same_cohort(self, other: "RunInputs") -> bool:
        """Compare images, labels, patient ids and splits, allowing for what differs between folds."""
        if (self.fold is None) != (other.fold is None):
            return False
        same_selection = self._selection_settings == other._selection_settings
        are_sibling_folds = same_selection and self.fold != other.fold
        if are_sibling_folds and not self._test_images.isdisjoint(other._test_images):
            return False
        if self._context.content == other._context.content:
            same_split = self._split_fingerprint == other._split_fingerprint
            return self._row_fingerprint == other._row_fingerprint and (same_split or self.fold != other.fold)
        # Under `datamodule.limit`, each fold uses its own subset of the source.
        is_limited = any(self.settings["datamodule"]["limit"].values())
        return are_sibling_folds and is_limited and self._has_same_shared_rows(other)

    def has_same_initial_weights(self, other: "RunInputs") -> bool:
        return self._initial_weights == other._initial_weights

    def has_same_target(self, other: "RunInputs") -> bool:
        """Folds that adapt to their own test images are compared by the names of their other target images."""
        if self.fold != other.fold and self._adapts_to_test and other._adapts_to_test:
            return self._external_target_images == other._external_target_images
        return self._target_fingerprint == other._target_fingerprint

    def _has_same_shared_rows(self, other: "RunInputs") -> bool:
        if self._source_images != other._source_images:
            return False
        shared_images = self._rows.index.intersection(other._rows.index)
        if not self._rows.loc[shared_images].equals(other._rows.loc[shared_images]):
            return False
        hashes, other_hashes = self._template_hashes, other._template_hashes
        return all(hashes[name] == other_hashes[name] for name in hashes.keys() & other_hashes)

    @property
    def _selection_settings(self) -> object:
        return self.bundle.task, self.settings["datamodule"] | {"fold": None, "batch_size": None}

    @cached_property
    def _rows(self) -> pd.DataFrame:
        return self.results.cohort.set_index("image")[["patient", "label"]].sort_index()

    @cached_property
    def _row_fingerprint(self) -> str:
        return compute_fingerprint(self._rows.to_csv())

    @cached_property
    def _split_fingerprint(self) -> str:
        return compute_fingerprint(sorted(self.results.cohort[["image", "split"]].to_numpy().tolist()))

    @cached_property
    def _test_images(self) -> set[str]:
        return set(self.results.cohort["image"][self.results.cohort["split"] == "test"])

    @cached_property
    def _source_images(self) -> set[str]:
        return {*self._rows.index, *read_run_table(self.directory / "excluded.csv")["image"]}

    @cached_property
    def _template_hashes(self) -> dict[str, int]:
        """Hash the vessel template of each image outside `test`: the run's only record of one image's content."""
        path, cohort = self.directory / "eyes.npy", self.results.cohort
        images, templates = cohort["image"][cohort["split"] != "test"], np.load(path, "r") if path.exists() else ()
        if len(images) != len(templates):
            return {}
        return {image: hash(template.tobytes()) for image, template in zip(images, templates, strict=True)}

    @property
    def _target_fingerprint(self) -> str:
        return self.state["data"][:_FINGERPRINT_LENGTH] if "target" in self.bundle.provenance["images"] else ""

    @property
    def _initial_weights(self) -> tuple[str, str]:
        init_identity = self.state["data"][len(self._target_fingerprint) : -_FINGERPRINT_LENGTH]
        return init_identity, self.state.get("supplementary_data") or ""

    @cached_property
    def _target_rows(self) -> pd.DataFrame:
        return read_run_table(self.directory / "target.csv")

    @property
    def _adapts_to_test(self) -> bool:
        return bool(self._target_fingerprint) and bool((self._target_rows["source"] == "test").any())

    @cached_property
    def _external_target_images(self) -> set[str]:
        return set(self._target_rows["image"][self._target_rows["source"] != "test"])


def assign_group_numbers(
    runs: Sequence[RunInputs], are_compatible: Callable[[RunInputs, RunInputs], bool]
) -> list[int]:
    """Number each run by the first group, counted from 1, with all of whose members it is compatible."""
    groups: dict[int, list[RunInputs]] = {}
    numbers = []
    for run in runs:
        compatible_numbers = (
            number for number, members in groups.items() if all(are_compatible(run, member) for member in members)
        )
        numbers.append(next(compatible_numbers, len(groups) + 1))
        groups.setdefault(numbers[-1], []).append(run)
    return numbers
