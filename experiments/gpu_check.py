"""Train every model in mixed precision on phantoms, and compare the results with float32 on the CPU.

It needs no network and no data. `--rehearse` runs the same steps at a small size on a CPU, to test the check itself.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fundus.cli.commands import choices
from fundus.cli.compose import compose
from fundus.core.errors import handle_user_errors
from fundus.imaging.formats.decode import Photograph
from fundus.inference.predictor import Predictor
from fundus.workflows.train import train

FLOAT32_TOLERANCE = 1e-3  # the maximum probability difference of the reported predictions
MIXED_TOLERANCE = 0.02  # the mean probability difference of a forward pass in mixed precision

GPU_OVERRIDES = ["trainer=gpu", "backbone=resnet18", "preprocess.size=224", "datamodule.batch_size=32"]
REHEARSAL_OVERRIDES = ["trainer=cpu", "trainer.precision=bf16-mixed", "experiment=smoke", "datamodule.patients=70"]


def predict_probabilities(predictor: Predictor, files: list[Path]) -> np.ndarray:
    images = [
        {preprocess: preprocess(Photograph(file.read_bytes())) for preprocess in predictor.preprocessings}
        for file in files
    ]
    return predictor.compute_probabilities(np.stack([outputs.logits for outputs in predictor.predict_batch(images)]))


def check_precision(overrides: list[str], image_directory: Path, run_directory: Path) -> tuple[bool, str]:
    common_overrides = [
        "backbone.pretrained=false",
        f"datamodule.save_to={image_directory}",
        "resamples=100",
        f"out={run_directory}",
    ]
    config = compose("train", [*overrides, *common_overrides])
    with contextlib.redirect_stdout(io.StringIO()):
        train(config)
        reported = pd.read_csv(run_directory / "predictions.csv")[:48]
        files = [image_directory / name for name in reported["image"]]
        cpu_predictor, device_predictor = (
            Predictor(run_directory / "bundle", accelerator) for accelerator in ("cpu", config.trainer.accelerator)
        )
        float32_probabilities = predict_probabilities(cpu_predictor, files)
        hardware = cpu_predictor.bundle.provenance["hardware"]
        with torch.autocast(
            device_predictor.engines[0].device.type, torch.bfloat16 if "bf16" in hardware else torch.float16
        ):
            mixed_probabilities = predict_probabilities(device_predictor, files)
    max_difference, mean_difference = (
        np.abs(reported.filter(regex="^p_").to_numpy() - float32_probabilities).max(),
        np.abs(mixed_probabilities - float32_probabilities).mean(),
    )
    rate = pd.read_csv(run_directory / "history.csv")["train/images_per_second"][1:].median()
    passed = max_difference <= FLOAT32_TOLERANCE and mean_difference <= MIXED_TOLERANCE and "mixed" in hardware
    differences = f"difference {max_difference:.0e} (reported), {mean_difference:.0e} (mixed)"
    return passed, f"{rate:6.0f} images per second; {differences}; {hardware}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args(arguments).rehearse
    cases = [[f"model={name}"] for name in choices("model")]
    cases += [["model=ovr", "model.independent=true"], ["trainer.precision=16-mixed"], ["trainer.compile=true"]]
    cases.append(["trainer.cuda_graphs=true"])
    if not rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU, so nothing was checked.")
    if torch.cuda.device_count() > 1:
        cases.append(["trainer.devices=2"])
    print("A rehearsal on the CPU" if rehearse else torch.cuda.get_device_name(), "with torch", torch.__version__)
    failure_count = 0
    with tempfile.TemporaryDirectory() as work_directory, handle_user_errors():
        for index, case in enumerate(cases[:1] if rehearse else cases):
            passed, summary = check_precision(
                [*(REHEARSAL_OVERRIDES if rehearse else GPU_OVERRIDES), *case],
                Path(work_directory),
                Path(work_directory, str(index)),
            )
            print(f"{'ok' if passed else 'FAILED':7}{' '.join(case):34}{summary}", flush=True)
            if not passed:
                failure_count += 1
    if failure_count:
        sys.exit(f"{failure_count} check(s) failed.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FUNDUS_CACHE"]:
        main()
