"""Find the images of the same eye, so that no person is in two splits."""

from dataclasses import replace

from fundus.audit import deduplication
from fundus.cohort.cached_cohort import cache_images
from fundus.cohort.patient_keys import assign_person_keys
from fundus.config.commands import TrainConfig
from fundus.imaging.cache import PixelCache
from fundus.workflows.steps.overlap import INIT_OVERLAP_UNCHECKED_NOTE, exclude_seen_patients
from fundus.workflows.train.plan_run import CohortAudit, TrainingPlan, plan_run
from fundus.workflows.train.read_cohort import read_cohort


def audit_cohort(config: TrainConfig, plan: TrainingPlan, cache: PixelCache) -> TrainingPlan:
    """Search every image of the source, so that the split depends on neither the model nor a limit.

    The cohort is split again only if two patient ids are one person. An audited `plan` is returned as it is, unless an
    image has changed since.
    """
    if plan.audit:
        if list(cache_images(plan.source.cohort, cache, []).digests) == plan.audit.source_digests:
            return plan
        plan = plan_run(config, read_cohort(config))
    cache_images(
        plan.cohort, cache, [*plan.preprocessings, deduplication.DUPLICATE_SEARCH_PREPROCESS]
    )  # decoded once for training and the search
    source_images = cache_images(plan.source.cohort, cache, [deduplication.DUPLICATE_SEARCH_PREPROCESS])
    duplicate_pairs = deduplication.find_duplicate_pairs(source_images)
    if (linked_cohort := assign_person_keys(source_images.cohort, duplicate_pairs)) is not source_images.cohort:
        plan = plan_run(config, replace(plan.source, cohort=linked_cohort))
    cohort = plan.cohort
    if initial_model := plan.source.initial_model:
        if initial_model.run_directory:
            cohort = exclude_seen_patients(cohort, source_images, initial_model.run_directory, config)
        if not initial_model.provenance["eyes_known"]:
            cohort = cohort.add_notes(INIT_OVERLAP_UNCHECKED_NOTE)
    audit = CohortAudit(
        deduplication.describe_duplicate_pairs(duplicate_pairs, source_images, source_images),
        list(source_images.digests),
    )
    return replace(plan, cohort=cohort, audit=audit)
