"""A table of text, counts and estimates, as HTML cells, CSV, Markdown and LaTeX."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fundus.stats.intervals.estimate import MetricRecord

UNDEFINED = "undefined"

_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "†": r"\dag{}", "\n": " "}
)
_MARKDOWN_ESCAPES = str.maketrans({char: f"\\{char}" for char in "\\`*[]<>|&$~"} | {"\n": " "})


@dataclass(frozen=True)
class PublishedComparison:
    """A measured table cell, with the value that a paper published for it."""

    measured: Any
    published: str


def format_number(value: float | None) -> str:
    """Format `value` with three decimals. Only an exact 0 or 1 is shown as 0.000 or 1.000."""
    if value is None or pd.isna(value):
        return UNDEFINED
    if 0 < value < 0.0005 or 0.9995 <= value < 1:
        return "<0.001" if value < 0.5 else ">0.999"
    return f"{value:.3f}"


def _format_interval(cell: MetricRecord) -> str:
    return "" if cell["low"] is None else f"{format_number(cell['low'])} to {format_number(cell['high'])}"


def format_estimate(cell: MetricRecord) -> str:
    return format_number(cell["value"]) + (f" (95% CI {_format_interval(cell)})" if _format_interval(cell) else "")


def _format_cell_lines(item: Any) -> list[str]:
    """Format one cell as lines. An estimate has one line each for its value, interval and counts."""
    if isinstance(item, PublishedComparison):
        return [*_format_cell_lines(item.measured), *f"published: {item.published}".replace(" (", "\n(").splitlines()]
    if isinstance(item, dict):
        counts = f"{item['count']:,}/{item['of']:,}" if "of" in item else ""
        without = f"without {item['without']}" if "without" in item else ""
        return [line for line in (format_number(item["value"]), _format_interval(item), counts, without) if line]
    if isinstance(item, str):
        return [item]
    return [f"{item:,}" if isinstance(item, int) else format_number(item)]


@dataclass(frozen=True)
class Table:
    name: str  # the stem of the table's file names
    title: str
    rows: list[dict[str, Any]]  # by column: text, a number or a cell
    note: str = ""
    metadata: dict[str, str] = field(default_factory=dict)  # values that apply to every row

    @property
    def footnote(self) -> str:
        return " ".join([self.note, *(f"{key}: {text.rstrip('.')}." for key, text in self.metadata.items())]).strip()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    @property
    def text_column_flags(self) -> list[bool]:
        return [all(isinstance(row.get(column, ""), str) for row in self.rows) for column in self.columns]

    def format_rows(self) -> list[list[list[str]]]:
        columns = self.columns
        return [[_format_cell_lines(row.get(column, "")) for column in columns] for row in self.rows]

    def to_dataframe(self) -> pd.DataFrame:
        """Return the unrounded values, with a separate column for each component of an estimate."""
        rows = [{column: dict(_flatten_cell(column, item)) for column, item in row.items()} for row in self.rows]
        column_names = dict.fromkeys(name for column in self.columns for row in rows for name in row.get(column, {}))
        flat_rows = [{name: value for components in row.values() for name, value in components.items()} for row in rows]
        return pd.DataFrame(flat_rows, columns=list(column_names), dtype=object).assign(**self.metadata)

    def to_markdown(self) -> str:
        def format_row(cells: list[list[str]]) -> str:
            return (
                "| "
                + " | ".join("<br>".join(line.translate(_MARKDOWN_ESCAPES) for line in cell) for cell in cells)
                + " |"
            )

        separator = "|" + "".join(" --- |" if is_text else " ---: |" for is_text in self.text_column_flags)
        grid = "\n".join(
            [format_row([[column] for column in self.columns]), separator, *map(format_row, self.format_rows())]
        )
        return (
            f"**{self.title.translate(_MARKDOWN_ESCAPES)}**\n\n{grid}\n\n{self.footnote.translate(_MARKDOWN_ESCAPES)}".strip()
            + "\n"
        )

    def to_latex(self) -> str:
        def format_row(cells: list[list[str]]) -> str:
            escaped = [[line.translate(_LATEX_ESCAPES) for line in cell] for cell in cells]
            stacked = [cell[0] if len(cell) == 1 else "\\shortstack[r]{" + r"\\".join(cell) + "}" for cell in escaped]
            return " & ".join(stacked) + r" \\"

        alignment = "".join("l" if is_text else "r" for is_text in self.text_column_flags)
        packages = "booktabs"
        tabular = [
            f"\\begin{{tabular}}{{{alignment}}}\\toprule",
            format_row([[column] for column in self.columns]) + r" \midrule",
            *map(format_row, self.format_rows()),
            r"\bottomrule\end{tabular}",
        ]
        if self.metadata:  # a study's cells include the published values, so its table can exceed the line width
            packages += ",graphicx"
            tabular.insert(0, r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
            tabular[-1] += "}"
        return "\n".join(
            [
                r"% Needs \usepackage{" + packages + "}.",
                r"\begin{table}\centering\footnotesize",
                f"\\caption{{{f'{self.title}. {self.footnote}'.strip().translate(_LATEX_ESCAPES)}}}",
                *tabular,
                "\\end{table}\n",
            ]
        )


def _flatten_cell(column: str, item: Any) -> list[tuple[str, Any]]:
    if isinstance(item, PublishedComparison):
        return [*_flatten_cell(column, item.measured), (f"{column} published", item.published)]
    if not isinstance(item, dict):
        return [(column, item)]
    component_keys = [key for key in ("low", "high", "count", "of", "without") if key in item]
    return [(column, item["value"]), *((f"{column} {key}", item[key]) for key in component_keys)]
