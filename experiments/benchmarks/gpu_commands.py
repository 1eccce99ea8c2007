"""Whole commands on a GPU against plain timm scripts: the default recipe, a five-fold sweep, and `predict`."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import cv2
import pandas as pd

from experiments.benchmarks.support.common import FUNDUS_SCRIPT, GPU_OVERRIDES, BenchmarkContext, Rows, run_in_process
from fundus.cli.compose import compose
from fundus.core.parallel import map_in_threads
from fundus.imaging.cache import PixelCache
from fundus.inference.bundle import Bundle
from fundus.workflows.train.plan_run import plan_run
from fundus.workflows.train.read_cohort import read_cohort


class CommandResult(NamedTuple):
    seconds: float
    training_seconds: float  # from "Training on" to the last epoch's line: setup, steps, validation and checkpoints
    lines: list[str]


def time_command(context: BenchmarkContext, script: Path, *arguments: object) -> CommandResult:
    environment, start = os.environ | {"PYTHONUNBUFFERED": "1"}, time.perf_counter()
    if context.tiny:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run_in_process(script, *arguments)
        seconds = time.perf_counter() - start
        return CommandResult(seconds, seconds, output.getvalue().splitlines())
    command = [sys.executable, script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        timed_lines = [(time.perf_counter(), line.strip()) for line in process.stdout]
    seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    timestamps = [
        timestamp for timestamp, line in timed_lines if line.startswith("Training on") or "epoch " in line
    ] or [0]
    return CommandResult(seconds, timestamps[-1] - timestamps[0], [line for _, line in timed_lines])


def write_plain_table(context: BenchmarkContext, overrides: list[str], run_directory: Path) -> Path:
    """The run's images, split and targets, with the images preprocessed and saved as JPEG for the baseline."""
    config = compose("train", overrides)
    plan, cache = plan_run(config, read_cohort(config)), PixelCache()
    splits = pd.read_csv(run_directory / "cohort.csv", dtype=str, index_col="image")["split"]
    rows = plan.cohort.table[plan.cohort.table["image"].isin(splits.index)]
    entries, partition = (
        cache.fill_partitions(list(map(Path, rows["_path"])), [config.preprocess]),
        cache.get_partition(config.preprocess),
    )

    def save_image(digest: str) -> Path:
        path = context.work_directory / f"{digest}.jpg"
        return (
            path
            if path.exists()
            else context.save_jpeg(digest, cv2.cvtColor(partition.read_pixels(digest), cv2.COLOR_RGB2BGR))
        )

    table = pd.DataFrame(plan.targets.build_matrix(rows), columns=[f"y_{name}" for name in plan.targets.task.classes])
    table["file"] = list(map_in_threads(save_image, [entry.digest for entry in entries]))
    table["split"] = splits[rows["image"]].to_numpy()
    table.to_csv(path := context.work_directory / f"plain-{run_directory.name}.csv", index=False)
    return path


def time_plain_training(context: BenchmarkContext, overrides: list[str], tables: list[Path]) -> CommandResult:
    config = compose("train", overrides)
    options = ["--epochs", config.trainer.max_epochs or config.recipe.stages["finetune"].epochs]
    if config.backbone.pretrained:
        options.append("--pretrained")
    return time_command(
        context, Path(__file__).parent / "support/plain_training.py", config.backbone.name, *tables, *options
    )


def format_row(title: str, seconds: float, baseline_seconds: float) -> list[str]:
    return [title, f"{seconds:.1f} s", f"{baseline_seconds:.1f} s", f"{baseline_seconds / seconds:.1f}"]


def run_cases(context: BenchmarkContext) -> Rows:
    yield "Case", "fundus", "Plain script", "Ratio"
    overrides = [*context.cohort_overrides, "model=multilabel", *context.model_overrides]
    if not context.tiny:
        overrides += GPU_OVERRIDES
    yield from measure_training(context, overrides)
    yield from measure_sweep(context, overrides)
    yield from measure_prediction(context, context.work_directory / "default/bundle")


def measure_training(context: BenchmarkContext, overrides: list[str]) -> Rows:
    run_directory = context.work_directory / "default"
    result = time_command(context, FUNDUS_SCRIPT, "train", *overrides, f"out={run_directory}")
    baseline = time_plain_training(context, overrides, [write_plain_table(context, overrides, run_directory)])
    auroc = json.loads((run_directory / "metrics.json").read_text())["test"]["overall"]["auroc"]["value"]
    yield format_row("Default recipe: training", result.training_seconds, baseline.training_seconds)
    yield format_row("Default recipe: whole command, empty cache", result.seconds, baseline.seconds)
    yield "Default recipe: test AUROC", f"{auroc:.3f}", baseline.lines[-1].split()[-1], ""


def measure_sweep(context: BenchmarkContext, overrides: list[str]) -> Rows:
    fold_count = context.scale_count(5)
    sweep = ["-m", *overrides, f"datamodule.fold=range({fold_count})", f"out={context.work_directory / 'folds'}"]
    result = time_command(context, FUNDUS_SCRIPT, "train", *sweep)
    tables = [
        write_plain_table(context, overrides, run) for run in sorted((context.work_directory / "folds").glob("[!.]*/"))
    ]
    yield format_row(
        "Five folds: whole command", result.seconds, time_plain_training(context, overrides, tables).seconds
    )


def measure_prediction(context: BenchmarkContext, bundle: Path) -> Rows:
    image_count, member = context.scale_count(5000), Bundle.load(bundle).members[0]
    images = context.link_copies(context.originals, image_count)
    result = time_command(
        context,
        FUNDUS_SCRIPT,
        "predict",
        f"bundle={bundle}",
        f"images={images}",
        f"out={context.work_directory / 'screened'}",
    )
    script = [Path(__file__).parent / "support/plain_screening.py", member.architecture.name]
    script += [member.preprocess.size, images, context.work_directory / "plain.csv"]
    for title, options in context.select_cases([("full-size decoding", []), ("reduced decoding", ["--draft"])]):
        baseline = time_command(context, *script, *options)
        yield format_row(
            f"predict, {image_count:,} camera originals, against {title}", result.seconds, baseline.seconds
        )
