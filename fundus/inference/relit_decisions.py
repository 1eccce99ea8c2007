"""The second pass over a poorly lit image that would pass, shared by screening and by the reports of runs.

Poor illumination that is too common to withhold can still hide a disease from the network.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fundus.imaging.cache import PixelCache
from fundus.imaging.illumination import Illumination
from fundus.imaging.quality import Quality
from fundus.imaging.relighting import is_severely_degraded, relight
from fundus.inference.bundle import Bundle
from fundus.inference.predictor import ModelOutputs, Predictor, Views
from fundus.inference.scope import Scope
from fundus.stats.probabilities import compute_decisions
from fundus.stats.settings import describe_fault
from fundus.stats.status import OK

# Added to the disease logits of a severely degraded image's corrected copy, on which a borderline case scores lower
# than on a well-lit image. Set on degraded copies of ODIR-5K's validation images.
_SEVERE_LOGIT_MARGIN = 0.75


def needs_second_pass(bundle: Bundle, quality: Quality, called: NDArray[np.bool_]) -> bool:
    """Whether an image is poorly lit and would pass, given the classes `called` on its original pixels."""
    return (
        (bundle.scope or Scope()).needs_relighting(Illumination(*quality.illumination))
        and not (called & np.isin(bundle.task.classes, bundle.task.diseases)).any()
        and not describe_fault(bundle.thresholds)
        and bundle.check_image(quality)[0] == OK
    )


def predict_relit_diseases(predictor: Predictor, views: Views, quality: Quality, image_count: int) -> NDArray[np.bool_]:
    """Return the diseases called on a copy with corrected illumination. `image_count` selects the engines."""
    [(outputs, _)] = predictor.predict_stream(
        lambda original: (_relight_views(original, quality), None), [views], image_count
    )
    return _select_diseases(predictor, outputs, quality)


def predict_cached_relit_diseases(
    predictor: Predictor,
    cache: PixelCache,
    digests: Sequence[str],
    qualities: Sequence[Quality],
    called: NDArray[np.bool_],
) -> NDArray[np.bool_]:
    """Return the diseases that the second pass calls, shaped as `called`. An image that needs none has no call."""
    indices = [
        index for index, quality in enumerate(qualities) if needs_second_pass(predictor.bundle, quality, called[index])
    ]
    partitions = {preprocess: cache.get_partition(preprocess) for preprocess in predictor.preprocessings}

    def read_relit_views(index: int) -> tuple[Views, int]:
        views = {preprocess: partition.read_pixels(digests[index]) for preprocess, partition in partitions.items()}
        return _relight_views(views, qualities[index]), index

    relit_calls = np.zeros_like(called)
    if indices:
        for outputs, index in predictor.predict_stream(read_relit_views, indices, len(digests)):
            relit_calls[index] = _select_diseases(predictor, outputs, qualities[index])
    return relit_calls


def _relight_views(views: Views, quality: Quality) -> Views:
    return {preprocess: relight(pixels, Illumination(*quality.illumination)) for preprocess, pixels in views.items()}


def _select_diseases(predictor: Predictor, outputs: ModelOutputs | None, quality: Quality) -> NDArray[np.bool_]:
    assert outputs
    task = predictor.bundle.task
    is_disease = np.isin(task.classes, task.diseases)
    logits = outputs.logits
    if is_severely_degraded(Illumination(*quality.illumination)):
        logits = np.where(is_disease, logits + _SEVERE_LOGIT_MARGIN, logits)
    called = compute_decisions(predictor.compute_probabilities(logits[None]), task, predictor.bundle.thresholds)[0]
    return called & is_disease
