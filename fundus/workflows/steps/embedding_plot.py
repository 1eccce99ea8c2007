"""`fundus explain datamodule=...`: a t-SNE of a cohort's embeddings."""

from pathlib import Path

from fundus.config.commands import ExplainConfig
from fundus.core.console import print_message
from fundus.core.tables import write_csv
from fundus.explain.embeddings import build_tsne_table
from fundus.imaging.cache import PixelCache
from fundus.inference.predictor import Predictor
from fundus.report.rendering import figures
from fundus.report.rendering.document import Document
from fundus.runs.run_directory import RunDirectory
from fundus.stats.metrics.subgroups import assign_subgroups
from fundus.workflows.steps.cohort_preparation import load_run_images


def plot_cohort_embeddings(config: ExplainConfig, predictor: Predictor) -> Path:
    """Plot every readable image, including those with findings outside the model's classes."""
    assert config.datamodule
    cohort = config.datamodule.read()
    if "split" not in cohort.table:
        cohort = cohort.assign_columns(split="all")
    assign_subgroups(cohort.table, config.color_by)  # validates `color_by` before any image is read
    with RunDirectory("explain", config).lock_for_writing() as run:
        identity = predictor.bundle.identity
        if cached := load_run_images(cohort, PixelCache(), predictor.preprocessings, run, config.datamodule, identity):
            table = cached.table
            tsne_table = build_tsne_table(
                table["image"], predictor.compute_embeddings(cached.cache, list(cached.digests))
            )
            write_csv(config.out / "tsne.csv", tsne_table)
            points = tsne_table[["x", "y"]].to_numpy()
            page = Document(config.out / "report.html", "t-SNE of the cohort's embeddings")
            page.add_paragraph("Nearby points have similar embeddings. Cluster sizes and distances are not meaningful.")
            for index, (column, groups) in enumerate(assign_subgroups(table, config.color_by).items(), 1):
                figure_name = f"tsne_{column if column.isalnum() else index}"
                page.add_figure(
                    figure_name, figures.plot_embedding(points, groups), f"t-SNE of the embeddings, by {column}."
                )
            page.write_html()
            run.mark_finished()
            print_message(f"The t-SNE plot is in {page.path}")
    return config.out
