"""The baseline for `fundus predict`: a plain timm script, with a dataloader worker per core."""

import argparse
import csv
import os
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

ON_GPU = torch.cuda.is_available()


class ImageDataset(Dataset):
    def __init__(self, files: list[Path], image_size: int, draft: bool) -> None:
        self.files, self.image_size, self.draft = files, image_size, draft
        normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        resize = transforms.Resize((image_size, image_size))
        self.transform = transforms.Compose([resize, transforms.ToTensor(), normalize])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        image = Image.open(self.files[index])
        if self.draft:
            image.draft("RGB", (self.image_size, self.image_size))
        return self.transform(image.convert("RGB")), self.files[index].name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the timm model")
    parser.add_argument("image_size", type=int)
    parser.add_argument("directory", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--draft", action="store_true", help="decode JPEGs at a reduced size")
    arguments = parser.parse_args()
    device, batch_size = ("cuda", 32) if ON_GPU else ("cpu", 4)
    network, files = timm.create_model(arguments.name, num_classes=1).eval(), sorted(arguments.directory.iterdir())
    if ON_GPU:
        network.to(device, memory_format=torch.channels_last)
    dataset = ImageDataset(files, arguments.image_size, arguments.draft)
    worker_count = os.cpu_count() if len(files) > batch_size else 0
    dataloader = DataLoader(dataset, batch_size, num_workers=worker_count, pin_memory=ON_GPU)
    with torch.inference_mode(), torch.autocast(device, enabled=ON_GPU), arguments.output.open("w", newline="") as file:
        for batch, names in dataloader:
            probabilities = network(batch.to(device)).float().sigmoid()[:, 0]
            csv.writer(file).writerows(zip(names, probabilities.tolist(), strict=True))
