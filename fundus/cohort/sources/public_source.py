"""A public dataset, read from its download directory. Its config locates the tables and defines their labels."""

import fnmatch
import re
from pathlib import Path
from typing import Literal

import pandas as pd

from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import NORMAL, UNGRADABLE, Label, normalize_text
from fundus.cohort.sources.file_lookup import (
    casefold_name,
    count_shared_directories,
    find_by_stem,
    get_ignore_reason,
    get_stem,
    list_files,
    merge_parent_into_name,
)
from fundus.cohort.sources.file_metadata import (
    compile_path_pattern,
    mark_excluded,
    merge_file_metadata,
    read_file_metadata,
)
from fundus.cohort.sources.table_source import TableSource
from fundus.cohort.tabular import laterality
from fundus.cohort.tabular.table_reader import HeaderSpec, read_table_file
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.spec import Spec
from fundus.core.walk import is_system_file

# The column names of redistributed label tables, by public set. They are not settings, because a changed setting
# would make a stored run a different experiment.
_COLUMN_ALIASES = {"Messidor-2": {"id_code": "image_id", "diagnosis": "adjudicated_dr_grade"}}


class DatasetPart(Spec):
    """The table and images of one split. Names are lower-case globs; the first part found for a split is used."""

    sheet: str
    images: str  # the name of the image directory nearest to the table; fallback names follow a |
    split: str = "train"


