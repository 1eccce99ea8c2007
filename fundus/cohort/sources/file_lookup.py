"""Resolve the file names in a table, regardless of letter case, path separator and extension."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

import pandas as pd

from fundus.core.errors import UserError
from fundus.core.walk import SYSTEM_FILE_REASON, is_system_file, iter_relative_paths

_DOCUMENT = re.compile(
    r"(?i)(?:^|/)DICOMDIR$|\.(?:csv|tsv|txt|md|json|ya?ml|xml|html?|xls[xmb]?|ods|docx?|pdf|db|ini)$"
)
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{1,4}$")


def list_files(root: Path) -> list[str]:
    """Return the relative path of every file below `root`."""
    if not root.is_dir():
        raise UserError(f"There is no directory at {root}.")
    return list(iter_relative_paths(root))


def get_ignore_reason(name: str) -> str | None:
    """Return why the relative path `name` cannot be a photograph, or None. `max_lost` does not count such files."""
    if is_system_file(name):
        return SYSTEM_FILE_REASON
    if name.lower().endswith(".zip"):
        return "a zip archive: unpack it to use its images"
    return "not a photograph" if _DOCUMENT.search(name) else None


def list_photographs(root: Path) -> list[str]:
    return [name for name in list_files(root) if not get_ignore_reason(name)]


def flag_system_files(names: pd.Series) -> pd.Series:
    """Flag the system files among a table's `names`, ignoring the leading directories that all names share."""
    depth = count_shared_directories(name.split("/")[:-1] for name in names if name)
    return names.map(lambda name: is_system_file(name.split("/", depth)[-1])).astype(bool)


def casefold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def get_stem(name: str) -> str:
    """Return the case-folded file name without its extension. The `.1` of `1.2.840.1` is not an extension."""
    return _EXTENSION.sub("", casefold_name(re.split(r"[/\\]", name)[-1]))


def count_shared_directories(paths: Iterable[Sequence[str]]) -> int:
    """Return the number of leading directories that all `paths` share."""
    return len(list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))))


def find_files(names: pd.Series, root: Path) -> pd.Series:
    """Return each name as it is spelled on disk. A name without a match is unchanged, and later recorded as missing.

    If no name matches, shared leading directories are stripped one at a time: the table may come from another machine.
    """
    names, resolver = names.str.replace("\\", "/"), _PathResolver(str(root))
    distinct_names = [name for name in names.unique() if name]
    max_strip_count = count_shared_directories(name.split("/")[:-1] for name in distinct_names)
    for strip_count in range(max_strip_count + 1):
        files_by_name = {
            name: file for name in distinct_names if (file := resolver.resolve_path(name.split("/")[strip_count:]))
        }
        if files_by_name:
            return names.map(lambda name: files_by_name.get(name, name))  # noqa: B023
    return names


def find_by_stem(names: pd.Series, root: Path) -> pd.Series:
    """As `find_files`, but search all directories below `root` by file stem.

    A name that matches no stem may include the parent directory: `121_l3` finds `121/l3.jpg`.
    """
    by_stem, by_parent_and_stem = defaultdict(list), defaultdict(list)
    for file in list_photographs(root):
        by_stem[get_stem(file)].append(file)
        by_parent_and_stem[get_stem(merge_parent_into_name(file))].append(file)
    return names.map(
        lambda name: (
            _get_unique_match(name, by_stem[get_stem(name)] or by_parent_and_stem[get_stem(name)], str(root)) or name
        )
    )


def merge_parent_into_name(path: str) -> str:
    """Turn `Images/121/l3.jpg` into `Images/121_l3.jpg`."""
    return "_".join(path.rsplit("/", 1))


def _get_unique_match(name: str, files: list[str], root: str) -> str | None:
    if len(files) > 1:
        listing = " and ".join(os.path.join(root, file) for file in sorted(files)[:10])
        raise UserError(f"The name {name!r} matches {listing}. Write the full name in the table, or remove one file.")
    return files[0] if files else None


class _PathResolver:
    """Matches paths case-insensitively, and lists each directory once."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._directory_indices: dict[str, dict[str, list[str]] | None] = {}

    def resolve_path(self, components: list[str]) -> str | None:
        prefixes = [""]
        for component in components[:-1]:
            is_literal = component in ("", ".", "..") or component.endswith(":")
            prefixes = [
                f"{prefix}{name}/"
                for prefix in prefixes
                for name in ([component] if is_literal else self._match_entries(prefix, component))
            ]
        files = [prefix + name for prefix in prefixes for name in self._match_entries(prefix, components[-1])]
        if "." not in components[-1]:
            files = [file for file in files if not os.path.isdir(os.path.join(self._root, file))]
        if (exact_path := "/".join(components)) in files:
            return exact_path
        files = files or [
            prefix + name for prefix in prefixes for name in self._match_entries(prefix, f"{components[-1]}/")
        ]
        return _get_unique_match(exact_path, files, self._root)

    def _match_entries(self, prefix: str, name: str) -> list[str]:
        """Return the entries of the directory `prefix` that match `name`. A trailing slash matches any extension."""
        if prefix not in self._directory_indices:
            self._directory_indices[prefix] = self._index_directory(os.path.join(self._root, prefix))
        entries = self._directory_indices[prefix]
        if entries is not None:
            return entries.get(casefold_name(name), [])
        return [] if name.endswith("/") else [name]

    @staticmethod
    def _index_directory(directory: str) -> dict[str, list[str]] | None:
        """Index the entries by folded name and stem. Return None if the directory can only be traversed."""
        entries = defaultdict(list)
        try:
            names = os.listdir(directory)
        except PermissionError:
            return None
        except (OSError, ValueError):
            return {}
        for name in names:
            entries[casefold_name(name)].append(name)
            if _EXTENSION.search(casefold_name(name)) and not get_ignore_reason(name):
                entries[f"{get_stem(name)}/"].append(name)
        return entries
