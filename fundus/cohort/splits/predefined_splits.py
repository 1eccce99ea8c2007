"""Splits that are predefined by the `split` column, a site, a date or an earlier run."""

import datetime
from pathlib import Path

import pandas as pd

from fundus.cohort.cohort import Cohort, create_row_locator
from fundus.cohort.labels.label import normalize_text
from fundus.cohort.patient_keys import get_patient_key, get_patient_keys, get_person_keys
from fundus.cohort.tabular.dates import DateOrder, parse_dates
from fundus.cohort.tabular.id_validation import strip_number_formatting
from fundus.cohort.tabular.table_reader import HeaderSpec, read_table_file
from fundus.core.errors import UserError, format_truncated_list

SPLITS = ("train", "val", "test")
SPLIT_NAMES = (
    dict.fromkeys(["train", "training"], "train")
    | dict.fromkeys(["val", "valid", "validation", "tune", "tuning"], "val")
    | dict.fromkeys(["test", "testing"], "test")
)
UNASSIGNED = ""  # the split of a row that is not yet assigned
RANDOM_SPLIT_VALUE = "draw"  # a value of the `split` column that requests random assignment
PATIENT_IN_TEST_REASON = "its patient is also in test"  # stored in excluded.csv


def normalize_patient_id(patient_id: str) -> str:
    """Return the id as it is compared between two tables, where a spreadsheet may have turned `007` into `7`."""
    return get_patient_key(strip_number_formatting(patient_id))


def parse_split_column(cohort: Cohort) -> Cohort:
    """Normalize and validate the `split` column. Every row is unassigned if the source has none."""
    if "split" not in cohort.table or (cohort.table["split"] == "").all():
        return cohort.assign_columns(split=UNASSIGNED)
    cohort = cohort.exclude_where(cohort.table["split"] == "", "no split given")
    table = cohort.table.sort_index()
    split, locate_row = (
        table["split"].map(normalize_text).map(SPLIT_NAMES | {RANDOM_SPLIT_VALUE: UNASSIGNED}),
        create_row_locator(table),
    )
    if invalid_rows := list(table.index[split.isna()]):
        raise UserError(
            f"{locate_row(invalid_rows[0])}: the split is {table['split'][invalid_rows[0]]!r}. "
            "Write train, val or test, or give datamodule.columns.split=null to ignore the column."
        )
    patients = get_patient_keys(table)[split != UNASSIGNED]
    conflicting_patients = patients[split[patients.index].groupby(patients).transform("nunique") > 1]
    if len(conflicting_patients):
        patient_splits = split[patients.index[patients == conflicting_patients.iloc[0]]].drop_duplicates()
        row_prefixes = {row: f"row {table['_row'][row]}, " if "_row" in table else "" for row in patient_splits.index}
        locations = " and ".join(
            f"{split_name} ({row_prefixes[row]}{table['image'][row]})" for row, split_name in patient_splits.items()
        )
        raise UserError(
            f"{cohort.source}: patient {table['patient'][conflicting_patients.index[0]]} is in {locations}.\n"
            "Patients on more than one side: "
            f"{format_truncated_list(table['patient'][conflicting_patients.drop_duplicates().index])}. "
            "Assign each to one split, or remove the predefined split to split by patient at random."
        )
    return cohort.assign_columns(split=split)


def select_site_rows(cohort: Cohort, site: str) -> pd.Series:
    sites = cohort.table.get("site", pd.Series("", cohort.table.index)).map(normalize_text)
    if normalize_text(site) not in set(sites):
        detail = (
            f"its sites are {format_truncated_list(sorted(set(sites) - {''}), 20)}"
            if sites.any()
            else "it has no site column"
        )
        raise UserError(f"datamodule.test_site={site}, but no image of {cohort.source} is from there: {detail}.")
    return sites == normalize_text(site)


def select_rows_first_seen_after(cohort: Cohort, day: datetime.date, order: DateOrder | None) -> pd.Series:
    """Return a row mask of the patients whose visits are all dated after `day`. An undated visit counts as earlier."""
    table = cohort.table.sort_index()
    if "date" not in table:
        raise UserError(f"datamodule.test_after needs a date column in {cohort.source}. Set datamodule.columns.date=.")
    is_after = (
        (parse_dates(table["date"], order, create_row_locator(table)) > day.isoformat())
        .groupby(get_person_keys(table))
        .transform("all")
    )
    if is_after.all() or not is_after.any():
        raise UserError(f"{'Every' if is_after.any() else 'No'} patient of {cohort.source} was first seen after {day}.")
    return is_after


