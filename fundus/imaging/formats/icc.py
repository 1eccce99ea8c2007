"""Convert pixels from the color space of an ICC profile to sRGB."""

import functools
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from fundus.imaging.formats.files import UnreadableImageError

_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}
_SRGB_TOLERANCE = 2  # in 8-bit levels; vendors' sRGB profiles differ by rounding


def get_profile_mode(profile: bytes | None) -> str | None:
    """Return the Pillow mode of the pixels that `profile` describes."""
    return _MODES.get(profile[16:20]) if profile else None


def convert_to_srgb(pixels: NDArray[np.uint8], profile: bytes | None) -> NDArray[np.uint8]:
    """`pixels` are RGB. A gray profile applies only to gray pixels, and a CMYK profile never."""
    mode = get_profile_mode(profile)
    if not profile or mode == "CMYK" or (transform := _build_transform(profile)) is None:
        return pixels
    if mode == "L" and np.any(pixels[..., :1] != pixels):
        return pixels
    return np.array(transform.apply(Image.fromarray(pixels[..., 0] if mode == "L" else pixels)))


def convert_image_to_rgb(image: Image.Image, profile: bytes | None) -> NDArray[np.uint8]:
    """Convert any Pillow mode to RGB, through `profile` if both it and `image` are CMYK."""
    if profile and image.mode == get_profile_mode(profile) == "CMYK" and (transform := _build_transform(profile)):
        return np.array(transform.apply(image))
    return np.array(image.convert("RGB"))


@functools.lru_cache(maxsize=16)
def _build_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is equivalent to sRGB."""
    mode = get_profile_mode(profile) or "RGB"
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            flags=ImageCms.Flags.NOCACHE | ImageCms.Flags.BLACKPOINTCOMPENSATION,  # NOCACHE: threads share it
        )
    except ImageCms.PyCMSError:
        raise UnreadableImageError("an invalid ICC color profile; export the image again as sRGB") from None
    if mode == "RGB":
        grid = np.mgrid[20:256:39, 20:256:39, 20:256:39].reshape(3, 7, -1).T.astype(np.uint8)
        if np.abs(np.asarray(transform.apply(Image.fromarray(grid)), int) - grid).max() <= _SRGB_TOLERANCE:
            return None
    return transform


@functools.cache
def create_adobe_rgb_profile() -> bytes:
    import imagecodecs  # slow to import

    return bytes(imagecodecs.cms_profile("adobergb"))
