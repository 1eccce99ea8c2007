import pytest
import timm
import torch
from timm.layers import Conv2dSame
from torch import nn

from fundus.training.hardware.cpu_steps import patch_for_cpu


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv2d(6, 6, 5, padding=2, groups=6, bias=False),
        lambda: nn.Conv2d(6, 6, 3, stride=2, padding=1, groups=6),
        lambda: nn.Conv2d(6, 6, (7, 3), stride=(1, 2), padding=(3, 0), dilation=(2, 1), groups=6),
        lambda: Conv2dSame(6, 6, 5, stride=2, groups=6),
    ],
)
def test_depthwise_layer_has_the_gradients_that_torch_finds_in_float64(build):
    torch.manual_seed(0)
    layer, planes = build(), torch.randn(3, 6, 14, 11).contiguous(memory_format=torch.channels_last).requires_grad_()

    def compute_output_and_gradients(planes):
        output = layer(planes)
        slope = torch.arange(output.numel()).sin().reshape(output.shape)
        return output, *torch.autograd.grad((output * slope).sum(), [planes, *layer.parameters()])

    with patch_for_cpu(layer, bfloat16=True), torch.autocast("cpu"):
        ours = compute_output_and_gradients(planes)
    assert "Depthwise" in str([ours[0].grad_fn, ours[0].grad_fn.next_functions])
    layer.double()
    for mine, exact in zip(ours, compute_output_and_gradients(planes.double()), strict=True):
        assert (mine - exact).norm() < 0.02 * exact.norm()


def test_frozen_layers_give_the_same_planes_an_image_at_a_time(monkeypatch):
    torch.manual_seed(0)
    network, pixels, batches = timm.create_model("test_efficientnet").eval(), torch.randn(5, 3, 256, 256), []
    network.blocks[0].requires_grad_(False)[0].register_forward_hook(lambda _, __, planes: batches.append(len(planes)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with patch_for_cpu(network, bfloat16=False):
        ours = network.forward_features(pixels)
    torch.testing.assert_close(ours, network.forward_features(pixels), rtol=1e-4, atol=1e-4 * ours.abs().max().item())
    assert batches == [2, 2, 1, 5]
