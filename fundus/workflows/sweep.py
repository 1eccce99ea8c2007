"""`fundus train -m`: check every job here, then run those that are left."""

from collections.abc import Sequence
from functools import partial

from fundus.config.commands import TrainConfig
from fundus.core.console import mute_console, print_message
from fundus.core.errors import UserError, format_truncated_list
from fundus.imaging.cache import PixelCache
from fundus.launchers.scheduler import SweepJob, launch_jobs
from fundus.runs.run_directory import RunDirectory
from fundus.workflows.train.audit_cohort import audit_cohort
from fundus.workflows.train.command import run_plan
from fundus.workflows.train.plan_run import MemberRecipes, TrainingPlan, plan_run
from fundus.workflows.train.prepare_job import prepare_job
from fundus.workflows.train.read_cohort import CohortReader, read_cohort


def sweep(configs: Sequence[TrainConfig]) -> None:
    """A failed job does not stop the others."""
    failures, sweep_jobs, weights = {}, [], WeightPrefetcher()
    reader, cache = CohortReader(), PixelCache()
    for number, config in enumerate(configs):
        try:
            with mute_console(number > 0):
                plan, run = check_job(config, plan_run(config, read_cohort(config, reader)), cache)
            if not run.is_finished:
                weights.fetch_weights(plan.members)
                sweep_jobs.append(
                    SweepJob.from_members(config, run.input_fingerprint, plan.members, partial(run_plan, config, plan))
                )
        except UserError as error:
            failures[config.out.name] = str(error)
            print_message(f"Job {config.out.name} cannot run: {error}")
    print_message(
        f"{len(configs)} jobs: {len(sweep_jobs)} to run, "
        f"{len(configs) - len(sweep_jobs) - len(failures)} already finished."
    )
    require_no_failures(failures | launch_jobs(sweep_jobs), len(configs))


def check_job(config: TrainConfig, plan: TrainingPlan, cache: PixelCache) -> tuple[TrainingPlan, RunDirectory]:
    """Raise what the job would raise before training, and fill the cache. Returns the audited plan and its run."""
    run = RunDirectory("train", config).load_state()
    if not run.is_finished:
        from fundus.training.preflight import validate_components  # imports torch

        validate_components(config, config.logger, plan.targets.task, plan.members.values())
    plan = audit_cohort(config, plan, cache)
    prepare_job(config, plan, cache, run)
    return plan, run


def require_no_failures(failures: dict[str, str], jobs: int) -> None:
    if failures:
        raise UserError(
            f"{len(failures)} of {jobs} jobs failed: {format_truncated_list(failures)}. "
            "The same command tries them again."
        )


class WeightPrefetcher:
    """Brings pretrained weights into Hugging Face's cache, so that jobs need no network."""

    def __init__(self) -> None:
        self._tried: set[tuple[str, int]] = set()

    def fetch_weights(self, members: MemberRecipes) -> None:
        for member in members.values():
            if (
                member.backbone.pretrained
                and member.init is None
                and (key := (member.backbone.weights or member.backbone.name, member.preprocess.size))
                not in self._tried
            ):
                from fundus.models.pretrained import create_network  # imports torch

                create_network(member.backbone, member.preprocess.size, 1)
                self._tried.add(key)