class PublicDatasetSource(TableSource):
    kind: Literal["public"]  # type: ignore[assignment]
    name: str
    parts: tuple[DatasetPart, ...] = ()  # if empty, `path_pattern` provides the label
    rename: dict[str, str] = {}  # column renames, so that every dataset has a column `grade`
    unread: tuple[str, ...] = ()  # patient-level columns to drop, which could be mistaken for eye labels
    keywords: dict[str, str] = {}  # findings by keyword regex; the first full match is used
    pairs: str | None = None  # a table with one row per patient, and the columns `left` and `right`

    def apply_model_rules(self, rules: dict[str, str]) -> "PublicDatasetSource":
        """Replace the dataset's default rule on `grade` with a model's `rules`."""
        source = self._copy_with_rules({name: rule for name, rule in rules.items() if name != UNGRADABLE})
        has_default_rule = "grade" in self.rename.values() and self.rules == {"dr": "grade >= 1"}
        has_rule_columns = source.get_label_columns().keys() <= self.get_label_columns().keys()
        return source if rules and has_default_rule and has_rule_columns else self

    def _read_cohort(self, read_labels: bool) -> Cohort:
        files = [file for file in list_files(self.path) if not is_system_file(file)]
        rows, notes = self._read_parts(files) if self.parts else (self._read_file_names(files), [])
        if self.pairs:
            remedy = (
                f"It pairs each patient's eyes; add it from the official download of {self.name}. "
                "To count each image as its own patient instead, give datamodule.pairs=null."
            )
            pairs_file = self._find_required_files(files, [self.pairs], remedy)[self.pairs]
            rows = self._assign_paired_patients(rows, self.path / pairs_file)
        if self.keywords:
            rows["label"] = rows["label"].map({text: self._parse_keywords(text) for text in rows["label"].unique()})
        return self._finalize_cohort(rows, self.path, validate_ids=False).add_notes(*notes)

    def _read_parts(self, files: list[str]) -> tuple[pd.DataFrame, list[str]]:
        remedy = f"Set datamodule.path to the unpacked download of {self.name}."
        table_files = self._find_required_files(files, [part.sheet for part in self.parts], remedy)
        tables = {}
        for part in self.parts:
            if (table_file := table_files.get(part.sheet)) and part.split not in tables:
                directory = self._find_image_directory(files, part.images, table_file)
                rows = self._build_rows(
                    self._load_table(self.path / table_file), self.path / table_file, self.path / directory
                )
                tables[part.split] = rows.assign(image=directory + rows["image"], split=part.split)
        rows = pd.concat(tables.values(), ignore_index=True)
        rows = rows.fillna({name: "" for name in rows if name != "_fault"})
        if rows["split"].nunique() == 1 or not self.columns.split:
            rows = rows.drop(columns="split")
        return rows, [f"The labels are those of {self.name}, for its own {' and '.join(tables)} images."]

    def _read_file_names(self, files: list[str]) -> pd.DataFrame:
        search = compile_path_pattern(self.path_pattern or "").search
        images = pd.Series([name for name in files if search(name) and not get_ignore_reason(name)], dtype=object)
        if images.empty:
            raise UserError(f"{self.path} contains no image with a file name in the format of {self.name}.")
        rows = merge_file_metadata(
            pd.DataFrame({"image": images}), read_file_metadata(images, self.path, self.path_pattern)
        )
        path_suffixes = (
            images.sort_values(key=lambda names: names.str.count("/"), kind="stable").str.split("/").str[-2:]
        )
        return mark_excluded(
            rows, path_suffixes.str.join("/").duplicated().sort_index(), "a second copy in the download"
        )

    def _load_table(self, path: Path) -> pd.DataFrame:
        aliases = _COLUMN_ALIASES.get(self.name, {})
        image_aliases = [alias for alias, name in aliases.items() if name == self.columns.image]
        table = self._load_table_with_aliases(path, image_aliases)
        table = table.rename(columns={alias: name for alias, name in aliases.items() if name not in table})
        table = table.drop(columns=list(self.unread), errors="ignore")
        for name, pair in laterality.find_eye_column_pairs(table.columns, {}).items():
            if name in self.rename:  # one row per image, in which only the cell of its eye is filled
                left, right = table[pair[0]], table[pair[1]]
                table[name] = (left + right).where((left == "") | (right == ""), "")
        return table.rename(columns=self.rename)

    def _resolve_files(self, names: pd.Series, root: Path) -> pd.Series:
        return find_by_stem(names, root)

    def _read_metadata(self, images: pd.Series, root: Path) -> pd.DataFrame:
        """Where `path_pattern` does not match `121/l3.jpg`, apply it to `121_l3.jpg`."""
        if self.path_pattern:
            search = compile_path_pattern(self.path_pattern).search
            images = images.map(lambda image: image if search(image) else merge_parent_into_name(image))
        return super()._read_metadata(images, root)

    def _find_required_files(self, files: list[str], names: list[str], remedy: str) -> dict[str, str]:
        """Return the shallowest file that matches each of `names`. Raise a UserError if none matches.

        A name may start with the directory `path` itself, so that `path` can be one part of the dataset.
        """
        documents = [file for file in files if get_ignore_reason(file) and not re.search(r"(^|/)~\$", file)]
        paths = {
            file: casefold_name(f"/{self.path.resolve().name}/{file}")
            for file in sorted(documents, key=lambda file: file.count("/"))
        }
        files_by_name = {
            name: file for name in names for file in reversed(paths) if fnmatch.fnmatch(paths[file], f"*/{name}")
        }
        if not files_by_name:
            raise UserError(f"{self.path} contains no {' or '.join(names)}. {remedy}")
        return files_by_name

    def _find_image_directory(self, files: list[str], name: str, table_file: str) -> str:
        """Return the directory matching `name` that is nearest to `table_file`, with a trailing slash."""
        paths = {tuple(file.split("/")[:-1]) for file in files if not get_ignore_reason(file)}
        directories = {path[: depth + 1] for path in paths for depth in range(len(path))}
        matches_by_pattern = (
            [directory for directory in directories if fnmatch.fnmatch(casefold_name(directory[-1]), pattern)]
            for pattern in name.split("|")
        )
        matches = next(filter(None, matches_by_pattern), [])
        if not matches:
            raise UserError(
                f"{self.path} has {table_file}, but no image directory {name}. "
                f"It has {format_truncated_list(sorted('/'.join(path) for path in paths)) or 'none'}."
            )

        table_directory = tuple(table_file.split("/")[:-1])
        nearest = min(
            matches,
            key=lambda directory: (-count_shared_directories([directory, table_directory]), -len(directory), directory),
        )
        return "/".join(nearest) + "/"

    def _assign_paired_patients(self, rows: pd.DataFrame, file: Path) -> pd.DataFrame:
        pairs = read_table_file(file, HeaderSpec([laterality.LEFT], f"Download {self.name} again."))
        eye_rows = laterality.expand_rows_by_eye(pairs, {"image": (laterality.LEFT, laterality.RIGHT)}, "eye")
        eye_rows = eye_rows.assign(patient=eye_rows.index.astype(str)).set_index(eye_rows["image"].map(get_stem))
        metadata = eye_rows[~eye_rows.index.duplicated()].reindex(rows["image"].map(get_stem)).fillna("")
        return rows.assign(patient=metadata["patient"].to_numpy(), eye=metadata["eye"].to_numpy())

    def _parse_keywords(self, text: str) -> str:
        def map_keyword(keyword: str) -> str:
            return next((name for pattern, name in self.keywords.items() if re.fullmatch(pattern, keyword)), keyword)

        label = Label.parse(
            "|".join(map_keyword(normalize_text(keyword)) for keyword in re.split("[,\uff0c]", text) if keyword.strip())
        )
        return str(Label(label.present - {NORMAL} or label.present, label.unknown))
