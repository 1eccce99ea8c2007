"""Decode a JPEG stream, accepting irregular framing and rejecting lost pixel data."""

import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

from fundus.imaging.formats.files import CORRUPT_FILE_REASON, UnreadableImageError
from fundus.imaging.formats.icc import convert_image_to_rgb

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
APP0, APP14, START_OF_SCAN = 0xE0, 0xEE, 0xDA
BASELINE, EXTENDED, PROGRESSIVE, LOSSLESS = 0xC0, 0xC1, 0xC2, 0xC3

_FRAME_MARKERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_MARKERS = {PROGRESSIVE, 0xCA}
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # neither a stuffed byte, a restart marker nor a fill byte
_MAX_TRAILER_BYTES = 512  # more undecoded bytes after the last block mean that the decoder lost synchronization


class Segment(NamedTuple):
    marker: int
    payload: bytes
    scan_data: bytes = b""  # the entropy-coded bytes after a START_OF_SCAN payload

    def serialize(self) -> bytes:
        return bytes([0xFF, self.marker]) + (len(self.payload) + 2).to_bytes(2) + self.payload + self.scan_data


def iterate_segments(data: bytes) -> Iterator[Segment]:
    """Yield the segments of the first image in `data`, skipping stray bytes between them."""
    offset = len(START_OF_IMAGE)
    while (match := _MARKER.search(data, offset)) and match[0] != END_OF_IMAGE:
        marker, start = match[0][1], match.end() + 2
        offset = max(start, match.end() + int.from_bytes(data[match.end() : start]))
        payload, scan_data = data[start:offset], b""
        if marker == START_OF_SCAN:
            next_match = _MARKER.search(data, offset)
            scan_data = data[offset : next_match.start() if next_match else None]
        offset += len(scan_data)
        yield Segment(marker, payload, scan_data)


def find_frame_header(data: bytes) -> Segment:
    for segment in iterate_segments(data):
        if segment.marker in _FRAME_MARKERS and len(segment.payload) >= 9:
            return segment
    raise UnreadableImageError(CORRUPT_FILE_REASON)


def decode_jpeg(data: bytes, size: tuple[int, int], reduction: int, profile: bytes | None) -> NDArray[np.uint8]:
    """Decode to RGB at 1/`reduction` of `size`. `profile` is applied here only to CMYK."""
    width, height = (math.ceil(length / reduction) for length in size)

    def decode_strictly(stream: bytes) -> NDArray[np.uint8]:
        return simplejpeg.decode_jpeg(stream, min_width=width, min_height=height, strict=True)

    def decode_with_pillow(stream: bytes) -> NDArray[np.uint8]:
        image = JpegImageFile(io.BytesIO(stream))
        image.draft(None, (size[0] // reduction, size[1] // reduction))
        return convert_image_to_rgb(image, profile)

    if find_frame_header(data).payload[5] == 4:  # CMYK, which simplejpeg rejects if it is subsampled
        return decode_complete(decode_with_pillow, _strip_padding(_normalize_stream(data)))
    with suppress(ValueError):
        return decode_strictly(data)
    stream = _normalize_stream(data)
    with suppress(ValueError):
        return decode_strictly(stream + END_OF_IMAGE)
    try:
        return decode_strictly(_strip_padding(stream) + END_OF_IMAGE)
    except ValueError as error:
        unused = re.search(r"(\d+) extraneous bytes", str(error))
        if (unused and int(unused[1]) <= _MAX_TRAILER_BYTES) or "subsampling" in str(error):
            return decode_complete(decode_with_pillow, _strip_padding(stream))
        raise UnreadableImageError(CORRUPT_FILE_REASON) from None


def decode_complete(decode: Callable[[bytes], NDArray[Any]], data: bytes) -> NDArray[Any]:
    """Call a decoder that does not report missing data. Bytes added to a complete scan do not change its pixels."""
    stream = _normalize_stream(data)
    try:
        samples = decode(stream + END_OF_IMAGE)
        is_complete = np.array_equal(samples, decode(stream + b"\x92\x49\x25" * 64 + END_OF_IMAGE))
    except (OSError, SyntaxError, ValueError, RuntimeError):
        raise UnreadableImageError(CORRUPT_FILE_REASON) from None
    if not is_complete:
        raise UnreadableImageError(CORRUPT_FILE_REASON)
    return samples


def _strip_padding(stream: bytes) -> bytes:
    """Shorten a trailing run of one byte value to 4 bytes, so that a zero-filled tail is not decoded as blocks."""
    return stream[: len(stream.rstrip(stream[-1:])) + 4]


def _normalize_stream(data: bytes) -> bytes:
    """Return the image up to the end of its last scan, without the header irregularities that libjpeg warns of."""
    frame = find_frame_header(data)
    missing = {(component, index) for component in frame.payload[6::3] for index in range(64)}  # DCT coefficients
    parts = [START_OF_IMAGE]
    for segment in iterate_segments(data):
        payload = segment.payload
        if segment.marker == APP0 and payload.startswith(b"JFIF\0"):
            payload = payload[:5] + b"\1\1" + payload[7:]  # the version
        elif segment.marker == APP14 and payload.startswith(b"Adobe") and frame.payload[5] == 3 and any(payload[11:12]):
            payload = payload[:11] + b"\1"  # libjpeg takes an unknown color transform for YCbCr
        elif segment.marker == START_OF_SCAN and len(payload) >= 6:
            if frame.marker in (BASELINE, EXTENDED):
                payload = payload[:-3] + bytes([0, 63, 0])  # unused in sequential scans, and zero in Samsung's
            first, last, approximation = payload[-3:] if frame.marker in _PROGRESSIVE_MARKERS else (0, 63, 0)
            if not approximation & 0x0F:
                missing -= {(component, index) for component in payload[1:-3:2] for index in range(first, last + 1)}
        parts.append(segment._replace(payload=payload).serialize())
        if not missing:
            return b"".join(parts)
    raise UnreadableImageError(CORRUPT_FILE_REASON)
