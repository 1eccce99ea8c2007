"""Cache a planned run's images, and record its inputs in the run directory."""

from fundus.audit import deduplication
from fundus.config.commands import TrainConfig
from fundus.core.console import print_message
from fundus.core.files import compute_fingerprint
from fundus.imaging.cache import PixelCache
from fundus.runs.backbone_weights import bind_backbone_weights
from fundus.runs.run_directory import RunDirectory
from fundus.runs.stored_split import record_split_method
from fundus.workflows.steps.cohort_preparation import load_run_images, log_label_table, summarize_cohort
from fundus.workflows.steps.overlap import save_overlap_record
from fundus.workflows.steps.target_domain import cache_target_images, record_target_images
from fundus.workflows.train.job import TrainingJob
from fundus.workflows.train.plan_run import TrainingPlan
from fundus.workflows.train.split_cohort import require_examples


def prepare_job(
    config: TrainConfig, plan: TrainingPlan, cache: PixelCache, run: RunDirectory, node_index: int = 0
) -> TrainingJob | None:
    """`plan` is audited. Returns None if the run is finished."""
    assert plan.audit
    initial_model, members = plan.source.initial_model, plan.members
    target_images = cache_target_images(plan.target_rows, members, cache)
    other_inputs = compute_fingerprint(target_images.digests) if target_images.digests else ""
    if initial_model:
        other_inputs += initial_model.bundle.identity
    record_split_method(run, plan.split.method)
    bind_backbone_weights(run, members.values())
    preprocessings = [*plan.preprocessings, deduplication.DUPLICATE_SEARCH_PREPROCESS]
    if not (images := load_run_images(plan.cohort, cache, preprocessings, run, config.datamodule, other_inputs)):
        return None
    images = record_target_images(images, target_images, run)
    log_label_table(plan.split.full_cohort, plan.targets)
    summarize_cohort(images)
    if plan.config_warning:
        print_message(plan.config_warning)
    if members:
        require_examples(images.cohort, plan.targets)
    if run.is_writable:
        deduplication.save_duplicate_pairs(run.path / "duplicates.csv", plan.audit.links)
        save_overlap_record(run.path, images, initial_model.run_directory if initial_model else None)
        run.write_config(members={name: member.model_dump(mode="json") for name, member in members.items()})
    return TrainingJob(
        config, run.state.get("id", ""), images, plan.targets, members, target_images.digests, node_index, initial_model
    )
