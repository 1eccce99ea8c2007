"""Join a table without file names to the images, on patient, eye and date."""

from pathlib import Path

import pandas as pd

from fundus.cohort.cohort import RowLocator, create_row_locator
from fundus.cohort.patient_keys import get_patient_keys
from fundus.cohort.sources.file_lookup import list_photographs
from fundus.cohort.sources.file_metadata import mark_excluded, read_file_metadata
from fundus.cohort.tabular import laterality
from fundus.cohort.tabular.dates import DateOrder, parse_dates
from fundus.core.errors import UserError

NO_ROW_REASON = "no row of the sheet has its patient, eye and date"
_UNKNOWN_LABEL = r"(\?[^|]*\|?)*"  # the label of an eye that was neither photographed nor graded


def list_images_with_metadata(root: Path, pattern: str | None) -> pd.DataFrame:
    images = pd.Series(list_photographs(root), dtype=object)
    return read_file_metadata(images, root, pattern).assign(image=images)


def join_rows_to_images(
    rows: pd.DataFrame, files: pd.DataFrame, date_order: DateOrder | None, allow_patient_labels: bool
) -> pd.DataFrame:
    """Return a row for each of `files`, and for each of `rows` without a file, which is later recorded as missing."""
    is_usable = files.get("_content_fault", pd.Series("", files.index)) == ""
    files, rejected_files = files[is_usable], files[~is_usable]
    key_columns = [key for key in ("eye", "date") if key in rows and key in files and (rows[key] != "").any()]
    if "eye" not in key_columns and not allow_patient_labels:
        subject = "images do" if "eye" in rows else "table does"
        raise UserError(
            f"{rows['_sheet'].iloc[0]}: the {subject} not say which eye, so a label would apply to both. Name the "
            "eye in datamodule.columns.eye or datamodule.path_pattern, or give datamodule.patient_labels=true."
        )
    if "date" in files and "date" not in key_columns and not allow_patient_labels:
        date_counts = files["date"].groupby(_build_join_keys(files, key_columns, date_order, str)).nunique()
        if date_counts.max() > 1:
            raise UserError(
                f"{rows['_sheet'].iloc[0]} has no dates, but {date_counts.idxmax()} has images from "
                f"{date_counts.max()} dates. Name the column with datamodule.columns.date=, or give "
                "datamodule.patient_labels=true if a label applies to every visit."
            )
    row_keys = _build_join_keys(rows, key_columns, date_order, create_row_locator(rows))
    file_keys = _build_join_keys(files, key_columns, date_order, lambda row: files["image"][row])
    merged = rows.assign(_key=row_keys).merge(
        files[["image"]].assign(_key=file_keys.mask(files["patient"] == "", "?")),
        how="outer",
        on="_key",
        indicator="_origin",
    )
    merged["image"] = merged["image"].fillna("no file for " + merged["_key"])
    origin = merged.pop("_origin")
    is_unlisted = origin == "right_only"
    merged = merged[(origin != "left_only") | ~merged["label"].fillna("").str.fullmatch(_UNKNOWN_LABEL)]
    merged = mark_excluded(merged.drop(columns="_key"), is_unlisted[merged.index], NO_ROW_REASON)
    if len(rejected_files):
        rejected_rows = pd.DataFrame({"image": rejected_files["image"], "_fault": rejected_files["_content_fault"]})
        merged = pd.concat([merged, rejected_rows], ignore_index=True)
    text_columns = [name for name in merged if name not in ("_fault", "_row")]
    return merged.fillna(dict.fromkeys(text_columns, "") | {"_row": 0}).astype({"_row": int})


def _build_join_keys(
    table: pd.DataFrame, key_columns: list[str], date_order: DateOrder | None, locate_row: RowLocator
) -> pd.Series:
    keys = get_patient_keys(table)
    if "eye" in key_columns:
        keys += ", " + laterality.normalize_eyes(table["eye"])
    if "date" in key_columns:
        keys += ", " + parse_dates(table["date"], date_order, locate_row)
    return keys
