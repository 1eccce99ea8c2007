"""Read image metadata (patient, eye, date) from file paths and DICOM tags."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fundus.cohort.sources.file_lookup import get_ignore_reason
from fundus.cohort.tabular import laterality
from fundus.core.errors import UserError
from fundus.core.parallel import map_in_threads
from fundus.imaging.formats.files import ContentKind, ImageHeader
from fundus.imaging.formats.reading import read_header

_FIELD_PATTERNS = {
    "eye": rf"(?<![a-z])(?:{laterality.EYE_PATTERN})(?:[ _-]?eye)?(?![a-z])",
    "date": r"\d{8}|\d{1,4}[._ -]\w{1,3}[._ -]\d{1,4}",
}
_NON_DICOM_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")


def compile_path_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a regular expression with named groups, or a template such as `{patient}/*_{eye}`.

    A template matches the end of a path, with any extension.
    """
    if "(?P<" not in pattern:
        if ambiguous_fields := re.search(
            r"(?i)\{(?!eye|date)\w+\}(\*|\{(?!eye|date)\w+\})|\*\{(?!eye|date)\w+\}", pattern
        ):
            raise ValueError(f"{ambiguous_fields[0]} is ambiguous; add the separator between them")
        segments = re.split(r"\{(\w+)\}", pattern.replace("\\", "/"))
        segments[::2] = [re.escape(text).replace(r"\*", "[^/]*?") for text in segments[::2]]
        segments[1::2] = [
            f"(?P<{name}>{_FIELD_PATTERNS.get(name, '[^/]+?')})" for name in map(str.lower, segments[1::2])
        ]
        pattern = rf"(?:^|/){''.join(segments)}(?:\.[a-z][a-z0-9]{{1,4}})?$"
    try:
        regex = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"is not a valid pattern: {error}") from None
    if not regex.groupindex or any(name == "image" or name.startswith("_") for name in regex.groupindex):
        raise ValueError("must name at least one field of the path, as in '{patient}/{date}_{eye}'")
    return regex


def read_file_metadata(images: pd.Series, root: Path, pattern: str | None) -> pd.DataFrame:
    """Return a column for each field in the DICOM tags or the paths of `images`; the path takes precedence.

    `_content_fault` is the reason to exclude a DICOM object that is not a color photograph. Where there is no color
    photograph at all, red-free images and angiograms are kept, with their ImageType in `_image_type`.
    """
    names = list(images.unique())
    tags = _read_dicom_metadata(
        [name for name in names if name and not get_ignore_reason(name.rpartition("/")[2])], root
    )
    metadata = pd.DataFrame([tags.get(name, {}) for name in names], index=names, dtype=object)
    if pattern:
        path_metadata = parse_paths(names, pattern).set_axis(names)
        if names and path_metadata.columns.empty:
            raise UserError(f"datamodule.path_pattern={pattern} matches no file. The first file is {names[0]}.")
        metadata = path_metadata.combine_first(metadata)
    if pattern and "patient" in compile_path_pattern(pattern).groupindex:
        metadata["_id_from_path"] = True
    elif "patient" in metadata:
        metadata["_untagged"] = metadata["patient"].isna()
    metadata = metadata.dropna(axis=1, how="all").fillna("").reindex(images).set_axis(images.index)
    return metadata.assign(eye=laterality.normalize_eyes(metadata["eye"])) if "eye" in metadata else metadata


def _read_dicom_metadata(names: Sequence[str], root: Path) -> dict[str, dict[str, str]]:
    candidates = [name for name in names if not name.lower().endswith(_NON_DICOM_SUFFIXES)]
    headers = dict(zip(candidates, map_in_threads(lambda name: read_header(root / name), candidates), strict=True))
    has_color = len(candidates) < len(names) or any(
        header and header.content_kind is ContentKind.PHOTOGRAPH for header in headers.values()
    )
    return {
        name: {key: value for key, value in header.metadata.items() if value} | _describe_content(header, has_color)
        for name, header in headers.items()
        if header and header.format == "DICOM"
    }


def _describe_content(header: ImageHeader, has_color: bool) -> dict[str, str]:
    if header.content_kind is ContentKind.PHOTOGRAPH:
        return {}
    if header.content_kind is not ContentKind.FILTERED_PHOTOGRAPH:
        return {"_content_fault": f"not a photograph: DICOM {header.content_name}"}
    if has_color:
        return {"_content_fault": f"not a color photograph: DICOM ImageType {header.content_name}"}
    return {"_image_type": header.content_name}


def describe_image_types(rows: pd.DataFrame) -> list[str]:
    """Return the note for a cohort of DICOM images that includes no color photograph."""
    if "_image_type" not in rows:
        return []
    image_types = ", ".join(sorted(set(rows["_image_type"]) - {""}))
    return [f"The cohort has no color photographs: its DICOM ImageType is {image_types}."]


def parse_paths(names: Sequence[str], pattern: str) -> pd.DataFrame:
    """Return a row for each of `names`, with the fields of `pattern`. There are no columns if no name matches."""
    matches = map(compile_path_pattern(pattern).search, names)
    return pd.DataFrame([match.groupdict() if match else {} for match in matches], dtype=object)


def merge_file_metadata(rows: pd.DataFrame, metadata: pd.DataFrame) -> pd.DataFrame:
    """Add the `metadata` columns that `rows` lacks, and set `_fault` where the metadata excludes a row."""
    if "patient" in rows and (rows["patient"] != "").any():
        metadata = metadata.drop(columns=["_untagged", "_id_from_path"], errors="ignore")
    if "_content_fault" in metadata:
        rows = mark_excluded(rows, metadata["_content_fault"] != "", metadata["_content_fault"])
        metadata = metadata.drop(columns="_content_fault")
    rows = rows.assign(**{name: metadata[name] for name in metadata if name not in rows or (rows[name] == "").all()})
    if "eye" in metadata:
        stated_eyes = laterality.normalize_eyes(rows["eye"])
        has_eye_conflict = (
            stated_eyes.isin([laterality.LEFT, laterality.RIGHT])
            & (metadata["eye"] != "")
            & (metadata["eye"] != stated_eyes)
        )
        has_eye_conflict |= metadata["eye"].str.contains(" and ")
        rows = mark_excluded(rows, has_eye_conflict, "its path, its tags and the sheet disagree on the eye")
    return rows


def mark_excluded(rows: pd.DataFrame, mask: pd.Series, reason: str | pd.Series) -> pd.DataFrame:
    """Set the exclusion reason `_fault` on the rows in `mask` that have none yet."""
    reasons = rows.get("_fault", pd.Series(None, rows.index, object))
    return rows.assign(_fault=reasons.mask(mask & reasons.isna(), reason))
