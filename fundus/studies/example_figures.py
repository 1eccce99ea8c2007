"""A study's figures that show patient images. Examples are sampled by hash, not selected by hand."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fundus.core.files import compute_fingerprint
from fundus.explain.heatmaps import Explainer
from fundus.explain.layers import compute_feature_maps
from fundus.imaging.formats.decode import Photograph, Pixels
from fundus.imaging.formats.reading import read_bytes
from fundus.inference.predictor import Predictor
from fundus.report.rendering import image_figures
from fundus.report.rendering.image_figures import Tile
from fundus.stats.predictions import FloatArray
from fundus.studies.cell_query import CellQuery
from fundus.studies.charts import JobsByPanel
from fundus.studies.results import JobResults
from fundus.studies.study import FigureSpec
from fundus.training.data.augment import Augmenter
from fundus.workflows.explain import METHOD_TITLES, format_top_classes

_LIME_SAMPLES = 200
_THUMBNAIL_SIZE = 340


@dataclass(frozen=True)
class ExampleImage:
    caption: str
    photograph: Photograph

    @property
    def thumbnail(self) -> Pixels:
        return self.photograph.render_preview(_THUMBNAIL_SIZE)

    def predict_probabilities(self, predictor: Predictor) -> FloatArray:
        inputs = {preprocess: preprocess(self.photograph) for preprocess in predictor.preprocessings}
        return predictor.compute_probabilities(predictor.predict_batch([inputs])[0].logits)

    def format_top_classes(self, predictor: Predictor) -> str:
        return format_top_classes(predictor.bundle.task.classes, self.predict_probabilities(predictor)).replace(
            ", ", "\n"
        )


def plot_image_figure(spec: FigureSpec, panel_jobs: JobsByPanel) -> Figure | None:
    rows: list[list[Tile]] = []
    maps: dict[str, NDArray[np.float32]] = {}
    for title, line_jobs in panel_jobs.items():
        query, job = next(iter(line_jobs.values()))
        examples = list(_sample_examples(title, query, job, spec.count))
        if spec.kind == "gallery":
            rows.append(
                [
                    (f"{example.caption}\n{example.format_top_classes(job.predictor)}", example.thumbnail)
                    for example in examples
                ]
            )
        elif spec.kind == "inputs":
            rows += [_build_input_tiles(example, job) for example in examples]
        elif spec.kind == "heatmaps":
            rows += [list(_iter_heatmap_tiles(example, spec, line_jobs)) for example in examples]
        elif examples:
            member, engine = Explainer(job.predictor, job.task.classes[0]).members[0]
            layers = compute_feature_maps(engine.network, member.preprocess(examples[0].photograph))
            maps |= {f"{title}, {name}": channels for name, channels in layers.items()}
    if maps:
        return image_figures.plot_feature_maps(maps)
    return image_figures.plot_image_grid([row for row in rows if row]) if any(rows) else None


def _sample_examples(title: str, query: CellQuery, job: JobResults, count: int) -> Iterator[ExampleImage]:
    rows = job.select_rows(query)
    for image, label in sorted(zip(rows["image"], rows["label"], strict=True), key=compute_fingerprint)[:count]:
        yield ExampleImage(f"{title}\nLabel: {label}", Photograph(read_bytes(job.get_image_path(query, image))))


def _iter_heatmap_tiles(
    example: ExampleImage, spec: FigureSpec, line_jobs: dict[str, tuple[CellQuery, JobResults]]
) -> Iterator[Tile]:
    """Yield the image and its heatmaps for the class that each query names, or else the most probable class."""
    yield example.caption, example.thumbnail
    for name, (query, job) in line_jobs.items():
        classes, predictor = job.task.classes, job.predictor
        requested_classes = [class_name for class_name in query.classes if class_name in classes]
        explainer = Explainer(
            predictor,
            requested_classes[0] if requested_classes else classes[example.predict_probabilities(predictor).argmax()],
        )
        member_inputs = [member.preprocess.apply_with_transform(example.photograph) for member, _ in explainer.members]
        for method in spec.methods:
            heatmap = explainer.compute_ensemble_heatmap(member_inputs, example.thumbnail.shape, method, _LIME_SAMPLES)
            title = f"{name} {METHOD_TITLES[method]}\n{example.format_top_classes(predictor)}"
            yield title.strip(), image_figures.blend_heatmap(example.thumbnail, heatmap)


def _build_input_tiles(example: ExampleImage, job: JobResults) -> list[Tile]:
    pixels, augment = job.config.preprocess(example.photograph), Augmenter(job.config.augment)
    augmented = [("Augmented", augment(pixels, seed)) for seed in range(3)]
    return [(example.caption, example.thumbnail), ("Preprocessed", pixels), *augmented]
