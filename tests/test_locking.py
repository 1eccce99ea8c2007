import errno
import fcntl
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from fundus.core.errors import UserError
from fundus.runs import locking

LEASE_SECONDS, HEARTBEAT_SECONDS = 1.5, 0.1
HOLDER_SCRIPT = f"""
import errno, fcntl, pathlib, socket, sys
def fail_flock(*_):
    raise OSError(errno.ENOSYS, "flock")
fcntl.flock = fail_flock
socket.gethostname = lambda: "other-node"
from fundus.runs import locking
locking._LEASE_SECONDS, locking._HEARTBEAT_SECONDS = {LEASE_SECONDS}, {HEARTBEAT_SECONDS}
with locking.acquire_lock(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def shorten_lease(monkeypatch):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(locking, "_HEARTBEAT_SECONDS", HEARTBEAT_SECONDS)


def disable_flock(monkeypatch, error_number):
    def fail_flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_flock)


@contextmanager
def start_holder_on_other_node(directory):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER_SCRIPT, directory], text=True, **pipes) as holder:
        assert holder.stdout.readline() == "locked\n", holder.stderr.read()
        assert "other-node" in (directory / ".lease").read_text()
        yield holder


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_directory_is_exclusive_and_reusable_without_flock(tmp_path, monkeypatch, error_number):
    disable_flock(monkeypatch, error_number)
    with locking.acquire_lock(tmp_path), pytest.raises(UserError, match="Another process"):
        locking.acquire_lock(tmp_path).__enter__()
    with locking.acquire_lock(tmp_path):
        assert (tmp_path / ".lease").exists()
    assert not (tmp_path / ".lease").exists()


def test_another_flock_error_is_raised(tmp_path, monkeypatch):
    disable_flock(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"), locking.acquire_lock(tmp_path):
        pass


def test_holder_on_another_node_blocks_until_it_is_killed_and_its_lease_expires(tmp_path, monkeypatch):
    with start_holder_on_other_node(tmp_path) as holder:
        with pytest.raises(UserError, match="Another process"), locking.acquire_lock(tmp_path):
            pass  # flock works on this node, and is free
        holder.kill()
    disable_flock(monkeypatch, errno.ENOSYS)
    start_time = time.monotonic()
    with locking.acquire_lock(tmp_path):
        assert time.monotonic() - start_time >= LEASE_SECONDS


def test_holder_that_loses_its_lease_exits(tmp_path):
    with start_holder_on_other_node(tmp_path) as holder:
        (tmp_path / ".lease").unlink()
        assert holder.wait(timeout=30) == 1
        assert "lost the lock" in holder.stderr.read()
