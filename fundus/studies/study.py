"""The schema of `study.yaml` (tables, figures and claims) and `published.yaml` (the paper's values)."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, PositiveFloat, StringConstraints, model_validator

from fundus.core.errors import UserError
from fundus.core.spec import Spec
from fundus.studies.cell_query import SPACE_PLACEHOLDER, CellQuery

Choices = dict[str, str]  # query tokens, by display label
FileName = Annotated[str, StringConstraints(pattern=r"^(table|figure)\w+$")]

_CLASS_PLACEHOLDER = "{class}"


class GridSpec(Spec):
    """A grid of cells.

    Each cell's query joins the tokens of `run`, its row and its column. Rows are the Cartesian product of the choices
    in `rows`.
    """

    title: str
    note: str = ""
    run: str = ""
    rows: dict[str, Choices] = {}
    columns: Choices = Field({"": ""}, min_length=1)

    def iter_rows(
        self, classes: Sequence[str] = (_CLASS_PLACEHOLDER,)
    ) -> Iterator[tuple[dict[str, str], dict[str, CellQuery]]]:
        """Yield each row's labels and its queries by column.

        A choice whose label contains {class} is expanded to one choice per class.
        """
        for row_choices in itertools.product(
            *(_expand_class_choices(choices, classes).items() for choices in self.rows.values())
        ):
            row_tokens = [tokens for _, tokens in row_choices]
            queries = {
                label: CellQuery.from_tokens(self.run, *row_tokens, column_tokens)
                for label, column_tokens in _expand_class_choices(self.columns, classes).items()
            }
            yield dict(zip(self.rows, (label for label, _ in row_choices), strict=True)), queries

    def list_queries(self) -> list[CellQuery]:
        return [query for _, queries in self.iter_rows() for query in queries.values()]


def _expand_class_choices(choices: Choices, classes: Sequence[str]) -> Choices:
    return {
        label.replace(_CLASS_PLACEHOLDER, name): tokens.replace(
            _CLASS_PLACEHOLDER, name.replace(" ", SPACE_PLACEHOLDER)
        )
        for label, tokens in choices.items()
        for name in (classes if _CLASS_PLACEHOLDER in label else [""])
    }


class TableSpec(GridSpec):
    kind: Literal["numbers", "errors"] = "numbers"


class FigureSpec(GridSpec):
    kind: Literal["roc", "curves", "confusion", "tsne", "speed", "heatmaps", "features", "gallery", "inputs"]
    methods: tuple[Literal["gradcam", "lime"], ...] = ("gradcam",)
    count: int = Field(1, ge=1, le=12)  # images per row


class Claim(Spec):
    """A claim that `first` scores higher than each of `against`, or differs from each by less than `within` if set."""

    says: str
    run: str = ""
    first: str
    against: Choices = Field(min_length=1)
    over: Choices = {"": ""}  # each side is the mean over these
    within: PositiveFloat | None = None

    def build_queries(self, tokens: str) -> list[CellQuery]:
        return [CellQuery.from_tokens(self.run, over_tokens, tokens) for over_tokens in self.over.values()]

    def list_queries(self) -> list[CellQuery]:
        return [query for tokens in (self.first, *self.against.values()) for query in self.build_queries(tokens)]


class Study(Spec):
    name: str
    title: str
    paper: str
    photographs: Literal["ordinary", "ultra_wide"] = "ordinary"
    phantoms: str = ""  # overrides that apply when the data are synthetic
    departures: tuple[str, ...] = ()  # from the paper, at every scale
    tables: dict[FileName, TableSpec] = Field(min_length=1)
    figures: dict[FileName, FigureSpec] = {}
    claims: tuple[Claim, ...] = ()
    published: dict[str, dict[str, list[str]]] = {}  # by table and row, a number for each column

    @model_validator(mode="after")
    def _validate_published_columns(self) -> Self:
        for name, rows in self.published.items():
            if name not in self.tables or any(len(row) > len(self.tables[name].columns) for row in rows.values()):
                raise ValueError(f"published.yaml has values for {name}, which is not a table or has fewer columns")
        return self

    @classmethod
    def from_directory(cls, study_directory: Path) -> Self:
        values = {
            key: value
            for key, value in _read_yaml(study_directory / "study.yaml", yaml.SafeLoader).items()
            if key != "shared"
        }
        published = _read_yaml(file, yaml.BaseLoader) if (file := study_directory / "published.yaml").exists() else {}
        return cls.parse(
            values | {"name": study_directory.resolve().name, "published": published},
            str(study_directory / "study.yaml"),
        )

    def select_tables(self, tables: Sequence[str]) -> Self:
        """Return a copy with only `tables`, no figures, and the claims that need no additional run."""
        names = [name if name in self.tables else f"table{'' if name[:1].isdigit() else '_'}{name}" for name in tables]
        if unknown_tables := [
            requested for requested, name in zip(tables, names, strict=True) if name not in self.tables
        ]:
            known_tables = ", ".join(name.removeprefix("table").lstrip("_") for name in self.tables)
            raise UserError(f"The study {self.name} has no table={unknown_tables[0]}. Choose from {known_tables}.")
        runs = {query.run for name in names for query in self.tables[name].list_queries() if not query.is_static}
        claims = tuple(claim for claim in self.claims if all(query.run in runs for query in claim.list_queries()))
        selected_fields = {
            "tables": {name: self.tables[name] for name in names},
            "published": {name: rows for name, rows in self.published.items() if name in names},
        }
        return self.model_copy(update=selected_fields | {"figures": {}, "claims": claims})

    def list_queries(self) -> list[CellQuery]:
        specs: list[GridSpec | Claim] = [*self.tables.values(), *self.figures.values(), *self.claims]
        return [query for spec in specs for query in spec.list_queries()]


def _read_yaml(file: Path, loader: Any) -> dict[str, Any]:
    try:
        return dict(yaml.load(file.read_text("utf-8"), loader) or {})
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {file}: {error}") from None
