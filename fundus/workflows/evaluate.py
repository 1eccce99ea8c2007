"""`fundus evaluate`: score a labeled cohort with a saved bundle."""

from dataclasses import replace
from pathlib import Path

from fundus.audit import deduplication
from fundus.cohort.cached_cohort import CachedCohort, cache_images
from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import UNGRADABLE
from fundus.cohort.notes import Note, NoteKind
from fundus.cohort.sources.source import exclude_duplicate_rows
from fundus.cohort.tabular.rules import Rule
from fundus.config.commands import EvaluateConfig
from fundus.core.console import open_log
from fundus.core.files import compute_fingerprint
from fundus.core.tables import write_csv
from fundus.imaging import quality
from fundus.imaging.cache import PixelCache
from fundus.inference.bundle import Bundle
from fundus.inference.predictor import Predictor
from fundus.inference.scope import UNKNOWN_SCOPE_WARNING
from fundus.models.spec import BackboneConfig
from fundus.runs.run_directory import RunDirectory
from fundus.runs.stored_split import record_split_method, resolve_split_method
from fundus.workflows.steps.cohort_preparation import (
    apply_task,
    load_run_images,
    log_label_table,
    summarize_cohort,
    validate_labels,
)
from fundus.workflows.steps.evaluation_rows import select_evaluation_rows
from fundus.workflows.steps.overlap import (
    INIT_OVERLAP_UNCHECKED_NOTE,
    OVERLAP_UNCHECKED_NOTE,
    exclude_seen_patients,
    find_model_run,
    has_complete_overlap_record,
    require_overlap_check,
    select_patient_rows,
)
from fundus.workflows.steps.pretraining import iter_pretraining_notes


def evaluate(config: EvaluateConfig) -> Path:
    """Score the cohort as `test`, without refitting calibration or thresholds. Returns the output directory."""
    predictor, source = Predictor(config.bundle, config.device), config.datamodule
    bundle, model_run = predictor.bundle, find_model_run(config.bundle, predictor.bundle, config)
    require_overlap_check(bundle, model_run, config)
    cohort = source.apply_model_rules(bundle.provenance.get("rules", {})).read()
    validate_labels(cohort, bundle.task, config)
    split_method = resolve_split_method(config, cohort, model_run)
    full_cohort = select_evaluation_rows(cohort, config).add_notes(*_list_warnings(bundle, cohort))
    backbones = [BackboneConfig.parse(recipe["backbone"]) for recipe in bundle.provenance.get("members", [])]
    full_cohort = full_cohort.add_notes(*iter_pretraining_notes(backbones, source))
    if not has_complete_overlap_record(bundle):
        full_cohort = full_cohort.add_notes(INIT_OVERLAP_UNCHECKED_NOTE)
    limited_cohort = source.limit.apply_split_limits(full_cohort, source.split_seed, split_method)
    cohort, targets = apply_task(limited_cohort, bundle.task, config)
    is_ungradable = bundle.task.match_finding(full_cohort.table["label"], UNGRADABLE)
    ungradable = replace(full_cohort, table=full_cohort.table[is_ungradable])
    cache, preprocessings = PixelCache(), [*predictor.preprocessings, quality.QUALITY_PREPROCESS]
    with RunDirectory("evaluate", config).lock_for_writing() as run:
        record_split_method(run, split_method)
        if model_run:
            cache_images(cohort, cache, preprocessings)  # decodes each image once, for scoring and the overlap search
            patient_images = cache_images(
                select_patient_rows(cohort, full_cohort), cache, [deduplication.DUPLICATE_SEARCH_PREPROCESS]
            )
            cohort = exclude_seen_patients(cohort, patient_images, model_run, config)
        else:
            cohort = cohort.add_notes(OVERLAP_UNCHECKED_NOTE)
        if not bundle.scope:
            cohort = cohort.add_notes(Note(UNKNOWN_SCOPE_WARNING, NoteKind.WARNING))
        ungradable_digests = sorted(cache_images(ungradable, cache, []).digests)
        run.supplementary_fingerprint = compute_fingerprint([bool(model_run), ungradable_digests])
        if usable_images := load_run_images(cohort, cache, preprocessings, run, source, bundle.identity):
            from fundus.workflows.steps.scoring import ScoredImages, write_results  # slow to import

            with open_log(run.path):
                log_label_table(limited_cohort, targets)
                summarize_cohort(usable_images)
                _write_ungradable(
                    config.out,
                    bundle,
                    cache_images(exclude_duplicate_rows(ungradable), cache, [quality.QUALITY_PREPROCESS]),
                )
                scored = ScoredImages.from_cache(predictor, usable_images, usable_images.table)
                write_results(config, predictor, scored, targets, usable_images)
            run.mark_finished()
    return config.out


def _write_ungradable(directory: Path, bundle: Bundle, ungradable: CachedCohort) -> None:
    if len(rows := ungradable.readable_rows):
        statuses = [
            bundle.check_image(result)[0] for result in ungradable.cache.load_qualities(ungradable.get_digests(rows))
        ]
        write_csv(directory / "ungradable.csv", rows[["image", "patient"]].assign(status=statuses))


def _list_warnings(bundle: Bundle, cohort: Cohort) -> list[Note]:
    def list_cutoffs(rule: str) -> list[tuple[str, str]]:
        return [(condition.operator, condition.value) for condition in Rule.parse(rule).comparisons]

    warnings = []
    if bundle.provenance.get("images", {}).get("target"):
        warnings.append("The model was adapted to unlabeled images. On those, its results are transductive.")
    for name, rule in bundle.provenance.get("rules", {}).items():
        if list_cutoffs(rule) != list_cutoffs(cohort.rules.get(name, rule)):
            warnings.append(f"The model learned {name} as {rule}, but here it is {cohort.rules[name]}.")
    return [Note(warning, NoteKind.WARNING) for warning in warnings]
