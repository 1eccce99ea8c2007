"""The steps of `fundus train` that need torch."""

import os
from contextlib import nullcontext

from lightning.pytorch.loggers.logger import DummyLogger

from fundus.core.console import open_log, print_message
from fundus.training.hardware.hardware import Hardware
from fundus.training.tracking.loggers import log_results, open_logger
from fundus.workflows.train.export_bundle import export_bundle, score_splits
from fundus.workflows.train.fit_recipe import fit_recipe
from fundus.workflows.train.job import TrainingJob


def run_job(job: TrainingJob) -> None:
    """Every rank trains. Rank 0 alone exports and scores, so that each image counts once."""
    config = job.config
    hardware = Hardware.from_settings(config.trainer, config.datamodule.batch_size, config.datamodule.num_workers)
    is_rank_zero = job.node_rank == 0 and (hardware.rank_count == 1 or os.environ.get("LOCAL_RANK", "0") == "0")
    with (
        open_log(config.out, enabled=is_rank_zero),
        (
            open_logger(config.logger, config.out, job.id, config.dump_shareable_settings())
            if is_rank_zero
            else nullcontext(DummyLogger())
        ) as logger,
    ):
        if is_rank_zero:
            print_message(f"Training on {hardware}.")
        runner = fit_recipe(job, hardware, logger)
        if is_rank_zero:
            exported = export_bundle(job, runner.trained_members, {"hardware": str(hardware)})
            predictions, metrics = score_splits(job, exported)
            for split, split_predictions in predictions.iter_splits():
                if split == "val" or not config.sweep:  # test metrics must not influence a sweep's model selection
                    log_results(logger, split, split_predictions, metrics[split], len(runner.history) + 1)
