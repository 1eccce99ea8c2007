"""Extract spatial activation maps, shaped (channel, height, width), from a backbone of any family."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fundus.core.errors import UserError
from fundus.imaging.formats.decode import Pixels
from fundus.models.network import Network


def is_plain_vit(backbone: Any) -> bool:
    """A plain ViT's head may read only the class token, so its final patch tokens receive no gradient."""
    return (
        hasattr(backbone, "num_prefix_tokens") and hasattr(backbone, "blocks") and hasattr(backbone.blocks[-1], "norm1")
    )


def extract_spatial_maps(backbone: Any, output: Tensor) -> Tensor:
    """Return the maps of the first image in the batch `output`, shaped (channel, height, width)."""
    if output.ndim == 4:
        return output[0].permute(2, 0, 1) if getattr(backbone, "output_fmt", "NCHW") == "NHWC" else output[0]
    grid_size = math.isqrt(output.shape[1] - getattr(backbone, "num_prefix_tokens", 0)) if output.ndim == 3 else 0
    if not grid_size:
        raise UserError(f"{type(backbone).__name__} has no spatial activation maps. Set methods=[lime].")
    patch_tokens = output[0, -grid_size * grid_size :]  # class and register tokens come first
    return patch_tokens.T.reshape(-1, grid_size, grid_size)


@contextmanager
def _record_outputs(layers: list[nn.Module]) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    hooks = [layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone())) for layer in layers]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def compute_feature_maps(network: Network, pixels: Pixels, channel_count: int = 8) -> dict[str, NDArray[np.float32]]:
    """Return the `channel_count` channels of highest spatial variance, at up to five backbone stages."""
    stages = [stage["module"] for stage in getattr(network.backbone, "feature_info", [])]
    if not stages:
        raise UserError(f"{network.architecture.name} has no timm feature_info, which feature maps require.")
    stage_names = [stages[index] for index in np.unique(np.linspace(0, len(stages) - 1, 5).round().astype(int))]
    with _record_outputs([network.backbone.get_submodule(name) for name in stage_names]) as outputs:
        network(torch.tensor(pixels[None], device=network.mean.device))
    maps_by_title = {}
    for name, output in zip(stage_names, outputs, strict=False):
        maps = extract_spatial_maps(network.backbone, output)
        top_channels = maps.flatten(1).std(dim=1, correction=0).argsort(descending=True)[:channel_count]
        maps_by_title[f"{name}: {' x '.join(map(str, maps.shape))}"] = maps[top_channels].cpu().numpy()
    return maps_by_title
