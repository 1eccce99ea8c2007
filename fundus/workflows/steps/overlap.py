"""Record the vessel templates of a model's training and validation images, and exclude those patients from tests."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from fundus.audit.deduplication import find_overlap, load_templates
from fundus.audit.vessels import TEMPLATE_SIZE
from fundus.cohort.cached_cohort import CachedCohort
from fundus.cohort.cohort import Cohort
from fundus.cohort.notes import Note, NoteKind
from fundus.cohort.patient_keys import get_patient_keys
from fundus.cohort.splits.limits import LIMIT_REASONS
from fundus.cohort.splits.predefined_splits import PATIENT_IN_TEST_REASON, normalize_patient_id
from fundus.config.commands import EvaluateConfig, TrainConfig
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import open_atomic
from fundus.core.tables import write_csv
from fundus.imaging.formats.decode import Pixels
from fundus.inference.bundle import Bundle
from fundus.runs.run_results import read_run_table
from fundus.runs.stored_split import is_finished_legacy_run

SEEN_PATIENT_REASON = "the model was trained or tuned on this patient"
_UNUSED_ROW_REASON = "outside the test set of the model's run, which left it unused"
OVERLAP_UNCHECKED_NOTE = Note(
    "Overlap not checked: the model's run was not available, and the cohort was declared new to the model.",
    NoteKind.OVERLAP_UNCHECKED,
)
INIT_OVERLAP_UNCHECKED_NOTE = Note(
    "Overlap not checked with the first model's patients: its run was not available, and the cohort was declared new "
    "to it.",
    NoteKind.OVERLAP_UNCHECKED,
)

_TEMPLATES_FILE = "eyes.npy"  # a vessel template for each row of cohort.csv outside `test`, in its order
_INHERITED_TEMPLATES_FILE = "eyes-before.npy"  # the templates of the models that the run was initialized from
_INHERITED_ROWS_FILE = "patients-before.csv"  # a row for each inherited template
_ID_COLUMNS = ["image", "patient", "cohort"]
_MIN_MATCHED_IDS = 3  # this many patients with the same eye and id in two cohorts show that the ids are shared
_UNUSED_REASONS = [PATIENT_IN_TEST_REASON, *(LIMIT_REASONS[key] for key in ("train", "val", "per_label"))]


class OverlapRecord(NamedTuple):
    """The images that a model was trained or tuned on."""

    rows: pd.DataFrame  # with `_ID_COLUMNS`, blank where unknown
    templates: Pixels  # one for each row


def save_overlap_record(directory: Path, cached: CachedCohort, init_run: Path | None) -> None:
    """Save the templates of the images outside `test`, and those of `init_run`, which produced the `init` bundle."""
    digests = cached.get_digests(cached.table[cached.table["split"] != "test"])
    _save_templates(directory / _TEMPLATES_FILE, [load_templates(cached.cache, digests)])
    if init_run:
        _save_inherited_records(directory, [_read_overlap_record(init_run), *_read_inherited_records(init_run)])


def merge_overlap_records(runs: list[Path], directory: Path) -> None:
    """Write the union of the overlap records of `runs` to `directory`, unless one of them has no record."""
    if not all((run / _TEMPLATES_FILE).is_file() for run in runs):
        return
    tables, templates = zip(*map(_read_overlap_record, runs), strict=True)
    rows = pd.concat(tables, keys=range(len(runs))).drop_duplicates(["image", "patient"])
    write_csv(directory / "cohort.csv", rows.assign(split="train").fillna(""))
    write_csv(directory / "excluded.csv", pd.concat(map(_read_unused_rows, runs)).drop_duplicates("image"))
    _save_templates(
        directory / _TEMPLATES_FILE, [templates[run][row_index : row_index + 1] for run, row_index in rows.index]
    )
    if inherited_records := _read_inherited_records(runs[0]):
        _save_inherited_records(directory, inherited_records)


def _save_inherited_records(directory: Path, records: list[OverlapRecord]) -> None:
    rows = pd.concat(record.rows.reindex(columns=_ID_COLUMNS, fill_value="") for record in records)
    write_csv(directory / _INHERITED_ROWS_FILE, rows, private=True)
    _save_templates(directory / _INHERITED_TEMPLATES_FILE, [record.templates for record in records])


def _save_templates(path: Path, template_arrays: list[Pixels]) -> None:
    """Write the concatenation of `template_arrays` as one .npy file, without loading it into memory."""
    header = {
        "descr": "|u1",
        "fortran_order": False,
        "shape": (sum(map(len, template_arrays)), TEMPLATE_SIZE, TEMPLATE_SIZE),
    }
    with open_atomic(path, private=True) as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(template.tobytes() for templates in template_arrays for template in templates)


def _load_template_file(path: Path, expected_count: int | None = None) -> Pixels:
    with suppress(ValueError, EOFError):
        templates = np.load(path, mmap_mode="r")
        if expected_count in (None, len(templates)):
            return templates
    raise UserError(f"{path} is damaged, or its length differs from the run's table. Copy the run again.")


def _read_overlap_record(run: Path) -> OverlapRecord:
    rows = read_run_table(run / "cohort.csv")
    rows = rows[rows["split"] != "test"].reset_index(drop=True)
    return OverlapRecord(rows, _load_template_file(run / _TEMPLATES_FILE, len(rows)))


def _read_inherited_records(run: Path) -> list[OverlapRecord]:
    if not (run / _INHERITED_TEMPLATES_FILE).is_file():
        return []
    if (run / _INHERITED_ROWS_FILE).is_file():
        rows = read_run_table(run / _INHERITED_ROWS_FILE).reset_index(drop=True)
        return [OverlapRecord(rows, _load_template_file(run / _INHERITED_TEMPLATES_FILE, len(rows)))]
    templates = _load_template_file(run / _INHERITED_TEMPLATES_FILE)
    return [OverlapRecord(pd.DataFrame("", range(len(templates)), _ID_COLUMNS, object), templates)]


def _read_unused_rows(run: Path) -> pd.DataFrame:
    """Return the rows that the run assigned to `train` or `val` and then excluded."""
    if not (run / "excluded.csv").is_file():
        return pd.DataFrame(columns=["image", "reason"])
    return read_run_table(run / "excluded.csv")[lambda rows: rows["reason"].isin(_UNUSED_REASONS)]


def find_model_run(bundle_directory: Path, bundle: Bundle, config: TrainConfig | EvaluateConfig) -> Path | None:
    """Find the run directory with the overlap record of `bundle`: `run`, the bundle's parent or `split_from`."""

    def has_bundle(run: Path) -> bool:
        if not ((run / "bundle" / "bundle.json").is_file() and (run / "cohort.csv").is_file()):
            return False
        stored = Bundle.load(run / "bundle")  # a recalibrated bundle has the same members and other provenance
        return (stored.members, stored.provenance) == (bundle.members, bundle.provenance)

    if config.run and not has_bundle(config.run):
        raise UserError(f"run={config.run} is not the directory of the run that produced {bundle_directory}.")
    candidates = filter(None, [config.run, bundle_directory.resolve().parent, config.datamodule.split_from])
    return next((run for run in candidates if has_bundle(run) and (run / _TEMPLATES_FILE).is_file()), None)


