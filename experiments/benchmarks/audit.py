"""A whole `fundus check` of a cached cohort: against ResNet-18's forward pass, and at ten times the size."""

import shutil
from typing import NamedTuple

import pandas as pd
import timm
import torch

from experiments.benchmarks.memory import measure_usage
from experiments.benchmarks.support.common import BenchmarkContext, Rows, measure_median_seconds
from fundus.audit import deduplication
from fundus.cli.compose import compose
from fundus.cohort.cached_cohort import cache_images
from fundus.imaging.cache import PixelCache
from fundus.models.devices import choose_device


class CheckResult(NamedTuple):
    image_count: int
    megabytes: float
    seconds: float
    pair_count: int


def measure_check(context: BenchmarkContext, name: str, overrides: list[str]) -> CheckResult:
    """Run `fundus check` with the pixels cached, but not the vessel templates or the search results."""
    source = compose("check", [*overrides, "out=unused"]).datamodule
    image_count = len(cache_images(source.read(), PixelCache(), [deduplication.DUPLICATE_SEARCH_PREPROCESS]).table)
    links_directory = PixelCache().ensure_directory("links")
    for directory in [links_directory, *links_directory.parent.glob("templates-*")]:
        shutil.rmtree(directory)
    usage = measure_usage(["check", *overrides, f"out={context.work_directory / name}"], context.tiny)
    return CheckResult(image_count, *usage, len(pd.read_csv(context.work_directory / name / "duplicates.csv")))


@torch.inference_mode()
def estimate_forward_seconds(image_count: int, batch_size: int, round_count: int) -> float:
    """Extrapolate from one batch that is already in memory."""
    choose_device("cpu")
    network = timm.create_model("resnet18").eval().to(memory_format=torch.channels_last)
    batch = torch.randn(batch_size, 3, 224, 224).to(memory_format=torch.channels_last)
    return measure_median_seconds(lambda: network(batch), round_count=round_count)[0] * image_count / len(batch)


def run_cases(context: BenchmarkContext) -> Rows:
    result = measure_check(context, "audit", context.cohort_overrides)
    forward_seconds = estimate_forward_seconds(
        result.image_count, context.scale_count(32, 1), context.scale_count(9, 1)
    )
    image_counts = [context.scale_count(count, 12) for count in context.select_cases([5_000, 50_000])]
    results = [measure_check(context, f"audit-{count}", context.create_phantoms(count)) for count in image_counts]
    small, large = results[0], results[-1]
    yield "Case", "Measured", "Baseline", "Ratio"
    for title, value, baseline, unit in [
        (f"{result.image_count:,} images against ResNet-18: time", result.seconds, forward_seconds, "s"),
        ("50,000 phantoms against 5,000: time", large.seconds, small.seconds, "s"),
        ("50,000 phantoms against 5,000: memory", large.megabytes, small.megabytes, "MB"),
    ]:
        yield title, f"{value:.0f} {unit}", f"{baseline:.0f} {unit}", f"{value / baseline:.2f}"
    yield "50,000 phantoms against 5,000: false pairs", large.pair_count, small.pair_count, ""
