"""`fundus explain`: heatmaps, feature maps and embedding plots."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from fundus.config.commands import ExplainConfig
from fundus.core.console import print_message, track_progress
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import compute_fingerprint, write_atomic
from fundus.core.parallel import map_in_threads
from fundus.core.tables import write_csv
from fundus.explain.heatmaps import Explainer
from fundus.explain.layers import compute_feature_maps
from fundus.imaging.digests import compute_sha256
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.formats.files import UnreadableImageError
from fundus.imaging.formats.system_files import read_listed_file
from fundus.inference.predictor import Predictor
from fundus.inference.screener import select_top_probabilities
from fundus.report.rendering import image_figures
from fundus.report.rendering.document import Document, render_figure
from fundus.report.rendering.table import format_number
from fundus.runs.run_directory import RunDirectory
from fundus.stats.predictions import FloatArray
from fundus.workflows.predict import find_images
from fundus.workflows.steps.embedding_plot import plot_cohort_embeddings

_DISPLAY_SIZE = 900
METHOD_TITLES = {"gradcam": "Grad-CAM", "lime": "LIME"}


def explain(config: ExplainConfig) -> Path:
    """Plot heatmaps and feature maps of `images`, or a t-SNE of `datamodule`. Returns the output directory."""
    predictor = Predictor(config.bundle, config.device)
    if config.images is None:
        return plot_cohort_embeddings(config, predictor)
    if unknown_classes := set(config.classes) - set(predictor.bundle.task.classes):
        raise UserError(
            f"The model has no class {format_truncated_list(sorted(unknown_classes))}; "
            f"it has {format_truncated_list(predictor.bundle.task.classes, 20)}."
        )
    root, names = find_images(config.images)
    with RunDirectory("explain", config).lock_for_writing() as run:
        digests = list(map_in_threads(compute_sha256, (root / name for name in names)))
        if run.bind_and_check_finished(compute_fingerprint([predictor.bundle.identity, names, digests])):
            return config.out
        rows = [
            row
            for name in track_progress(names, len(names), "Explaining")
            for row in _explain_image(config, predictor, root, name)
        ]
        write_csv(config.out / "explanations.csv", pd.DataFrame(rows))
        page = Document(config.out / "explanations.html", "Heatmaps and feature maps", private=True)
        page.add_paragraph(
            "This directory contains patient images and file names. Treat it as patient data.", "caution"
        )
        page.add_paragraph(
            "Yellow marks the highest attribution to the class. Each heatmap is normalized to its own maximum, "
            "regardless of the class probability."
        )
        for row in rows:
            if row["status"] == "ok":
                page.add_image_grid([(quote(row["file"], errors="backslashreplace"), [row["image"]])])
            else:
                page.add_paragraph(f"{row['image']}: {row['reason']}", "caution")
        page.write_html()
        run.mark_finished()
        print_message(f"The figures are in {page.path}")
    return config.out


def _explain_image(config: ExplainConfig, predictor: Predictor, root: Path, name: str) -> list[dict[str, Any]]:
    """Write the figures of the image `name`, and return a row of `explanations.csv` for each."""
    try:
        photograph = Photograph(read_listed_file(root, name))
        inputs = {preprocess: preprocess.apply_with_transform(photograph) for preprocess in predictor.preprocessings}
    except UnreadableImageError as error:
        return [{"image": name, "status": "unreadable", "reason": str(error)}]
    classes = predictor.bundle.task.classes
    pixels_by_preprocess = {preprocess: pixels for preprocess, (pixels, _) in inputs.items()}
    probabilities = predictor.compute_probabilities(predictor.predict_batch([pixels_by_preprocess])[0].logits)
    display_image, top_classes = photograph.render_preview(_DISPLAY_SIZE), format_top_classes(classes, probabilities)
    rows: list[dict[str, Any]] = []
    image_directory = config.out / "pictures"

    def save_figure(suffix: str, figure: Any, **extra_columns: Any) -> None:
        path = image_directory / f"{name}.{suffix}.png"  # includes the extension, since stems are not unique
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomic(path, render_figure(figure, "png"), private=True)
        rows.append(
            {"image": name, "status": "ok", "top_three": top_classes, "file": path.relative_to(config.out).as_posix()}
            | extra_columns
        )

    for class_name in config.classes or [classes[int(probabilities.argmax())]]:
        explainer, panels = Explainer(predictor, class_name), {"Photograph": display_image}
        peak_coordinates: dict[str, float] = {}
        member_inputs = [inputs[member.preprocess] for member, _ in explainer.members]
        for method in [method for method in config.methods if method != "features"]:
            heatmap = explainer.compute_ensemble_heatmap(
                member_inputs, display_image.shape, method, config.lime_samples
            )
            panels[f"{METHOD_TITLES[method]} for {class_name}"] = image_figures.blend_heatmap(display_image, heatmap)
            if heatmap.any():
                y, x = (np.array(np.unravel_index(heatmap.argmax(), heatmap.shape)) + 0.5) / heatmap.shape
                peak_coordinates |= {f"{method}_x": x, f"{method}_y": y}
        if len(panels) > 1:
            columns = {"class": class_name, "p": probabilities[classes.index(class_name)], **peak_coordinates}
            save_figure(_build_class_slug(class_name), image_figures.plot_explanation(panels, top_classes), **columns)
    if "features" in config.methods:
        member, engine = explainer.members[0]
        save_figure(
            "feature-maps",
            image_figures.plot_feature_maps(compute_feature_maps(engine.network, inputs[member.preprocess][0])),
        )
    return rows


def _build_class_slug(class_name: str) -> str:
    """Return `class_name` if it is safe in a file name, else a hash of it."""
    if class_name.replace("_", "").isalnum() and len(class_name) < 40:
        return class_name
    return f"class-{compute_fingerprint(class_name)[:8]}"


def format_top_classes(classes: tuple[str, ...], probabilities: FloatArray) -> str:
    top_probabilities = select_top_probabilities(dict(zip(classes, probabilities.tolist(), strict=True)))
    return ", ".join(f"{name} {format_number(probability)}" for name, probability in top_probabilities.items())
