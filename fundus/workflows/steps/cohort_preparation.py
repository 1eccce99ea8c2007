"""The steps that `train` and `evaluate` share: validate labels, derive targets and cache images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import pandas as pd

from fundus.cohort.cached_cohort import CachedCohort, cache_images
from fundus.cohort.cohort import Cohort
from fundus.cohort.label_validation import require_defined_labels
from fundus.cohort.labels.label import Label
from fundus.cohort.notes import select_warnings
from fundus.cohort.sources.source import CohortSource, exclude_duplicate_rows
from fundus.cohort.targets import MissingFindingsError, TargetEncoder, map_non_diseases
from fundus.cohort.task import Task
from fundus.config.commands import EvaluateConfig, TrainConfig
from fundus.core.console import build_table, log_message, print_message
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import compute_fingerprint
from fundus.imaging.cache import PixelCache
from fundus.imaging.preprocess import Preprocess
from fundus.inference.bundle import Bundle
from fundus.runs.excluded_rows import is_finished_with_cohort
from fundus.runs.run_directory import RunDirectory
from fundus.stats.metrics.readers import parse_reader_answers
from fundus.stats.metrics.subgroups import assign_subgroups


def validate_labels(cohort: Cohort, task: Task, config: TrainConfig | EvaluateConfig) -> None:
    """Raise if a label is undefined, after writing a label map template to `config.out`."""
    if isinstance(config, TrainConfig):
        trained, is_stored_run = bool(config.init), RunDirectory("train", config).load_state().has_results
    else:
        trained, is_stored_run = True, RunDirectory("evaluate", config).load_state().is_finished
    if is_stored_run:
        return  # its labels were accepted when it started, and its data fingerprint detects any change
    task = _inherit_roles(cohort, task, config)
    require_defined_labels(cohort, task, config.datamodule, config.out, trained=trained, readers=config.readers)


def build_reader_label_map(cohort: Cohort, task: Task, source: CohortSource) -> dict[str, str]:
    """The source's label map, with the roles of findings outside the task's classes applied."""
    non_diseases = map_non_diseases(cohort.roles, task)
    if not non_diseases:
        return source.label_map
    return non_diseases | {
        label: str(Label.parse(text).apply_label_map(non_diseases)) for label, text in source.label_map.items()
    }


def _inherit_roles(cohort: Cohort, task: Task, config: TrainConfig | EvaluateConfig) -> Task:
    """Return `task` with the roles of the `init` bundle's classes, unless the label map declares others."""
    if not isinstance(config, TrainConfig) or not config.init:
        return task
    return task.model_copy(update={"roles": Bundle.load(config.init).task.roles | cohort.roles})


def apply_task(cohort: Cohort, task: Task, config: TrainConfig | EvaluateConfig) -> tuple[Cohort, TargetEncoder]:
    """Derive each label's target, and exclude the images that have none."""
    cohort = exclude_duplicate_rows(cohort)
    targets = TargetEncoder.from_cohort(cohort, _inherit_roles(cohort, task, config))
    cohort = targets.filter_cohort(cohort)
    if cohort.table.empty:
        raise MissingFindingsError(
            f"No image of {cohort.source} fits the classes {format_truncated_list(targets.task.classes, 20)}: "
            f"{_format_reason_counts(cohort.excluded['reason'])}.\n"
            "Rename labels with 'datamodule.label_map={OLD: NEW}'."
        )
    assign_subgroups(cohort.table, config.subgroups)  # validates the report's subgroup columns early
    for reader in config.readers:
        parse_reader_answers(
            cohort.table, reader, targets.task, build_reader_label_map(cohort, targets.task, config.datamodule)
        )
    return cohort, targets


def log_label_table(cohort: Cohort, targets: TargetEncoder) -> None:
    """Log each label's image count and target. `cohort` still has the images that the task excludes."""
    log_message(build_table(["Label", "Images", "Target"], targets.summarize_labels(exclude_duplicate_rows(cohort))))


def load_run_images(
    cohort: Cohort,
    cache: PixelCache,
    preprocessings: Sequence[Preprocess],
    run: RunDirectory,
    source: CohortSource,
    other_inputs: str = "",
) -> CachedCohort | None:
    """Cache the images, bind `run` to their fingerprint, and exclude unusable ones. None if `run` is finished."""
    cached = cache_images(cohort, cache, [] if run.is_finished else preprocessings, source.exclude_poor)
    if is_finished_with_cohort(run, other_inputs + compute_rows_fingerprint(cached), cohort):
        return None
    usable_images = cached.exclude_unusable(source.exclude_poor)
    if run.is_writable:
        usable_images.cohort.save_tables(run.path)
    require_readable_images(cached, source, run.path / "excluded.csv" if run.is_writable else None)
    if usable_images.table.empty:
        raise UserError(
            f"No image of {cohort.source} is left: {_format_reason_counts(usable_images.cohort.excluded['reason'])}."
        )
    return usable_images


def require_readable_images(cached: CachedCohort, source: CohortSource, exclusions_file: Path | None = None) -> None:
    """Raise if the fraction of unreadable images exceeds `source.max_lost`, or if no image is readable."""
    failures = cached.failures
    if failures.notna().mean() > source.max_lost or (len(failures) and failures.notna().all()):
        location_hint = f"; all are in {exclusions_file}" if exclusions_file else ""
        raise UserError(
            f"{failures.count():,} of {len(failures):,} images cannot be read, more than {source.max_lost:.0%}: "
            f"{_format_reason_counts(failures)}.\n"
            f"The first is {cached.table['_path'][failures.first_valid_index()]}{location_hint}.\n"
            "If they are in another directory, give datamodule.images=. To exclude them, raise datamodule.max_lost."
        )


@contextmanager
def replace_key_in_errors(key: str) -> Iterator[None]:
    """Replace `datamodule` with `key` in error messages, for a cohort that is configured under `key`."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("datamodule", key)) from None


def compute_rows_fingerprint(cached: CachedCohort) -> str:
    """Fingerprint the rows and image contents, independently of image directories and row order."""
    table = cached.table
    other_columns = sorted(name for name in table if name not in ("image", "patient") and not name.startswith("_"))
    rows = zip(table["image"], table["patient"], cached.digests, *(table[name] for name in other_columns), strict=True)
    return compute_fingerprint(
        sorted(
            [PureWindowsPath(image).name, "" if patient == image else patient, *values]
            for image, patient, *values in rows
        )
    )


def summarize_cohort(cached: CachedCohort) -> None:
    """Print the size of each split, the exclusions and any warning. The other notes go to the log."""
    cohort = cached.cohort
    log_message(f"Pixel cache: {cached.cache.root}")
    counts = cohort.table.groupby("split")["patient"].agg(["size", "nunique"])
    for split, (image_count, patient_count) in counts.iterrows():
        print_message(f"{split}: {image_count:,} images of {patient_count:,} patients")
    if len(cohort.excluded):
        print_message(f"excluded: {_format_reason_counts(cohort.excluded['reason'])}")
    print_notes(cohort)


def print_notes(cohort: Cohort) -> None:
    warnings = select_warnings(cohort.notes)
    for note in cohort.notes:
        if note in warnings:
            print_message(note)
        else:
            log_message(note)


def _format_reason_counts(reasons: pd.Series) -> str:
    return "; ".join(f"{count:,} {reason}" for reason, count in reasons.value_counts().items())
