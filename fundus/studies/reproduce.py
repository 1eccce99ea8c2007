"""`fundus reproduce`: validate the study, run its unfinished jobs, and write the paper's tables and figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fundus.audit import deduplication
from fundus.cohort.cached_cohort import CachedCohort, cache_images
from fundus.cohort.label_validation import require_defined_labels
from fundus.cohort.sources.source import exclude_duplicate_rows
from fundus.cohort.targets import MissingFindingsError
from fundus.config.commands import TrainConfig
from fundus.core.console import mute_console, print_message, show_table
from fundus.core.errors import UserError
from fundus.core.tables import write_csv
from fundus.imaging.cache import PixelCache
from fundus.launchers.scheduler import SweepJob, launch_jobs
from fundus.runs.run_directory import RunDirectory
from fundus.studies.cell_query import RunKey
from fundus.studies.config import ReproduceConfig
from fundus.studies.extra_outputs import ExtraOutputs, train_and_score_extras
from fundus.studies.measures import validate_study_metrics
from fundus.studies.results import StudyResults
from fundus.studies.study_report import write_study_report
from fundus.workflows.steps.cohort_preparation import replace_key_in_errors, require_readable_images
from fundus.workflows.steps.evaluation_rows import assign_all_to_test
from fundus.workflows.sweep import WeightPrefetcher, check_job, require_no_failures
from fundus.workflows.train.audit_cohort import audit_cohort
from fundus.workflows.train.plan_run import TrainingPlan, plan_run
from fundus.workflows.train.read_cohort import CohortReader, read_cohort


@dataclass(frozen=True)
class StudyJob:
    config: TrainConfig
    plan: TrainingPlan
    extras: ExtraOutputs
    is_planned: bool  # False if `plan` is that of another seed

    @property
    def is_trained(self) -> bool:
        return RunDirectory("train", self.config).load_state().is_finished


def reproduce(config: ReproduceConfig) -> Path:
    """Return the study's output directory. A failed job raises UserError only after the report is written."""
    validate_study_metrics(config.study)
    reader, cache = CohortReader(), PixelCache()
    external = _load_external_cohort(config, reader, cache)
    outputs = ["jobs", "scores", "external.csv", "claims.csv", *(f"{name}.csv" for name in config.study.tables)]
    with RunDirectory("reproduce", config, outputs).lock_for_writing():
        if external and any(
            run.adapts_to_external for run in config.runs
        ):  # with no labels, so none can reach training
            unlabeled_table = external.table[["_path", "patient"]].rename(columns={"_path": "image"})
            write_csv(config.out / "external.csv", unlabeled_table)
        plans = _plan_runs(config, reader, cache)
        jobs = {
            job.out.name: StudyJob(
                job, plan, ExtraOutputs.from_job(config, run, job, external), job is config.runs[run].jobs[0]
            )
            for run, plan in plans.items()
            for job in config.runs[run].jobs
        }
        job_list = list(jobs.values())
        _print_job_table(config, job_list)
        _fetch_weights([job for job in job_list if not job.is_trained])
        failures = launch_jobs(list(_iter_pending_jobs(job_list, reader, cache)))
        extras = {name: job.extras for name, job in jobs.items()}
        failures = {
            name: "The job was interrupted while scoring." for name in extras if extras[name].list_missing_files()
        } | failures
        write_study_report(StudyResults(config, plans, extras, failures))
    require_no_failures(failures, len(job_list))
    return config.out


