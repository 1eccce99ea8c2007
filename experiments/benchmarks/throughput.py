"""Training steps through Lightning, with reading and augmenting, against the bare network on one tensor."""

import statistics
import time

import numpy as np
import timm
import torch

from experiments.benchmarks.support.common import BenchmarkContext, Rows
from experiments.benchmarks.support.simulation import TASK
from fundus.cli.compose import compose
from fundus.imaging.cache import PixelCache
from fundus.training.data.dataset import Examples
from fundus.training.hardware.hardware import Hardware
from fundus.training.runner import RecipeRunner

BATCH_SIZE, EPOCH_COUNT = 16, 4


def measure_rates(context: BenchmarkContext, backbone: str, image_size: int, step_count: int) -> tuple[float, float]:
    """Return images per second of fundus and of the bare network, in alternating epochs, with no layer frozen."""
    overrides = [f"backbone={backbone}", "backbone.pretrained=false", f"preprocess.size={image_size}", "trainer=cpu"]
    if context.tiny:
        overrides.append("backbone.name=test_resnet")
    epoch_count = context.scale_count(EPOCH_COUNT)
    config = compose("train", [*overrides, f"trainer.max_epochs={epoch_count}", "trainer.precision=32"])
    entries = PixelCache().fill_partitions(context.originals, [config.preprocess])
    digests = np.resize(np.array([entry.digest for entry in entries], "S32"), step_count * BATCH_SIZE)
    targets = (np.arange(len(digests), dtype=np.float32) % 2)[:, None]

    network = timm.create_model(config.backbone.name, num_classes=1).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters())
    batch = torch.randn(BATCH_SIZE, 3, image_size, image_size).contiguous(memory_format=torch.channels_last)
    bare_rates = []

    def run_bare_epoch(_: object) -> None:
        start = time.perf_counter()
        for _ in range(step_count):
            torch.binary_cross_entropy_with_logits(network(batch), torch.tensor(targets[:BATCH_SIZE])).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        bare_rates.append(step_count * BATCH_SIZE / (time.perf_counter() - start))

    hardware = Hardware.from_settings(config.trainer, BATCH_SIZE, "auto")
    runner = RecipeRunner(TASK, hardware, PixelCache(), context.work_directory / backbone, on_epoch=run_bare_epoch)
    runner.checkpoint_directory.mkdir()
    runner.fit_member(
        "main",
        config.plan_members(("abnormal",))["main"],
        Examples(digests, targets),
        Examples(digests[:2], targets[:2]),
    )
    return statistics.median(row["train/images_per_second"] for row in runner.history[1:]), statistics.median(
        bare_rates[1:]
    )


def run_cases(context: BenchmarkContext) -> Rows:
    yield "Images per second", "fundus", "Bare network", "Fraction"
    for backbone, image_size, step_count in context.select_cases(
        [("efficientnet_b0", 256, 4), ("resnet18", 64, context.scale_count(16, 1))]
    ):
        rate, bare_rate = measure_rates(context, backbone, image_size, step_count)
        yield f"{backbone} at {image_size}", f"{rate:.1f}", f"{bare_rate:.1f}", f"{rate / bare_rate:.0%}"
