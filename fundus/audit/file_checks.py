"""Audit a cached cohort's files, crops and class sizes without a model."""

import os
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from fundus.audit.deduplication import DUPLICATE_SEARCH_PREPROCESS
from fundus.cohort.cached_cohort import CachedCohort
from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import normalize_text
from fundus.cohort.patient_keys import get_person_keys
from fundus.cohort.sources.file_lookup import list_photographs
from fundus.cohort.task import ABNORMAL
from fundus.core.console import track_progress
from fundus.core.parallel import map_in_threads
from fundus.imaging.formats.decode import Pixels
from fundus.imaging.formats.files import ContentKind, ImageHeader
from fundus.imaging.formats.reading import read_header

MIN_PATIENTS_PER_CLASS = 10  # per class and split, for a usable estimate

_MIN_ASPECT_RATIO = 0.55
_MAX_WHITE_FRACTION = 0.08


def find_unlisted_images(cohort: Cohort) -> list[str]:
    """Return the paths of the photographs under `cohort.roots` that no row references."""
    listed_paths = {os.path.normpath(path) for table in (cohort.table, cohort.excluded) for path in table["_path"]}
    existing_paths = {
        os.path.normpath(root / name) for root in cohort.roots if root.is_dir() for name in list_photographs(root)
    }
    headers = ((path, read_header(Path(path))) for path in sorted(existing_paths - listed_paths))
    return [path for path, header in headers if header and header.content_kind is ContentKind.PHOTOGRAPH]


def measure_image_properties(cached: CachedCohort) -> pd.DataFrame:
    """Return the frame size, file format, camera and field-of-view shape of each readable image."""
    table, partition = cached.readable_rows, cached.cache.get_partition(DUPLICATE_SEARCH_PREPROCESS)

    def measure_image(image: tuple[str, str]) -> tuple[object, ...]:
        header = read_header(Path(image[0])) or ImageHeader("", (0, 0))
        return (
            *header.size,
            header.format,
            header.metadata.get("camera", ""),
            *_measure_field(partition.read_pixels(image[1])),
        )

    rows = map_in_threads(measure_image, zip(table["_path"], cached.get_digests(table), strict=True))
    columns = ["width", "height", "format", "camera", "aspect", "fill", "frame"]
    return pd.DataFrame(list(track_progress(rows, len(table), "Reading headers")), table.index, columns)


def _measure_field(pixels: Pixels) -> tuple[float, float, float]:
    """Return the field of view's aspect ratio, the fraction of its bounding box it fills, and its white fraction."""
    red, green, blue = cv2.split(pixels[::2, ::2])
    channel_min, channel_max = cv2.min(cv2.min(red, green), blue), cv2.max(cv2.max(red, green), blue)
    _, _, width, height = cv2.boundingRect(channel_max)
    area = max(cv2.countNonZero(channel_max), 1)
    return height / max(width, 1), area / max(width * height, 1), np.count_nonzero(channel_min > 245) / area


def find_suspect_crops(properties: pd.DataFrame) -> pd.Series:
    """Return a reason for each row whose cropped field of view has an implausible shape or a white area."""
    reasons = pd.Series(None, properties.index, object)
    reasons[~properties["aspect"].between(_MIN_ASPECT_RATIO, 1 / _MIN_ASPECT_RATIO)] = "only a strip was kept"
    reasons[properties["frame"] > _MAX_WHITE_FRACTION] = "white frame or glare was kept"
    return reasons.dropna()


def collect_potential_confounders(table: pd.DataFrame, properties: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the properties that a model could learn as shortcuts. Border shape is quantized to hide disease."""
    metadata = {name: table[name].map(normalize_text) for name in ("site", "camera", "cohort") if name in table}
    confounders = {
        "frame size": properties[["width", "height"]],
        "border shape": (properties[["aspect", "fill"]] * 25).round() / 25,
        "file type": properties[["format"]],
        "camera": metadata.pop("camera", properties["camera"]).to_frame(),
    }
    return confounders | {name: values.to_frame() for name, values in metadata.items()}


def count_patients_by_class(table: pd.DataFrame, targets: pd.DataFrame) -> pd.DataFrame:
    """Count patients per class (rows) and split (columns). The row `normal` counts those with a normal image."""
    has_class = (targets == 1).assign(normal=targets[ABNORMAL] == 0)
    return has_class.groupby([table["split"], get_person_keys(table)]).any().groupby(level=0).sum().T
