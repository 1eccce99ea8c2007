"""Errors caused by user input, and their conversion to an exit status."""

import errno
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """An input error. Its message names the file, row or key, and the fix."""


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and append the count of the omitted ones."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


@contextmanager
def handle_user_errors() -> Iterator[None]:
    """Exit with a message instead of a traceback on UserError or OSError, and with code 130 on an interrupt."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover a label
    try:
        yield
    except (UserError, OSError) as error:
        message = f"Error: {error}"
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            message += "\nFree disk space, then run the same command to resume."
        sys.exit(message)
    except KeyboardInterrupt:
        sys.exit(130)
