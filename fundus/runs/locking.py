"""Exclusive use of an output directory by one process, on any file system."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from fundus.core.errors import UserError

_FLOCK_TIMEOUT_SECONDS = 2
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_LEASE_SECONDS = 60.0  # every process must use the same value
_HEARTBEAT_SECONDS = 2.0


@contextmanager
def acquire_lock(directory: Path) -> Iterator[None]:
    """Hold `flock` where the file system has it, and a lease file in every case.

    The lease also excludes nodes on which `flock` fails or is node-local, as on some Lustre mounts. The lease of a
    killed process is taken over at once on the same host, and after `_LEASE_SECONDS` from another.
    """
    with ExitStack() as locks:
        try:
            _acquire_flock(directory / ".lock", locks)
            _acquire_lease(directory / ".lease", locks)
        except filelock.Timeout:
            raise UserError(f"Another process is running in {directory}. Wait for it, or give another out=.") from None
        yield


def _acquire_flock(path: Path, locks: ExitStack) -> None:
    # filelock's own fallback covers only ENOSYS, and never expires the marker of another host.
    try:
        locks.enter_context(filelock.FileLock(path, fallback_to_soft=False).acquire(timeout=_FLOCK_TIMEOUT_SECONDS))
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise


def _acquire_lease(path: Path, locks: ExitStack) -> None:
    modification_times: set[int] = set()

    def has_heartbeat() -> bool:
        """Whether the holder has renewed the lease, in which case waiting for it to expire is futile."""
        with suppress(FileNotFoundError):
            modification_times.add(path.stat().st_mtime_ns)
        return len(modification_times) > 1

    lease = filelock.SoftFileLease(
        path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS, on_compromise=_exit_on_lost_lease
    )
    locks.enter_context(lease.acquire(timeout=1.5 * _LEASE_SECONDS, poll_interval=0.2, cancel_check=has_heartbeat))


def _exit_on_lost_lease(loss: filelock.LeaseCompromise) -> None:
    """Exit without cleanup, which could overwrite the files of the process that now holds the lease."""
    sys.stderr.write(f"Error: lost the lock {loss.lock_file} ({loss.reason}). Run the same command again to resume.\n")
    sys.stderr.flush()
    os._exit(1)
