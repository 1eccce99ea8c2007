"""An epoch on a GPU of the default network and of each Table 3 backbone, from random weights.

Each is compared with a timm loop and with the bare network on a batch that is already on the device. It needs no
network and no data. Results accumulate in a file, so the backbones can be measured in separate calls.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms import InterpolationMode, v2

from experiments.benchmarks.support import plain_training
from experiments.benchmarks.support.common import GPU_OVERRIDES
from experiments.benchmarks.support.simulation import TASK
from fundus.cli.compose import compose
from fundus.config.commands import TrainConfig
from fundus.imaging.cache import PixelCache
from fundus.imaging.phantom.camera import draw
from fundus.models.pretrained import create_network
from fundus.training.data.dataset import Examples
from fundus.training.hardware.acceleration import accelerate_forward
from fundus.training.hardware.hardware import Hardware
from fundus.training.optimizers import freeze_layers, set_training_mode
from fundus.training.runner import RecipeRunner
from fundus.training.specs.recipe import MemberRecipe

DEFAULT_BACKBONE = "default"
BACKBONES = [DEFAULT_BACKBONE, "resnet152", "vit_base", "inception_resnet_v2", "regnety_160", "convnext_base"]
EPOCH_COUNT = 3  # the first warms up, and is not counted
TABLE_3_AUGMENTATIONS = [
    v2.RandomHorizontalFlip(),
    v2.RandomVerticalFlip(),
    v2.RandomRotation(180, InterpolationMode.BILINEAR),
]

Forward = Callable[[Tensor], Tensor]


def compose_config(backbone: str, rehearse: bool) -> TrainConfig:
    overrides = ["backbone.pretrained=false", f"recipe.stages.finetune.epochs={EPOCH_COUNT}"]
    if backbone != DEFAULT_BACKBONE:
        overrides += ["experiment=uwf_proposed", f"backbone={backbone}"]
    if rehearse:
        return compose("train", [*overrides, "trainer=cpu", "trainer.precision=bf16-mixed", "scale=smoke"])
    compile_mode = "auto" if backbone == DEFAULT_BACKBONE else "true"  # as `auto` chooses for the paper's 100 epochs
    return compose("train", [*overrides, "trainer=gpu", *GPU_OVERRIDES, f"trainer.compile={compile_mode}"])


def write_images(directory: Path, member: MemberRecipe) -> list[Path]:
    """Phantoms at the network's input size, so that the baseline need not resize them."""
    files = [directory / f"{seed}.jpg" for seed in range(8)]
    for seed, file in enumerate(files):
        image = draw(["dr"] * (seed % 2), seed=seed, side=member.preprocess.size).image
        cv2.imwrite(str(file), image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])
    return files


def measure_fundus(member: MemberRecipe, hardware: Hardware, files: list[Path], image_count: int) -> float:
    digests = np.resize(
        np.array([entry.digest for entry in PixelCache().fill_partitions(files, [member.preprocess])], "S32"),
        image_count,
    )
    targets = (np.arange(image_count, dtype=np.float32) % 2)[:, None]
    runner = RecipeRunner(TASK, hardware, PixelCache(), files[0].parent)
    runner.fit_member("main", member, Examples(digests, targets), Examples(digests[:2], targets[:2]))
    return statistics.median(row["train/images_per_second"] for row in runner.history[1:])


