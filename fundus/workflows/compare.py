"""`fundus report runs=DIR`: compare finished runs."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fundus.config.base import RUNTIME_SETTINGS
from fundus.config.commands import ReportConfig
from fundus.core.console import print_message
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import compute_fingerprint
from fundus.report.pages.comparison_report import PredictionsByCohort, write_comparison_report
from fundus.runs.migration import ChangedDefault, Format1Inputs, find_used_defaults, is_migrated
from fundus.runs.run_directory import RunDirectory
from fundus.runs.run_inputs import (
    RunInputs,
    assign_group_numbers,
    compute_results_fingerprint,
    find_runs,
    list_result_files,
)
from fundus.runs.run_results import RunResults
from fundus.stats.comparison import Trial

_INTERNAL_SUFFIX = " (internal)"


def compare_runs(config: ReportConfig) -> Path:
    assert config.runs
    states = find_runs(config.runs, ("train", "evaluate"))
    run_names = {
        directory: directory.relative_to(config.runs.parent if directory == config.runs else config.runs).as_posix()
        for directory in states
    }
    runs = {
        directory: RunResults.from_run_directory(directory) for directory, state in states.items() if state["finished"]
    }
    if not runs:
        raise UserError(f"There is no finished run of fundus train or fundus evaluate in {config.runs}.")
    warnings = list(dict.fromkeys(note for run in runs.values() if run.context for note in run.context.notes))
    if unfinished_names := [run_names[directory] for directory in states if directory not in runs]:
        warnings.append(f"Left out, as failed or unfinished: {format_truncated_list(unfinished_names, 50)}.")

    trials: dict[str, Trial] = {}
    cohorts_by_bundle: dict[str, PredictionsByCohort] = defaultdict(dict)
    for directory, run in sorted(runs.items(), key=lambda item: states[item[0]]["command"] != "train"):
        assert run.context
        if len(test_predictions := run.predictions.select_split("test")):
            suffix = _INTERNAL_SUFFIX if run.context.command == "train" else ""
            cohorts_by_bundle[run.context.bundle.identity][run_names[directory] + suffix] = test_predictions
    inputs = [RunInputs(path, states[path], run) for path, run in runs.items() if states[path]["command"] == "train"]
    defaults = find_used_defaults([run.settings for run in inputs if not is_migrated(run.state)])
    if former_rule_runs := [
        run_names[run.directory]
        for run in inputs
        if run.get_command_settings(defaults)["thresholds"]["rule"] != run.settings["thresholds"]["rule"]
        and run.bundle.thresholds
    ]:
        warnings.append(
            "Grouped under the default thresholds.rule, but with thresholds from the former default, youden: "
            f"{format_truncated_list(former_rule_runs, 50)}."
        )
    for directory, trial in _build_trials(inputs, defaults):
        if trials.setdefault(compute_fingerprint([trial.settings, trial.seed, trial.fold]), trial) is not trial:
            warnings.append(f"Left out of the ranking, as a repeat of another run: {run_names[directory]}.")
    externally_evaluated = [
        cohorts
        for cohorts in cohorts_by_bundle.values()
        if not all(name.endswith(_INTERNAL_SUFFIX) for name in cohorts)
    ]

    with RunDirectory("report", config).lock_for_writing() as output:
        result_fingerprints = {
            run_names[directory]: [states[directory]["data"], compute_results_fingerprint(directory)]
            for directory in runs
        }
        format_1_inputs = Format1Inputs(
            compute_fingerprint([(state["id"], state["finished"]) for state in states.values()]),
            [path for directory in runs for path in list_result_files(directory)],
        )
        if not output.bind_and_check_finished(
            compute_fingerprint([result_fingerprints, unfinished_names]), format_1_inputs
        ):
            write_comparison_report(config.out, list(trials.values()), externally_evaluated, warnings, config)
            output.mark_finished()
            print_message(f"{len(runs)} runs are compared in {config.out / 'report.html'}")
    return config.out


def _build_trials(inputs: list[RunInputs], defaults: list[ChangedDefault]) -> Iterator[tuple[Path, Trial]]:
    """Take the settings from each bundle, which stores no paths, and identify distinct inputs by a group number."""
    input_numbers = {
        "cohort": assign_group_numbers(inputs, RunInputs.has_same_cohort),
        "initial weights": assign_group_numbers(inputs, RunInputs.has_same_initial_weights),
        "target images": assign_group_numbers(inputs, RunInputs.has_same_target),
    }
    for index, run in enumerate(inputs):
        settings = dict(flatten_settings(run.get_command_settings(defaults)))
        for key in ("seed", "datamodule.fold", *(f"trainer.{name}" for name in RUNTIME_SETTINGS["trainer"])):
            settings.pop(key, None)
        settings |= {name: str(numbers[index]) for name, numbers in input_numbers.items()}
        yield run.directory, Trial(settings, run.settings["seed"], run.fold, run.results.predictions)


def flatten_settings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the formatted value of each leaf of the nested settings `value`."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from flatten_settings(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, _format_setting(value)


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_setting, value)) or "none"
    if isinstance(value, dict):
        arguments = ", ".join(f"{key} {_format_setting(item)}" for key, item in value.items() if key != "name")
        return f"{value.get('name', '')} ({arguments})".strip() if arguments else value.get("name", "none")
    return value if isinstance(value, str) else json.dumps(value)
