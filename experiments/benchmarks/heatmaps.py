"""How often a heatmap's peak lies on the lesion, for two pretrained networks fine-tuned on phantoms."""

import cv2
import numpy as np
import pandas as pd
import torch

from experiments.benchmarks.support.common import BenchmarkContext, Rows
from fundus.cli.compose import compose
from fundus.config.commands import TrainConfig
from fundus.explain.heatmaps import Explainer
from fundus.imaging.formats.decode import Photograph
from fundus.inference.predictor import Predictor
from fundus.models.network import Network
from fundus.workflows.train import train

FOCAL_FINDINGS = "[amd,dr,erm,rvo,other]"  # a cataract covers the whole field, so any peak would hit it
NETWORKS = {
    "ResNet-18 at 192": ["backbone=resnet18", "preprocess.size=192"],
    "ViT-Tiny at 160": [
        "backbone.name=vit_tiny_patch16_224",
        "preprocess.size=160",
        "recipe.stages.finetune.optimizer.lr=2e-4",
    ],
}


def locate_peaks(config: TrainConfig, predictor: Predictor) -> np.ndarray:
    """Return a row per test true positive: whether the peak is on the lesion, and the lesion's fraction of the field.

    The lesion is the convex hull of its mask, with no margin.
    """
    table = pd.read_csv(config.datamodule.save_to / "phantoms.csv", index_col="image")
    predictions = pd.read_csv(config.out / "predictions.csv", index_col="image").query("split == 'test'")
    true_positives = [
        (image, name)
        for image, row in predictions.iterrows()
        for name, threshold in predictor.bundle.thresholds.items()
        if row[f"y_{name}"] == 1 and row[f"p_{name}"] >= threshold.value
    ]
    rows = []
    for image, name in true_positives:
        phantom = config.datamodule.render_row(**table.loc[image])
        outline = cv2.convexHull(cv2.findNonZero(phantom.lesions[name].astype(np.uint8)))
        lesion = cv2.fillConvexPoly(np.zeros(phantom.field.shape, np.uint8), outline, 1)
        view = config.preprocess.apply_with_transform(Photograph((config.datamodule.save_to / image).read_bytes()))
        heatmap = Explainer(predictor, name).compute_ensemble_heatmap([view], lesion.shape, "gradcam", 0)
        rows.append([lesion.flat[heatmap.argmax()], lesion.sum() / phantom.field.sum()])
    return np.array(rows)


def create_random_predictor(config: TrainConfig, seed: int) -> Predictor:
    predictor = Predictor(config.out / "bundle", "cpu")
    (member,) = predictor.bundle.members
    torch.manual_seed(seed)
    predictor.engines[0].network = Network(member.architecture, member.preprocess.size, len(member.classes)).eval()
    return predictor


def train_network(context: BenchmarkContext, title: str) -> TrainConfig:
    overrides = [
        f"datamodule.plant={FOCAL_FINDINGS}",
        f"datamodule.patients={context.scale_count(240, 30)}",
        "datamodule.test_fraction=0.35",
        f"datamodule.save_to={context.work_directory}/phantoms",
        f"out={context.work_directory}/{title}",
    ]
    config = compose(
        "train", ["model=multilabel", "trainer=cpu", *NETWORKS[title], *overrides, *context.model_overrides]
    )
    train(config)
    return config


def run_cases(context: BenchmarkContext) -> Rows:
    yield "Grad-CAM's peak on the lesion", "True positives", "Trained", "Random weights", "Chance"
    for title in context.select_cases(list(NETWORKS)[::-1]):
        config = train_network(context, title)
        peaks = locate_peaks(config, Predictor(config.out / "bundle", "cpu"))
        hit_rate, chance_rate = peaks.mean(axis=0)
        random_predictors = (create_random_predictor(config, seed) for seed in range(context.scale_count(3, 1)))
        random_hit_rate = np.mean([locate_peaks(config, predictor)[:, 0] for predictor in random_predictors])
        yield title, len(peaks), f"{hit_rate:.0%}", f"{random_hit_rate:.0%}", f"{chance_rate:.0%}"
