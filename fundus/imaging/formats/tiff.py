"""Read the header and pixels of a TIFF file."""

import io
import logging
from typing import BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPages

from fundus.imaging.formats.bit_depth import scale_to_uint8
from fundus.imaging.formats.files import (
    CORRUPT_FILE_REASON,
    SEVERAL_PHOTOGRAPHS,
    ImageHeader,
    UnreadableImageError,
    report_parser_errors,
)
from fundus.imaging.formats.icc import convert_image_to_rgb
from fundus.imaging.formats.previews import is_preview_of
from fundus.imaging.formats.signatures import CAMERA_RAW

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs every irregular tag


def read_header(file: BinaryIO) -> ImageHeader:
    with report_parser_errors(), TiffFile(file, name="image") as tiff:
        page = _list_image_pages(tiff)[0]
        camera = " ".join(str(page.tags.valueof(name, "")).strip("\0 ") for name in ("Make", "Model"))
        return ImageHeader(
            "TIFF",
            (int(page.imagewidth), int(page.imagelength)),
            1 if _needs_pillow(page) else int(page.tags.valueof("Orientation", 1)),  # Pillow applies it
            {"camera": camera.strip()},
            icc_profile=page.tags.valueof("InterColorProfile"),
        )


def decode_tiff(data: bytes) -> NDArray[np.uint8]:
    """Return gray, RGB or RGBA samples."""
    with report_parser_errors(), TiffFile(io.BytesIO(data)) as tiff:
        page, *other_pages = _list_image_pages(tiff)
        samples = _decode_page(page, data)
        if not all(is_preview_of(_decode_page(other_page, data), samples) for other_page in other_pages):
            raise UnreadableImageError(SEVERAL_PHOTOGRAPHS.format(count=1 + len(other_pages)))
        return samples


def _list_image_pages(tiff: TiffFile) -> list[TiffPage]:
    """Return the main page, then the pages whose pixels must show whether they are its previews.

    Some writers do not flag a preview, and a flag is trusted only on a page that is smaller than the main page.
    """
    pages = [page.aspage() for page in tiff.pages]
    pages += [child.aspage() for page in pages if page.subifds for child in TiffPages(page)]
    if any(
        "DNGVersion" in page.tags or page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW) for page in pages
    ):
        raise UnreadableImageError(CAMERA_RAW)
    images = sorted((page for page in pages if not (page.is_reduced or page.is_mask)), key=_count_pixels, reverse=True)
    if not images:
        raise UnreadableImageError(f"only a preview image, as in {CAMERA_RAW}" if pages else CORRUPT_FILE_REASON)
    pixel_count = _count_pixels(images[0])
    count = sum(page.imagedepth for page in images if _count_pixels(page) == pixel_count)
    if count > 1:
        raise UnreadableImageError(SEVERAL_PHOTOGRAPHS.format(count=count))
    return images + [
        page for page in pages if page.is_reduced and not page.is_mask and _count_pixels(page) >= pixel_count
    ]


def _count_pixels(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _decode_page(page: TiffPage, data: bytes) -> NDArray[np.uint8]:
    extents = zip(page.dataoffsets, page.databytecounts, strict=True)
    if any(not byte_count or offset + byte_count > len(data) for offset, byte_count in extents):
        raise UnreadableImageError(CORRUPT_FILE_REASON)
    if _needs_pillow(page):
        return _decode_with_pillow(page, data)
    if page.compression == COMPRESSION.LZW and page.bitspersample in (8, 16) and not page.is_subifd:
        samples = imagecodecs.tiff_decode(data, index=page.index).reshape(page.shape)  # libtiff's LZW is faster
    else:
        samples = page.asarray(maxworkers=1)
    samples = np.moveaxis(samples, page.axes.index("S"), -1) if "S" in page.axes else samples[..., None]
    # Writers that do not know the color model store RGB as gray with two extra samples.
    channel_count = 3 if samples.shape[2] >= 3 else 1
    color = samples[..., :3] if channel_count == 3 else samples[..., 0]
    pixels = scale_to_uint8(color.astype(np.uint8) if color.dtype == bool else color, _get_bit_depth(page))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = 255 - pixels
    if samples.shape[2] == channel_count or page.extrasamples[-1:] == (EXTRASAMPLE.UNSPECIFIED,):
        return pixels
    channels = [pixels] if channel_count == 3 else [pixels] * 3
    return np.dstack([*channels, (samples[..., channel_count] > 0).astype(np.uint8)])


def _get_bit_depth(page: TiffPage) -> int | None:
    if page.bitspersample != 16:
        return int(np.max(page.bitspersample))
    max_value = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return next((bit_depth for bit_depth in range(9, 16) if max_value == 2**bit_depth - 1), None)


def _needs_pillow(page: TiffPage) -> bool:
    """Whether `page` needs Pillow for conversion to RGB, which tifffile does only for JPEG-compressed pages."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression != COMPRESSION.JPEG
    return page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)


def _decode_with_pillow(page: TiffPage, data: bytes) -> NDArray[np.uint8]:
    """Convert a palette, CMYK, YCbCr or Lab page to RGB."""
    image = TiffImageFile(io.BytesIO(data))
    image.seek(page.treeindex[0])
    return convert_image_to_rgb(image, page.tags.valueof("InterColorProfile"))
