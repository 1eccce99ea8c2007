"""The output files of a finished run: listing them, finding deleted ones, and archiving superseded ones."""

from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

ARCHIVE_DIRECTORY = "superseded"

_NOT_RESULTS = ("config.yaml", "checkpoints")


def list_outputs(directory: Path, names: Iterable[str]) -> list[str]:
    """List the result files at or below `names`, relative to `directory`."""
    roots = [directory / name for name in names if name not in _NOT_RESULTS]
    files = (path for root in roots for path in (root, *root.rglob("[!.]*")) if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in files)


def find_missing_outputs(directory: Path, state: Mapping[str, Any]) -> list[str]:
    """List the deleted outputs of the finished run whose `run.json` holds `state`."""
    return [name for name in state["outputs"] if not (directory / name).exists()]


def archive_outputs(directory: Path, names: Iterable[str]) -> Path:
    """Move the existing `names` into a new numbered directory below `ARCHIVE_DIRECTORY`, and return it."""
    candidates = (directory / ARCHIVE_DIRECTORY / str(number) for number in count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    archive.mkdir(0o700, parents=True)
    for name in names:
        if (directory / name).exists():
            (directory / name).rename(archive / name)
    return archive
