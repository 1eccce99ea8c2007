"""List the files under a directory, and recognize system files and this program's outputs."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

# The entries that commands write to an output directory, in addition to `run.json`.
RUN_OUTPUT_NAMES = (
    *("config.yaml", "cohort.csv", "excluded.csv", "history.csv", "predictions.csv", "metrics.json"),
    *("context.json", "report.html", "errors.html", "explanations.csv", "explanations.html", "tsne.csv"),
    *("target.csv", "ungradable.csv", "duplicates.csv", "eyes.npy", "eyes-before.npy"),
    *("bundle", "checkpoints", "tables", "figures", "pictures"),
)
GRADINGS_FILE = "gradings.sqlite"  # identifies an output directory of `fundus serve`
_RUN_ENTRIES = frozenset(
    {
        *RUN_OUTPUT_NAMES,
        "run.json",
        ".lock",
        ".lease",
        ".job-0",
        "job.log",
        "fundus.log",
        "slurm",
        "superseded",
        "wandb",
        "tensorboard",
    }
)

SYSTEM_FILE_REASON = "a thumbnail, deleted file or metadata file of a NAS or operating system"

_SNAPSHOT_DIRECTORY = r"[#.~]snapshots?|~snapsht|@recently-snapshot|@sharesnap|\.zfs"
_SYSTEM_DIRECTORY = (
    r"@eadir|@tmp|@transcode|@__thumb|_{0,2}thumb(?:s|nails?)?|__macosx"
    r"|[#@$]recycle(?:\.bin)?|recycle[rd]|recycle[ _]?bin|trashbox|network trash folder|temporary items"
    rf"|system volume information|lost\+found|{_SNAPSHOT_DIRECTORY}"
)
# A hidden name covers AppleDouble files (._a.jpg), .Trashes, .thumbnails and .@__thumb.
_SYSTEM_FILE = re.compile(
    rf"(?:^|/)(?:\.(?!\.?/)|(?:{_SYSTEM_DIRECTORY})/|syno(?:photo|file)[_:]thumb)"
    r"|(?:@syno(?:resource|eastream)|\Wzone\.identifier)$",
    re.IGNORECASE,
)


def is_system_file(name: str) -> bool:
    """Whether a NAS or an operating system created the file at the relative POSIX path `name`."""
    return _SYSTEM_FILE.search(name) is not None


def iter_relative_paths(root: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield every file below `root` in name order, except this program's outputs.

    Symbolic links are followed unless they form a cycle. A snapshot directory, or a system directory without read
    permission, is one entry with a trailing slash.
    """
    resolved_root = root.resolve()
    if resolved_root in ancestors or ((root / GRADINGS_FILE).exists() and ancestors):
        return
    with os.scandir(root) as entries:
        is_directory = {entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir() for entry in entries}
    skipped_names = _RUN_ENTRIES if "run.json" in is_directory and is_run_state(root / "run.json") else frozenset()
    for name in sorted(is_directory.keys() - skipped_names):
        if not is_directory[name]:
            yield name
        elif re.fullmatch(_SNAPSHOT_DIRECTORY, name, re.IGNORECASE) or (
            is_system_file(f"{name}/") and not os.access(root / name, os.R_OK | os.X_OK)
        ):
            yield f"{name}/"
        else:
            yield from (
                f"{name}/{relative_path}"
                for relative_path in iter_relative_paths(root / name, ancestors | {resolved_root})
            )


def is_run_state(path: Path) -> bool:
    """Whether `path` is a run.json of this program. Other programs use the same file name."""
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(state, dict) and {"format", "command", "id", "experiment", "finished"} <= state.keys()
