"""The baseline for `fundus train`: an optimized plain timm loop for the default recipe.

It has mixed precision, channels-last, a fused optimizer, frozen early blocks, resized files and persistent workers.
Each table has the columns `file`, `split` and `y_CLASS`; one model is trained per table.
"""

import argparse
import copy
import os

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode, v2

BATCH_SIZE = 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AUGMENTATIONS = [
    v2.RandomHorizontalFlip(),
    v2.RandomAffine(20, scale=(0.95, 1.1), interpolation=InterpolationMode.BILINEAR),
    v2.ColorJitter(brightness=0.05, contrast=0.15),
]


class ImageDataset(Dataset):
    def __init__(self, rows: pd.DataFrame, transforms: list[nn.Module]) -> None:
        self.files, self.targets = list(rows["file"]), rows.filter(regex="^y_").to_numpy(np.float32)
        self.transform = v2.Compose([*transforms, v2.PILToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, np.ndarray]:
        return self.transform(Image.open(self.files[index])), self.targets[index]


def build_dataloader(rows: pd.DataFrame, training: bool) -> DataLoader:
    worker_count = min(12 if training else 4, os.cpu_count() - 1) if DEVICE == "cuda" else 0
    return DataLoader(
        ImageDataset(rows, AUGMENTATIONS if training else []),
        BATCH_SIZE,
        shuffle=training,
        drop_last=training,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        pin_memory=DEVICE == "cuda",
    )


def compute_logits(network: nn.Module, pixels: Tensor) -> Tensor:
    inputs = pixels.to(DEVICE, non_blocking=True).contiguous(memory_format=torch.channels_last)
    with torch.autocast(DEVICE, torch.bfloat16):
        return network((inputs - 114.0) / 58.0).float()


@torch.no_grad()
def compute_auroc(network: nn.Module, dataloader: DataLoader) -> float:
    network.eval()
    scores = torch.cat([compute_logits(network, pixels) for pixels, _ in dataloader]).cpu().numpy()
    columns = zip(dataloader.dataset.targets.T, scores.T, strict=True)
    return float(np.mean([roc_auc_score(y[y >= 0], p[y >= 0]) for y, p in columns if {0, 1} <= set(y)]))


def train_model(table: pd.DataFrame, name: str, pretrained: bool, epoch_count: int) -> None:
    print("Training on", DEVICE, flush=True)
    train, val, test = (
        build_dataloader(table[table["split"] == split], split == "train") for split in ("train", "val", "test")
    )
    network = timm.create_model(name, pretrained=pretrained, num_classes=train.dataset.targets.shape[1])
    nn.init.zeros_(network.get_classifier().weight)
    network.get_classifier().bias.data = torch.from_numpy(np.nanmean(train.dataset.targets, axis=0)).logit(1e-3)
    network.to(DEVICE, memory_format=torch.channels_last)
    blocks = timm.models.group_parameters(network, network.group_matcher(coarse=False), return_values=True)
    for index in sorted(blocks)[: len(blocks) // 4]:
        for parameter in blocks[index]:
            parameter.requires_grad_(False)
    frozen = [
        module for module in network.modules() if isinstance(module, nn.BatchNorm2d) and not module.weight.requires_grad
    ]
    optimizer = torch.optim.AdamW(
        [parameter for parameter in network.parameters() if parameter.requires_grad], 1e-3, fused=True
    )
    step_count = epoch_count * len(train)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, step_count, pct_start=0.15, cycle_momentum=False)
    best_auroc, best_weights = -1.0, {}
    for epoch in range(epoch_count):
        network.train()
        for layer in frozen:
            layer.eval()
        for pixels, targets in train:
            targets = targets.to(DEVICE, non_blocking=True)
            logits, is_known = compute_logits(network, pixels), (targets >= 0).float()
            nn.functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), is_known).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if (auroc := compute_auroc(network, val)) > best_auroc:
            best_auroc, best_weights = auroc, copy.deepcopy(network.state_dict())
        print(f"epoch {epoch + 1}: val AUROC {auroc:.3f}", flush=True)
    network.load_state_dict(best_weights)
    print(f"test AUROC {compute_auroc(network, test):.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the timm model")
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    for path in arguments.tables:
        train_model(pd.read_csv(path), arguments.name, arguments.pretrained, arguments.epochs)
