"""Enhancement steps for a square image. Each also receives the field mask, which is 255 inside the field."""

from typing import Annotated, Any, Literal

import cv2
import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat

from fundus.core.spec import Spec
from fundus.imaging.formats.decode import Pixels


class CircularMask(Spec):
    """Mask the pixels outside a centered circle with a diameter of `scale` times the image size."""

    name: Literal["circular_mask"] = "circular_mask"
    scale: float = Field(1.0, gt=0, le=1.5)

    def __call__(self, image: Pixels, mask: Pixels) -> Pixels:
        offset = np.arange(len(mask)) - (len(mask) - 1) / 2
        mask[offset**2 + offset[:, None] ** 2 > (self.scale * len(mask) / 2) ** 2] = 0
        return image


class Clahe(Spec):
    """Contrast-limited adaptive histogram equalization of the luma."""

    name: Literal["clahe"] = "clahe"
    clip_limit: PositiveFloat = 2.0
    tiles: int = Field(8, ge=1, le=64)

    def __call__(self, image: Pixels, mask: Pixels) -> Pixels:
        luma, *chroma = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
        luma = cv2.createCLAHE(self.clip_limit, (self.tiles, self.tiles)).apply(luma)
        return cv2.cvtColor(cv2.merge([luma, *chroma]), cv2.COLOR_YCrCb2RGB)


class Equalize(Spec):
    """Histogram equalization of the luma, computed inside the field."""

    name: Literal["equalize"] = "equalize"

    def __call__(self, image: Pixels, mask: Pixels) -> Pixels:
        luma, *chroma = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
        luma[mask > 0] = cv2.equalizeHist(luma[mask > 0][None])[0]
        return cv2.cvtColor(cv2.merge([luma, *chroma]), cv2.COLOR_YCrCb2RGB)


class GainOffset(Spec):
    """`gain * pixel + offset`, clipped."""

    name: Literal["gain_offset"] = "gain_offset"
    gain: PositiveFloat = 1.2
    offset: float = 0.0

    def __call__(self, image: Pixels, mask: Pixels) -> Pixels:
        return cv2.addWeighted(image, self.gain, image, 0, self.offset)


class BalanceBrightness(Spec):
    """Scale the field's mean luma to `target`."""

    name: Literal["balance_brightness"] = "balance_brightness"
    target: float = Field(110.0, gt=0, lt=255)

    def __call__(self, image: Pixels, mask: Pixels) -> Pixels:
        mean = cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), mask)[0]
        return cv2.convertScaleAbs(image, alpha=self.target / max(mean, 1))


class Denoise(Spec):
    """A bilateral filter: it smooths differences below about `strength` gray levels and keeps edges."""

    name: Literal["denoise"] = "denoise"
    strength: PositiveFloat = 20.0
    diameter: int = Field(5, ge=3, le=31)

    def __call__(self, image: Pixels, mask: Pixels) -> Pixels:
        return cv2.bilateralFilter(image, self.diameter, self.strength, self.diameter / 2)


class Monochrome(Spec):
    """The luma or the green channel, in all three channels."""

    name: Literal["monochrome"] = "monochrome"
    channel: Literal["luma", "green"] = "luma"

    def __call__(self, image: Pixels, mask: Pixels) -> Pixels:
        gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if self.channel == "luma" else image[..., 1]
        return cv2.merge([gray] * 3)


class Graham(Spec):
    """`128 + gain * (pixel - local mean)`. The mean covers the field only, so the rim gets no halo."""

    name: Literal["graham"] = "graham"
    gain: PositiveFloat = 4.0
    sigma: float = Field(1 / 60, gt=0, le=0.5)  # a fraction of the image size

    def __call__(self, image: Pixels, mask: Pixels) -> Pixels:
        sigma = self.sigma * len(image)
        weight = cv2.GaussianBlur(mask.astype(np.float32) / 255, (0, 0), sigma)
        mean = cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma) / np.maximum(weight, 1e-3)[..., None]
        return np.rint(128 + self.gain * (image - mean)).clip(0, 255).astype(np.uint8)


def _expand_step_name(step: Any) -> Any:
    return {"name": step} if isinstance(step, str) else step


Step = Annotated[
    CircularMask | Clahe | Equalize | GainOffset | BalanceBrightness | Denoise | Monochrome | Graham,
    Field(discriminator="name"),
    BeforeValidator(_expand_step_name),
]