def has_complete_overlap_record(bundle: Bundle) -> bool:
    """Whether the run that produced `bundle` has the templates of every model that it was initialized from."""
    return bundle.provenance.get("init", {}).get("eyes_known", True)


def require_overlap_check(bundle: Bundle, run: Path | None, config: TrainConfig | EvaluateConfig) -> None:
    """Raise if some of the model's patients are unknown, unless `new_cohort=true`."""
    if (run and has_complete_overlap_record(bundle)) or config.new_cohort or is_finished_legacy_run(config):
        return
    if run:
        cause = "The model was started (init=) from a bundle without its run directory."
    else:
        cause = f"That requires the bundle's run directory, with its cohort.csv and {_TEMPLATES_FILE}: give run=DIR."
    raise UserError(
        f"Cannot check whether the model was trained on patients of this cohort, which would inflate its results.\n"
        f"{cause}\nIf it was trained or tuned on none of the patients to be scored, state that with new_cohort=true."
    )


def select_patient_rows(cohort: Cohort, full_cohort: Cohort) -> Cohort:
    """Select every row of the patients of `cohort`: an excluded image may be the one that was trained on."""
    is_selected = get_patient_keys(full_cohort.table).isin(get_patient_keys(cohort.table))
    return replace(full_cohort, table=full_cohort.table[is_selected])


