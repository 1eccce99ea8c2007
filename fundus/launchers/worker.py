"""Work in a process of its own, which ends when ours does.

Lightning starts further ranks by replaying the command line. In a worker that line names one job,
where the user's would start a whole sweep again.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fundus.core.errors import UserError, handle_user_errors
from fundus.core.failures import DIRECTORY_VARIABLE, list_failures, record_failure, write_failure
from fundus.core.files import write_atomic

Work = Callable[[], object]

_PARENT_VARIABLE = "FUNDUS_PARENT_PID"
_POLL_SECONDS = 0.2
_PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def _start_process(*arguments: Path, env: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    import_path = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    env = {**os.environ, **import_path, _PARENT_VARIABLE: str(os.getpid()), **env}
    return subprocess.Popen([sys.executable, "-u", "-m", __name__, *map(str, arguments)], env=env, **options)


def run_subprocess(work: Work, file: Path) -> None:
    """Run `work` once, in a process whose command line can be replayed.

    The first failure of any rank, on any node that shares the directory of `file`, ends this node's ranks.
    """
    directory = file.parent
    directory.mkdir(parents=True, exist_ok=True)
    for stale_failure in list_failures(directory):
        stale_failure.unlink(missing_ok=True)
    write_atomic(file, pickle.dumps(work), private=True)
    process = _start_process(file, env={DIRECTORY_VARIABLE: str(directory)}, stdin=subprocess.DEVNULL)
    try:
        while process.poll() is None and not list_failures(directory):
            time.sleep(_POLL_SECONDS)
        if process.returncode and not list_failures(directory):
            write_failure(directory, f"A rank of the job in {directory} exited with code {process.returncode}.")
        if process.returncode != 0:
            raise UserError(list_failures(directory)[0].read_text("utf-8"))
    finally:
        process.kill()
        process.wait()
        file.unlink()


class Worker:
    """Runs one piece of work after another, so that torch is imported once. After a failure it starts afresh."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, work: Work, log: Path) -> None:
        process = self._process = self._process or _start_process(env=self._env, **_PIPES)
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((work, log)))
            process.stdin.flush()
            failure = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            failure = f"Its process ended with status {process.wait()}." + " Is memory short?" * (process.wait() == -9)
        if failure:
            self.close()
            raise UserError(failure)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()


def run_with_log(work: Work, log: Path) -> str | None:
    """Send all output from now on to `log`, and run the work. Returns why it failed."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with open(log, "ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    try:
        with handle_user_errors():
            work()
    except SystemExit as stop:
        if not isinstance(stop.code, str):
            raise
        print(stop.code, file=sys.stderr)
        return stop.code.removeprefix("Error: ")
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return None


def _exit_with_parent(parent_pid: int) -> None:
    """Polls, because on Windows a thread that blocks on stdin can hang the import of NumPy."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    os._exit(1)


def _serve_requests() -> None:
    with open(os.dup(1), "wb", buffering=0) as replies, suppress(EOFError):
        os.dup2(2, 1)  # nothing else may print among the replies
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=replies.close)  # or a dataloader worker could hide our exit
        while True:
            replies.write(pickle.dumps(run_with_log(*pickle.load(sys.stdin.buffer))))
            gc.collect()


def _run_file(file: Path) -> None:
    try:
        pickle.loads(file.read_bytes())()
    except BaseException as error:
        record_failure(error)
        os._exit(1)  # a normal exit would wait for the process group, whose other ranks may hang


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=[int(os.environ[_PARENT_VARIABLE])], daemon=True).start()
    os.environ[_PARENT_VARIABLE] = str(os.getpid())  # for the ranks that Lightning starts
    if len(sys.argv) == 1:
        _serve_requests()
    else:
        with handle_user_errors():
            _run_file(Path(sys.argv[1]))
