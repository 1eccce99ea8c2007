"""The outputs that a study needs in addition to a run's predictions. The training job also computes them."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fundus.cohort.cached_cohort import CachedCohort, cache_images
from fundus.cohort.cohort import Cohort
from fundus.cohort.sources.source import exclude_duplicate_rows
from fundus.cohort.targets import TargetEncoder
from fundus.config.commands import TrainConfig
from fundus.core.files import compute_fingerprint
from fundus.core.tables import write_csv
from fundus.imaging import quality
from fundus.imaging.cache import PixelCache
from fundus.inference.predictor import Predictor
from fundus.stats.predictions import Predictions
from fundus.studies.cell_query import RunKey
from fundus.studies.config import ReproduceConfig
from fundus.workflows.train.command import run_plan
from fundus.workflows.train.job import get_node_rank
from fundus.workflows.train.plan_run import TrainingPlan


@dataclass(frozen=True)
class ExtraOutputs:
    files: dict[str, Path]  # the required outputs, among `left_out`, `external` and `tsne`
    external: CachedCohort | None

    @classmethod
    def from_job(
        cls, config: ReproduceConfig, run: RunKey, job: TrainConfig, external: CachedCohort | None
    ) -> "ExtraOutputs":
        queries, figures = config.list_run_queries(run), config.study.figures.values()
        needs_tsne = any(
            query in queries for figure in figures if figure.kind == "tsne" for query in figure.list_queries()
        )
        file_stems = {}
        if any(query.includes_excluded_images for query in queries):
            file_stems["left_out"] = "left_out"
        if external and any(query.on == "external" for query in queries):
            content = (
                external.table.assign(_digest=external.digests)
                .drop(columns=["_path", "_sheet", "_row"], errors="ignore")
                .to_numpy()
                .tolist()
            )
            content += external.cohort.excluded[["image", "reason"]].to_numpy().tolist()
            file_stems["external"] = f"external-{compute_fingerprint(content)[:8]}"
        if needs_tsne and job.seed == config.settings.seeds[0]:
            file_stems["tsne"] = "tsne"
        scores_directory = config.out / "scores" / job.out.name
        return cls({key: scores_directory / f"{stem}.csv" for key, stem in file_stems.items()}, external)

    def list_missing_files(self) -> dict[str, Path]:
        return {key: file for key, file in self.files.items() if not file.exists()}


def train_and_score_extras(config: TrainConfig, plan: TrainingPlan, extras: ExtraOutputs) -> None:
    cache = PixelCache()
    plan = run_plan(config, plan, cache)
    if get_node_rank(config) or not extras.list_missing_files():
        return
    predictor = Predictor(config.out / "bundle", config.trainer.accelerator)
    cohort = exclude_duplicate_rows(plan.split.full_cohort)
    test_cohort = Cohort(cohort.table[cohort.table["split"] == "test"], cohort.source)
    targets = TargetEncoder.from_cohort(cohort, predictor.bundle.task)
    exclude_poor = config.datamodule.exclude_poor

    def load_images(rows: Cohort) -> CachedCohort:
        return cache_images(rows, cache, [*predictor.preprocessings, quality.QUALITY_PREPROCESS]).exclude_unusable(
            exclude_poor
        )

    for key, file in extras.list_missing_files().items():
        file.parent.mkdir(parents=True, exist_ok=True)
        if key == "tsne":
            write_csv(file, _compute_tsne_table(predictor, load_images(targets.filter_cohort(test_cohort))))
        elif key == "left_out":
            excluded_cohort = Cohort(
                test_cohort.table.drop(targets.filter_cohort(test_cohort).table.index), cohort.source
            )
            write_csv(file, _score_images(predictor, load_images(excluded_cohort)))
        elif extras.external:
            write_csv(file, _score_images(predictor, load_images(extras.external.cohort)))


def _score_images(predictor: Predictor, images: CachedCohort) -> pd.DataFrame:
    """Return one row per image, with its label and scores or the reason for its exclusion."""
    from fundus.workflows.steps.scoring import ScoredImages

    cohort = images.cohort
    task, scored = predictor.bundle.task, ScoredImages.from_cache(predictor, images, cohort.table)
    table = cohort.table
    y, p = TargetEncoder.from_cohort(cohort, task).build_matrix(table), predictor.compute_probabilities(scored.logits)
    predictions = Predictions.from_probabilities(table, task, p, y.reshape(p.shape), predictor.bundle.thresholds)
    scores = scored.apply_second_pass(predictor, images, predictions).to_table()
    scores = scores.assign(status=scored.get_statuses(predictor.bundle))
    metadata_columns = {
        name: table[name].to_numpy() for name in ("label", "age", "sex", "gender", "eye") if name in table
    }
    return pd.concat(
        [scores.assign(**metadata_columns, reason=""), cohort.excluded[["image", "reason"]]], ignore_index=True
    )


def _compute_tsne_table(predictor: Predictor, images: CachedCohort) -> pd.DataFrame:
    from fundus.explain.embeddings import build_tsne_table

    return build_tsne_table(images.table["image"], predictor.compute_embeddings(images.cache, list(images.digests)))
