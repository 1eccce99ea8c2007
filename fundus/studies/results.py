"""The results of a study's finished jobs, and the selection of their images by a cell query."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fundus.cohort.labels.label import NORMAL, UNGRADABLE, Label
from fundus.cohort.task import ABNORMAL, Task
from fundus.config.commands import TrainConfig
from fundus.inference.predictor import Predictor
from fundus.runs.run_results import RunResults, read_run_table
from fundus.stats.predictions import BoolArray, FloatArray, Predictions
from fundus.stats.probabilities import compute_decisions
from fundus.studies.cell_query import CellQuery, Filter, RunKey
from fundus.studies.config import ReproduceConfig
from fundus.studies.extra_outputs import ExtraOutputs
from fundus.workflows.train.plan_run import TrainingPlan

_SPLIT_GROUPS = {"development": ("train", "val"), "all": ("train", "val", "test")}


class MissingResultError(Exception):
    """A cell has no value. The message is the short reason that the table shows."""


@dataclass
class JobResults:
    """The outputs of one finished job, loaded on demand."""

    config: TrainConfig
    extras: ExtraOutputs
    adaptation_images: (
        pd.DataFrame | None
    )  # for `only:seen`: this run's adaptation images, or those of the first adapted run
    _extra_predictions: dict[str, Predictions] = field(default_factory=dict)

    @cached_property
    def run_results(self) -> RunResults:
        return RunResults.from_run_directory(self.config.out)

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.config.out / "bundle")

    @property
    def task(self) -> Task:
        return self.run_results.predictions.task

    def select_rows(self, query: CellQuery) -> pd.DataFrame:
        """Return the cohort rows that `query` selects. Unlike predictions, they can include training images."""
        if query.on in ("test", "val", "external"):
            return self.select_predictions(query).rows
        rows = self.run_results.cohort[self.run_results.cohort["split"].isin(_SPLIT_GROUPS.get(query.on, [query.on]))]
        return rows[self._compute_row_mask(query, rows, np.full(len(rows), np.nan))]

    def select_predictions(self, query: CellQuery) -> Predictions:
        if query.on == "external":
            predictions = self._load_extra_predictions("external")
        else:
            predictions = self.run_results.predictions.select_split(query.on)
            # A paper's protocol has no second pass with corrected illumination.
            predictions = predictions.replace_decisions(
                compute_decisions(predictions.p, self.task, self.run_results.thresholds)
            )
            if query.includes_excluded_images:
                predictions = Predictions.from_parts([predictions, self._load_extra_predictions("left_out")])
        unknown = np.isnan(predictions.y)
        is_correct = np.where(
            unknown.all(axis=1), np.nan, ((predictions.y == predictions.decisions) | unknown).all(axis=1)
        )
        return predictions[self._compute_row_mask(query, predictions.rows, is_correct)]

    def get_image_path(self, query: CellQuery, image: str) -> Path:
        table = self.extras.external.table if query.on == "external" and self.extras.external else self._source_table
        return Path(table["_path"][table["image"] == image].iloc[0])

    @cached_property
    def external_exclusion_counts(self) -> pd.Series:
        """The number of excluded images of the second cohort, by reason."""
        reasons = read_run_table(self.extras.files["external"])["reason"]
        return reasons[reasons != ""].value_counts()

    @cached_property
    def _source_table(self) -> pd.DataFrame:
        return self.config.datamodule.read().table

    def _load_extra_predictions(self, key: str) -> Predictions:
        if key not in self._extra_predictions:
            rows = read_run_table(self.extras.files[key]).query("reason == ''")
            p, y = (
                rows.reindex(columns=[f"{kind}_{name}" for name in self.task.classes])
                .replace("", "nan")
                .to_numpy(float)
                for kind in "py"
            )
            self._extra_predictions[key] = Predictions.from_probabilities(
                rows, self.task, p, y, self.run_results.thresholds
            )
        return self._extra_predictions[key]

    def _compute_row_mask(self, query: CellQuery, rows: pd.DataFrame, is_correct: FloatArray) -> BoolArray:
        mask = self.task.match_finding(rows["label"], query.has) if query.has else np.ones(len(rows), bool)
        if query.of_class:
            targets_by_label = {
                label_text: self.task.encode_label(Label.parse(label_text)) for label_text in rows["label"].unique()
            }
            class_targets_by_label = {
                label_text: dict(zip(self.task.classes, target, strict=False))
                for label_text, target in targets_by_label.items()
            }
            mask &= np.array(
                [class_targets_by_label[label_text].get(query.of_class) == 1 for label_text in rows["label"]], bool
            )
        for filter_name in query.only:
            if filter_name in ("right", "wrong"):
                mask &= is_correct == (filter_name == "right")
            elif filter_name in ("seen", "unseen"):
                mask &= self._compute_seen_mask(query, rows) == (filter_name == "seen")
            else:
                matches_by_label = {
                    label_text: filter_name in _find_matching_filters(Label.parse(label_text), self.task)
                    for label_text in rows["label"].unique()
                }
                mask &= rows["label"].map(matches_by_label).to_numpy(bool)
        return mask

    def _compute_seen_mask(self, query: CellQuery, rows: pd.DataFrame) -> BoolArray:
        if self.adaptation_images is None:
            raise MissingResultError("not run")
        names = rows["image"]
        if query.on == "external" and self.extras.external:
            names = names.map(self.extras.external.table.set_index("image")["_path"])
        source = "path" if query.on == "external" else "test"
        return names.isin(self.adaptation_images["image"][self.adaptation_images["source"] == source]).to_numpy()


def _find_matching_filters(label: Label, task: Task) -> set[Filter]:
    diseases = task.get_diseases(label)
    covered_diseases = {
        name for name in diseases if ABNORMAL in task.classes or set(task.get_lineage(name)) & set(task.classes)
    }
    conditions: dict[Filter, bool] = {
        "normal": label.present == {NORMAL},
        "abnormal": bool(diseases) and UNGRADABLE not in label.present,
        "not_normal": bool(label.present - {NORMAL}),
        "ungradable": UNGRADABLE in label.present,
        "single": label.present == {NORMAL} or len(covered_diseases) == len(label.present) == 1,
        "several": len(covered_diseases) > 1 and UNGRADABLE not in label.present,
        "outside": bool(diseases) and not covered_diseases and UNGRADABLE not in label.present,
    }
    return {filter_name for filter_name, is_match in conditions.items() if is_match}


@dataclass
class StudyResults:
    config: ReproduceConfig
    plans: dict[RunKey, TrainingPlan]  # of the runs that were to be trained
    extras: dict[str, ExtraOutputs]  # by job
    failures: dict[str, str]
    _jobs_by_run: dict[RunKey, list[JobResults]] = field(default_factory=dict)

    def get_job_results(self, query: CellQuery) -> list[JobResults]:
        """Return one job per seed.

        If any seed failed, raise instead: a mean over the remaining seeds would be biased.
        """
        if query.run not in self.plans or (query.on == "external" and not self.config.settings.external):
            raise MissingResultError("not run")
        configs = self.config.runs[query.run].jobs
        if any(job.out.name in self.failures for job in configs):
            raise MissingResultError("failed")
        target = next(
            (plan.target_rows for plan in (self.plans[query.run], *self.plans.values()) if len(plan.target_rows)), None
        )
        return self._jobs_by_run.setdefault(
            query.run, [JobResults(job, self.extras[job.out.name], target) for job in configs]
        )

    def get_class_names(self, queries: list[CellQuery]) -> tuple[str, ...]:
        run = queries[0].run
        return (
            self.plans[run].targets.task.classes if run in self.plans else self.config.runs[run].jobs[0].model.classes
        )
