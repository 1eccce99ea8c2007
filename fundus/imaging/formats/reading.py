"""Read an image file's bytes and parse its header."""

import math
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile

from fundus.imaging.formats.files import (
    MAX_BYTES,
    MAX_PIXELS,
    SEVERAL_PHOTOGRAPHS,
    ImageHeader,
    UnreadableImageError,
    report_parser_errors,
)
from fundus.imaging.formats.previews import is_preview_of
from fundus.imaging.formats.signatures import get_rejection_reason

# The DICM prefix after its preamble or without it, or a bare data set that starts in group 0002 or 0008.
_DICOM_PREFIX = re.compile(rb".{128}DICM|DICM|[\x02\x08]\0.\0(?:[A-Z]{2}|.\0\0\0)", re.DOTALL)
_HEADER_CHECK_BYTES = 50_000_000  # a larger file's header is validated before its content is read
_OPENERS: dict[bytes, Callable[[BinaryIO], ImageFile]] = {
    b"\xff\xd8": JpegImageFile,
    b"\x89P": PngImageFile,
    b"BM": BmpImageFile,
}


@contextmanager
def _open_file(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    try:
        file_stat = path.stat()
        if not stat.S_ISREG(file_stat.st_mode):
            raise UnreadableImageError("not a file")
        if file_stat.st_size > MAX_BYTES:
            raise UnreadableImageError(f"file larger than {MAX_BYTES // 10**9} GB")
        with open(path, "rb") as file:
            yield file, file_stat.st_size
    except OSError as error:
        raise UnreadableImageError.from_os_error(error) from None


def read_bytes(path: Path) -> bytes:
    with _open_file(path) as (file, size):
        if size > _HEADER_CHECK_BYTES:
            parse_header(file)
            file.seek(0)
        return file.read()


def read_header(path: Path) -> ImageHeader | None:
    """Return None if `path` is not a readable image. Decoding it raises an error with the reason."""
    try:
        with _open_file(path) as (file, _):
            return parse_header(file)
    except UnreadableImageError:
        return None


def parse_header(file: BinaryIO) -> ImageHeader:
    prefix = file.read(132)
    file.seek(0)
    if not prefix:
        raise UnreadableImageError("empty file")
    if _DICOM_PREFIX.match(prefix):
        from fundus.imaging.formats import dicom

        header = dicom.read_header(file)
    elif reason := get_rejection_reason(prefix):
        raise UnreadableImageError(reason)
    elif prefix[:2] in (b"II", b"MM"):
        from fundus.imaging.formats import tiff

        header = tiff.read_header(file)
    elif prefix[:2] in _OPENERS:
        header = _read_pillow_header(_OPENERS[prefix[:2]], file)
    else:
        raise UnreadableImageError("not a JPEG, PNG, TIFF, BMP or DICOM image")
    if math.prod(header.size) > MAX_PIXELS:
        raise UnreadableImageError(f"more than {MAX_PIXELS // 10**6} megapixels")
    return header


def _read_pillow_header(opener: Callable[[BinaryIO], ImageFile], file: BinaryIO) -> ImageHeader:
    with report_parser_errors():
        image = opener(file)
        exif = Image.Image.getexif(image)  # a PNG's own method would decode the pixels
        camera = " ".join(str(exif.get(tag, "")).strip("\0 ") for tag in (ExifTags.Base.Make, ExifTags.Base.Model))
        count = _count_mpo_photographs(file) if "mp" in image.info else getattr(image, "n_frames", 1)
        is_adobe_rgb = _is_adobe_rgb(exif)
    if count > 1:
        raise UnreadableImageError(SEVERAL_PHOTOGRAPHS.format(count=count))
    return ImageHeader(
        str(image.format),
        image.size,
        exif.get(ExifTags.Base.Orientation, 1),
        {"camera": camera.strip()},
        icc_profile=image.info.get("icc_profile"),
        is_adobe_rgb=is_adobe_rgb,
    )


def _is_adobe_rgb(exif: Image.Exif) -> bool:
    """DCF marks Adobe RGB by an uncalibrated ColorSpace and the interoperability index R03."""
    tags = exif.get_ifd(ExifTags.IFD.Exif)
    if tags.get(ExifTags.Base.ColorSpace) != 0xFFFF or ExifTags.IFD.Interop not in tags:
        return False
    return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"


def _count_mpo_photographs(file: BinaryIO) -> int:
    """Count the frames of a multi-picture JPEG, except previews, depth maps and gain maps."""
    file.seek(0)
    count = 1
    with suppress(SyntaxError, ValueError, OSError):  # an editor may keep the index and drop the other frames
        image = MpoImageFile(file)
        size, mode = image.size, image.mode
        for index, entry in enumerate((image.mpinfo or {})[0xB002][1:], 1):
            image.seek(index)
            is_flagged = entry["Attribute"]["MPType"].startswith("Large Thumbnail")
            is_smaller = max(image.size) < max(size)
            is_gain_map = any(b"hdrgm" in data or b"iso:ts:21496" in data for _, data in image.applist)
            if image.mode != mode or is_gain_map or (is_flagged and is_smaller):
                continue
            may_be_preview = is_flagged or is_smaller
            if not (may_be_preview and is_preview_of(_decode_mpo_frame(file, index), _decode_mpo_frame(file, 0))):
                count += 1
    return count


def _decode_mpo_frame(file: BinaryIO, index: int) -> NDArray[np.uint8]:
    """Decode frame `index` to RGB at a reduced size."""
    file.seek(0)
    image = MpoImageFile(file)
    image.seek(index)
    image.draft(None, (256, 256))
    return np.asarray(image.convert("RGB"))
