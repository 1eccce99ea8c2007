"""The Matplotlib style and layout helpers that all figures share."""

import functools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

P = ParamSpec("P")
R = TypeVar("R")

# The Okabe-Ito palette without yellow, which has low contrast on white. Dashes and markers vary for grayscale print.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_LINE_STYLES = ("-", "--", "-.", ":")
MARKERS = "os^DvPX*"
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "#999999", "linewidth": 0.7, "linestyle": ":", "zorder": 0}

RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # a class name may contain $
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # TrueType, because journals reject Type 3 fonts
}


def apply_figure_style(plot_function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(plot_function)
    def call_with_style(*args: P.args, **kwargs: P.kwargs) -> R:
        with matplotlib.rc_context(RC_PARAMS):
            return plot_function(*args, **kwargs)

    return call_with_style


def get_line_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)]}


def create_subplots(count: int, max_columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` subplots, each `width` by `height` inches, in at most `max_columns` columns."""
    column_count = min(max_columns, count)
    row_count = math.ceil(count / column_count)
    figure = Figure((column_count * width, row_count * height), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def add_side_legend(axes: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    axes.legend(*zip(*entries, strict=True), loc="center left", bbox_to_anchor=(1.02, 0.5), handlelength=2.6)


def wrap_label(text: str, width: int = 24) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder="…")
