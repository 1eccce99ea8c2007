"""`fundus check`: audit a cohort before training."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from fundus.audit import deduplication, file_checks
from fundus.audit.shortcuts import estimate_shortcuts
from fundus.cohort.cached_cohort import CachedCohort, cache_images
from fundus.cohort.cohort import Cohort
from fundus.cohort.findings_matrix import build_findings_matrix
from fundus.cohort.label_validation import require_defined_labels
from fundus.cohort.patient_keys import assign_person_keys, get_person_keys
from fundus.cohort.sources.source import exclude_duplicate_rows
from fundus.cohort.targets import TargetEncoder
from fundus.config.commands import CheckConfig
from fundus.core.console import build_table, log_message, open_log, print_message
from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint
from fundus.core.tables import write_csv
from fundus.imaging.cache import PixelCache
from fundus.imaging.digests import compute_sha256
from fundus.report.pages.audit_report import write_audit_report
from fundus.report.pages.audit_results import AuditResults
from fundus.runs.migration import Format1Inputs
from fundus.runs.run_directory import RunDirectory
from fundus.workflows.steps.cohort_preparation import (
    compute_rows_fingerprint,
    print_notes,
    replace_key_in_errors,
    require_readable_images,
)
from fundus.workflows.train.split_cohort import require_examples


def check(config: CheckConfig) -> Path:
    """Audit a cohort and return the output directory. Errors that would stop training are reported, not raised."""
    cohort = config.datamodule.read()
    with replace_key_in_errors("against"):
        comparison_cohort = config.against.read_unlabeled() if config.against else None
    with RunDirectory("check", config, ["unlisted.csv", "crops.csv", "overlap.csv"]).lock_for_writing() as run:
        cache, unlisted_files = PixelCache(), file_checks.find_unlisted_images(cohort)
        cached = cache_images(cohort, cache, [config.preprocess, deduplication.DUPLICATE_SEARCH_PREPROCESS])
        cached_comparison = None
        if comparison_cohort and config.against:
            with replace_key_in_errors("against"):
                cached_comparison = cache_images(comparison_cohort, cache, [deduplication.DUPLICATE_SEARCH_PREPROCESS])
                require_readable_images(cached_comparison, config.against)
        cached_cohorts = [cached, cached_comparison] if cached_comparison else [cached]
        row_fingerprints = list(map(compute_rows_fingerprint, cached_cohorts))
        format_1_inputs = Format1Inputs(
            compute_fingerprint([row_fingerprints, len(cohort.excluded), len(unlisted_files)]),
            [path for source in (config.datamodule, config.against) if (path := getattr(source, "path", None))],
        )
        if not run.bind_and_check_finished(
            _compute_input_fingerprint(config, cached_cohorts, unlisted_files), format_1_inputs
        ):
            with open_log(run.path):
                result = _run_audit(config, cached, cached_comparison, unlisted_files)
                _save_audit(config.out, result)
                label_maps = config.out.glob("label_map*.yaml") if result.training_errors else ()
                run.mark_finished([path.name for path in label_maps])
                _summarize_audit(result, config.out / "report.html")
    return config.out


def _summarize_audit(result: AuditResults, report_path: Path) -> None:
    counts = result.count_findings()
    log_message(build_table(["Check", "Found"], counts.items()))
    problems = [f"{title}: {count:,}" for title, count in counts.items() if count]
    print_message(f"{len(problems)} of {len(counts)} checks found something.")
    for message in [*problems, *result.training_errors]:
        print_message(message)
    print_notes(result.cohort)
    print_message(f"The report, which contains patient images, is {report_path}")


def _compute_input_fingerprint(config: CheckConfig, cohorts: list[CachedCohort], unlisted_files: list[str]) -> str:
    """Fingerprint every input of the audit, including file names, row numbers, excluded rows and unlisted files."""
    tables = [
        [
            cached.table.assign(_digest=cached.digests, _failure=cached.failures).to_csv(),
            cached.cohort.excluded.to_csv(),
            cached.cohort.notes,
        ]
        for cached in cohorts
    ]
    split_path = config.datamodule.split_from
    split_digest = split_path and compute_sha256(split_path / "cohort.csv" if split_path.is_dir() else split_path)
    return compute_fingerprint([tables, split_digest, {path: compute_sha256(Path(path)) for path in unlisted_files}])


def _run_audit(
    config: CheckConfig, cached: CachedCohort, comparison: CachedCohort | None, unlisted_files: list[str]
) -> AuditResults:
    duplicate_pairs = deduplication.find_duplicate_pairs(cached)
    cohort, error_messages = _apply_training_steps(config, cached, assign_person_keys(cached.cohort, duplicate_pairs))
    file_properties, label_matrix = (
        file_checks.measure_image_properties(cached),
        build_findings_matrix(cohort.table, config.model.parents, cohort.roles),
    )
    confounders = file_checks.collect_potential_confounders(cohort.table, file_properties.loc[cohort.table.index])
    labels = {name: label_matrix[name].to_numpy() for name in label_matrix}
    return AuditResults(
        cohort=cohort,
        source=cached,
        training_errors=error_messages,
        unlisted_paths=unlisted_files,
        crop_warnings=file_checks.find_suspect_crops(file_properties),
        links=deduplication.describe_duplicate_pairs(duplicate_pairs, cached, cached).join(duplicate_pairs[["a", "b"]]),
        overlap=deduplication.describe_duplicate_pairs(
            deduplication.find_cohort_overlap(cached, comparison), cached, comparison
        )
        if comparison
        else None,
        class_sizes=file_checks.count_patients_by_class(cohort.table, label_matrix),
        labels=label_matrix,
        confounders=confounders,
        shortcuts=list(estimate_shortcuts(confounders, labels, get_person_keys(cohort.table), config.resamples)),
        preprocess=config.preprocess,
    )


def _apply_training_steps(config: CheckConfig, cached: CachedCohort, cohort: Cohort) -> tuple[Cohort, list[str]]:
    """Apply the cohort steps of `fundus train`. A step that raises is skipped, and its error message is returned."""
    source, task = config.datamodule, config.model.task
    error_messages: list[str] = []

    def exclude_unusable(cohort: Cohort) -> Cohort:
        return cached.replace_cohort(cohort).exclude_unusable(source.exclude_poor).cohort

    steps: list[Callable[[Cohort], Cohort | None]] = [
        lambda cohort: require_defined_labels(cohort, task, source, config.out),
        lambda cohort: source.limit.apply_split_limits(
            source.assign_splits(cohort), source.split_seed, source.split_method
        ),
        exclude_duplicate_rows,
        lambda cohort: TargetEncoder.from_cohort(cohort, task).filter_cohort(cohort),
        lambda cohort: None if error_messages else _limit_by_label(config, cohort),
        lambda cohort: require_readable_images(cached.replace_cohort(cohort), source),
        lambda cohort: (
            None
            if error_messages
            else require_examples(exclude_unusable(cohort), TargetEncoder.from_cohort(cohort, task))
        ),
    ]
    for step in steps:
        try:
            cohort = step(cohort) or cohort
        except UserError as error:
            error_messages.append(str(error))
    if not cohort.splitting:
        cohort = cohort.assign_columns(split=cohort.table.get("split", ""))
    return exclude_unusable(cohort), error_messages


def _limit_by_label(config: CheckConfig, cohort: Cohort) -> Cohort:
    targets = {
        label: str(target) for label, target in TargetEncoder.from_cohort(cohort, config.model.task).by_label.items()
    }
    return config.datamodule.limit.apply_label_limit(
        cohort, cohort.table["label"].map(targets), config.datamodule.split_seed
    )


def _save_audit(directory: Path, result: AuditResults) -> None:
    result.cohort.save_tables(directory)
    deduplication.save_duplicate_pairs(directory / "duplicates.csv", result.links)
    if result.overlap is not None:
        deduplication.save_duplicate_pairs(directory / "overlap.csv", result.overlap)
    write_csv(directory / "unlisted.csv", pd.DataFrame({"file": result.paths_without_row}))
    crops = pd.DataFrame(
        {"image": result.source_table["image"][result.crop_warnings.index], "reason": result.crop_warnings}
    )
    write_csv(directory / "crops.csv", crops)
    write_audit_report(directory / "report.html", result)
