"""Decode an image file's bytes to 8-bit sRGB."""

import io
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from fundus.imaging.formats.bit_depth import scale_to_uint8
from fundus.imaging.formats.files import CORRUPT_FILE_REASON, UnreadableImageError
from fundus.imaging.formats.icc import convert_to_srgb, create_adobe_rgb_profile
from fundus.imaging.formats.jpeg import decode_jpeg
from fundus.imaging.formats.reading import parse_header

Pixels = NDArray[np.uint8]
T = TypeVar("T")

cv2.setNumThreads(0)  # images are processed in parallel, one per thread
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


class Photograph:
    """An encoded image with a validated header. It is decoded lazily, once per reduction factor."""

    def __init__(self, data: bytes) -> None:
        self._decoded: dict[int, Pixels] = {}
        self._derived: dict[Hashable, Any] = {}
        self._data, self._header = data, parse_header(io.BytesIO(data))
        self._profile = self._header.icc_profile
        if self._header.format == "DICOM":
            from fundus.imaging.formats import dicom

            if isinstance(content := dicom.extract_image(data), bytes):
                self._data, self._header = content, parse_header(io.BytesIO(content))._replace(orientation=1)
                self._profile = self._profile or self._header.icc_profile
            else:
                self._decoded[1] = convert_to_srgb(_expand_to_rgb(content), self._profile)
        if self._header.is_adobe_rgb and not self._profile:
            self._profile = create_adobe_rgb_profile()
        self._is_jpeg = self._header.format == "JPEG"

    @classmethod
    def from_array(cls, pixels: NDArray[Any]) -> "Photograph":
        """Wrap an RGB or grayscale array, with the same result as decoding it from a lossless file."""
        if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
            raise UnreadableImageError("an array must have shape (height, width), or (height, width, 3) in RGB order")
        if pixels.dtype not in (np.uint8, np.uint16):
            raise UnreadableImageError("an array must have dtype uint8 or uint16")
        bgr_pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.ndim == 3 else pixels
        return cls(cv2.imencode(".png", bgr_pixels, [cv2.IMWRITE_PNG_COMPRESSION, 0])[1].tobytes())

    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Memoize `compute()` under `key`, so that preprocessings share intermediate results."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def list_reductions(self, min_size: int) -> list[int]:
        """Return the decoder's reduction factors that keep a short edge of `min_size` pixels, largest first."""
        return [factor for factor in (8, 4, 2) if self._is_jpeg and min(self._header.size) >= factor * min_size] + [1]

    def decode_pixels(self, reduction: int = 1) -> Pixels:
        if reduction == 8:  # as fast as decoding at 1/8, and the sizes 512 and 256 then share one decode
            return self.get_or_compute("eighth", lambda: _downscale_by_two(self.decode_pixels(4)))
        if reduction not in self._decoded:
            pixels = convert_to_srgb(self._decode_samples(reduction), self._profile)
            self._decoded[reduction] = _apply_orientation(pixels, self._header.orientation)
        return self._decoded[reduction]

    def render_preview(self, long_edge: int, allow_upscaling: bool = True) -> Pixels:
        """Return the uncropped image, resized to a long edge of `long_edge` pixels."""
        pixels = self.decode_pixels(
            self.list_reductions(long_edge * min(self._header.size) // max(self._header.size))[0]
        )
        scale = long_edge / max(pixels.shape[:2])
        if scale >= 1 and not allow_upscaling:
            return pixels
        output_size = [max(1, round(scale * length)) for length in pixels.shape[1::-1]]
        return cv2.resize(pixels, output_size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)

    def _decode_samples(self, reduction: int) -> Pixels:
        if self._is_jpeg:
            return decode_jpeg(self._data, self._header.size, reduction, self._profile)
        if self._header.format == "TIFF":
            from fundus.imaging.formats import tiff

            return _expand_to_rgb(_apply_alpha(tiff.decode_tiff(self._data)))
        try:
            samples = cv2.imdecode(np.frombuffer(self._data, np.uint8), cv2.IMREAD_UNCHANGED)
        except cv2.error:
            samples = None
        if samples is None:
            raise UnreadableImageError(CORRUPT_FILE_REASON)
        return cv2.cvtColor(_expand_to_rgb(scale_to_uint8(_apply_alpha(samples))), cv2.COLOR_BGR2RGB)


def _downscale_by_two(pixels: Pixels) -> Pixels:
    padded = cv2.copyMakeBorder(pixels, 0, pixels.shape[0] % 2, 0, pixels.shape[1] % 2, cv2.BORDER_REPLICATE)
    return cv2.resize(padded, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = cv2.transpose(pixels)
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if axis is None else cv2.flip(pixels, axis)


def _apply_alpha(samples: NDArray[Any]) -> NDArray[Any]:
    """Set transparent pixels to black, and drop the alpha channel. An alpha of all zeros is unused."""
    if samples.shape[2:] != (4,):
        return samples
    is_visible = samples[..., 3:] > 0
    return samples[..., :3] * is_visible if is_visible.any() else samples[..., :3]


def _expand_to_rgb(pixels: Pixels) -> Pixels:
    pixels = np.ascontiguousarray(pixels)
    return cv2.merge([pixels] * 3) if pixels.ndim == 2 else pixels
