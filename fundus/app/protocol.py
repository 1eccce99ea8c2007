"""The grading protocol: participants, choices, the sector grid and the answer schema."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fundus.cohort.labels.label import NORMAL, UNGRADABLE, Label
from fundus.cohort.sources.file_metadata import compile_path_pattern
from fundus.cohort.tabular.laterality import LEFT, RIGHT
from fundus.core.errors import format_truncated_list
from fundus.core.spec import Spec
from fundus.stats.settings import ColumnNames

DISC_FOVEA_DISTANCE_MM = 4.76  # mm, the mean in the Beijing Eye Study (Jonas et al., 2015)

_QUADRANTS = ["superior", "nasal", "inferior", "temporal"]
_OCTANTS = [
    "superior",
    "superonasal",
    "nasal",
    "inferonasal",
    "inferior",
    "inferotemporal",
    "temporal",
    "superotemporal",
]
_RINGS = [("central", 0.0, 0.5), ("inner", 0.5, 1.5), ("middle", 1.5, 3.0), ("outer", 3.0, 4.0)]


class Sector(Spec):
    name: str
    radii: tuple[float, float]  # mm from the fovea
    angles: tuple[float, float]  # degrees from superior, toward nasal


SECTORS = [
    Sector(
        name=f"{ring} {direction}",
        radii=(inner, outer),
        angles=((index - 0.5) * step_degrees, (index + 0.5) * step_degrees),
    )
    for ring, inner, outer in _RINGS
    for directions, step_degrees in [(_OCTANTS, 45) if ring == "outer" else (_QUADRANTS, 90)]
    for index, direction in enumerate(directions)
]


def _validate_diagnosis(name: str) -> str:
    if (
        not name
        or name.startswith("?")
        or any(separator in name for separator in "|;,")
        or name in (NORMAL, UNGRADABLE)
    ):
        raise ValueError(
            f"{name!r} is not a valid diagnosis: it is empty, normal or ungradable, starts with ? or contains |;,"
        )
    return name


class GradingProtocol(Spec):
    reviewers: ColumnNames = Field(("reviewer",), min_length=1)
    graders: ColumnNames = ()
    rule: Literal["adjudication", "majority"] = "adjudication"
    diagnoses: Annotated[
        ColumnNames, AfterValidator(lambda names: tuple(map(_validate_diagnosis, names))), Field(min_length=1)
    ]
    signs: ColumnNames = (
        "haemorrhage",
        "microaneurysm",
        "hard exudate",
        "cotton-wool spot",
        "drusen",
        "membrane",
        "atrophy",
    )
    path_pattern: str | None = None
    patient_pattern: str | None = None

    @model_validator(mode="after")
    def _validate_people_and_pattern(self) -> Self:
        people = self.reviewers + self.graders
        if len(set(people)) < len(people) or "" in people:
            raise ValueError(
                "names in reviewers and graders must be non-empty and unique; a reviewer cannot also grade"
            )
        if self.path_pattern:
            compile_path_pattern(self.path_pattern)
        return self


Point = tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=0, le=1)]]  # fractions of the image size
Text = Annotated[str, Field(max_length=2000)]


class Answer(Spec):
    """A grading, or a reviewer's verdict."""

    diagnoses: frozenset[str] = Field(max_length=200)  # or `normal`; none if ungradable
    quality: Literal["good", "adequate", "ungradable"] | None = None
    disc: Point | None = None
    fovea: Point | None = None
    marks: dict[Annotated[int, Field(ge=1, le=len(SECTORS))], frozenset[str]] = {}  # signs, by sector
    comment: Text = ""
    informed: bool = False  # the grader could see the other answers

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if (self.quality == UNGRADABLE) == bool(self.diagnoses):
            raise ValueError("give either a diagnosis or ungradable")
        if NORMAL in self.diagnoses and len(self.diagnoses) > 1:
            raise ValueError("an eye with a disease is not normal")
        if self.marks and not (self.disc and self.fovea):
            raise ValueError("sectors need the disc and the fovea")
        return self

    @property
    def label(self) -> str:
        return str(Label(self.diagnoses, frozenset())) or UNGRADABLE

    @property
    def eye(self) -> str:
        """The laterality, from the disc being nasal to the fovea. Empty if either point is missing."""
        if not (self.disc and self.fovea):
            return ""
        return RIGHT if self.disc[0] > self.fovea[0] else LEFT

    def describe_invalid_choices(self, diagnoses: tuple[str, ...], signs: tuple[str, ...]) -> str | None:
        invalid_choices = (self.diagnoses - {NORMAL, *diagnoses}) | (
            frozenset().union(*self.marks.values()) - set(signs)
        )
        return (
            f"{format_truncated_list(sorted(invalid_choices))} is not among the choices. Reload the page."
            if invalid_choices
            else None
        )
