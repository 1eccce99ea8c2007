"""Derive the consensus state of one photograph. Its first two graders form the primary pair."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fundus.app.answer_repository import AnswerRecord
from fundus.app.protocol import GradingProtocol

State = Literal["open", "discussion", "third grader", "agreed", "adjudicated", "majority", "no majority"]


class Outcome(NamedTuple):
    state: State
    label: str = ""  # empty until the case is resolved


@dataclass(frozen=True)
class GradingCase:
    latest: dict[str, AnswerRecord]  # by grader, in the order in which they first answered
    outcome: Outcome
    waiting: tuple[str, ...] = ()  # the graders who have yet to respond in the discussion

    @classmethod
    def from_records(cls, records: Sequence[AnswerRecord], protocol: GradingProtocol) -> "GradingCase":
        latest = {record.person: record for record in records}
        pair, later_records = list(latest.values())[:2], list(latest.values())[2:]
        if len(pair) < 2:
            return cls(latest, Outcome("open"))
        if adjudications := [record for record in later_records if record.answer.informed]:
            return cls(latest, Outcome("adjudicated", adjudications[0].answer.label))
        if pair[0].answer.label == pair[1].answer.label:
            return cls(latest, Outcome("agreed", pair[0].answer.label))
        if protocol.rule == "majority":
            return cls(
                latest, _compute_majority([*pair, later_records[0]]) if later_records else Outcome("third grader")
            )
        waiting = tuple(
            record.person for record in pair if not record.answer.informed and record.person in protocol.graders
        )
        return cls(latest, Outcome("discussion" if waiting else "third grader"), waiting)

    def needs_grader(self, grader: str, protocol: GradingProtocol) -> bool:
        state = self.outcome.state
        if state == "third grader" and protocol.rule == "adjudication":
            return grader not in list(self.latest)[:2]
        return grader in self.waiting or (state in ("open", "third grader") and grader not in self.latest)

    def can_see_other_answers(self, grader: str, protocol: GradingProtocol) -> bool:
        """Whether this grader may see the others' answers: only to discuss a disagreement, or to decide it."""
        if grader in self.latest and self.latest[grader].answer.informed:
            return True
        return protocol.rule == "adjudication" and self.outcome.state != "open" and self.needs_grader(grader, protocol)

    @property
    def required_grader_count(self) -> int:
        """The number of additional graders who can work on this case concurrently."""
        return 2 - len(self.latest) if self.outcome.state == "open" else len(self.waiting) or 1


def _compute_majority(records: list[AnswerRecord]) -> Outcome:
    """Keep each diagnosis that at least two of the three `records` contain."""
    votes = Counter(diagnosis for record in records for diagnosis in record.answer.label.split("|"))
    label = "|".join(sorted(diagnosis for diagnosis, count in votes.items() if count >= 2))
    return Outcome("majority" if label else "no majority", label)
