"""Screen new images: probabilities, a decision, and a status that marks poor or out-of-scope images."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fundus.cohort.labels.label import NORMAL
from fundus.cohort.task import ABNORMAL
from fundus.core.errors import UserError
from fundus.imaging import quality
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.formats.files import UnreadableImageError
from fundus.imaging.formats.reading import read_bytes
from fundus.imaging.quality import Quality
from fundus.inference.predictor import ModelOutputs, Predictor, Views
from fundus.inference.relit_decisions import needs_second_pass, predict_relit_diseases
from fundus.stats.probabilities import compute_decisions
from fundus.stats.settings import describe_fault
from fundus.stats.status import OK, UNREADABLE

NEGATIVE = "negative"
_REFERRED_WHEN_RELIT = "it is poorly exposed, hazy or unevenly lit, and is referred once that is corrected"
# A path, file content, a function that returns file content, or an RGB array.
ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | Callable[[], bytes] | NDArray[Any]


@dataclass(frozen=True)
class Screening:
    status: str
    decision: str = ""
    reason: str = ""  # for a status other than ok, or a decision that the probabilities do not explain
    priority: float = 1.0  # the disease score, plus 2 if referred, or else plus 1 if withheld or unreadable
    clarity: float | None = None  # the contrast of the vessels
    probabilities: dict[str, float] = field(default_factory=dict)  # calibrated


class Screener:
    def __init__(self, directory: Path | str, device: str = "auto") -> None:
        self.predictor = Predictor(directory, device, cache_onnx=True)
        self.bundle = self.predictor.bundle
        self._is_disease = np.isin(self.bundle.task.classes, self.bundle.task.diseases)

    def predict(self, image: ImageInput) -> Screening:
        """A file that cannot be read gets the status `unreadable`."""
        return next(self.screen_images([image], 1))

    def predict_many(self, images: ImageInput | Iterable[ImageInput]) -> Iterator[Screening]:
        """Yield results in order, using all cores and a bounded prefetch.

        A single image yields one result, and an array of shape (count, height, width, channels) yields `count`.
        """
        if isinstance(images, str | os.PathLike) and (directory := Path(images).expanduser()).is_dir():
            raise UserError(
                f"predict_many takes image files, but {directory} is a directory and results carry no file name. "
                "Pass a list of its files, such as sorted(directory.glob('*.jpg')), or run fundus predict."
            )
        if _is_single_image(images):
            return self.screen_images([cast(ImageInput, images)], 1)
        return self.screen_images(cast(Iterable[ImageInput], images), sys.maxsize)  # the image count is unknown

    def screen_images(self, images: Iterable[ImageInput], image_count: int) -> Iterator[Screening]:
        for outputs, metadata in self.predictor.predict_stream(self._preprocess_image, images, image_count):
            if isinstance(metadata, str):
                yield Screening(UNREADABLE, reason=metadata)
            elif outputs:
                yield self._build_screening(outputs, *metadata, image_count)

    def _preprocess_image(self, image: ImageInput) -> tuple[Views | None, tuple[Quality, Views] | str]:
        try:
            photograph = _open_image(image)
            views = {preprocess: preprocess(photograph) for preprocess in self.predictor.preprocessings}
            return views, (quality.assess_quality(quality.QUALITY_PREPROCESS(photograph)), views)
        except UnreadableImageError as error:
            return None, str(error)

    def _build_screening(
        self, outputs: ModelOutputs, image_quality: Quality, views: Views, image_count: int
    ) -> Screening:
        task = self.bundle.task
        status, reason = self.bundle.check_image(image_quality)
        threshold_fault = describe_fault(self.bundle.thresholds)
        may_pass = status == OK and not threshold_fault
        probabilities = self.predictor.compute_probabilities(outputs.logits[None])
        called = compute_decisions(probabilities, task, self.bundle.thresholds)[0] & (self._is_disease | may_pass)
        referred = called & self._is_disease
        if needs_second_pass(self.bundle, image_quality, called):
            referred = predict_relit_diseases(self.predictor, views, image_quality, image_count)
            if referred.any():
                called, reason = referred, _REFERRED_WHEN_RELIT

        if not may_pass:
            default_decision, base_priority = "withheld", 1
        else:  # a negative detector rules out its own disease only; `abnormal` covers all diseases
            default_decision, base_priority = NORMAL if ABNORMAL in task.classes else NEGATIVE, 0
        if referred.any():
            base_priority = 2
        return Screening(
            status=status,
            decision="|".join(np.array(task.classes)[called]) or default_decision,
            reason=reason or threshold_fault or "",
            priority=float(base_priority + task.compute_disease_score(probabilities[0])),
            clarity=round(image_quality.clarity, 2),
            probabilities=dict(zip(task.classes, probabilities[0].tolist(), strict=True)),
        )


def select_top_probabilities(probabilities: dict[str, float]) -> dict[str, float]:
    """Return the three highest probabilities. A model whose only class is `abnormal` also gets `normal`."""
    if list(probabilities) == [ABNORMAL]:
        probabilities = probabilities | {NORMAL: 1 - probabilities[ABNORMAL]}
    return dict(sorted(probabilities.items(), key=lambda item: -item[1])[:3])


def _is_single_image(value: object) -> bool:
    """Strings, bytes and pixel arrays are iterable, but not over images."""
    if isinstance(value, np.ndarray):  # an array of paths is a collection, as is a stack of grayscale images
        return value.dtype.kind in "biuf" and (value.ndim < 3 or (value.ndim == 3 and value.shape[2] <= 4))
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview) or not isinstance(value, Iterable)


def _open_image(image: ImageInput) -> Photograph:
    if isinstance(image, np.ndarray):
        return Photograph.from_array(image)
    if isinstance(image, str | os.PathLike):
        return Photograph(read_bytes(Path(image).expanduser()))
    if isinstance(image, bytes | bytearray | memoryview) or callable(image):
        return Photograph(image() if callable(image) else bytes(image))
    raise UserError(f"Expected a path, file content as bytes or a NumPy array, but got {type(image).__name__}.")
