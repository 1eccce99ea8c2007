"""Render photographs and heatmaps as JPEG. Re-encoding removes the source file's metadata."""

import threading

import cv2

from fundus.imaging.formats.decode import Photograph, Pixels
from fundus.inference.predictor import Predictor

DEFAULT_IMAGE_SIZE, MAX_IMAGE_SIZE = 1200, 4096

_explainer_lock = threading.Lock()  # Grad-CAM registers hooks on the shared network


def render_photograph(photograph: Photograph, image_size: int) -> bytes:
    return _encode_jpeg(photograph.render_preview(image_size, allow_upscaling=False))


def render_heatmap(photograph: Photograph, predictor: Predictor, class_name: str) -> bytes:
    from fundus.explain.heatmaps import Explainer  # imports torch
    from fundus.report.rendering.image_figures import blend_heatmap

    frame = photograph.render_preview(DEFAULT_IMAGE_SIZE, allow_upscaling=False)
    with _explainer_lock:
        explainer = Explainer(predictor, class_name)
        views = [member.preprocess.apply_with_transform(photograph) for member, _ in explainer.members]
        attribution = explainer.compute_ensemble_heatmap(views, frame.shape, "gradcam", 0)
    return _encode_jpeg(blend_heatmap(frame, attribution))


def _encode_jpeg(pixels: Pixels) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes()