def _load_external_cohort(config: ReproduceConfig, reader: CohortReader, cache: PixelCache) -> CachedCohort | None:
    """Load the second cohort, without the patients that are also in the first. Return None if no table uses it."""
    if not (source := config.settings.external):
        return None
    if not any(
        query.on == "external" or query.run.trains_on_external or query.run.adapts_to_external
        for query in config.study.list_queries()
    ):
        print_message("None of the selected tables uses the second cohort (external).")
        return None
    with replace_key_in_errors("external"):
        # With a stratified `limit`, a small sample keeps the class proportions.
        split_method = source.split_method or "stratified"
        full_cohort = source.read()
        cohort = exclude_duplicate_rows(
            source.limit.apply_split_limits(assign_all_to_test(full_cohort), source.split_seed, split_method)
        )
        scoring_jobs = [
            config.runs[query.run].jobs[0] for query in config.study.list_queries() if query.on == "external"
        ]
        training_jobs = [run_configs.jobs[0] for run, run_configs in config.runs.items() if run.trains_on_external]
        for job in {job.out: job for job in [*scoring_jobs, *training_jobs]}.values():
            if not RunDirectory("train", job).load_state().is_finished:
                require_defined_labels(full_cohort, job.model.task, source, config.out)
        cached = cache_images(
            cohort,
            cache,
            [
                preprocess
                for job in scoring_jobs
                for preprocess in (job.preprocess, deduplication.DUPLICATE_SEARCH_PREPROCESS)
            ],
        )
        require_readable_images(cached, source)
    if not scoring_jobs:
        return cached
    first_cohort = cache_images(
        reader.read_source(scoring_jobs[0].datamodule), cache, [deduplication.DUPLICATE_SEARCH_PREPROCESS]
    )
    overlapping_rows = deduplication.find_cohort_overlap(cached, first_cohort)["a"]
    cohort = deduplication.exclude_patients_of_rows(cohort, overlapping_rows, "also in the first cohort")
    if cohort.table.empty:
        raise UserError(f"Every patient of {cohort.source} is also in the first cohort, so it is not external.")
    return cached.replace_cohort(cohort).exclude_unusable(source.exclude_poor)


def _plan_runs(config: ReproduceConfig, reader: CohortReader, cache: PixelCache) -> dict[RunKey, TrainingPlan]:
    """Plan the runs that need training. A `data:second` run is skipped if its cohort lacks the required findings."""
    plans: dict[RunKey, TrainingPlan] = {}
    skip_reasons: set[str] = set()
    queries = [query for query in config.study.list_queries() if config.settings.external or query.on != "external"]
    for run in dict.fromkeys(query.run for query in queries if not query.is_static):
        try:
            first_job = config.runs[run].jobs[0]
            plans[run] = plan_run(first_job, read_cohort(first_job, reader))
        except MissingFindingsError as error:
            if not run.trains_on_external:
                raise UserError(f"The cohort lacks what the study {config.study.name} needs. {error}") from None
            skip_reasons.add(str(error).splitlines()[0])
    for reason in sorted(skip_reasons):
        print_message(
            f"Some tables are not run. {reason}\nThey train on external.path=, whose labels external.label_map renames."
        )
    return {run: audit_cohort(config.runs[run].jobs[0], plan, cache) for run, plan in plans.items()}


def _print_job_table(config: ReproduceConfig, jobs: list[StudyJob]) -> None:
    print_message(f"{config.study.title}, at scale={config.scale}. Each job is a fundus train:")
    states = {True: "finished", False: "to run"}
    show_table(
        ["Job", "Network", "State"],
        [(job.config.out.name, job.config.backbone.name, states[job.is_trained]) for job in jobs],
    )
    backbones = [member.backbone for job in jobs if not job.is_trained for member in job.plan.members.values()]
    names = dict.fromkeys(backbone.name for backbone in backbones if backbone.pretrained)
    print_message(f"Weights to fetch, unless cached: {', '.join(names) or 'none'}.")


def _fetch_weights(jobs: list[StudyJob]) -> None:
    weights, errors_by_backbone = WeightPrefetcher(), {}
    for job in jobs:
        if job.config.backbone.name not in errors_by_backbone:
            try:
                weights.fetch_weights(job.plan.members)
            except UserError as error:
                errors_by_backbone[job.config.backbone.name] = str(error).splitlines()[0]
    if errors_by_backbone:
        raise UserError(
            "\n".join(errors_by_backbone.values())
            + "\nNothing was trained. Fetch the weights on a machine with a network, or "
            f"give 'random_start=[{','.join(errors_by_backbone)}]' to train those rows from random weights, "
            "which the tables then state."
        )


def _iter_pending_jobs(jobs: list[StudyJob], reader: CohortReader, cache: PixelCache) -> Iterator[SweepJob]:
    """Yield the jobs that have work left.

    This fills the image cache, and raises UserError if a job's directory has other settings or data.
    """
    for index, job in enumerate(jobs):
        plan = job.plan if job.is_planned else plan_run(job.config, read_cohort(job.config, reader))
        with mute_console(index > 0):
            plan, run = check_job(job.config, plan, cache)
        if not run.is_finished or job.extras.list_missing_files():
            run_job = partial(train_and_score_extras, job.config, plan, job.extras)
            yield SweepJob.from_members(job.config, run.input_fingerprint, plan.members, run_job)
