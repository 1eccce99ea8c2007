"""Assign photographs to graders, and store their answers."""

import time
from collections import Counter
from itertools import islice
from typing import Any

from fundus.app.answer_repository import AnswerRecord, AnswerRepository
from fundus.app.consensus import GradingCase
from fundus.app.errors import RequestError
from fundus.app.image_repository import ImageRecord, ImageRepository
from fundus.app.protocol import Answer, GradingProtocol
from fundus.imaging.formats.files import UnreadableImageError

_PREFETCH_COUNT = 3  # cases per queue response
_RESERVATION_SECONDS = 900  # other graders get different cases for this long


class GradingService:
    def __init__(
        self, image_repository: ImageRepository, answer_repository: AnswerRepository, protocol: GradingProtocol
    ) -> None:
        self.images, self.answers, self.protocol = image_repository, answer_repository, protocol
        self._cases = {
            image_id: GradingCase.from_records(records, protocol)
            for image_id, records in list(answer_repository.records.items())
        }
        self._empty_case = GradingCase.from_records((), protocol)
        self.unreadable_ids: set[int] = set()  # reset on restart
        self._reservations: dict[str, tuple[float, list[int]]] = {}

    def get_case(self, image_id: int) -> GradingCase:
        return self._cases.get(image_id, self._empty_case)

    def build_queue(self, grader: str) -> dict[str, Any]:
        """Return the grader's next cases: disagreements first, and cases reserved by enough other graders last."""
        now, reservations = time.monotonic(), self._reservations.copy()
        reserved_ids = reservations.pop(grader, (0, []))[1]
        reservation_counts = Counter(
            image_id
            for reserved_at, ids in reservations.values()
            if now - reserved_at < _RESERVATION_SECONDS
            for image_id in ids
        )
        pending_ids = [
            image_id
            for image_id in self.images.available_images
            if self.get_case(image_id).needs_grader(grader, self.protocol)
        ]
        pending_ids = [image_id for image_id in pending_ids if image_id not in self.unreadable_ids]

        def get_sort_key(image_id: int) -> tuple[bool, bool, bool]:
            case = self.get_case(image_id)
            return (
                reservation_counts[image_id] >= case.required_grader_count,
                case.outcome.state == "open",
                image_id not in reserved_ids,
            )

        next_ids = list(islice(filter(self._is_readable, sorted(pending_ids, key=get_sort_key)), _PREFETCH_COUNT))
        self._reservations[grader] = now, next_ids
        return {
            "left": len(pending_ids),
            "cases": [self.serialize_case(self.images[image_id], grader) for image_id in next_ids],
        }

    def _is_readable(self, image_id: int) -> bool:
        try:
            self.images.read_content(self.images[image_id])
        except UnreadableImageError:
            self.unreadable_ids.add(image_id)
        return image_id not in self.unreadable_ids

    def serialize_case(self, image: ImageRecord, grader: str) -> dict[str, Any]:
        """Serialize a case for `grader`. The file name is omitted, since it could reveal the diagnosis."""
        case = self.get_case(image.id)
        informed, latest_record = case.can_see_other_answers(grader, self.protocol), case.latest.get(grader)
        return {
            "id": image.id,
            "own": latest_record and serialize_record(latest_record),
            "informed": informed,
            "decides": informed and grader not in list(case.latest)[:2],
            "others": [serialize_record(record) for record in self.answers.records[image.id]] if informed else [],
        }

    def save_answer(self, image: ImageRecord, grader: str, answer: Answer, replaces: int | None) -> dict[str, Any]:
        if not answer.quality:
            raise RequestError(422, "Select the image quality.")
        if error_message := answer.describe_invalid_choices(self.protocol.diagnoses, self.protocol.signs):
            raise RequestError(422, error_message)
        self.images.read_content(image)  # verifies that the file content is unchanged
        with self.answers.lock:
            case = self.get_case(image.id)
            was_informed = grader in case.latest and case.latest[grader].answer.informed
            if answer.informed and not was_informed and not case.can_see_other_answers(grader, self.protocol):
                raise RequestError(410, "Not saved: this disagreement has been settled meanwhile.")
            answer = answer.model_copy(update={"informed": answer.informed or was_informed})
            self.answers.add_answer(image.id, grader, answer, replaces)
            self._cases[image.id] = GradingCase.from_records(self.answers.records[image.id], self.protocol)
        reserved_at, reserved_ids = self._reservations.get(grader, (0, []))
        self._reservations[grader] = reserved_at, [image_id for image_id in reserved_ids if image_id != image.id]
        return self.serialize_case(image, grader)


def serialize_record(record: AnswerRecord) -> dict[str, Any]:
    answer = record.answer
    return {"id": record.id, "person": record.person, "time": record.time, "label": answer.label, "answer": answer}
