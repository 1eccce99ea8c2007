"""A self-contained HTML page whose tables and figures are also saved as separate files."""

import base64
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from fundus import __version__
from fundus.core.files import write_atomic
from fundus.core.tables import write_csv
from fundus.report.rendering.style import RC_PARAMS
from fundus.report.rendering.table import Table

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fundus.report.rendering"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def render_figure(figure: Figure, image_format: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context(RC_PARAMS):
        figure.savefig(buffer, format=image_format)
    figure.set_layout_engine("none")  # reuse this layout for the other formats
    return buffer.getvalue()


@dataclass
class Document:
    path: Path
    title: str
    private: bool = False  # true if the page shows patient images or file names
    table_directory: str = "tables"  # the directory of the table files, relative to the page
    numbered: bool = True  # false if the titles already contain a paper's numbering
    blocks: list[dict[str, Any]] = field(default_factory=list)

    def add_heading(self, text: str) -> None:
        self.blocks.append({"kind": "heading", "text": text})

    def add_paragraph(self, text: str, style: str = "") -> None:
        self.blocks.append({"kind": "text", "text": text, "style": style})

    def add_table(self, table: Table, visible: bool = True) -> None:
        """Write `table` as CSV, LaTeX and Markdown, and add it to the page if `visible`. Skip an empty table."""
        if not table.rows:
            return
        directory = self._ensure_directory(self.table_directory)
        write_csv(directory / f"{table.name}.csv", table.to_dataframe())
        write_atomic(directory / f"{table.name}.tex", table.to_latex())
        write_atomic(directory / f"{table.name}.md", table.to_markdown())
        if visible:
            self.blocks.append({"kind": "table", "table": table, "number": self._get_next_number("table")})

    def add_figure(self, name: str, figure: Figure | None, caption: str) -> None:
        if figure is None:
            return
        png = render_figure(figure, "png")
        write_atomic(self._ensure_directory("figures") / f"{name}.png", png)
        write_atomic(self._ensure_directory("figures") / f"{name}.pdf", render_figure(figure, "pdf"))
        block = {
            "kind": "figure",
            "source": encode_data_uri(png, "png"),
            "caption": caption,
            "inches": figure.get_figwidth(),
        }
        self.blocks.append(block | {"number": self._get_next_number("figure")})

    def add_image_grid(self, images: list[tuple[str, list[str]]]) -> None:
        """Add a grid of images, each given as its URL and the lines of its caption."""
        self.blocks.append({"kind": "images", "images": images})

    def write_html(self) -> None:
        page = _TEMPLATES.get_template("page.html").render(document=self, version=__version__)
        write_atomic(self.path, page, private=self.private)

    def _get_next_number(self, kind: str) -> int:
        return 1 + sum(block["kind"] == kind for block in self.blocks)

    def _ensure_directory(self, name: str) -> Path:
        (self.path.parent / name).mkdir(exist_ok=True)
        return self.path.parent / name


def encode_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
