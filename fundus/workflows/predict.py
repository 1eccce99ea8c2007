"""`fundus predict`: screen image files with a saved bundle."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from fundus.config.base import PredictConfig
from fundus.core.console import print_message, show_table, track_progress
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import compute_fingerprint
from fundus.core.parallel import map_in_threads
from fundus.core.walk import is_system_file, iter_relative_paths
from fundus.imaging.digests import compute_sha256
from fundus.imaging.formats.system_files import read_listed_file
from fundus.inference.scope import UNKNOWN_SCOPE_WARNING
from fundus.inference.screener import Screener
from fundus.runs.migration import compute_metadata_fingerprint
from fundus.runs.run_directory import RunDirectory
from fundus.runs.screening_file import DIGEST_COLUMN, Row, ScreeningFile, build_row
from fundus.stats.status import UNREADABLE


def predict(config: PredictConfig) -> Path:
    """Write one row for every file, as it is screened. Returns the output directory."""
    screener, (root, names) = Screener(config.bundle, config.device), find_images(config.images)
    with RunDirectory("predict", config).lock_for_writing() as run:
        output = ScreeningFile(config.out / "predictions.csv", screener.bundle.task.classes, names)
        if output.has_digests:
            run.bind_inputs(compute_fingerprint([screener.bundle.identity, names]))
        else:
            run.bind_inputs(compute_metadata_fingerprint(screener.bundle.identity, root, names))
            if not run.is_finished:  # verifying its rows would cost as much as screening the files again
                output.discard_rows()
                run.bind_inputs(compute_fingerprint([screener.bundle.identity, names]))
        row_count, retry_names = _verify_rows(output, screener, root, run.is_finished)
        if run.is_finished and not retry_names:
            print_message(f"{config.out} holds this run, finished. Nothing was changed.")
            return config.out
        if run.is_finished:
            run.acquire_lock()
        if not screener.bundle.scope:
            print_message(UNKNOWN_SCOPE_WARNING)
        if retry_names:
            print_message(f"Screening {len(retry_names):,} previously unreadable files again.")
        output.rewrite_rows(row_count, set(retry_names), _screen_files(screener, root, retry_names))
        if 0 < row_count < len(names):
            print_message(f"Resuming after {row_count:,} files.")
        output.append_rows(_screen_files(screener, root, names[row_count:]))
        run.mark_finished()
        show_table(["Status", "Decision", "Files"], [(*kind, count) for kind, count in output.counts.most_common()])
        print_message(f"The predictions are in {output.path}")
    return config.out


def find_images(images: Path) -> tuple[Path, list[str]]:
    """Return a root directory, and the path relative to it of every file at or below `images`."""
    if not images.exists():
        raise UserError(f"There is no file or directory at {images}.")
    if not images.is_dir():
        return images.parent, [images.name]
    if not (names := list(iter_relative_paths(images))):
        raise UserError(f"{images} holds no files.")
    return images, names


def _screen_files(screener: Screener, root: Path, names: Sequence[str]) -> Iterator[Row]:
    """Each file is read once, so its digest is that of the bytes that were screened."""
    if not names:
        return
    digests: dict[str, str] = {}

    def read_and_hash(name: str) -> bytes:
        content = read_listed_file(root, name)
        digests[name] = hashlib.sha256(content).hexdigest()
        return content

    screenings = screener.screen_images((partial(read_and_hash, name) for name in names), len(names))
    for name, screening in zip(names, track_progress(screenings, len(names), "Screening"), strict=True):
        yield build_row(name, screening, digests.pop(name, ""))


def _verify_rows(output: ScreeningFile, screener: Screener, root: Path, finished: bool) -> tuple[int, list[str]]:
    """Return the number of stored rows, and the files to retry. Raises if a screened file has other content."""
    row_count = sum(1 for _ in output.read_rows(finished))
    if finished and row_count != len(output.names):
        raise UserError(
            f"{output.path} was edited or truncated: only its first {row_count:,} of {len(output.names):,} rows are as "
            "they were written. Delete it to screen the files again, or give another out=."
        )
    names = output.names[:row_count]
    if output.has_digests:
        current_rows: Iterator[Row] = map_in_threads(lambda name: {DIGEST_COLUMN: compute_sha256(root / name)}, names)
    else:
        print_message(f"{output.path} records no digests, so the files are screened again to verify it.")
        current_rows = _screen_files(screener, root, names)
    retry_names: list[str] = []
    changed_names: list[str] = []
    for name, stored_row, current_row in zip(names, output.read_rows(finished), current_rows, strict=True):
        if not is_system_file(name) and not _has_same_content(stored_row, current_row):
            (retry_names if stored_row["status"] == UNREADABLE else changed_names).append(name)
    if changed_names:
        cause = "have changed or can no longer be read" if output.has_digests else "no longer give the stored result"
        raise UserError(
            f"{output.path.parent} holds a run on other data. Files that {cause}: "
            f"{format_truncated_list(changed_names)}. "
            "Give another out=."
        )
    return row_count, retry_names


def _has_same_content(stored_row: Row, current_row: Row) -> bool:
    """Compare digests or, if none was stored, probabilities, within the tolerance between inference engines."""
    if DIGEST_COLUMN in stored_row:
        return stored_row[DIGEST_COLUMN] == current_row[DIGEST_COLUMN]
    if UNREADABLE in (stored_row["status"], current_row["status"]):
        return stored_row["status"] == current_row["status"]
    return all(
        math.isclose(float(stored_row[column]), float(current_row[column]), rel_tol=2e-3, abs_tol=1e-6)
        for column in stored_row
        if column.startswith("p_")
    )
