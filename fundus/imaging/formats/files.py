"""The header, limits and errors shared by the readers of all image formats."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

MAX_PIXELS = 200_000_000
MAX_BYTES = 2_000_000_000
MISSING_FILE_REASON = "missing file"
CORRUPT_FILE_REASON = "cut or damaged file"
SEVERAL_PHOTOGRAPHS = "the file holds {count} photographs; export each to a file of its own"


class UnreadableImageError(Exception):
    """The message is the recorded exclusion reason. It never contains the file name."""

    @classmethod
    def from_os_error(cls, error: OSError) -> "UnreadableImageError":
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        return cls(MISSING_FILE_REASON if is_missing else f"cannot be opened: {error.strerror}")


class ContentKind(Enum):
    """What a file holds according to its DICOM tags. A file of another format is a PHOTOGRAPH."""

    PHOTOGRAPH = auto()
    FILTERED_PHOTOGRAPH = auto()  # red-free, one color band, autofluorescence or an angiogram, by ImageType
    OTHER_IMAGE = auto()  # such as an OCT scan or a thickness map, by SOPClassUID
    NON_IMAGE = auto()  # such as a PDF report, a structured report or a DICOMDIR, by SOPClassUID


class ImageHeader(NamedTuple):
    format: str
    size: tuple[int, int]  # width and height
    orientation: int = 1  # the EXIF orientation, if the decoder does not apply it
    metadata: Mapping[str, str] = {}  # any of `patient`, `eye`, `date` and `camera`
    content_kind: ContentKind = ContentKind.PHOTOGRAPH
    content_name: str = ""  # for messages: the ImageType value or the SOP class name behind any other `content_kind`
    icc_profile: bytes | None = None
    is_adobe_rgb: bool = False  # by EXIF, as cameras state it without embedding a profile


@contextmanager
def report_parser_errors() -> Iterator[None]:
    """Raise `UnreadableImageError` for any exception: parsers and codecs raise many types on corrupt input."""
    try:
        yield
    except UnreadableImageError:
        raise
    except Exception:
        raise UnreadableImageError(CORRUPT_FILE_REASON) from None
