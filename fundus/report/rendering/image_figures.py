"""Figures that show patient images, such as heatmap overlays. Any output that includes one is patient data."""

import cv2
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fundus.imaging.formats.decode import Pixels
from fundus.report.rendering.document import encode_data_uri
from fundus.report.rendering.style import apply_figure_style, create_subplots, wrap_label

Tile = tuple[str, Pixels]  # a title and its image


def blend_heatmap(pixels: Pixels, heatmap: NDArray[np.float32]) -> Pixels:
    """Blend `heatmap`, in [0, 1], over a grayscale copy of `pixels`, so that all color comes from the heatmap."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    colors = cv2.applyColorMap((255 * heatmap).astype(np.uint8), cv2.COLORMAP_VIRIDIS)[..., ::-1]
    opacity = 0.7 * np.sqrt(heatmap)[..., None]
    return (gray + opacity * (colors - gray.astype(np.float32))).astype(np.uint8)


def encode_image_row(*images: Pixels) -> str:
    """Concatenate `images` horizontally and return a JPEG data URI."""
    return encode_data_uri(cv2.imencode(".jpg", np.hstack(images)[..., ::-1])[1].tobytes(), "jpeg")


@apply_figure_style
def plot_explanation(images: dict[str, Pixels], diagnoses: str) -> Figure:
    height, width, _ = next(iter(images.values())).shape
    figure, axes_list = create_subplots(len(images), 3, 3.2, 3.2 * min(height / width, 1.5) + 0.7)
    for axes, (title, pixels) in zip(axes_list, images.items(), strict=True):
        axes.imshow(pixels)
        axes.set_title(wrap_label(title, 40))
        axes.set_axis_off()
    figure.suptitle(wrap_label(diagnoses, 40 * len(images)), fontsize=10)
    return figure


@apply_figure_style
def plot_image_grid(rows: list[list[Tile]]) -> Figure:
    column_count = max(map(len, rows))
    figure, axes_list = create_subplots(len(rows) * column_count, column_count, 1.7, 2.1)
    for axes in axes_list:
        axes.set_axis_off()
    for row_index, row in enumerate(rows):
        for axes, (title, pixels) in zip(axes_list[row_index * column_count :], row, strict=False):
            axes.imshow(pixels)
            axes.set_title("\n".join(wrap_label(line, 30) for line in title.splitlines()), fontsize=7)
    return figure


@apply_figure_style
def plot_feature_maps(layers: dict[str, NDArray[np.float32]]) -> Figure:
    """Plot one row per layer. Each array in `layers` has the shape (channel, height, width)."""
    figure, axes_list = create_subplots(len(layers), 1, 7.0, 1.1)
    for axes, (title, maps) in zip(axes_list, layers.items(), strict=True):
        scaled = [cv2.normalize(channel, None, 0, 1, cv2.NORM_MINMAX) for channel in maps]
        tiles = [cv2.resize(channel, (160, 160), interpolation=cv2.INTER_NEAREST) for channel in scaled]
        axes.imshow(np.hstack([np.pad(tile, 3, constant_values=np.nan) for tile in tiles]), cmap="viridis")
        axes.set_title(title, loc="left", fontsize=8)
        axes.set_axis_off()
    return figure
