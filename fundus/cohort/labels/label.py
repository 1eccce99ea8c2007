"""A label: findings joined by `|`, `normal`, or `ungradable`. `?dr` says that `dr` is unknown."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

NORMAL = "normal"
UNGRADABLE = "ungradable"
# The accepted spellings in a 0/1 column.
BINARY_SPELLINGS = (
    dict.fromkeys(["1", "1.0", "1,0", "1.00", "1,00", "yes", "y", "true"], "1")
    | dict.fromkeys(["0", "0.0", "0,0", "0.00", "0,00", "no", "n", "false"], "0")
    | {"": "?"}
)


def normalize_text(text: str) -> str:
    """Normalize letter case, whitespace and Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


@dataclass(frozen=True)
class Label:
    present: frozenset[str]
    unknown: frozenset[str]

    @classmethod
    def parse(cls, text: str) -> "Label":
        names = {normalize_text(token) for token in text.split("|")} - {"", "?"}
        present = frozenset(name for name in names if not name.startswith("?"))
        return cls(present, frozenset(name.lstrip("? ") for name in names - present) - present - {""})

    def __str__(self) -> str:
        return "|".join([*sorted(self.present), *(f"?{name}" for name in sorted(self.unknown))])

    @property
    def names(self) -> frozenset[str]:
        return self.present | self.unknown

    @property
    def diseases(self) -> frozenset[str]:
        """The present findings other than `normal` and `ungradable`. `Task.get_diseases` also applies roles."""
        return self.present - {NORMAL, UNGRADABLE}

    def apply_label_map(self, label_map: Mapping[str, str]) -> "Label":
        """Rename the findings. One that maps to `normal` or blank is dropped if the image has other findings."""
        renamed = Label.parse("|".join(label_map.get(name, name) for name in self.present))
        uncertain = Label.parse("|".join(label_map.get(name, name) for name in self.unknown))
        present, unknown = renamed.present, (renamed.unknown | uncertain.names) - {NORMAL, UNGRADABLE}
        has_unknown_meaning = any(label_map.get(name) == "" for name in self.present)
        if NORMAL not in self.present and (len(present) > 1 or has_unknown_meaning):
            present -= {NORMAL}
        return Label(present, unknown - present)
