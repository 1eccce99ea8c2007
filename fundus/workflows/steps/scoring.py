"""Score a cached cohort with a saved bundle, and write the results that `train` and `evaluate` end with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fundus.cohort.cached_cohort import CachedCohort
from fundus.cohort.notes import collect_note_kinds
from fundus.cohort.targets import TargetEncoder
from fundus.config.commands import EvaluateConfig, TrainConfig
from fundus.core.files import compute_fingerprint
from fundus.core.tables import write_csv
from fundus.imaging.quality import Quality
from fundus.inference.bundle import Bundle
from fundus.inference.predictor import Predictor
from fundus.inference.relit_decisions import predict_cached_relit_diseases
from fundus.runs.run_results import RunContext, RunResults
from fundus.stats.predictions import FloatArray, Predictions
from fundus.workflows.report import write_metrics_and_report
from fundus.workflows.steps.cohort_preparation import build_reader_label_map


@dataclass(frozen=True)
class ScoredImages:
    """The logits and quality of each image of `table`, which must be cached for the model and for quality checks."""

    table: pd.DataFrame
    logits: FloatArray
    qualities: list[Quality]

    @classmethod
    def from_cache(cls, predictor: Predictor, cached: CachedCohort, table: pd.DataFrame) -> "ScoredImages":
        digests = cached.get_digests(table)
        logits = [outputs.logits for outputs in predictor.predict_cached(cached.cache, digests)]
        shape = (len(digests), len(predictor.bundle.task.classes))
        return cls(table, np.reshape(logits, shape), cached.cache.load_qualities(digests))

    def extend_to(self, predictor: Predictor, cached: CachedCohort, table: pd.DataFrame) -> "ScoredImages":
        """Return the scores of `table`, a superset of `self.table`. Only the added rows pass through the network."""
        added = ScoredImages.from_cache(predictor, cached, table.drop(self.table.index))
        order = self.table.index.append(added.table.index).get_indexer(table.index)
        qualities = [*self.qualities, *added.qualities]
        return ScoredImages(table, np.r_[self.logits, added.logits][order], [qualities[index] for index in order])

    def get_statuses(self, bundle: Bundle) -> list[str]:
        return [bundle.check_image(quality)[0] for quality in self.qualities]

    def build_predictions(self, predictor: Predictor, targets: TargetEncoder) -> Predictions:
        bundle, probabilities = predictor.bundle, predictor.compute_probabilities(self.logits)
        return Predictions.from_probabilities(
            self.table, bundle.task, probabilities, targets.build_matrix(self.table), bundle.thresholds
        )

    def apply_second_pass(self, predictor: Predictor, cached: CachedCohort, predictions: Predictions) -> Predictions:
        """Add the referrals that screening makes on poorly lit images after correcting their illumination."""
        digests = cached.get_digests(self.table)
        calls = predict_cached_relit_diseases(predictor, cached.cache, digests, self.qualities, predictions.decisions)
        return predictions.apply_relit_decisions(calls)


def write_results(
    config: TrainConfig | EvaluateConfig,
    predictor: Predictor,
    scored: ScoredImages,
    targets: TargetEncoder,
    cached: CachedCohort,
) -> tuple[Predictions, dict[str, Any]]:
    """Write `predictions.csv` and `context.json`, then build the report from those files as `fundus report` does."""
    cohort = cached.cohort
    predictions = scored.apply_second_pass(predictor, cached, scored.build_predictions(predictor, targets))
    table = predictions.to_table().assign(status=scored.get_statuses(predictor.bundle))
    write_csv(config.out / "predictions.csv", table)
    RunContext(
        command="train" if isinstance(config, TrainConfig) else "evaluate",
        bundle=predictor.bundle,
        notes=cohort.notes,
        label_map=build_reader_label_map(cohort, targets.task, config.datamodule),
        content=compute_fingerprint(sorted(map(list, zip(cached.digests, cohort.table["label"], strict=True)))),
        splitting=cohort.splitting,
        note_kinds=collect_note_kinds([*cohort.notes, cohort.splitting]),
    ).write_json(config.out)
    if config.gallery:
        from fundus.workflows.steps.error_gallery import write_error_gallery  # imports torch

        split, split_predictions = next(predictions.iter_splits())
        digests = cached.get_digests(scored.table[scored.table["split"] == split])
        write_error_gallery(
            config.out / "errors.html", predictor, split_predictions, config.gallery, cached.cache, digests
        )
    return predictions, write_metrics_and_report(
        RunResults.from_run_directory(config.out), config, config.out, config.figures
    )
