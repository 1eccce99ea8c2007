"""The metadata of each study table: its scale, its cohort, and its deviations from the paper."""

from collections.abc import Iterator
from contextlib import suppress

from fundus.cohort.notes import NoteKind, get_note_kind
from fundus.cohort.sources.phantom_source import PhantomSource
from fundus.config.base import RUNTIME_SETTINGS
from fundus.studies.cell_query import CellQuery
from fundus.studies.config import RunConfigs, is_synthetic_source
from fundus.studies.results import MissingResultError, StudyResults
from fundus.workflows.compare import flatten_settings

_SETTING_NAMES = {
    "backbone.name": "network",
    "backbone.pretrained": "initial weights",
    "preprocess.size": "image size in pixels",
    "datamodule.batch_size": "batch size",
    "datamodule.limit.train": "maximum training images",
    "datamodule.limit.val": "maximum validation images",
    "datamodule.limit.test": "maximum test images",
}
_SETTING_UNITS = {
    "epochs": "epochs per stage",
    "epoch_size": "images per epoch",
    "every": "epochs between learning rate decays",
}
_NULL_DESCRIPTIONS = {"epoch_size": "all", "train": "all", "val": "all", "test": "all"}
_IGNORED_KEYS = {"seed", "scale", "datamodule.kind", *(f"trainer.{key}" for key in RUNTIME_SETTINGS["trainer"])}
_INITIAL_WEIGHTS = {"true": "pretrained", "false": "random"}
_IMAGE_TYPE_NAMES = {"ordinary": "ordinary", "ultra_wide": "ultra-wide-field"}


def build_table_metadata(queries: list[CellQuery], results: StudyResults) -> dict[str, str]:
    config = results.config
    runs = [config.runs[run] for run in dict.fromkeys(query.run for query in queries)]
    cohorts = dict.fromkeys(name for query in queries for name in _iter_cohort_names(query, results))
    seed_count = len(config.settings.seeds)
    deviations = [
        *_describe_data_deviations(queries, results),
        *config.study.departures,
        *_describe_setting_deviations(runs),
    ]
    return {
        "Scale": f"{config.scale}, with {seed_count} seed{'s' if seed_count > 1 else ''}",
        "Cohort": "; ".join(cohorts),
        "Departures": " ".join(dict.fromkeys(deviations)),
    }


def has_synthetic_images(query: CellQuery, results: StudyResults) -> bool:
    external = results.config.settings.external
    if query.on == "external" and external and is_synthetic_source(external):
        return True
    return is_synthetic_source(results.config.runs[query.run].jobs[0].datamodule)


def _iter_cohort_names(query: CellQuery, results: StudyResults) -> Iterator[str]:
    config, external = results.config, results.config.settings.external
    yield config.get_cohort_name(
        config.runs[query.run].jobs[0].datamodule, is_external=query.run.trains_on_external and bool(external)
    )
    if query.on == "external" and external:
        yield f"external: {config.get_cohort_name(external, is_external=True)}"


def _describe_data_deviations(queries: list[CellQuery], results: StudyResults) -> Iterator[str]:
    config = results.config
    source = config.runs[queries[0].run].jobs[0].datamodule
    image_type = source.view if isinstance(source, PhantomSource) else config.settings.photographs
    if any(has_synthetic_images(query, results) for query in queries):
        yield "The images are drawn phantoms, which say nothing about real eyes."
    yield "The paper's data are private, so other data were used."
    if image_type != config.study.photographs:
        paper_image_type = config.study.photographs
        yield f"These photographs are {_IMAGE_TYPE_NAMES[image_type]}, not {_IMAGE_TYPE_NAMES[paper_image_type]}."
    for query in [query for query in queries if not query.is_static]:
        with suppress(MissingResultError):
            job = results.get_job_results(query)[0]
            assert job.run_results.context
            split_kind = job.run_results.context.note_kinds.get(job.run_results.context.splitting)
            if split_kind is NoteKind.GIVEN_SPLIT:
                yield "The split came with the data."
            elif job.config.datamodule.test_last_year and split_kind is not NoteKind.TEMPORAL_SPLIT:
                yield "The test patients were sampled at random, because no later year was available."
            yield from job.run_results.context.select_notes(NoteKind.INFERRED_PATIENTS)
            if query.run.trains_on_external and not config.settings.external:
                yield "This task has no cohort of its own."
            if query.on == "external" and job.extras.external:
                for note in job.extras.external.cohort.notes:
                    if get_note_kind(note) is NoteKind.INFERRED_PATIENTS:
                        yield f"External: {note}"
                if len(job.external_exclusion_counts):
                    counts = "; ".join(f"{count:,} {reason}" for reason, count in job.external_exclusion_counts.items())
                    yield f"External images left out: {counts}."


def _describe_setting_deviations(runs: list[RunConfigs]) -> Iterator[str]:
    """Describe every setting that differs between a job's config and the paper's config of the same run."""
    changes_by_setting: dict[str, list[str]] = {}
    for run in runs:
        job_settings, paper_settings = (
            dict(flatten_settings(config.dump_shareable_settings())) for config in (run.jobs[0], run.paper)
        )
        for key in paper_settings | job_settings:
            if key in _IGNORED_KEYS:
                continue
            job_value, paper_value = _format_setting_values(key, job_settings, paper_settings)
            if job_value == paper_value:
                continue
            unit = _SETTING_UNITS.get(key.rpartition(".")[2])
            name = unit or _SETTING_NAMES.get(key, key)
            setting = f"{job_value} {unit}" if unit else f"{name} {job_value}"
            changes_by_setting.setdefault(name, []).append(f"{setting} (the paper uses {paper_value})")
    descriptions = dict.fromkeys(change for changes in changes_by_setting.values() for change in changes)
    if descriptions:
        yield f"Settings that differ from the paper: {'; '.join(descriptions)}."


def _format_setting_values(key: str, job_settings: dict[str, str], paper_settings: dict[str, str]) -> tuple[str, str]:
    """Return the job's and the paper's value of `key`, as they are displayed."""
    null_text = _NULL_DESCRIPTIONS.get(key.rpartition(".")[2], "none")
    job_value = job_settings.get(key, "null").replace("null", null_text)
    paper_value = paper_settings.get(key, "null").replace("null", null_text)
    if key == "backbone.pretrained":
        return _INITIAL_WEIGHTS[job_value], _INITIAL_WEIGHTS[paper_value]
    if key == "backbone.name":
        job_architecture, paper_architecture = job_value.split(".")[0], paper_value.split(".")[0]
        if job_architecture != paper_architecture:  # otherwise only the weights tags differ, so they are shown
            return job_architecture, paper_architecture
    return job_value, paper_value
