"""The `target` settings: the unlabeled target domain for domain adaptation."""

import math
import os

import pandas as pd
from pydantic import Field

from fundus.cohort.cohort import Cohort
from fundus.cohort.patient_keys import get_patient_keys
from fundus.cohort.sources.file_lookup import find_files, get_ignore_reason, list_files
from fundus.cohort.sources.file_metadata import merge_file_metadata, read_file_metadata
from fundus.cohort.tabular.table_reader import HeaderSpec, read_table_file
from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint
from fundus.core.spec import AbsolutePath, Spec


class TargetDomainConfig(Spec):
    path: AbsolutePath | None = None  # an image directory, or a table with `image` and optionally `patient`
    test: bool = False  # include the cohort's test split
    share: float = Field(default=1.0, gt=0, le=1)  # the fraction of patients sampled from each source

    def read(self, cohort: Cohort) -> pd.DataFrame:
        """Return the columns `image`, `source`, `_path` and `reason`, which is set for files to exclude."""
        sources = {"test": cohort.table[cohort.table["split"] == "test"]} if self.test else {}
        if self.path:
            sources["path"] = self._list_images()
        if not any(map(len, sources.values())):
            raise UserError(
                "The recipe needs images to adapt to. Give target.path=DIRECTORY_OR_TABLE, or target.test=true."
            )
        samples = [self._sample_patients(rows).assign(source=name) for name, rows in sources.items()]
        rows = pd.concat(samples, ignore_index=True).reindex(columns=["image", "source", "_path", "_fault"])
        rows = rows.rename(columns={"_fault": "reason"}).astype(object).fillna("")
        return rows.drop_duplicates(["source", "_path"])

    def _list_images(self) -> pd.DataFrame:
        assert self.path
        if self.path.is_dir():
            rows, root = pd.DataFrame({"image": list_files(self.path)}, dtype=object), self.path
            rows["_fault"] = rows["image"].map(get_ignore_reason).astype(object)
        else:
            rows, root = (
                read_table_file(self.path, HeaderSpec(["image"], "Name the column of file names `image`.")),
                self.path.parent,
            )
            rows["image"] = find_files(rows["image"], root)
        content_faults = read_file_metadata(rows["image"], root, None).filter(["_content_fault"])
        rows = merge_file_metadata(rows, content_faults)
        patients = rows["patient"].mask(rows["patient"] == "", rows["image"]) if "patient" in rows else rows["image"]
        paths = [os.path.join(root, image) for image in rows["image"]]
        return rows.assign(patient=patients, _path=paths).sort_values(["patient", "image"])

    def _sample_patients(self, rows: pd.DataFrame) -> pd.DataFrame:
        patients = get_patient_keys(rows)
        shuffled_patients = sorted(set(patients), key=lambda patient: compute_fingerprint(["target", patient]))
        return rows[patients.isin(shuffled_patients[: math.ceil(self.share * len(shuffled_patients))])]
