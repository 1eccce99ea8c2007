"""Read the tags and pixels of a DICOM file."""

import io
import re
import warnings
from functools import partial
from itertools import takewhile
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, convert_color_space, pixel_array

from fundus.imaging.formats import jpeg
from fundus.imaging.formats.bit_depth import estimate_bit_depth, scale_to_uint8
from fundus.imaging.formats.files import (
    CORRUPT_FILE_REASON,
    MAX_PIXELS,
    ContentKind,
    ImageHeader,
    UnreadableImageError,
    report_parser_errors,
)

warnings.filterwarnings("ignore", module="pydicom")  # its warnings are frequent and quote patient tags

_EYES = {"L": "left", "R": "right"}
# The defined terms of the Ophthalmic Photography Image Module other than COLOR, then vendors' terms.
_FILTERED_IMAGE_TYPES = {"REDFREE", "RED", "BLUE", "FA", "ICG", "GREEN", "FAF", "AF", "ICGA", "IR", "INFRARED"}
_OTHER_IMAGE_CLASSES = {
    uid.OphthalmicTomographyImageStorage,
    uid.OphthalmicOpticalCoherenceTomographyEnFaceImageStorage,
    uid.OphthalmicOpticalCoherenceTomographyBscanVolumeAnalysisStorage,
    uid.OphthalmicThicknessMapStorage,
    uid.CornealTopographyMapStorage,
    uid.UltrasoundImageStorage,
}


def _read_dataset(file: BinaryIO, stop_before_pixels: bool = False) -> pydicom.FileDataset:
    """Read a DICOM file, with or without its preamble and file meta information."""
    prefix = file.read(132)
    file.seek(4 if prefix.startswith(b"DICM") and prefix[128:] != b"DICM" else 0)
    if file.tell():
        file = io.BytesIO(file.read())
    tags = pydicom.dcmread(file, stop_before_pixels=stop_before_pixels, force=True)
    if "TransferSyntaxUID" not in tags.file_meta:
        is_implicit = tags.original_encoding[0]
        tags.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    return tags


def read_header(file: BinaryIO) -> ImageHeader:
    with report_parser_errors():
        tags = _read_dataset(file, stop_before_pixels=True)
        eyes = {
            _EYES[laterality]
            for key in ("ImageLaterality", "Laterality")
            if (laterality := _get_text(tags, key).upper()) in _EYES
        }
        date = _get_date(tags)
        metadata = {
            "patient": _get_text(tags, "PatientID"),
            "eye": " and ".join(sorted(eyes)),
            "date": "-".join(filter(None, [date[:4], date[4:6], date[6:]])) if date.isdigit() else date,
            "camera": f"{_get_text(tags, 'Manufacturer')} {_get_text(tags, 'ManufacturerModelName')}".strip(),
        }
        size = (int(tags.get("Columns") or 0), int(tags.get("Rows") or 0))
        kind, name = _classify_content(tags)
        return ImageHeader(
            "DICOM", size, metadata=metadata, content_kind=kind, content_name=name, icc_profile=tags.get("ICCProfile")
        )


def _get_date(tags: pydicom.Dataset) -> str:
    return (
        _get_text(tags, "StudyDate")
        or _get_text(tags, "AcquisitionDateTime")[:8]
        or _get_text(tags, "AcquisitionDate")
        or _get_text(tags, "ContentDate")
        or _get_text(tags, "SeriesDate")
    )


def _classify_content(tags: pydicom.Dataset) -> tuple[ContentKind, str]:
    """Return `ImageHeader.content_kind` and `ImageHeader.content_name`."""
    sop_class = uid.UID(tags.get("SOPClassUID") or tags.file_meta.get("MediaStorageSOPClassUID") or "")
    # An image whose file is truncated before Rows stays a PHOTOGRAPH, so that it is reported as unreadable.
    if sop_class and "Image Storage" not in sop_class.name and "Rows" not in tags:
        return ContentKind.NON_IMAGE, sop_class.name
    if sop_class in _OTHER_IMAGE_CLASSES:
        return ContentKind.OTHER_IMAGE, sop_class.name
    image_type = tags.get("ImageType") or []
    for value in [image_type] if isinstance(image_type, str) else image_type:
        if re.sub(r"[\W_]", "", value).upper() in _FILTERED_IMAGE_TYPES:
            return ContentKind.FILTERED_PHOTOGRAPH, value.strip()
    return ContentKind.PHOTOGRAPH, ""


def _get_text(tags: pydicom.Dataset, key: str) -> str:
    return str(tags.get(key) or "").strip()


