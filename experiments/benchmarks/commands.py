"""Each command's duration with the default model and an empty cache: as a new process, and in-process."""

import subprocess
import time
from pathlib import Path

from experiments.benchmarks.support.common import FUNDUS_SCRIPT, BenchmarkContext, Rows
from fundus.cli.commands import run
from fundus.cli.compose import compose
from fundus.imaging.cache import PixelCache

_SPLITS = ["train", "train", "train", "val", "test"]


def create_cohort(context: BenchmarkContext, image_count: int) -> tuple[list[str], Path]:
    """Link up to `image_count` images into a directory. Return the cohort's overrides and that directory."""
    source_overrides = (
        context.cohort_overrides if context.label_table else context.create_phantoms(context.scale_count(5000, 60))
    )
    table = compose("check", [*source_overrides, "out=unused"]).datamodule.read().table
    rows = table[["_path", "patient", "label"]][:image_count]
    if image_count == 10:  # a random split of so few patients can leave val empty
        patients = table[["_path", "patient", "label"]].drop_duplicates("patient")
        groups = patients.groupby(patients["label"] == "normal")
        rows = patients.assign(split=groups.cumcount().map(dict(enumerate(_SPLITS)))).dropna(subset="split")
    directory = context.work_directory / f"cohort-{image_count}"
    directory.mkdir()
    names = [f"{index}{Path(path).suffix}" for index, path in enumerate(rows["_path"])]
    for name, path in zip(names, rows["_path"], strict=True):
        (directory / name).symlink_to(path)
    rows.drop(columns="_path").assign(image=names).to_csv(directory.with_suffix(".csv"), index=False)
    return ["datamodule=table", f"datamodule.path={directory}.csv", f"datamodule.images={directory}"], directory


def time_command(command: str, overrides: list[str], as_process: bool) -> float:
    PixelCache().delete_contents()
    start = time.perf_counter()
    if as_process:
        subprocess.run([FUNDUS_SCRIPT, command, *overrides], check=True, capture_output=True)
    else:
        run(command, compose(command, overrides))
    return time.perf_counter() - start


def run_cases(context: BenchmarkContext) -> Rows:
    """Training takes one step, so that its duration is the fixed overhead."""
    bundle_override = f"bundle={context.train_bundle('timed')}"
    one_step_overrides = ["trainer.max_epochs=1", "recipe.stages.finetune.epoch_size=16"]
    yield "Command", "Images", "As a process", "In-process"
    for image_count in context.select_cases([5000, 10]):
        data_overrides, directory = create_cohort(context, image_count)
        commands = {
            "train": [*data_overrides, *one_step_overrides, *context.model_overrides],
            "evaluate": [bundle_override, *data_overrides, "shared_ids=false"],
            "predict": [bundle_override, f"images={directory}"],
            "check": data_overrides,
            "report": [f"predictions={directory}-evaluate-False/predictions.csv"],
        }
        if context.tiny:
            commands["evaluate"] += ["figures=false", "gallery=0"]
        if image_count == 10:
            commands["explain"] = [bundle_override, f"images={directory}"]
        for command, overrides in commands.items():
            process_modes = context.select_cases([True, False])
            durations = [
                time_command(command, [*overrides, f"out={directory}-{command}-{as_process}"], as_process)
                for as_process in process_modes
            ]
            yield command, len(list(directory.iterdir())), *(f"{duration:.1f} s" for duration in durations)
