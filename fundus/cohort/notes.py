"""Notes for the reader of a report. Code acts on a note's `NoteKind`, never on its text."""

from collections.abc import Iterable
from enum import StrEnum


class NoteKind(StrEnum):
    INFORMATION = "information"
    WARNING = "warning"  # the results can mislead
    OVERLAP_UNCHECKED = "overlap_unchecked"
    INFERRED_PATIENTS = "inferred_patients"  # patient ids are missing, or were derived from file names
    GIVEN_SPLIT = "given_split"
    TEMPORAL_SPLIT = "temporal_split"


class Note(str):
    """Text with a kind. A plain `str` has the kind `INFORMATION`."""

    kind: NoteKind

    def __new__(cls, text: str, kind: NoteKind = NoteKind.INFORMATION) -> "Note":
        note = super().__new__(cls, text)
        note.kind = kind
        return note


def get_note_kind(note: str) -> NoteKind:
    return note.kind if isinstance(note, Note) else NoteKind.INFORMATION


def select_warnings(notes: Iterable[str]) -> list[str]:
    """Return the notes that are printed in the terminal as well as in the report."""
    return [note for note in notes if get_note_kind(note) is not NoteKind.INFORMATION]


def collect_note_kinds(notes: Iterable[str]) -> dict[str, NoteKind]:
    """Return the `note_kinds` of `context.json`, which omits `INFORMATION`."""
    return {str(note): kind for note in notes if (kind := get_note_kind(note)) is not NoteKind.INFORMATION}


def migrate_note_kinds(notes: Iterable[str], splitting: str) -> dict[str, NoteKind]:
    """Derive `note_kinds` for a `context.json` that has none, from the fixed wording of the release that wrote it."""
    prefixes = {"Overlap not checked": NoteKind.OVERLAP_UNCHECKED, "Patients ": NoteKind.INFERRED_PATIENTS}
    kinds = {note: kind for note in notes for prefix, kind in prefixes.items() if note.startswith(prefix)}
    if splitting.startswith("The split was given"):
        kinds[splitting] = NoteKind.GIVEN_SPLIT
    elif "first seen" in splitting:
        kinds[splitting] = NoteKind.TEMPORAL_SPLIT
    return kinds
