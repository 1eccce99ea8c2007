"""Screen the served photographs with the model, and build the reviewers' worklist."""

import json
import threading
from dataclasses import asdict
from functools import partial
from typing import Any

from fundus.app.answer_repository import AnswerRepository
from fundus.app.database import Database
from fundus.app.errors import RequestError
from fundus.app.grading import serialize_record
from fundus.app.image_repository import ImageRecord, ImageRepository
from fundus.app.protocol import Answer, GradingProtocol
from fundus.cohort.labels.label import NORMAL
from fundus.cohort.labels.roles import HEALTHY
from fundus.inference.screener import Screener, Screening, select_top_probabilities
from fundus.stats.status import OK

_BATCH_SIZE = 32
_MIN_REFERRAL_PRIORITY = 2


def _matches_roles(screening: Screening, diseases: tuple[str, ...]) -> bool:
    """False for a stored screening that did not refer a class which migration has since made a disease."""
    return screening.priority >= _MIN_REFERRAL_PRIORITY or set(screening.decision.split("|")).isdisjoint(diseases)


class ReviewService:
    def __init__(
        self,
        database: Database,
        image_repository: ImageRepository,
        answer_repository: AnswerRepository,
        screener: Screener,
        protocol: GradingProtocol,
    ) -> None:
        self._database, self.images, self.screener = database, image_repository, screener
        self.answers, self._identity = answer_repository, screener.bundle.identity
        rows = database.fetch_rows("SELECT photograph, screening FROM screenings WHERE bundle = ?", self._identity)
        diseases, stored = (
            screener.bundle.task.diseases,
            {image_id: Screening(**json.loads(text)) for image_id, text in rows},
        )
        self.screenings = {
            image_id: screening for image_id, screening in stored.items() if _matches_roles(screening, diseases)
        }
        self.stop_event, self.failure = threading.Event(), ""
        self.diagnoses = tuple(dict.fromkeys([*diseases, *protocol.diagnoses]))

    def screen_all(self) -> None:
        pending_images = [image for image in self.images.available_images.values() if image.id not in self.screenings]
        try:
            for start in range(0, len(pending_images), _BATCH_SIZE):
                if not self.stop_event.is_set():
                    self.screen_images(pending_images[start : start + _BATCH_SIZE])
        except Exception as error:  # reported to the page, which would otherwise poll forever
            self.failure = f"Screening has stopped: {error}"

    def screen_images(self, images: list[ImageRecord]) -> None:
        """Screen `images`. Results for unreadable files are not stored, so that they are retried after a restart."""
        readers = (partial(self.images.read_content, image) for image in images)
        results = dict(
            zip((image.id for image in images), self.screener.screen_images(readers, len(images)), strict=True)
        )
        rows = [
            (image_id, self._identity, json.dumps(asdict(screening)))
            for image_id, screening in results.items()
            if screening.probabilities
        ]
        with self._database.open_transaction() as connection:
            connection.executemany("INSERT OR REPLACE INTO screenings VALUES (?, ?, ?)", rows)
        self.screenings |= results

    def build_worklist(self, reviewed: bool, start: int, count: int) -> dict[str, Any]:
        present, screenings = self.images.available_images, self.screenings
        screened_ids = [image_id for image_id in present if image_id in screenings]
        reviewed_count = sum(image_id in self.answers.records for image_id in screened_ids)
        listed_ids = [image_id for image_id in screened_ids if (image_id in self.answers.records) == reviewed]
        listed_ids.sort(key=lambda image_id: -screenings[image_id].priority)
        return {
            "photographs": len(present),
            "screened": len(screened_ids),
            "reviewed": reviewed_count,
            "listed": len(listed_ids),
            "failure": self.failure,
            "cases": [self.serialize_case(present[image_id]) for image_id in listed_ids[start : start + count]],
        }

    def serialize_case(self, image: ImageRecord) -> dict[str, Any]:
        if image.id not in self.screenings:
            self.screen_images([image])
        screening, thresholds = self.screenings[image.id], self.screener.bundle.thresholds
        predicted_classes, latest = screening.decision.split("|"), self.answers.get_latest(image.id, "")
        top_classes = [
            {"name": name, "p": probability, "threshold": thresholds[name].value if name in thresholds else None}
            | {"called": name in predicted_classes, "explained": name in screening.probabilities}
            for name, probability in select_top_probabilities(screening.probabilities).items()
        ]
        # All-negative detectors imply a normal eye only if `other` covers the remaining diseases.
        task = self.screener.bundle.task
        is_predicted_healthy = any(task.get_role(name) == HEALTHY for name in predicted_classes)
        is_normal = screening.status == OK and (
            is_predicted_healthy or ("other" in task.detectors and "other" in task.diseases)
        )
        proposed = [name for name in predicted_classes if name in self.diagnoses]
        if is_normal and not proposed:
            proposed = [NORMAL]
        case_fields = {
            "id": image.id,
            "name": image.display_name,
            "top": top_classes,
            "proposed": proposed,
            "own": latest and serialize_record(latest),
        }
        return asdict(screening) | case_fields

    def save_answer(self, image: ImageRecord, reviewer: str, answer: Answer, replaces: int | None) -> dict[str, Any]:
        if error_message := answer.describe_invalid_choices(self.diagnoses, ()):
            raise RequestError(422, error_message)
        self.images.read_content(image)  # verifies that the file content is unchanged
        self.answers.add_answer(image.id, reviewer, answer, replaces)
        return self.serialize_case(image)
