"""The answers as tables: labels to train on, marks by sector, every change, and agreement."""

from collections import Counter
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fundus.app.answer_repository import AnswerRepository
from fundus.app.grading import GradingService
from fundus.app.image_repository import ImageRecord, ImageRepository
from fundus.app.protocol import SECTORS, Answer, GradingProtocol
from fundus.cohort.labels.label import NORMAL, UNGRADABLE
from fundus.cohort.sources.file_metadata import parse_paths, read_file_metadata
from fundus.cohort.sources.patient_ids import infer_patient_ids
from fundus.cohort.tabular.inferred_ids import find_acquisition_conflict
from fundus.cohort.task import ABNORMAL, MultilabelTask
from fundus.stats.metrics.classification import estimate_metrics
from fundus.stats.predictions import Predictions

_RESAMPLES = 2000


def _build_image_table(
    repository: ImageRepository, images: list[ImageRecord], protocol: GradingProtocol
) -> pd.DataFrame:
    """Return absolute image paths, with patient ids inferred as in `fundus train`."""
    rows = pd.DataFrame({"image": [repository.get_path(image).as_posix() for image in images]}, dtype=object)
    if rows.empty:
        return rows.assign(patient="")
    names = pd.Series([image.display_name for image in images], dtype=object)  # relative to the served directory
    facts = read_file_metadata(
        rows["image"].mask([not repository.is_inside_root(image) for image in images], ""), Path(), None
    )
    if pattern := protocol.path_pattern:
        facts = parse_paths(list(names), pattern).combine_first(facts)
    facts = facts.reindex(columns=["patient", *(name for name in ("eye", "date", "site") if name in facts)])
    facts = facts.astype(object).fillna("")
    rows = infer_patient_ids(rows.join(facts).assign(_untagged=True), names, protocol.patient_pattern)[0]
    return rows.drop(columns="_untagged")


def _join_label_columns(
    repository: ImageRepository, rows: dict[int, dict[str, str]], protocol: GradingProtocol
) -> pd.DataFrame:
    table = _build_image_table(repository, [repository[image_id] for image_id in rows], protocol)
    label_columns = pd.DataFrame(list(rows.values()), columns=list(next(iter(rows.values()), ["label"])), dtype=object)
    # Without the column, training reports that patients are unknown, or rejects ids that include a timestamp.
    is_unknown = table["patient"] == table["image"]
    if is_unknown.all() or find_acquisition_conflict(table["patient"][~is_unknown]):
        table = table.drop(columns="patient")
    return table.join(label_columns)


def build_label_table(grading: GradingService) -> pd.DataFrame:
    """Return the label table of the photographs that have a consensus label."""
    rows = {}
    for image_id in grading.images.available_images:
        case = grading.get_case(image_id)
        if case.outcome.label:
            eyes = {record.answer.eye for record in case.latest.values()} - {""}
            eye = eyes.pop() if len(eyes) == 1 else ""
            rows[image_id] = {"label": case.outcome.label, "settled_by": case.outcome.state, "graded_eye": eye}
    table = _join_label_columns(grading.images, rows, grading.protocol)
    return table if "eye" in table else table.rename(columns={"graded_eye": "eye"})


def build_review_table(
    repository: ImageRepository, answer_repository: AnswerRepository, protocol: GradingProtocol
) -> pd.DataFrame:
    latest = {
        image_id: answer_repository.records[image_id][-1]
        for image_id in repository.available_images
        if image_id in answer_repository.records
    }
    rows = {
        image_id: {"label": record.answer.label, "reviewer": record.person, "reviewed_at": record.time}
        for image_id, record in latest.items()
    }
    return _join_label_columns(repository, rows, protocol)


def build_mark_table(grading: GradingService) -> pd.DataFrame:
    """Return the marked signs in each grader's latest answer."""
    rows = [
        (str(grading.images.get_path(image)), grader, record.answer.eye, sector, SECTORS[sector - 1].name, sign)
        for image in grading.images.available_images.values()
        for grader, record in grading.get_case(image.id).latest.items()
        for sector, signs in sorted(record.answer.marks.items())
        for sign in sorted(signs)
    ]
    return pd.DataFrame(rows, columns=["image", "grader", "eye", "sector", "place", "sign"])


def build_change_table(repository: ImageRepository, answer_repositories: list[AnswerRepository]) -> pd.DataFrame:
    """Return every answer in chronological order, including those for removed or replaced photographs."""
    records = [
        (record, answer_repository.kind)
        for answer_repository in answer_repositories
        for history in list(answer_repository.records.values())
        for record in history
    ]
    rows = [
        {"time": record.time, "person": record.person, "kind": kind, "image": str(repository.get_path(image))}
        | {"sha256": image.sha256, "present": image.id in repository.available_images, "label": record.answer.label}
        | record.answer.model_dump(mode="json", exclude={"diagnoses"})
        for record, kind in sorted(records, key=lambda pair: pair[0].id)
        for image in [repository.all_images[record.photograph]]
    ]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["time", "person", "kind", "image", "label"])


def compute_agreement(grading: GradingService) -> dict[str, Any]:
    """Compute Cohen's kappa per grader pair, on first answers that were blind to the other graders'."""
    repository, pairs = grading.images, dict[tuple[str, str], dict[int, tuple[Answer, Answer]]]()
    for image_id in repository.available_images:
        first_answers = {record.person: record.answer for record in reversed(grading.answers.records.get(image_id, ()))}
        for grader_a, grader_b in combinations(
            sorted(name for name in first_answers if not first_answers[name].informed), 2
        ):
            pairs.setdefault((grader_a, grader_b), {})[image_id] = first_answers[grader_a], first_answers[grader_b]
    ids = sorted({image_id for paired_answers in pairs.values() for image_id in paired_answers})
    rows = _build_image_table(repository, [repository[image_id] for image_id in ids], grading.protocol).set_axis(ids)
    names = list(dict.fromkeys([ABNORMAL, *grading.protocol.diagnoses, UNGRADABLE]))
    states = Counter(
        "unreadable" if image_id in grading.unreadable_ids else grading.get_case(image_id).outcome.state
        for image_id in repository.available_images
    )
    return {
        "states": states,
        "absent": len(grading.answers.records.keys() - repository.available_images.keys()),
        "pairs": [
            {
                "graders": pair,
                "photographs": len(paired_answers),
                "kappas": _compute_kappas(rows.loc[list(paired_answers)], list(paired_answers.values()), names),
            }
            for pair, paired_answers in sorted(pairs.items())
        ],
    }


def _compute_kappas(rows: pd.DataFrame, answers: list[tuple[Answer, Answer]], names: list[str]) -> list[dict[str, Any]]:
    """Compute kappa for each of `names`. A diagnosis uses only the photographs that both graders found gradable."""

    def encode_answer(answer: Answer) -> list[float]:
        if not answer.diagnoses:
            return [1 if name == UNGRADABLE else np.nan for name in names]
        return [answer.label != NORMAL if name == ABNORMAL else name in answer.diagnoses for name in names]

    ratings_a, ratings_b = np.array([[encode_answer(answer) for answer in pair] for pair in answers], float).transpose(
        1, 0, 2
    )
    task = MultilabelTask(classes=tuple(map(str, range(len(names)))))
    predictions = Predictions.from_probabilities(
        rows, task, np.nan_to_num(ratings_b), np.where(np.isnan(ratings_b), np.nan, ratings_a), {}
    )
    estimates = estimate_metrics(predictions, _RESAMPLES).classes.values()
    return [{"name": name} | metrics["kappa"].to_record() for name, metrics in zip(names, estimates, strict=True)]
