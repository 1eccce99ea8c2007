"""Crop, resize and enhance an image to the network's square input."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fundus.core.spec import Spec
from fundus.imaging.field import blacken_surround, find_field_outline
from fundus.imaging.formats.decode import Photograph, Pixels
from fundus.imaging.steps import Step


@dataclass(frozen=True)
class CropTransform:
    """The position of a preprocessed image in the original, as (x, y) fractions of the original's size."""

    origin: NDArray[np.float64]
    pixel_size: NDArray[np.float64]  # the size of one preprocessed pixel

    def map_to_frame(self, plane: NDArray[np.float32], shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Warp `plane` from preprocessed coordinates to an uncropped image of `shape`."""
        size = (shape[1], shape[0])
        affine_matrix = np.c_[np.diag(self.pixel_size * size), (self.origin + self.pixel_size / 2) * size - 0.5]
        return cv2.warpAffine(plane, affine_matrix, size)


class Preprocess(Spec):
    size: int = Field(ge=16, le=4096)
    crop: bool = True  # to the field of view, setting pixels outside it to black
    pad: bool = True  # to a square; otherwise the image is stretched
    resample: Literal["area", "bilinear"] = "area"
    steps: tuple[Step, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.size, self.size, 3)

    def __call__(self, photograph: Photograph) -> Pixels:
        return self.apply_with_transform(photograph)[0]

    def apply_with_transform(self, photograph: Photograph) -> tuple[Pixels, CropTransform]:
        image, _, transform = self._apply_steps(self.steps, photograph)
        return image, transform

    def _apply_steps(self, steps: tuple[Step, ...], photograph: Photograph) -> tuple[Pixels, Pixels, CropTransform]:
        """Return the image, field mask and transform after `steps`. Results are memoized per prefix of `steps`."""

        def compute_result() -> tuple[Pixels, Pixels, CropTransform]:
            if not steps:
                image, mask, transform = self._crop_and_resize(*self._decode_field(photograph))
                return cv2.copyTo(image, mask), mask, transform
            image, mask, transform = self._apply_steps(steps[:-1], photograph)
            mask = mask.copy()  # a step may modify it in place
            return cv2.copyTo(steps[-1](image, mask), mask), mask, transform

        return photograph.get_or_compute((self.size, self.crop, self.pad, self.resample, steps), compute_result)

    def _decode_field(self, photograph: Photograph) -> tuple[Pixels, NDArray[np.float64]]:
        """Decode at the lowest resolution at which the field spans `size` pixels. Also return its outline."""
        for reduction in photograph.list_reductions(self.size) if self.resample == "area" else [1]:
            pixels = photograph.get_or_compute(
                ("surround", reduction), partial(blacken_surround, photograph.decode_pixels(reduction))
            )
            outline = photograph.get_or_compute(reduction, partial(find_field_outline, pixels))  # rejects a blank image
            if not self.crop:
                outline = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]]) * pixels.shape[1::-1]
            if np.ptp(outline, axis=0).max() >= self.size:
                break
        return pixels, outline

    def _crop_and_resize(self, pixels: Pixels, outline: NDArray[np.float64]) -> tuple[Pixels, Pixels, CropTransform]:
        top_left, bottom_right = np.rint([outline.min(axis=0), outline.max(axis=0)]).astype(int)
        extent = bottom_right - top_left
        scale = self.size / (extent.max() if self.pad else extent)
        width, height = np.maximum(np.rint(extent * scale), 1).astype(int)
        left, top = (self.size - width) // 2, (self.size - height) // 2
        use_area_interpolation = self.resample == "area" and np.min(scale) < 1  # INTER_AREA upscaling is blocky
        image, mask = np.zeros(self.shape, np.uint8), np.zeros(self.shape[:2], np.uint8)
        image[top : top + height, left : left + width] = cv2.resize(
            pixels[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]],
            (width, height),
            interpolation=cv2.INTER_AREA if use_area_interpolation else cv2.INTER_LINEAR,
        )
        points = (outline - top_left) / extent * (width - 1, height - 1) + (left, top)
        cv2.fillConvexPoly(mask, np.rint(points).astype(np.int32), 255)
        pixel_size = extent / (width, height) / pixels.shape[1::-1]
        return image, mask, CropTransform(top_left / pixels.shape[1::-1] - pixel_size * (left, top), pixel_size)
