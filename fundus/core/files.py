"""Atomic file writes, versioned JSON files and content hashes."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fundus.core.errors import UserError


@contextmanager
def open_atomic(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success. `private` sets mode 0600, and `durable` calls fsync."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    mode = 0o600 if private else 0o666
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except BaseException as error:
        temporary_path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def write_atomic(path: Path, content: str | bytes | memoryview, *, private: bool = False, durable: bool = True) -> None:
    with open_atomic(path, private=private, durable=durable) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_json(path: Path, content: Any) -> None:
    write_atomic(path, json.dumps(content, indent=2, allow_nan=False, ensure_ascii=False) + "\n")


def read_json(path: Path, newest_format: int | None = None) -> Any:
    """Read a JSON file of this program. With `newest_format`, reject a file whose `format` is higher."""
    try:
        content = json.loads(path.read_bytes())
        is_too_new = newest_format is not None and content["format"] > newest_format
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or was not written by fundus.") from None
    if is_too_new:
        raise UserError(
            f"{path} has format {content['format']}, newer than the {newest_format} that this version reads. "
            "Upgrade fundus-suite."
        )
    return content


def compute_fingerprint(content: Any) -> str:
    """Return the first 16 hex digits of the SHA-256 of JSON-serializable `content`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
