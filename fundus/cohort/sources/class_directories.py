"""Merge the labels of an image that is stored in more than one class directory."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import Label

COPY_REASON = "copy of an image in another class directory, which has both labels"
_SAMPLE_SIZE = 4096


def merge_class_directories(cohort: Cohort) -> Cohort:
    """Give byte-identical files with different labels the union of their findings, and keep one in each split."""
    table = cohort.table[cohort.table["label"] != ""].assign(_content="")
    for compute_key in (_get_size, _hash_sample, _hash_file):  # each reads more than the last, of fewer files
        table = _select_conflicts(table, compute_key)
    if table.empty:
        return cohort
    groups = table.groupby("_content")
    merged = {
        column: groups[column].transform(lambda labels: str(Label.parse("|".join(labels))))
        for column in ("label", "_source_label", "_written")
    }
    cohort = cohort.assign_columns(
        **{
            name: cohort.table[name].mask(cohort.table.index.isin(table.index), labels)
            for name, labels in merged.items()
        }
    )
    cohort = replace(cohort, multi_directory_images=tuple(sorted(tuple(images) for _, images in groups["image"])))
    cohort = cohort.exclude_contradictory()
    return cohort.exclude_where(
        table.duplicated([name for name in ("_content", "split") if name in table]), COPY_REASON
    )


def _select_conflicts(table: pd.DataFrame, compute_key: Callable[[str], str]) -> pd.DataFrame:
    """Return the rows that share their file's key with a row of another label."""

    def get_key(path: str) -> str:
        try:
            return compute_key(path)
        except OSError:  # the cache reports unreadable files
            return ""

    table = table.assign(_content=table["_path"].map(get_key))
    table = table[table["_content"] != ""]
    return table[table.groupby("_content")["label"].transform("nunique") > 1]


def _get_size(path: str) -> str:
    return str(os.path.getsize(path) or "")


def _hash_sample(path: str) -> str:
    with open(path, "rb") as file:
        file.seek(os.path.getsize(path) // 2)
        return hashlib.sha256(file.read(_SAMPLE_SIZE)).hexdigest()


def _hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
