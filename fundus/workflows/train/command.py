"""`fundus train`. Every check that needs no torch runs before torch is imported."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

from fundus.config.commands import TrainConfig
from fundus.core.console import open_log
from fundus.imaging.cache import PixelCache
from fundus.launchers.worker import run_subprocess
from fundus.runs.run_directory import RunDirectory
from fundus.runs.stored_split import restore_stored_defaults
from fundus.workflows.train.audit_cohort import audit_cohort
from fundus.workflows.train.job import TrainingJob, get_node_rank
from fundus.workflows.train.plan_run import TrainingPlan, plan_run, validate_training_setup
from fundus.workflows.train.prepare_job import prepare_job
from fundus.workflows.train.read_cohort import read_cohort


def train(config: TrainConfig) -> Path:
    """Train, tune on `val`, score `test` and report. Returns the run directory."""
    config = restore_stored_defaults(config)
    run_plan(config, plan_run(config, read_cohort(config)))
    return config.out


def run_plan(config: TrainConfig, plan: TrainingPlan, cache: PixelCache | None = None) -> TrainingPlan:
    """Run the steps after planning, where a sweep's worker starts. Returns the audited plan."""
    config = restore_stored_defaults(config)
    node_index = get_node_rank(config)
    run = RunDirectory("train", config).load_state()
    cache = cache or PixelCache()
    if not run.is_finished:
        validate_training_setup(config, plan)
    with nullcontext(run) if node_index else run.lock_for_writing(), open_log(run.path, enabled=run.is_writable):
        plan = audit_cohort(config, plan, cache)
        if job := prepare_job(config, plan, cache, run, node_index):
            if config.trainer.devices == config.trainer.num_nodes == 1:
                _run_job(job)
            else:
                run_subprocess(partial(_run_job, job), config.out / f".job-{node_index}")
            if run.is_writable:
                run.mark_finished()
    return plan


def _run_job(job: TrainingJob) -> None:
    from fundus.workflows.train.run_job import run_job  # imports torch

    run_job(job)
