"""Failure records, through which any rank of a distributed job tells every node's supervisor to end it."""

import os
import time
import traceback
import uuid
from contextlib import suppress
from pathlib import Path

from fundus.core.errors import UserError
from fundus.core.files import write_atomic

DIRECTORY_VARIABLE = "FUNDUS_FAILURE_DIRECTORY"


def record_failure(error: BaseException) -> None:
    """Write the error for the supervisor. Outside a supervised job, do nothing."""
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        is_expected = isinstance(error, UserError | OSError)
        write_failure(Path(directory), str(error) if is_expected else "".join(traceback.format_exception(error)))


def write_failure(directory: Path, message: str) -> None:
    with suppress(OSError):  # on a full disk, the exit code still reports the failure
        write_atomic(directory / f".failure-{time.time_ns()}-{uuid.uuid4().hex[:8]}", message, durable=False)


def list_failures(directory: Path) -> list[Path]:
    """Return the failure records in chronological order. Later ones are usually consequences of the first."""
    return sorted(directory.glob(".failure-*"))
