"""Mixup and CutMix on a whole `Batch`."""

from collections.abc import Callable

import torch
from torch import Tensor

from fundus.training.data.dataset import Batch

# As torchvision's MixUp: float images shaped (images, 3, height, width), and a matrix with a row per image.
MixingTransform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def mix_batch(batch: Batch, transform: MixingTransform) -> Batch:
    """Mix targets, teacher logits and auxiliary targets alike. A label that is unknown in either image is unknown."""
    label_blocks = [batch.targets, batch.teacher_logits, batch.auxiliary_targets]
    images, labels = transform(batch.images.permute(0, 3, 1, 2).float(), torch.cat(label_blocks, dim=1))
    targets, teacher_logits, auxiliary_targets = labels.split([block.shape[1] for block in label_blocks], dim=1)
    images = images.round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    return Batch(images, targets, batch.indices, teacher_logits, auxiliary_targets)
