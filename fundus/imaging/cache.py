"""A disk cache of preprocessed images, keyed by the source file's digest and the preprocessing.

Each entry is a file of raw uint8, written by an atomic rename. Concurrent jobs write identical bytes,
so the cache needs no lock.
"""

import functools
import json
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import platformdirs
from rich.filesize import decimal

from fundus.core.console import track_progress
from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint, write_atomic
from fundus.core.parallel import map_in_processes, map_in_threads
from fundus.imaging import quality
from fundus.imaging.digests import DigestIndex
from fundus.imaging.formats.decode import Photograph, Pixels
from fundus.imaging.formats.files import UnreadableImageError
from fundus.imaging.preprocess import Preprocess

_HASHED_PACKAGES = ("imaging", "audit")  # those that compute cached values
_DECODER_PACKAGES = ("simplejpeg", "pillow", "tifffile", "imagecodecs", "pydicom")


@functools.cache
def _compute_code_version() -> str:
    """Hash the source code and the decoders' versions, so that an upgrade invalidates the entries."""
    root = Path(__file__).parents[1]
    paths = [path for package in _HASHED_PACKAGES for path in sorted((root / package).rglob("*.py"))]
    sources = [path.read_text("utf-8") for path in paths]
    return compute_fingerprint([cv2.__version__, *map(version, _DECODER_PACKAGES), *sources])


class CacheEntry(NamedTuple):
    digest: str  # of the source file, and the key in each partition; empty if the file cannot be opened
    failure: str | None = None  # the reason why the image is unreadable


@dataclass(frozen=True)
class CachePartition:
    """The cache entries for one preprocessing."""

    directory: Path
    preprocess: Preprocess

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.preprocess.shape)

    def has_entry(self, digest: str) -> bool:
        try:
            return os.path.getsize(self._get_path(digest)) == self.entry_bytes
        except FileNotFoundError:
            return False

    def read_pixels(self, digest: str) -> Pixels:
        return np.fromfile(self._get_path(digest), np.uint8).reshape(self.preprocess.shape)

    def add_entry(self, digest: str, photograph: Photograph) -> None:
        pixels, path = self.preprocess(photograph), Path(self._get_path(digest))
        path.parent.mkdir(0o700, exist_ok=True)
        write_atomic(path, pixels.tobytes(), private=True, durable=False)

    def _get_path(self, digest: str) -> str:
        return os.path.join(self.directory, digest[:2], digest)


class PixelCache:
    def __init__(self, root: Path | None = None) -> None:
        root = root or Path(os.environ.get("FUNDUS_CACHE") or platformdirs.user_cache_dir("fundus"))
        self.root = root.expanduser().absolute()
        self._store_directory = self.root / "fundus-store"  # `root` may contain unrelated files

    def ensure_directory(self, name: str) -> Path:
        """Return the cache subdirectory `name`, creating it with mode 0700 if necessary."""
        for directory in (self.root, self._store_directory, self._store_directory / name):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        return self._store_directory / name

    def get_partition(self, preprocess: Preprocess) -> CachePartition:
        key = compute_fingerprint([_compute_code_version(), preprocess.model_dump()])
        return CachePartition(self.ensure_directory(f"pixels-{preprocess.size}-{key}"), preprocess)

    def fill_partitions(self, paths: Sequence[Path], preprocessings: Sequence[Preprocess]) -> list[CacheEntry]:
        """Return an entry per path, reading only the files that are new, changed or missing from a partition."""
        partitions = [self.get_partition(preprocess) for preprocess in dict.fromkeys(preprocessings)]
        digest_index = DigestIndex(self.ensure_directory("digests"), paths)

        def lookup_entry(path: Path) -> CacheEntry:
            try:
                return CacheEntry(digest_index.get_digest(path))
            except UnreadableImageError as error:
                return CacheEntry("", str(error))

        def cache_file(path: Path) -> CacheEntry:
            digest = ""
            try:
                data, digest = digest_index.read_file(path)
                if missing_partitions := [partition for partition in partitions if not partition.has_entry(digest)]:
                    photograph = Photograph(data)
                    for partition in missing_partitions:
                        partition.add_entry(digest, photograph)
            except UnreadableImageError as error:
                return CacheEntry(digest, str(error))
            return CacheEntry(digest)

        def count_missing_bytes(digest: str) -> int:
            return sum(
                partition.entry_bytes for partition in partitions if not (digest and partition.has_entry(digest))
            )

        entries = [lookup_entry(path) for path in paths]
        missing_bytes = {
            index: count_missing_bytes(entry.digest) for index, entry in enumerate(entries) if not entry.failure
        }
        self._require_disk_space(sum(missing_bytes.values()))
        if pending_indices := [index for index in missing_bytes if missing_bytes[index] or not entries[index].digest]:
            new_entries = track_progress(
                map_in_threads(cache_file, (paths[index] for index in pending_indices)),
                len(pending_indices),
                "Reading photographs",
            )
            for index, entry in zip(pending_indices, new_entries, strict=True):
                entries[index] = entry
            digest_index.save_changes()
        return entries

    def load_qualities(self, digests: Sequence[str]) -> list[quality.Quality]:
        """Return the quality of images cached with `quality.QUALITY_PREPROCESS`. Each is computed once."""
        partition, directory = (
            self.get_partition(quality.QUALITY_PREPROCESS),
            self.ensure_directory(f"quality-{_compute_code_version()}"),
        )
        files = {digest: directory / digest[:2] / digest for digest in digests}
        if missing_digests := [digest for digest, file in files.items() if not (file.exists() and file.stat().st_size)]:
            results = map_in_processes(
                quality.assess_quality, map(partition.read_pixels, missing_digests), len(missing_digests)
            )
            for digest, result in zip(
                missing_digests, track_progress(results, len(missing_digests), "Assessing quality"), strict=True
            ):
                files[digest].parent.mkdir(0o700, exist_ok=True)
                write_atomic(files[digest], json.dumps(result), private=True, durable=False)
        return [quality.Quality(*json.loads(files[digest].read_bytes())) for digest in digests]

    def measure_usage(self) -> tuple[int, int]:
        """Return the entry count and total bytes, from file names only: `stat` is slow on network file systems."""
        entry_count = byte_count = 0
        for partition in self._store_directory.glob("pixels-*"):
            count = sum(1 for _ in partition.glob("*/[!.]*"))
            entry_count, byte_count = (
                entry_count + count,
                byte_count + count * 3 * int(partition.name.split("-")[1]) ** 2,
            )
        return entry_count, byte_count

    def describe_usage(self) -> str:
        entry_count, byte_count = self.measure_usage()
        return f"Pixel cache: {self.root} holds {entry_count:,} preprocessed photographs, {decimal(byte_count)}."

    def delete_contents(self) -> None:
        if self._store_directory.exists():
            shutil.rmtree(self._store_directory)

    def _require_disk_space(self, required_bytes: int) -> None:
        free_bytes = shutil.disk_usage(self.root).free
        if required_bytes > free_bytes:
            raise UserError(
                f"The pixel cache needs {decimal(required_bytes)} more, but the disk of {self.root} has "
                f"{decimal(free_bytes)} free.\nSet FUNDUS_CACHE to a directory on a larger disk, run "
                "`fundus cache clear=true`, or lower preprocess.size."
            )
