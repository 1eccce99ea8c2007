"""The served images. Requests identify an image by its id, never by a path."""

import hashlib
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fundus.app.database import Database
from fundus.app.errors import RequestError
from fundus.core.files import write_atomic
from fundus.imaging.digests import read_change_stamp
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.formats.files import UnreadableImageError
from fundus.imaging.formats.reading import read_bytes

_UNSAFE_NAME_PATTERN = re.compile(r'[\x00-\x1f<>:"|?*\ud800-\udfff]|^\.+$')


@dataclass
class ImageRecord:
    """A (name, content) pair. A replaced file gets a new record, so that it does not inherit the old answers."""

    id: int
    name: str
    uploaded: bool
    stamp: str  # from `read_change_stamp`; empty if there is none
    sha256: str | None  # None until the file is first read

    @property
    def display_name(self) -> str:
        name = self.name.partition("/")[2] if self.uploaded else self.name
        return name.encode(errors="backslashreplace").decode()


class ImageRepository:
    def __init__(self, database: Database, root: Path, names: list[str], uploads: Path) -> None:
        self._database, self._lock = database, threading.Lock()
        self._roots = {False: root.resolve(), True: uploads.resolve()}
        rows = database.fetch_rows("SELECT id, name, uploaded, stamp, sha256 FROM photographs ORDER BY id")
        self.all_images = {
            id: ImageRecord(id, os.fsdecode(name), bool(uploaded), *fields) for id, name, uploaded, *fields in rows
        }
        self.available_images = {image.id: image for image in self._sync_records(names)}
        self.available_images |= {
            image.id: image for image in self.all_images.values() if image.uploaded and self.get_path(image).exists()
        }

    def __getitem__(self, id: int) -> ImageRecord:
        if id not in self.available_images:
            raise RequestError(404, "There is no such photograph.")
        return self.available_images[id]

    def get_path(self, image: ImageRecord) -> Path:
        return self._roots[image.uploaded] / image.name

    def read_content(self, image: ImageRecord) -> bytes:
        content = self._read_file(image)
        sha256 = hashlib.sha256(content).hexdigest()
        if not image.sha256:
            with self._database.open_transaction() as connection:
                connection.execute("UPDATE photographs SET sha256 = ? WHERE id = ?", (sha256, image.id))
            image.sha256 = sha256
        if sha256 != image.sha256:
            raise UnreadableImageError("the file has changed; restart the server to load it")
        return content

    def is_inside_root(self, image: ImageRecord) -> bool:
        return Path(os.path.realpath(self.get_path(image))).is_relative_to(self._roots[image.uploaded])

    def store_upload(self, name: str, content: bytes) -> ImageRecord:
        """Store `content` under its sanitized `name`, which may contain the patient id. Idempotent."""
        Photograph(content).decode_pixels()
        sha256 = hashlib.sha256(content).hexdigest()
        segments = [
            _UNSAFE_NAME_PATTERN.sub("_", segment).encode()[-200:].decode(errors="ignore")
            for segment in re.split(r"[/\\]", name)
        ]
        name = "/".join([sha256[:16], *([segment for segment in segments if segment][-6:] or ["photograph"])])
        with self._lock:
            image = next((image for image in self.all_images.values() if image.uploaded and image.name == name), None)
            (file := self._roots[True] / name).parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomic(file, content, private=True)
            image = image or self._insert_records([(name, "")], sha256)[0]
            self.available_images = self.available_images | {
                image.id: image
            }  # copy on write: other threads may be iterating
        return image

    def _read_file(self, image: ImageRecord) -> bytes:
        if not self.is_inside_root(image):
            raise UnreadableImageError("a link to a file outside the served directory")
        return read_bytes(self.get_path(image))

    def _sync_records(self, names: list[str]) -> list[ImageRecord]:
        by_name: dict[str, list[ImageRecord]] = {}
        for image in self.all_images.values():
            if not image.uploaded:
                by_name.setdefault(image.name, []).append(image)
        matched_images, new_files, stamp_updates = [], [], []
        for name in names:
            stamp = self._read_stamp(name)
            if match := self._find_matching_record(by_name.get(name, []), stamp):
                matched_images.append(match)
                if match.stamp != stamp:
                    stamp_updates.append((stamp, match.id))
            else:
                new_files.append((name, stamp))
        with self._database.open_transaction() as connection:
            connection.executemany("UPDATE photographs SET stamp = ? WHERE id = ?", stamp_updates)
        return matched_images + self._insert_records(new_files)

    def _find_matching_record(self, candidates: list[ImageRecord], stamp: str) -> ImageRecord | None:
        """Match by stamp, then by content hash (a copied file), then to a record that was never read."""
        hashed_images = [image for image in candidates if image.sha256]
        if unchanged_image := next((image for image in hashed_images if stamp and image.stamp == stamp), None):
            return unchanged_image
        sha256 = None
        if hashed_images:
            with suppress(UnreadableImageError):
                sha256 = hashlib.sha256(self._read_file(candidates[0])).hexdigest()
        return next((image for expected in (sha256, None) for image in candidates if image.sha256 == expected), None)

    def _read_stamp(self, name: str) -> str:
        try:
            return read_change_stamp(self._roots[False] / name) or ""
        except UnreadableImageError:
            return ""

    def _insert_records(self, files: list[tuple[str, str]], uploaded_sha256: str | None = None) -> list[ImageRecord]:
        images, uploaded = [], bool(uploaded_sha256)
        with self._database.open_transaction() as connection:
            for name, stamp in files:
                values = (os.fsencode(name), uploaded, stamp, uploaded_sha256)
                id = connection.execute("INSERT INTO photographs VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
                images.append(ImageRecord(id or 0, name, uploaded, stamp, uploaded_sha256))
        self.all_images = self.all_images | {image.id: image for image in images}
        return images
