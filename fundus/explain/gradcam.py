"""Grad-CAM (Selvaraju et al., 2017) for convolutional networks, ViTs and Swin."""

import threading
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fundus.explain.layers import extract_spatial_maps, is_plain_vit
from fundus.imaging.formats.decode import Pixels
from fundus.models.network import Network


def compute_grad_cam(network: Network, pixels: Pixels, class_weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the non-negative, unnormalized attribution of `class_weights @ logits` to each pixel."""
    backbone: Any = network.backbone
    network.requires_grad_(False)  # gradients are needed only for the captured activations
    activations: list[Tensor] = []
    thread_id = threading.get_ident()

    def capture_activation(output: Tensor) -> Tensor:
        if threading.get_ident() != thread_id:  # another thread may be running inference with this network
            return output
        activations.append(output.detach().requires_grad_())
        return activations[-1]

    with torch.enable_grad():
        batch = network.normalize_pixels(torch.tensor(pixels[None], device=network.mean.device))
        if is_plain_vit(backbone):
            with backbone.blocks[-1].norm1.register_forward_hook(lambda _, __, output: capture_activation(output)):
                features = backbone.forward_features(batch)
        else:
            features = capture_activation(backbone.forward_features(batch))
        logits = network.compute_logits(backbone.forward_head(features))
        (gradient,) = torch.autograd.grad(logits[0] @ torch.tensor(class_weights).to(logits), activations[0])
    activation_maps = extract_spatial_maps(backbone, activations[0].detach())
    weights = extract_spatial_maps(backbone, gradient)
    if not is_plain_vit(backbone):  # a ViT keeps per-token gradients, which averaging would blur
        weights = weights.mean(dim=(1, 2), keepdim=True)
    attribution = (activation_maps * weights).sum(dim=0).cpu().numpy()
    return np.maximum(cv2.resize(attribution, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC), 0)
