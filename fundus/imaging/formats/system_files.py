"""Read an image found in a directory, unless it is a NAS's or an operating system's file."""

from pathlib import Path

from fundus.core.walk import SYSTEM_FILE_REASON, is_system_file
from fundus.imaging.formats.files import UnreadableImageError
from fundus.imaging.formats.reading import read_bytes


def read_listed_file(root: Path, name: str) -> bytes:
    """Return the content of `root / name`. Raise `UnreadableImageError` for a system file, such as a thumbnail."""
    if is_system_file(name):
        raise UnreadableImageError(SYSTEM_FILE_REASON)
    return read_bytes(root / name)
