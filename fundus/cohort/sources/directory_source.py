"""`datamodule=folders`: one directory per label, optionally inside `train`, `val` and `test`."""

from typing import Literal

import pandas as pd

from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import normalize_text
from fundus.cohort.sources.class_directories import merge_class_directories
from fundus.cohort.sources.file_lookup import get_ignore_reason, list_files
from fundus.cohort.sources.file_metadata import describe_image_types, merge_file_metadata, read_file_metadata
from fundus.cohort.sources.patient_ids import PatientIdOptions
from fundus.cohort.sources.source import CohortSource
from fundus.cohort.splits.predefined_splits import SPLIT_NAMES
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.spec import AbsolutePath


class DirectorySource(CohortSource, PatientIdOptions):
    kind: Literal["folders"]
    path: AbsolutePath
    path_pattern: str | None = None

    def read(self) -> Cohort:
        cohort = self._read_directories(validate_ids=True)
        if (cohort.table["_written"] == "").all():
            raise UserError(f"{self.path} has no images in directories named by label, such as normal/ and dr/.")
        return cohort

    def read_unlabeled(self) -> Cohort:
        return self._read_directories(validate_ids=False)

    def _read_directories(self, validate_ids: bool) -> Cohort:
        if self.path.is_file():
            raise UserError(f"datamodule.path={self.path} is a file, not a directory. Use datamodule=table.")
        images = pd.Series(list_files(self.path), dtype=object)
        rows = pd.DataFrame({"image": images, "_fault": images.map(get_ignore_reason)}, dtype=object)
        image_names = images[rows["_fault"].isna()]
        rows = merge_file_metadata(
            rows, read_file_metadata(image_names, self.path, self.path_pattern).reindex(rows.index, fill_value="")
        )
        depth = 2 if self._has_split_directories(image_names) else 1
        split_paths = [image.split("/", depth) for image in images]
        if "label" not in rows:
            rows["label"] = [components[depth - 1] if len(components) > depth else "" for components in split_paths]
        if depth == 2 and "split" not in rows:
            rows["split"] = [components[0] if len(components) > 1 else "" for components in split_paths]
        rows["label"] = rows["label"].where(rows["_fault"].isna(), "")
        names_below_label = pd.Series([components[-1] for components in split_paths], dtype=object)
        rows, notes = self.assign_patients(rows, names_below_label, validate_ids)
        cohort = self._build_cohort(rows, self.path, str(self.path)).add_notes(*notes, *describe_image_types(rows))
        return merge_class_directories(cohort)

    def _has_split_directories(self, images: pd.Series) -> bool:
        top_directories = {image.split("/")[0] for image in images if "/" in image}
        label_directories = {name for name in top_directories if normalize_text(name) not in SPLIT_NAMES}
        if label_directories and label_directories != top_directories:
            raise UserError(
                f"{self.path} has split directories "
                f"({format_truncated_list(sorted(top_directories - label_directories))}) "
                f"and label directories ({format_truncated_list(sorted(label_directories))}). "
                "Keep only one of the two kinds there."
            )
        return bool(top_directories) and not label_directories
