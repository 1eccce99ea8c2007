"""Estimate the duration of each epoch of a recipe from short, interleaved timing runs.

Whole runs are hours apart, and CPU speed drifts between them by more than some recipes differ.
"""

import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fundus.cohort.cached_cohort import cache_images
from fundus.config.commands import TrainConfig
from fundus.core.errors import UserError
from fundus.imaging.cache import PixelCache
from fundus.training.data.dataset import Examples
from fundus.training.hardware.hardware import Hardware
from fundus.training.runner import RecipeRunner
from fundus.training.specs.recipe import MemberRecipe
from fundus.training.specs.stage import Stage
from fundus.workflows.train.plan_run import TrainingPlan, plan_run
from fundus.workflows.train.read_cohort import read_cohort

_TIMED_STEP_COUNT = 4


def estimate_epoch_minutes(configs: dict[str, TrainConfig], round_count: int) -> dict[str, pd.DataFrame]:
    """Return for each config a row per planned epoch, with the `minutes` of its training steps."""
    workloads: dict[str, tuple[TrainConfig, TrainingPlan, MemberRecipe, Stage]] = {}
    rows = []
    for recipe, config in configs.items():
        plan, batch_size = plan_run(config, read_cohort(config)), config.datamodule.batch_size
        image_count = int((plan.cohort.table["split"] == "train").sum())
        for member_name, member in plan.members.items():
            for stage_name, stage in member.stages.items():
                if stage.adapt:
                    raise UserError(
                        f"Recipe {recipe} has a domain adaptation stage, which cannot be timed. Set --rounds 0."
                    )
                network_settings = member.backbone, member.preprocess, member.augment
                workload = repr((network_settings, stage.train, stage.keep_early, batch_size, config.trainer))
                workloads.setdefault(workload, (config, plan, member, stage))
                sample_count = batch_size * math.ceil(
                    (stage.epoch_size if isinstance(stage.epoch_size, int) else image_count) / batch_size
                )
                rows += [
                    (recipe, member_name, stage_name, epoch + 1, sample_count, workload)
                    for epoch in range(stage.epochs)
                ]
    rates_by_round = [
        {workload: _measure_rate(*arguments) for workload, arguments in workloads.items()} for _ in range(round_count)
    ]
    table = pd.DataFrame(rows, columns=["recipe", "member", "stage", "epoch", "sample_count", "workload"])
    table["minutes"] = (
        table["sample_count"]
        / [statistics.median(rates[workload] for rates in rates_by_round) for workload in table["workload"]]
        / 60
    )
    return {recipe: table.loc[table["recipe"] == recipe, ["member", "stage", "epoch", "minutes"]] for recipe in configs}


def _measure_rate(config: TrainConfig, plan: TrainingPlan, member: MemberRecipe, stage: Stage) -> float:
    """Return images per second in the second of two short epochs."""
    source = config.datamodule
    sample_count = _TIMED_STEP_COUNT * source.batch_size
    subset = replace(plan.cohort, table=plan.cohort.table.query("split == 'train'")[:sample_count])
    cached = cache_images(subset, PixelCache(), [member.preprocess], source.exclude_poor)
    digests = cached.exclude_unusable(source.exclude_poor).digests.to_numpy("S32")
    targets = (np.indices((len(digests), len(member.classes))).sum(axis=0) % 2).astype(np.float32)
    timed_stage = stage.model_copy(update={"epochs": 2, "epoch_size": sample_count, "distil": None, "hard": None})
    hardware = Hardware.from_settings(config.trainer, source.batch_size, source.num_workers)
    with tempfile.TemporaryDirectory() as directory:
        runner = RecipeRunner(plan.targets.task, hardware, cached.cache, Path(directory))
        timed_member = member.model_copy(update={"stages": {"timed": timed_stage}, "start": None})
        runner.fit_member("timed", timed_member, Examples(digests, targets), Examples(digests[:2], targets[:2]))
    return float(runner.history[-1]["train/images_per_second"])
