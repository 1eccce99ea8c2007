"""Append-only storage of gradings and reviews."""

import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from fundus.app.database import Database
from fundus.app.errors import RequestError
from fundus.app.protocol import Answer

AnswerKind = Literal["grading", "review"]


@dataclass(frozen=True)
class AnswerRecord:
    id: int  # in the order of saving
    photograph: int
    person: str
    time: str
    answer: Answer


class AnswerRepository:
    def __init__(self, database: Database, kind: AnswerKind) -> None:
        self._database, self.kind, self.lock = database, kind, threading.RLock()
        self.records: dict[int, tuple[AnswerRecord, ...]] = {}  # by photograph
        query = "SELECT id, photograph, person, time, answer FROM answers WHERE kind = ? ORDER BY id"
        for id, photograph, person, time, answer in database.fetch_rows(query, kind):
            self._cache_record(AnswerRecord(id, photograph, person, time, Answer.model_validate_json(answer)))

    def get_latest(self, photograph: int, person: str) -> AnswerRecord | None:
        """Return the record that `person` would replace: their own grading, or the last review by anyone."""
        history = reversed(self.records.get(photograph, ()))
        return next((record for record in history if self.kind == "review" or record.person == person), None)

    def add_answer(self, photograph: int, person: str, answer: Answer, replaces: int | None) -> AnswerRecord:
        """Store `answer`. `replaces` must be the id of the latest record (optimistic locking against stale tabs)."""
        with self.lock:
            latest = self.get_latest(photograph, person)
            if (latest.id if latest else None) != replaces:
                detail = f" by {latest.person} at {latest.time}, as {latest.answer.label}" if latest else ""
                raise RequestError(409, f"Not saved: this was answered in another tab{detail}.")
            time = datetime.now(UTC).isoformat(timespec="seconds")
            with self._database.open_transaction() as connection:
                values = (photograph, self.kind, person, time, answer.model_dump_json())
                id = connection.execute("INSERT INTO answers VALUES (NULL, ?, ?, ?, ?, ?)", values).lastrowid
            self._cache_record(record := AnswerRecord(id or 0, photograph, person, time, answer))
        return record

    def _cache_record(self, record: AnswerRecord) -> None:
        self.records[record.photograph] = (*self.records.get(record.photograph, ()), record)
