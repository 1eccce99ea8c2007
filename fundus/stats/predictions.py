"""Probabilities, labels and decisions: the input of all statistics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fundus.cohort.patient_keys import get_patient_keys
from fundus.cohort.task import Task
from fundus.stats.probabilities import compute_decisions
from fundus.stats.settings import Threshold

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]

RELIT_DECISION = "relit_decision"  # column of the diseases detected only with corrected illumination, joined by "|"


@dataclass(frozen=True)
class Predictions:
    """`p`, `y` and `decisions` have the shape (images, classes)."""

    rows: pd.DataFrame  # `image`, `patient`, `split` and any other columns
    task: Task
    p: FloatArray  # probabilities
    y: FloatArray  # labels: 1, 0, or NaN for unknown
    decisions: BoolArray  # whether the class is predicted
    patient_indices: NDArray[np.intp]  # each row's patient index, independent of the row order

    @classmethod
    def from_probabilities(
        cls,
        rows: pd.DataFrame,
        task: Task,
        probabilities: FloatArray,
        labels: NDArray[Any],
        thresholds: Mapping[str, Threshold],
    ) -> "Predictions":
        patient_indices = pd.factorize(get_patient_keys(rows), sort=True)[0]
        return cls(
            rows,
            task,
            probabilities,
            labels.astype(float),
            compute_decisions(probabilities, task, thresholds),
            patient_indices,
        )

    @classmethod
    def from_parts(cls, subsets: Sequence["Predictions"]) -> "Predictions":
        """Concatenate `subsets` and sort by image name. Each row keeps its decisions."""
        rows = pd.concat([subset.rows for subset in subsets], ignore_index=True)
        probabilities = np.concatenate([subset.p for subset in subsets])
        labels = np.concatenate([subset.y for subset in subsets])
        decisions = np.concatenate([subset.decisions for subset in subsets])
        combined = cls.from_probabilities(rows, subsets[0].task, probabilities, labels, {}).replace_decisions(decisions)
        return combined[np.argsort(rows["image"].to_numpy(), kind="stable")]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: NDArray[Any]) -> "Predictions":
        arrays = (values[selection] for values in (self.p, self.y, self.decisions, self.patient_indices))
        return Predictions(self.rows.iloc[selection], self.task, *arrays)

    def replace_decisions(self, decisions: BoolArray) -> "Predictions":
        return Predictions(self.rows, self.task, self.p, self.y, decisions, self.patient_indices)

    def apply_relit_decisions(self, relit_decisions: BoolArray) -> "Predictions":
        """Return a copy in which each row with any of `relit_decisions` has those decisions, as in screening."""
        decision_texts = ["|".join(compress(self.classes, row)) for row in relit_decisions]
        decisions = np.where(relit_decisions.any(axis=1, keepdims=True), relit_decisions, self.decisions)
        return replace(self, rows=self.rows.assign(**{RELIT_DECISION: decision_texts})).replace_decisions(decisions)

    def select_split(self, name: str) -> "Predictions":
        return self[(self.rows["split"] == name).to_numpy()]

    def iter_splits(self) -> Iterator[tuple[str, "Predictions"]]:
        """Yield (name, predictions) in the order `test`, other splits by name, `val`, `train`."""
        order = {"test": 0, "val": 2, "train": 3}
        for name in sorted(self.rows["split"].unique(), key=lambda name: (order.get(name, 1), name)):
            yield name, self.select_split(name)

    def get_labeled_scores(self, column: int) -> tuple[FloatArray, BoolArray]:
        """Return one class's probabilities and outcomes for the rows that are labeled for it."""
        is_labeled = ~np.isnan(self.y[:, column])
        return self.p[is_labeled, column], self.y[is_labeled, column] == 1

    def count_patients(self, row_mask: BoolArray | slice = slice(None)) -> int:
        return int(np.count_nonzero(np.bincount(self.patient_indices[row_mask])))

    def to_table(self) -> pd.DataFrame:
        """Return the columns of `predictions.csv`."""
        columns = {name: self.rows[name].to_numpy() for name in ("image", "patient", "split")}
        for name, probabilities, labels in zip(self.classes, self.p.T, self.y.T, strict=True):
            columns[f"p_{name}"] = probabilities
            if not np.isnan(labels).all():
                columns[f"y_{name}"] = pd.array(labels, dtype="Int8")
        if RELIT_DECISION in self.rows:
            columns[RELIT_DECISION] = self.rows[RELIT_DECISION].to_numpy()
        return pd.DataFrame(columns)
