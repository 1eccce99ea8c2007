"""Train each member of the recipe."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from hydra.utils import get_object
from lightning.pytorch.loggers import Logger

from fundus.cohort.findings_matrix import build_auxiliary_targets
from fundus.cohort.sources.custom_source import CustomSource
from fundus.core.console import log_message, print_message
from fundus.core.tables import write_csv
from fundus.training.checkpoint import EpochRow
from fundus.training.data.datamodule import FundusDataModule
from fundus.training.data.dataset import Examples
from fundus.training.hardware.hardware import Hardware
from fundus.training.runner import RecipeRunner
from fundus.training.specs.recipe import MemberRecipe
from fundus.workflows.train.job import TrainingJob

_MAX_EPOCH_LINES = 8  # in the terminal; the log has every epoch


def fit_recipe(job: TrainingJob, hardware: Hardware, logger: Logger) -> RecipeRunner:
    config = job.config
    epoch_count = sum(stage.epochs for member in job.members.values() for stage in member.stages.values())
    runner = RecipeRunner(
        job.targets.task,
        hardware,
        job.images.cache,
        config.out / "checkpoints",
        seed=config.seed,
        settings=config,
        logger=logger,
        on_epoch=partial(_record_history, config.out, epoch_count),
        unlabeled_digests=np.array(job.target_digests, "S32"),
        initial_bundle=config.init,
        datamodule_class=get_datamodule_class(job),
    )
    runner.checkpoint_directory.mkdir(exist_ok=True)
    for name, member in job.members.items():
        runner.fit_member(name, member, build_examples(job, member, "train"), build_examples(job, member, "val"))
    if hardware.rank_count > 1 and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return runner


def get_datamodule_class(job: TrainingJob) -> type[FundusDataModule]:
    source = job.config.datamodule
    target = get_object(source.target) if isinstance(source, CustomSource) else None
    return target if isinstance(target, type) and issubclass(target, FundusDataModule) else FundusDataModule


def build_examples(job: TrainingJob, member: MemberRecipe, split: str) -> Examples:
    task, stages = job.targets.task, member.stages.values()
    table = job.cohort.table[job.cohort.table["split"] == split]
    class_indices = [task.classes.index(name) for name in member.classes]
    hard_findings = {name for stage in stages if stage.hard for name in stage.hard.findings}
    learns_auxiliary = split == "train" and any(stage.auxiliary for stage in stages)
    return Examples(
        digests=np.array(job.images.get_digests(table), "S32"),
        targets=job.targets.build_matrix(table)[:, class_indices],
        findings={name: task.match_finding(table["label"], name) for name in hard_findings},
        auxiliary_targets=build_auxiliary_targets(table, task, member.classes) if learns_auxiliary else None,
    )


def _record_history(run_directory: Path, epoch_count: int, history: list[EpochRow]) -> None:
    write_csv(run_directory / "history.csv", pd.DataFrame(history))
    row = history[-1]
    metrics_text = "  ".join(f"{key} {row[key]:.3f}" for key in ("train/loss", "val/loss", "val/auroc") if key in row)
    throughput = row["train/images_per_second"]
    is_printed = (len(history) - 1) % math.ceil(epoch_count / _MAX_EPOCH_LINES) == 0 or len(history) == epoch_count
    write_message = print_message if is_printed else log_message
    write_message(
        f"{row['member']}, {row['stage']}, epoch {row['epoch']}:  {metrics_text}  ({throughput:.1f} images/s)"
    )
