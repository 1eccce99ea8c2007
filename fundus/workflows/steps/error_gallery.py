"""`errors.html`: the most confident errors, with heatmaps. Unlike the report, it contains patient images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fundus.core.errors import UserError
from fundus.explain.heatmaps import Explainer, normalize_heatmap
from fundus.imaging.cache import PixelCache
from fundus.inference.predictor import Predictor
from fundus.report.rendering.document import Document
from fundus.report.rendering.image_figures import blend_heatmap, encode_image_row
from fundus.report.rendering.table import format_number
from fundus.stats.predictions import Predictions


def write_error_gallery(
    path: Path, predictor: Predictor, predictions: Predictions, count: int, cache: PixelCache, digests: Sequence[str]
) -> None:
    """Show up to `count` errors of each type. `digests` has the cache key of each row of `predictions`."""
    page = Document(path, "The worst errors", private=True)
    page.add_paragraph(
        "This file contains patient images and file names. Treat it as patient data; share report.html.", "caution"
    )
    page.add_paragraph(
        "Left: the network input. Right: the Grad-CAM attribution to the class, normalized to its own maximum, so a "
        "false negative may also have a bright region. A confident error is often an incorrect label."
    )
    for title, target in [("False negatives", 1), ("False positives", 0)]:
        is_error = (predictions.y == target) & (predictions.decisions != target)
        error_sizes = np.where(is_error, 1 + np.abs(predictions.p - target), 0)
        ranking = np.argsort(-error_sizes.max(axis=1), kind="stable")
        pictures = [
            _render_error(predictor, predictions, index, int(error_sizes[index].argmax()), cache, digests[index])
            for index in ranking[:count]
            if is_error[index].any()
        ]
        page.add_heading(title)
        page.add_image_grid(pictures)
        if not pictures:
            page.add_paragraph("None.")
    page.write_html()


def _render_error(
    predictor: Predictor, predictions: Predictions, row_index: int, class_index: int, cache: PixelCache, digest: str
) -> tuple[str, list[str]]:
    explainer, row = Explainer(predictor, predictions.classes[class_index]), predictions.rows.iloc[row_index]
    pixels = cache.get_partition(explainer.members[0][0].preprocess).read_pixels(digest)
    caption_lines = [
        row["image"],
        f"Labeled {row['label']}; "
        f"probability of {explainer.class_name} {format_number(predictions.p[row_index, class_index])}",
    ]
    try:
        return encode_image_row(
            pixels, blend_heatmap(pixels, normalize_heatmap(explainer.compute_member_heatmap(0, pixels, "gradcam")))
        ), caption_lines
    except UserError as error:  # a backbone without feature maps must not prevent the report
        return encode_image_row(pixels), [*caption_lines, str(error)]
