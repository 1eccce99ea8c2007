"""Terminal output and the log file. Rich markup is disabled, so that brackets in user text are printed verbatim."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

T = TypeVar("T")

_console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
_progress_console = Console(markup=False, highlight=False, emoji=False)
_log: ContextVar[Console | None] = ContextVar("log", default=None)

LOG_FILE = "fundus.log"


@contextmanager
def open_log(directory: Path, enabled: bool = True) -> Iterator[None]:
    """Append every message to the log file in `directory`, including those that the terminal omits."""
    if not enabled:
        yield
        return
    with open(directory / LOG_FILE, "a", encoding="utf-8", errors="backslashreplace") as file:
        token = _log.set(Console(file=file, markup=False, highlight=False, emoji=False, color_system=None, width=200))
        try:
            yield
        finally:
            _log.reset(token)


@contextmanager
def mute_console(enabled: bool) -> Iterator[None]:
    """Suppress terminal messages if `enabled`. Progress bars are still shown."""
    was_quiet, _console.quiet = _console.quiet, _console.quiet or enabled
    try:
        yield
    finally:
        _console.quiet = was_quiet


def print_message(message: str) -> None:
    _console.print(message, soft_wrap=True)
    log_message(message)


def log_message(message: str | Table) -> None:
    """Write to the log file only."""
    if log := _log.get():
        log.print(message, soft_wrap=isinstance(message, str))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = build_table(header, rows)
    _console.print(table)
    log_message(table)


def build_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    return table


def track_progress(items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """Show a progress bar that is erased when it ends. Redirected output gets none."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    log_message(f"{description}: {total:,}")
    if not _progress_console.is_terminal:
        yield from items
        return
    with Progress(*columns, console=_progress_console, transient=True) as progress:
        yield from progress.track(items, total=total, description=description)