def extract_image(data: bytes) -> bytes | NDArray[np.uint8]:
    """Return an 8-bit lossy JPEG as a stream for the JPEG decoder, and any other image as RGB or gray samples."""
    with report_parser_errors():
        tags = _read_dataset(io.BytesIO(data))
        if not tags.get("PixelData"):
            raise UnreadableImageError("a DICOM object with no pixels")
        if int(tags.get("NumberOfFrames") or 1) > 1:
            raise UnreadableImageError("a DICOM object with several frames")
        syntax = tags.file_meta.TransferSyntaxUID
        if syntax in uid.JPEGLSTransferSyntaxes:
            samples = _convert_ybr(imagecodecs.jpegls_decode(get_frame(tags.PixelData, 0, number_of_frames=1)), tags)
        elif syntax in uid.JPEGTransferSyntaxes:
            stream = get_frame(tags.PixelData, 0, number_of_frames=1)
            frame = jpeg.find_frame_header(stream)  # files misstate the JPEG process in TransferSyntaxUID
            if tags.PhotometricInterpretation == "RGB" and frame.marker != jpeg.LOSSLESS:
                stream = _mark_rgb(stream, frame)
            is_lossy_8_bit = frame.marker != jpeg.LOSSLESS and frame.payload[0] == 8
            if is_lossy_8_bit and tags.PhotometricInterpretation not in ("MONOCHROME1", "PALETTE COLOR"):
                return stream
            samples = _decode_jpeg(stream, frame, tags)
        elif tags["PixelData"].is_undefined_length and not syntax.is_compressed:
            raise UnreadableImageError(
                "compressed DICOM pixels with no transfer syntax; export the file with its header"
            )
        else:
            samples = pixel_array(tags)  # this has converted YBR already, regardless of the tag
        return _scale_samples(samples, tags)


def _mark_rgb(stream: bytes, frame: jpeg.Segment) -> bytes:
    """Add an Adobe marker for RGB to a stream tagged RGB, unless the stream itself shows another color space."""
    header_segments = takewhile(lambda segment: segment.marker != jpeg.START_OF_SCAN, jpeg.iterate_segments(stream))
    if any(segment.payload.startswith((b"JFIF\0", b"Adobe")) for segment in header_segments):
        return stream
    sampling_factors, quantization_tables = frame.payload[7::3], frame.payload[8::3]
    if len(set(sampling_factors)) > 1 or len(set(quantization_tables)) == 2:  # luma and chroma are coded differently
        return stream
    return stream[:2] + jpeg.Segment(jpeg.APP14, b"Adobe\0\x64" + bytes(5)).serialize() + stream[2:]


def _decode_jpeg(stream: bytes, frame: jpeg.Segment, tags: pydicom.Dataset) -> NDArray[Any]:
    if int.from_bytes(frame.payload[1:3]) * int.from_bytes(frame.payload[3:5]) > MAX_PIXELS:
        raise UnreadableImageError(CORRUPT_FILE_REASON)
    if frame.marker != jpeg.LOSSLESS or frame.payload[5] == 1:
        return jpeg.decode_complete(imagecodecs.jpeg8_decode, stream)
    # With equal color spaces libjpeg returns the stored components, which PhotometricInterpretation describes.
    decode = partial(imagecodecs.jpeg8_decode, colorspace="RGB", outcolorspace="RGB")
    return _convert_ybr(jpeg.decode_complete(decode, stream), tags)


def _convert_ybr(samples: NDArray[Any], tags: pydicom.Dataset) -> NDArray[Any]:
    is_ybr = tags.PhotometricInterpretation.startswith("YBR_FULL")
    return convert_color_space(samples, "YBR_FULL", "RGB") if is_ybr else samples


def _scale_samples(samples: NDArray[Any], tags: pydicom.Dataset) -> NDArray[np.uint8]:
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        return scale_to_uint8(apply_color_lut(samples, tags))
    bit_depth = int(tags.BitsStored)
    if tags.PixelRepresentation:
        sign_bit = 2 ** (bit_depth - 1)
        signed = ((samples.astype(np.int32) + sign_bit) % (2 * sign_bit)) - sign_bit
        if signed.min() >= 0:
            bit_depth -= 1
        samples = (signed - min(int(signed.min()), 0)).astype(f"u{samples.itemsize}")
    if tags.PhotometricInterpretation == "MONOCHROME1":
        samples = 2**bit_depth - 1 - samples
    # The 16-bit ophthalmic photography class requires BitsStored=16, even of a 12-bit sensor.
    is_padded = tags.BitsStored == 16 and estimate_bit_depth(samples) <= 12
    return scale_to_uint8(samples, None if is_padded else bit_depth)
