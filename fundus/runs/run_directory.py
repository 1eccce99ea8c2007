"""The `out` directory, which is bound to one experiment and one input fingerprint, and has one writing process."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import yaml

from fundus.config.base import RunConfig
from fundus.core.console import print_message
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import write_atomic, write_json
from fundus.core.walk import RUN_OUTPUT_NAMES
from fundus.runs.locking import acquire_lock
from fundus.runs.migration import (
    FORMAT,
    Format1Inputs,
    is_migrated,
    migrate_settings,
    read_state,
    restore_former_defaults,
)
from fundus.runs.outputs import archive_outputs, find_missing_outputs, list_outputs
from fundus.stats.settings import AnalysisConfig

# Commands that run again in the same `out` when their inputs change. The other commands raise an error.
_REPEATABLE_COMMANDS = ("check", "report", "explain")


class RunDirectory:
    """The state (`run.json`), the lock and the output files of one run of `command`."""

    def __init__(self, command: str, config: RunConfig, outputs: Sequence[str] = ()) -> None:
        self.command, self.config, self.path = command, config, config.out
        self.outputs = (*RUN_OUTPUT_NAMES, *outputs)
        self.state: dict[str, Any] = {}
        self.input_fingerprint = ""  # the last argument of `bind_inputs`
        # A fingerprint of further inputs. It is not compared if the stored one is None.
        self.supplementary_fingerprint = ""
        self.is_writable = False  # whether this process holds the lock and may write
        self._missing_outputs: list[str] = []
        self._locks = ExitStack()

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to compute. Deleted outputs are computed again, except those of `train`."""
        return bool(self.state.get("finished")) and (self.command == "train" or not self._missing_outputs)

    def load_state(self) -> "RunDirectory":
        """Load and validate the stored state as `lock_for_writing` does, without locking the directory."""
        self._validate_state()
        return self

    @contextmanager
    def lock_for_writing(self) -> Iterator["RunDirectory"]:
        """Validate and lock the directory. That of a finished run is locked only if it has to change."""
        self._validate_state()
        with self._locks:
            if not self.state.get("finished"):
                self.acquire_lock()
            if not self.state.get("finished"):
                self._start_run()
            yield self

    def acquire_lock(self) -> None:
        """Lock the directory until `lock_for_writing` exits, and reload the state, which may have changed."""
        self._locks.close()
        self.path.mkdir(parents=True, exist_ok=True)
        self._locks.enter_context(acquire_lock(self.path))
        self._validate_state()

    def bind_and_check_finished(self, input_fingerprint: str, format_1_inputs: Format1Inputs | None = None) -> bool:
        """Bind the run to `input_fingerprint`, and return whether it is finished for those inputs."""
        is_reusable = self.is_finished and not self.list_changed_settings()
        if is_reusable and format_1_inputs and format_1_inputs.match_run(self.path, self.state):
            input_fingerprint = format_1_inputs.fingerprint
        self.bind_inputs(input_fingerprint)
        if self.is_finished:
            print_message(f"{self.path} holds this run, finished. Nothing was changed.")
        return self.is_finished

    def bind_inputs(self, input_fingerprint: str) -> None:
        """Record `input_fingerprint`. Results of other inputs are refused or archived, and never overwritten."""
        self.input_fingerprint = input_fingerprint
        if self._is_outdated():
            self.acquire_lock()
            if self._is_outdated():
                self._archive_results()
        if self.is_writable:
            self.update_state(data=input_fingerprint, supplementary_data=self.supplementary_fingerprint)

    def write_config(self, **derived_settings: Any) -> None:
        """Write `config.yaml`, with `derived_settings` (those that depend on the data) under the key `chosen`."""
        resolved_settings = self.config.model_dump(mode="json")
        if derived_settings:
            resolved_settings["chosen"] = derived_settings
        write_atomic(self.path / "config.yaml", yaml.safe_dump(resolved_settings, sort_keys=False, allow_unicode=True))

    def mark_finished(self, editable_outputs: Sequence[str] = ()) -> None:
        """`editable_outputs` are recorded like the others, but are the user's to edit, and are never archived."""
        self.update_state(finished=True, outputs=list_outputs(self.path, [*self.outputs, *editable_outputs]))

    @property
    def has_results(self) -> bool:
        """Whether the directory has results or checkpoints. One that failed before its first epoch can be reused."""
        if self.state.get("command") == "predict" and (self.path / "predictions.csv").exists():
            return True
        checkpoint_patterns = ("checkpoints/member-*", "jobs/*/*/member-*")
        return bool(self.state.get("finished")) or any(any(self.path.glob(pattern)) for pattern in checkpoint_patterns)

    def _is_outdated(self) -> bool:
        """Whether stored results have to be computed again. Raises if the command does not permit that."""
        if not self.has_results:
            return False
        is_supplement_changed = self.state.get("supplementary_data") not in (None, self.supplementary_fingerprint)
        inputs_changed = self.state["data"] != self.input_fingerprint or is_supplement_changed
        if inputs_changed and self.command not in _REPEATABLE_COMMANDS:
            inputs = "the inputs" if self.command == "train" else "the inputs, or the bundle,"
            raise UserError(f"{self.path} holds a run on other data: {inputs} have changed. Give another out=.")
        if self._missing_outputs and self.command == "train":
            raise UserError(
                f"{self.path} holds this run, finished, but these outputs were deleted: "
                f"{format_truncated_list(self._missing_outputs)}."
                "\nRestore them, or give another out= to train again. The report alone can be drawn again with "
                f"fundus report predictions={self.path / 'predictions.csv'}; gallery=0 accepts a deleted errors.html."
            )
        return inputs_changed or bool(self._missing_outputs) or any(self.list_changed_settings())

    def _archive_results(self) -> None:
        if self._missing_outputs:
            print_message(
                f"{self.path} lacks {format_truncated_list(self._missing_outputs)}, "
                f"so fundus {self.command} runs again."
            )
        # If the process is killed while moving files, the next one finds outputs missing and archives the rest.
        if list_outputs(self.path, self.outputs):
            print_message(f"The earlier results were moved to {archive_outputs(self.path, self.outputs)}")
        self.state["finished"], self._missing_outputs = False, []
        self._start_run()

    def list_changed_settings(self) -> list[str]:
        """Describe each setting in which the stored run differs from `config`."""
        requested = restore_former_defaults(self.config, self.state).dump_experiment_settings()
        schema = type(self.config)
        stored = migrate_settings(self.state["experiment"], schema)
        return list(_describe_differences(stored, migrate_settings(requested, schema)))

    def _validate_state(self) -> None:
        state_path = self.path / "run.json"
        if not state_path.exists():
            if existing_outputs := [name for name in self.outputs if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} is not a run directory, "
                    f"but contains {format_truncated_list(existing_outputs)}. Give another out=."
                )
            return
        self.state = read_state(state_path)
        self._update_missing_outputs()
        if self.has_results and self.state["command"] != self.command:
            raise UserError(f"{self.path} holds a run of fundus {self.state['command']}. Give another out=.")
        # Correcting a table often requires a new setting, such as a label map, so `check` accepts any.
        if self.has_results and self.command != "check" and (changes := self.list_changed_settings()):
            message = f"{self.path} holds another experiment: {format_truncated_list(changes)}.\nGive another out=."
            if self.is_finished and all(change.split()[0] in AnalysisConfig.model_fields for change in changes):
                message += (
                    f" To only draw the report again, use fundus report predictions={self.path / 'predictions.csv'}."
                )
            raise UserError(message)

    def _update_missing_outputs(self) -> None:
        missing_outputs = find_missing_outputs(self.path, self.state) if self.state["finished"] else []
        if getattr(self.config, "gallery", None) == 0:  # errors.html has patient images, so users may have to delete it
            missing_outputs = [name for name in missing_outputs if name != "errors.html"]
        if missing_outputs and not list_outputs(self.path, self.outputs):  # every output was deleted
            self.state["finished"], missing_outputs = False, []
        self._missing_outputs = missing_outputs

    def _start_run(self) -> None:
        self.is_writable = True
        experiment = self.config.dump_experiment_settings()
        if self.state.get("command") != self.command or self.list_changed_settings():
            self.state = {"format": FORMAT, "command": self.command, "id": uuid.uuid4().hex[:12]}
            self.update_state(experiment=experiment, data=None, finished=False)
        elif is_migrated(self.state) and not self.has_results:  # everything is computed with the current defaults
            del self.state["migrated_from"]
            self.update_state(experiment=experiment)
        # Delete the temporary files of a killed process. Not recursive: a subdirectory may hold another active run.
        for directory in (self.path, *(self.path / name for name in RUN_OUTPUT_NAMES)):
            for partial_path in directory.glob(".*.partial"):
                partial_path.unlink()
        self.write_config()

    def update_state(self, **changes: Any) -> None:
        self.state |= changes
        write_json(self.path / "run.json", self.state)


def _describe_differences(stored: Any, requested: Any, key: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(requested, dict):
        for name in stored | requested:
            yield from _describe_differences(stored.get(name), requested.get(name), f"{key}.{name}".lstrip("."))
    elif stored != requested:
        yield f"{key} was {stored} and is now {requested}"
