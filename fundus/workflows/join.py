"""`fundus join`: the runs of a K-fold sweep as one bundle."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import safetensors.numpy

from fundus.config.base import JoinConfig
from fundus.core.console import print_message
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import compute_fingerprint
from fundus.inference.bundle import Bundle, Member
from fundus.runs.migration import THRESHOLD_DEFAULTS, ChangedDefault, find_used_defaults, is_migrated
from fundus.runs.run_directory import RunDirectory
from fundus.runs.run_inputs import RunInputs, compute_results_fingerprint, find_runs
from fundus.runs.run_results import RunResults
from fundus.stats.decisions.thresholds import choose_thresholds
from fundus.stats.predictions import Predictions
from fundus.stats.probabilities import Calibration
from fundus.stats.settings import ThresholdRule
from fundus.workflows.steps.overlap import merge_overlap_records


def join(config: JoinConfig) -> Path:
    """Returns the output directory, whose `bundle` averages the runs' calibrated logits."""
    inputs = _load_finished_runs(config.runs)
    run_directories = [run.directory for run in inputs]
    bundles = {run: Bundle.load(run / "bundle") for run in run_directories}
    current_settings = [run.settings for run in inputs if not is_migrated(run.state)]
    defaults = find_used_defaults(current_settings) if current_settings else THRESHOLD_DEFAULTS
    _require_one_experiment(inputs, defaults)
    with RunDirectory("join", config).lock_for_writing() as output:
        output.supplementary_fingerprint = compute_fingerprint(
            [compute_results_fingerprint(run) for run in run_directories]
        )
        if output.bind_and_check_finished(compute_fingerprint([bundle.identity for bundle in bundles.values()])):
            return config.out
        first_bundle, bundle_directory = bundles[run_directories[0]], config.out / "bundle"
        sources = [(run, bundle, member) for run, bundle in bundles.items() for member in bundle.members]
        val_predictions = Predictions.from_parts([run.results.predictions.select_split("val") for run in inputs])
        recipes = [recipe for bundle in bundles.values() for recipe in bundle.provenance["members"]]
        threshold_settings = inputs[0].get_command_settings(defaults)["thresholds"]
        settings = first_bundle.provenance["settings"] | {"thresholds": threshold_settings}
        provenance = {"settings": settings, "members": recipes, "joined": len(run_directories)}
        Bundle(
            task=first_bundle.task,
            members=tuple(
                _store_calibrated_member(*source, bundle_directory, index) for index, source in enumerate(sources)
            ),
            thresholds=choose_thresholds(val_predictions, ThresholdRule.parse(threshold_settings)),
            scope=first_bundle.scope,
            provenance=first_bundle.provenance | provenance,
        ).save(bundle_directory)
        merge_overlap_records(run_directories, config.out)
        output.mark_finished()
        print_message(
            f"{len(run_directories)} runs are joined in {bundle_directory}. "
            "Test it only on patients that none of them was trained or tuned on."
        )
    return config.out


def _load_finished_runs(directory: Path) -> list[RunInputs]:
    states = find_runs(directory, ("train",))
    if unfinished := [run.name for run, state in states.items() if not state["finished"]]:
        raise UserError(f"{directory} has unfinished runs: {format_truncated_list(unfinished)}. Run their sweep again.")
    if len(states) < 2:
        raise UserError(f"{directory} has fewer than two runs of fundus train. Give the directory of a sweep.")
    return [RunInputs(run, state, RunResults.from_run_directory(run)) for run, state in states.items()]


def _require_one_experiment(inputs: list[RunInputs], defaults: Sequence[ChangedDefault]) -> None:
    def get_experiment(run: RunInputs) -> object:
        ignored = {"seed": None, "trainer": None, "datamodule": run.settings["datamodule"] | {"fold": None}}
        return run.bundle.task, run.get_command_settings(defaults) | ignored, run.bundle.provenance.get("rules")

    for first, second in combinations(inputs, 2):
        if get_experiment(first) != get_experiment(second):
            difference = "settings"
        elif not first.has_same_cohort(second):
            difference = "images, labels, patient ids or splits"
        elif not first.has_same_initial_weights(second):
            difference = "initial weights (init or backbone.weights)"
        elif not first.has_same_target(second):
            difference = "target images (target.path)"
        else:
            continue
        raise UserError(
            "Only runs that differ in their fold or seed can be joined, but "
            f"{first.directory.name} and {second.directory.name} have different {difference}."
        )


def _store_calibrated_member(run: Path, bundle: Bundle, member: Member, bundle_directory: Path, index: int) -> Member:
    """Store `member` with the calibration folded into its head, which is exact because both are linear."""
    calibrations = [bundle.calibration.get(name, Calibration()) for name in member.classes]
    coefficients = [(calibration.slope, calibration.intercept) for calibration in calibrations]
    slope, intercept = np.array(coefficients, np.float32).T
    weights = safetensors.numpy.load(member.read_weights(run / "bundle"))
    weights["head.weight"] = slope[:, None] * weights["head.weight"]
    weights["head.bias"] = slope * weights["head.bias"] + intercept
    return Member.save_weights(
        bundle_directory, index, safetensors.numpy.save(weights), **member.model_dump(exclude={"weights", "sha256"})
    )