def measure_loop(
    network: nn.Module, forward: Forward, member: MemberRecipe, batches: Iterable[tuple[Tensor, Tensor]]
) -> float:
    """Images per second of a plain loop with autocast and a fused optimizer."""
    device, parameters = (
        next(network.parameters()).device,
        [parameter for parameter in network.parameters() if parameter.requires_grad],
    )
    if member.stages["finetune"].optimizer["_target_"].endswith("SGD"):
        optimizer: torch.optim.Optimizer = torch.optim.SGD(parameters, 1e-4, momentum=0.9, fused=True)
    else:
        optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    rates = []
    for _ in range(EPOCH_COUNT):
        start, image_count = time.perf_counter(), 0
        for pixels, targets in batches:
            with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
                logits = forward(pixels.to(device, non_blocking=True))
            loss = nn.functional.binary_cross_entropy_with_logits(logits, targets.to(device, non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            image_count += len(pixels)
        loss.cpu()  # waits for the device
        rates.append(image_count / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def measure_backbone(backbone: str, directory: Path, rehearse: bool) -> dict[str, float]:
    config = compose_config(backbone, rehearse)
    batch_size = config.datamodule.batch_size
    image_count = batch_size * (2 if rehearse else 200 if backbone == DEFAULT_BACKBONE else 24)
    member = config.plan_members(("abnormal",))["main"].resolve_epoch_sizes(image_count)
    stage = config.recipe.stages["finetune"].resolve_epoch_size(image_count)  # frozen as with pretrained weights
    member = member.model_copy(update={"stages": {"finetune": stage}})
    hardware, files = Hardware.from_settings(config.trainer, batch_size, "auto"), write_images(directory, member)
    rates = {"fundus": measure_fundus(member, hardware, files, image_count)}

    torch.backends.cudnn.benchmark = True
    network = create_network(member.backbone, member.preprocess.size, 1).to(hardware.accelerator)
    freeze_layers(network, stage)
    set_training_mode(network)
    rows = pd.DataFrame({"file": np.resize(files, image_count), "y_abnormal": np.arange(image_count) % 2})
    transforms = plain_training.AUGMENTATIONS if backbone == DEFAULT_BACKBONE else TABLE_3_AUGMENTATIONS
    options = {
        "num_workers": hardware.worker_count,
        "persistent_workers": hardware.worker_count > 0,
        "pin_memory": not rehearse,
    }
    dataloader = DataLoader(plain_training.ImageDataset(rows, transforms), batch_size, shuffle=True, **options)
    rates["baseline"] = measure_loop(network, lambda x: network(x.permute(0, 2, 3, 1).contiguous()), member, dataloader)

    pixels, targets = (tensor.to(hardware.accelerator) for tensor in next(iter(dataloader)))
    pixels, step_count = pixels.permute(0, 2, 3, 1).contiguous(), len(dataloader)
    del dataloader
    gc.collect()
    with torch.autocast(hardware.accelerator, torch.bfloat16, cache_enabled=False):
        forward = accelerate_forward(network, network.forward, pixels, hardware, step_count)
    return rates | {"bare": measure_loop(network, forward, member, [(pixels, targets)] * step_count)}


def print_results(results: dict[str, dict[str, float]]) -> None:
    print("| Images per second | fundus | timm loop | Ratio | Bare network | Fraction |")
    print("| --- " * 6 + "|")
    for name, rates in results.items():
        fundus, baseline, bare = rates["fundus"], rates["baseline"], rates["bare"]
        print(
            f"| {name} | {fundus:.0f} | {baseline:.0f} | {fundus / baseline:.2f} | {bare:.0f} | {fundus / bare:.0%} |"
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbone", nargs="?", choices=BACKBONES, help="default: the next one without a result")
    parser.add_argument("--results", type=Path, default=Path("runs/bench-gpu.json"))
    parser.add_argument("--rehearse", action="store_true", help="run at a small size on a CPU, to test the benchmark")
    options = parser.parse_args(arguments)
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU, so nothing was measured.")
    device_name = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    machine = f"{device_name}, torch {torch.__version__}"
    stored_results = json.loads(options.results.read_text()) if options.results.exists() else {}
    results = stored_results.setdefault(machine, {})
    if backbone := options.backbone or next((name for name in BACKBONES if name not in results), None):
        with tempfile.TemporaryDirectory() as directory:
            results[backbone] = measure_backbone(backbone, Path(directory), options.rehearse)
        options.results.parent.mkdir(parents=True, exist_ok=True)
        options.results.write_text(json.dumps(stored_results, indent=2))
    print(f"{machine}\n")
    print_results(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FUNDUS_CACHE"]:
        main()
