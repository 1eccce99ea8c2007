"""Store each source file's content hash, so that an unchanged file is not read again."""

import hashlib
import json
import os
import platform
import time
from collections.abc import Iterable
from pathlib import Path

from fundus.core.files import compute_fingerprint, write_atomic
from fundus.imaging.formats.files import UnreadableImageError
from fundus.imaging.formats.reading import read_bytes


def read_change_stamp(path: Path) -> str | None:
    """Return a value that changes whenever the file's content does, or None if the metadata cannot prove that."""
    try:
        file_stat = path.stat()
    except OSError as error:
        raise UnreadableImageError.from_os_error(error) from None
    # Unlike the modification time, the change time cannot be set back. But Windows reports the creation time in
    # its place, and FAT, exFAT and SSHFS report the modification time, in steps of 10 ms or more.
    is_coarse = file_stat.st_ctime_ns % 10**7 == 0
    if platform.system() == "Windows" or (is_coarse and file_stat.st_ctime_ns == file_stat.st_mtime_ns):
        return None
    if abs(time.time() - file_stat.st_ctime) < (2 if is_coarse else 0.02):  # a change could fall in the same clock tick
        return None
    return f"{file_stat.st_size}:{file_stat.st_mtime_ns}:{file_stat.st_ctime_ns}:{file_stat.st_ino}"


def compute_sha256(path: Path) -> str:
    """Hash the file's content. Returns an empty string if it cannot be read."""
    try:
        return hashlib.sha256(read_bytes(path)).hexdigest()
    except UnreadableImageError:
        return ""


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class DigestIndex:
    """One index file per source directory. If two jobs save concurrently, some files are hashed again later."""

    def __init__(self, index_directory: Path, paths: Iterable[Path]) -> None:
        self._index_directory = index_directory
        self._indexes = {
            directory: self._load_index(directory) for directory in {os.path.dirname(path) for path in paths}
        }
        self._changed_directories: set[str] = set()

    def get_digest(self, path: Path) -> str:
        """Return the stored digest, or an empty string if the file is new or may have changed."""
        stamp, digest = self._indexes[os.path.dirname(path)].get(compute_fingerprint(path.name), ("", ""))
        return digest if stamp == read_change_stamp(path) else ""

    def read_file(self, path: Path) -> tuple[bytes, str]:
        stamp = read_change_stamp(path)
        data = read_bytes(path)
        digest = _compute_digest(data)
        if stamp:
            self._indexes[os.path.dirname(path)][compute_fingerprint(path.name)] = (stamp, digest)
            self._changed_directories.add(os.path.dirname(path))
        return data, digest

    def save_changes(self) -> None:
        for directory in self._changed_directories:
            write_atomic(
                self._get_index_path(directory), json.dumps(self._indexes[directory]), private=True, durable=False
            )

    def _get_index_path(self, directory: str) -> Path:
        return self._index_directory / f"{compute_fingerprint(directory)}.json"

    def _load_index(self, directory: str) -> dict[str, tuple[str, str]]:
        try:
            return json.loads(self._get_index_path(directory).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