def exclude_seen_patients(
    cohort: Cohort, patient_images: CachedCohort, run: Path, config: TrainConfig | EvaluateConfig
) -> Cohort:
    """Exclude the patients of `run` from every split but `train`. `patient_images` has all their images."""
    keys, is_scored = get_patient_keys(patient_images.table), cohort.table["split"] != "train"
    seen_keys: set[str] = set()
    ambiguous_keys: set[str] = set()  # the id is a training patient's, but no eye shows that it is the same person
    unused_rows = pd.Series(False, cohort.table.index)
    for index, record in enumerate([_read_overlap_record(run), *_read_inherited_records(run)]):
        matches = find_overlap(patient_images, record.templates)
        seen_keys.update(keys[matches["a"]])
        if same_id_rows := _find_shared_id_rows(patient_images.table, record.rows, matches):
            seen_keys.update(keys[same_id_rows])
        else:
            local_ids = _normalize_ids(patient_images.table, strip_cohort=True)
            ambiguous_keys.update(keys[local_ids.isin(_normalize_ids(record.rows, strip_cohort=True).dropna())])
        if index == 0 and isinstance(config, EvaluateConfig):
            unused_rows = _find_unused_rows(cohort.table, patient_images.table, record.rows, matches, run)
    cohort_keys = get_patient_keys(cohort.table)
    is_ambiguous = cohort_keys.isin(ambiguous_keys - seen_keys) & is_scored & ~unused_rows
    if is_ambiguous.any() and _resolve_shared_ids(cohort, is_ambiguous, config):
        seen_keys |= ambiguous_keys
    unseen_cohort = cohort.exclude_where(cohort_keys.isin(seen_keys) & is_scored, SEEN_PATIENT_REASON)
    seen_count = len(cohort.table) - len(unseen_cohort.table)
    outcome = f"{seen_count:,} images of patients who were among them are left out" if seen_count else "none was found"
    note = f"The cohort was searched for the eyes that the model was trained or tuned on: {outcome}."
    if unused_count := int(unused_rows[unseen_cohort.table.index].sum()):
        note += f" {unused_count:,} more images were outside its run's test set, though unused, and are left out."
    if other_count := len(set(cohort_keys[is_ambiguous]) - seen_keys):
        note += f" {other_count:,} patients have a training patient's id, and count as other people (shared_ids=false)."
    unseen_cohort = unseen_cohort.exclude_where(unused_rows, _UNUSED_ROW_REASON)
    if (unseen_cohort.table["split"] == "train").all():
        raise UserError(f"The model was trained or tuned on every patient of {cohort.source}, so none can test it.")
    is_warning = seen_count or unused_count or other_count
    return unseen_cohort.add_notes(Note(note, NoteKind.WARNING if is_warning else NoteKind.INFORMATION))


def _normalize_ids(rows: pd.DataFrame, strip_cohort: bool = False) -> pd.Series:
    """Return patient ids as they are compared between cohorts: without number formatting, and NaN for rows with no id.

    `strip_cohort` also removes the `NAME/` prefix that `datamodule=joined` adds.
    """
    patients = rows["patient"]
    if strip_cohort and "cohort" in rows:
        patients = patients.combine(rows["cohort"], lambda patient, name: patient.removeprefix(f"{name}/"))
    keys = patients.map(normalize_patient_id)
    return keys.mask(rows["patient"] == rows["image"])


def _find_shared_id_rows(rows: pd.DataFrame, seen_rows: pd.DataFrame, matches: pd.DataFrame) -> list[int]:
    """Return the rows with an id of `seen_rows` if the matched eyes show that the ids are shared, else no rows."""
    ids, seen_ids = _normalize_ids(rows), _normalize_ids(seen_rows)
    pairs = zip(ids[matches["a"]], seen_ids[matches["b"]], strict=True)
    matched_ids = {patient for patient, seen_patient in pairs if patient == seen_patient}
    return list(rows.index[ids.isin(seen_ids.dropna())]) if len(matched_ids) >= _MIN_MATCHED_IDS else []


def _resolve_shared_ids(cohort: Cohort, is_ambiguous: pd.Series, config: TrainConfig | EvaluateConfig) -> bool:
    if config.shared_ids is not None:
        return config.shared_ids
    # Public and synthetic datasets have independent ids, and the same dataset would have matched by its templates.
    if config.new_cohort or config.datamodule.kind in ("public", "phantom") or is_finished_legacy_run(config):
        return False
    patients = cohort.table["patient"][is_ambiguous].unique()
    raise UserError(
        f"{len(patients):,} patients of {cohort.source} have the id of a patient that the model was trained or tuned "
        f"on, but other images: {format_truncated_list(patients)}. They may be fellow eyes or later visits.\n"
        "Give shared_ids=true if the same id means the same person, which excludes them, or shared_ids=false if the "
        "two cohorts number their patients independently."
    )


def _find_unused_rows(
    rows: pd.DataFrame, searched_rows: pd.DataFrame, seen_rows: pd.DataFrame, matches: pd.DataFrame, run: Path
) -> pd.Series:
    """Flag the rows that `run` kept out of `test` but did not use, as under `limit.train`.

    `excluded.csv` has only their paths. These count if matched eyes have the same path in both cohorts or, where the
    directories differ, the same file name.
    """
    unused_images = _read_unused_rows(run)["image"]
    for get_key in (str, lambda image: PureWindowsPath(image).name):
        pairs = zip(searched_rows["image"][matches["a"]], seen_rows["image"][matches["b"]], strict=True)
        if any(get_key(image) == get_key(seen_image) for image, seen_image in pairs):
            image_keys = rows["image"].map(get_key)
            return image_keys.isin(unused_images.map(get_key)) & ~image_keys.duplicated(keep=False)
    return pd.Series(False, rows.index)
