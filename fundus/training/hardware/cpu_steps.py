"""Faster CPU equivalents of frozen layers and of depthwise convolutions in a training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from timm.layers import Conv2dSame, pad_same
from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def patch_for_cpu(network: nn.Module, bfloat16: bool) -> Iterator[None]:
    """Temporarily replace the layers' `forward`. Freeze parameters before entering this context."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = dict.fromkeys(_find_frozen_sequences(network), _run_in_chunks)
    forwards |= {
        layer: _run_depthwise_convolution for layer in network.modules() if bfloat16 and _has_slow_gradient(layer)
    }
    for layer, forward in forwards.items():
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


def _find_frozen_sequences(module: nn.Module) -> list[nn.Module]:
    is_trainable = [parameter.requires_grad for parameter in module.parameters()]
    if type(module) is nn.Sequential and is_trainable and not any(is_trainable):
        return [module]
    return [sequence for child in module.children() for sequence in _find_frozen_sequences(child)]


def _run_in_chunks(layers: nn.Sequential, features: Any) -> Any:
    """One image per thread, so that the early layers' large feature maps stay in the processor's cache."""
    if not isinstance(features, Tensor) or features.ndim != 4 or features.numel() < 2**20:
        return nn.Sequential.forward(layers, features)
    return torch.cat([nn.Sequential.forward(layers, chunk) for chunk in features.split(torch.get_num_threads())])


def _has_slow_gradient(layer: Any) -> bool:
    """In bfloat16, oneDNN has no fast kernel for the gradient of a strided or wide depthwise convolution."""
    if type(layer) not in (nn.Conv2d, Conv2dSame) or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return False
    depthwise = layer.groups == layer.in_channels == layer.out_channels > 1
    return depthwise and layer.weight.requires_grad and (max(layer.stride) > 1 or max(layer.kernel_size) > 3)


def _run_depthwise_convolution(layer: Any, features: Tensor) -> Tensor:
    if isinstance(layer, Conv2dSame):
        features = pad_same(features, list(layer.kernel_size), list(layer.stride), list(layer.dilation))
    output = _DepthwiseConvolution.apply(
        features.bfloat16(), layer.weight.bfloat16(), layer.stride, layer.padding, layer.dilation
    )
    return output if layer.bias is None else output + layer.bias.bfloat16()[:, None, None]


class _DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, *geometry: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.geometry = stride, padding, dilation = geometry
        return functional.conv2d(features, weight, None, stride, padding, dilation, len(weight))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (features, weight), (stride, padding, dilation) = gradients, ctx.saved_tensors, ctx.geometry
        dtype = torch.float32 if max(stride) > 1 else gradient.dtype
        template = torch.empty_like(features, dtype=dtype)  # only its shape and layout are read
        arguments = None, stride, padding, dilation, False, (0, 0), len(weight), (True, False, False)
        input_gradient = torch.ops.aten.convolution_backward(
            gradient.to(dtype), template, weight.to(dtype), *arguments
        )[0]
        # The weights' gradient is a forward convolution of each image's channels, with their gradients as kernels.
        batch_as_channels = features.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
        kernels = gradient.flatten(0, 1)[:, None]
        per_image_gradients = functional.conv2d(
            batch_as_channels, kernels, None, dilation, padding, stride, len(kernels)
        )
        weight_gradient = (
            per_image_gradients[0, :, : weight.shape[2], : weight.shape[3]]
            .reshape(-1, *weight.shape)
            .float()
            .sum(dim=0)
        )
        return input_gradient, weight_gradient, None, None, None
