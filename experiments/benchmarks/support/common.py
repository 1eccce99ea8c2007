"""Input data and timing shared by the benchmarks."""

import contextlib
import io
import os
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar
from unittest import mock

import cv2
import numpy as np

from fundus.cli.compose import compose
from fundus.cli.main import main
from fundus.core.parallel import map_in_threads
from fundus.imaging.phantom.camera import draw
from fundus.workflows.train import train

T = TypeVar("T")
Rows = Iterator[Sequence[object]]

FUNDUS_SCRIPT = Path(sys.executable).with_name("fundus")
GPU_OVERRIDES = ["trainer.cuda_graphs=true", "+recipe.stages.finetune.optimizer.fused=true"]
_ORIGINAL_COUNT = 48
_TINY_MODEL = ["experiment=smoke", "backbone.name=test_resnet", "preprocess.size=32", "trainer.max_epochs=1"]
_TINY_MODEL += ["figures=false", "gallery=0"]


def suppress_stdout() -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stdout(io.StringIO())


def measure_median_seconds(*functions: Callable[[], object], round_count: int = 3, warm_up: bool = True) -> list[float]:
    """Return each function's median duration. The calls are interleaved, so that drift in CPU speed affects all."""
    warm_up_count = 1 if warm_up else 0
    durations: list[list[float]] = [[] for _ in functions]
    for _ in range(warm_up_count + round_count):
        for function_durations, function in zip(durations, functions, strict=True):
            start = time.perf_counter()
            function()
            function_durations.append(time.perf_counter() - start)
    return [statistics.median(function_durations[warm_up_count:]) for function_durations in durations]


def run_in_process(script: Path, *arguments: object) -> None:
    """Run the `fundus` script or a Python file in this process, which avoids importing torch again."""
    argv = [str(argument) for argument in arguments]
    if script == FUNDUS_SCRIPT:
        main(argv)
    else:
        with mock.patch.object(sys, "argv", [str(script), *argv]):
            runpy.run_path(str(script), run_name="__main__")


@dataclass
class BenchmarkContext:
    work_directory: Path
    photograph_directory: Path | None
    label_table: Path | None = None
    tiny: bool = False  # for tests: minimal sizes and in-process commands, so the measurements are meaningless

    def scale_count(self, count: int, tiny_count: int = 2) -> int:
        return tiny_count if self.tiny else count

    def select_cases(self, cases: Sequence[T]) -> Sequence[T]:
        return cases[-1:] if self.tiny else cases

    def run_script(self, script: Path, *arguments: object, environment: dict[str, str] | None = None) -> None:
        if self.tiny:
            run_in_process(script, *arguments)
        else:
            command = [sys.executable, script, *map(str, arguments)]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)

    @property
    def model_overrides(self) -> list[str]:
        """The overrides for every model that a benchmark trains."""
        return _TINY_MODEL if self.tiny else []

    @property
    def cohort_overrides(self) -> list[str]:
        if self.label_table:
            return ["datamodule=table", f"datamodule.path={self.label_table}"]
        return self.create_phantoms(self.scale_count(2000, 60))

    def create_phantoms(self, image_count: int) -> list[str]:
        """Write `image_count` small phantoms of distinct eyes, and return the overrides that read them."""
        directory = self.work_directory / f"phantoms-{image_count}"
        if not directory.exists():
            overrides = [
                f"datamodule.patients={image_count // 2}",
                "datamodule.side=128",
                "datamodule.plant=[dr,amd,erm,rvo]",
                f"datamodule.save_to={directory}",
            ]
            compose("train", overrides).datamodule.read()
        return ["datamodule=table", f"datamodule.path={directory}/phantoms.csv"]

    def train_bundle(self, name: str, *overrides: str) -> Path:
        """Train for one step from random weights. Inference time does not depend on the weights."""
        one_step_overrides = [
            "datamodule.patients=12",
            "datamodule.plant=[dr]",
            "datamodule.batch_size=2",
            "backbone.pretrained=false",
            "trainer.max_epochs=1",
            "recipe.stages.finetune.epoch_size=2",
            "figures=false",
            "gallery=0",
            f"out={self.work_directory / name}",
        ]
        return train(compose("train", [*one_step_overrides, *overrides, *self.model_overrides])) / "bundle"

    def link_copies(self, files: Sequence[Path], count: int) -> Path:
        """Return a directory of `count` hard links that cycle through `files`."""
        directory = self.work_directory / f"{count}-of-{files[0].stem}"
        directory.mkdir(exist_ok=True)
        for index in range(len(list(directory.iterdir())), count):
            os.link(files[index % len(files)], directory / f"{index}{files[0].suffix}")
        return directory

    @cached_property
    def originals(self) -> list[Path]:
        """Camera-sized JPEGs, each with a random rotation and gain so that their digests differ."""
        if self.photograph_directory:
            sources = [cv2.imread(str(path)) for path in sorted(self.photograph_directory.iterdir())[:12]]
        else:
            image_size = self.scale_count(3000, 300)
            sources = [draw(["dr"], seed=seed, camera="b", side=image_size).image[..., ::-1] for seed in range(2)]

        def save_variant(index: int) -> Path:
            rng, image = np.random.default_rng(index), sources[index % len(sources)]
            height, width = image.shape[:2]
            rotation = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-3, 3), 1)
            rotated = cv2.warpAffine(image, rotation, (width, height), flags=cv2.INTER_NEAREST)
            return self.save_jpeg(f"original-{index}", cv2.convertScaleAbs(rotated, alpha=rng.uniform(0.8, 1.1)))

        return list(map_in_threads(save_variant, range(self.scale_count(_ORIGINAL_COUNT, 4))))

    def resize_originals(self, image_size: int) -> list[Path]:
        def resize_image(path: Path) -> Path:
            image = cv2.resize(cv2.imread(str(path)), (image_size, image_size), interpolation=cv2.INTER_AREA)
            return self.save_jpeg(f"{path.stem}-{image_size}", image)

        return list(map_in_threads(resize_image, self.originals))

    def save_jpeg(self, name: str, image: np.ndarray) -> Path:
        path = self.work_directory / f"{name}.jpg"
        cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 95])
        return path
