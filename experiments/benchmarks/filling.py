"""Filling an empty cache, against a full-size decode and the same steps on as many threads."""

from collections import deque
from functools import partial
from pathlib import Path

import cv2

from experiments.benchmarks.support.common import BenchmarkContext, Rows, measure_median_seconds
from fundus.core.parallel import map_in_threads
from fundus.imaging.cache import PixelCache
from fundus.imaging.formats.decode import Photograph, Pixels
from fundus.imaging.preprocess import Preprocess


class FullSizePhotograph(Photograph):
    def __init__(self, path: Path) -> None:
        self._derived = {}
        self._pixels = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)

    def list_reductions(self, image_size: int) -> list[int]:
        return [1]

    def decode_pixels(self, reduction: int = 1) -> Pixels:
        return self._pixels


def fill_cache(files: list[Path], preprocess: Preprocess) -> None:
    PixelCache().delete_contents()
    PixelCache().fill_partitions(files, [preprocess])


def fill_baseline(files: list[Path], preprocess: Preprocess) -> None:
    deque(map_in_threads(lambda path: preprocess(FullSizePhotograph(path)).tofile(path.with_suffix(".raw")), files), 0)


def run_cases(context: BenchmarkContext) -> Rows:
    yield "Images per second", "fundus", "Full-size decode", "Ratio"
    for title, files, image_size in context.select_cases(
        [
            ("Camera originals to 512", context.originals, 512),
            ("Camera originals to 256", context.originals, 256),
            ("256-pixel JPEGs to 256", context.resize_originals(256), 256),
        ]
    ):
        seconds, baseline_seconds = measure_median_seconds(
            *(partial(fill, files, Preprocess(size=image_size)) for fill in (fill_cache, fill_baseline)), round_count=5
        )
        yield (
            title,
            f"{len(files) / seconds:.0f}",
            f"{len(files) / baseline_seconds:.0f}",
            f"{baseline_seconds / seconds:.1f}",
        )