def select_latest_years(cohort: Cohort, min_fraction: float) -> tuple[int, pd.Series] | None:
    """Return the latest year from which at least `min_fraction` of patients were first seen, and their row mask."""
    if "date" not in cohort.table:
        return None
    table = cohort.table.sort_index()
    year = (
        parse_dates(table["date"], "dmy", create_row_locator(table)).str[:4].replace("", "0").astype(int)
    )  # same in any date order
    first_years = year.groupby(get_person_keys(table)).min()
    start_year = first_years.quantile(1 - min_fraction, "lower")
    return (
        (int(start_year), get_person_keys(table).map(first_years) >= start_year)
        if start_year > first_years.min()
        else None
    )


def copy_splits_from_run(cohort: Cohort, run: Path) -> Cohort:
    """Assign each patient of `run` the split that it had in that run."""
    cohort_path = run / "cohort.csv" if run.is_dir() else run
    if not cohort_path.is_file():
        raise UserError(f"datamodule.split_from={run} is not a run directory: it has no cohort.csv.")
    previous_table = read_table_file(
        cohort_path, HeaderSpec(["split"], "Set datamodule.split_from to a run directory.")
    )
    table = cohort.table
    if "_cohort" in table and not previous_table["image"].str.partition("/")[0].isin(table["_cohort"]).all():
        previous_table = _add_cohort_prefix(previous_table, table)
    previous_splits = get_patient_keys(table).map(
        dict(zip(get_patient_keys(previous_table), previous_table["split"], strict=True))
    )
    previous_splits = previous_splits.fillna(
        table["image"].map(dict(zip(previous_table["image"], previous_table["split"], strict=True)))
    )
    splits_by_id = dict(zip(previous_table["patient"].map(normalize_patient_id), previous_table["split"], strict=True))
    previous_splits = previous_splits.fillna(table["patient"].map(normalize_patient_id).map(splits_by_id))
    if previous_splits.isna().all():
        raise UserError(f"No patient of {cohort.source} is in {cohort_path}. Check that the ids have the same format.")
    has_conflict = (
        previous_splits.notna()
        & (table["split"] != UNASSIGNED)
        & ((previous_splits == "test") != (table["split"] == "test"))
    )
    if has_conflict.any():
        row = has_conflict.idxmax()
        raise UserError(
            f"Patient {table['patient'][row]} was in {previous_splits[row]} in {run}, "
            f"and would now be in {table['split'][row]}. "
            "Drop datamodule.split_from, or the other setting or column that decides the split."
        )
    matched_count, previous_count = (
        get_patient_keys(table)[previous_splits.notna()].nunique(),
        get_patient_keys(previous_table).nunique(),
    )
    return cohort.assign_columns(split=previous_splits.fillna(table["split"])).add_notes(
        f"{matched_count:,} patients kept their split from an earlier run, which had {previous_count:,}."
    )


def _add_cohort_prefix(previous_table: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Prefix a single-cohort run's images and patients with the name of the joined cohort that matches it best."""
    matching_rows = table[table["image"].str.partition("/")[2].isin(previous_table["image"])]
    if matching_rows.empty:
        return previous_table[:0]
    name = matching_rows["_cohort"].mode()[0]
    has_prefixed_ids = matching_rows["patient"][matching_rows["_cohort"] == name].str.startswith(f"{name}/").any()
    patient_prefix = f"{name}/" if has_prefixed_ids else ""
    return previous_table.assign(
        image=f"{name}/" + previous_table["image"], patient=patient_prefix + previous_table["patient"]
    )


def resolve_split_conflicts(cohort: Cohort) -> Cohort:
    """Give each person one split, by the priority test > val > train, and exclude their rows in any other."""
    table = cohort.table
    rank = table["split"].map({UNASSIGNED: -1, "train": 0, "val": 1, "test": 2})
    max_rank = rank.groupby(get_person_keys(table)).transform("max")
    resolved_splits = max_rank.map(dict(enumerate(SPLITS))).fillna(UNASSIGNED)
    in_test = get_patient_keys(table).isin(get_patient_keys(table)[rank == 2])
    reasons = ("shares an eye with a patient in " + resolved_splits).mask(in_test, PATIENT_IN_TEST_REASON)
    return cohort.assign_columns(split=resolved_splits).exclude_rows(reasons[(rank >= 0) & (rank < max_rank)])
