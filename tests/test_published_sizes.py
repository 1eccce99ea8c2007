"""Tests of the backbones at their published input sizes. Run them with `make test-published`."""

import pytest
import torch

from fundus.cli.commands import studies
from fundus.cli.compose import compose
from fundus.models.pretrained import create_network

pytestmark = pytest.mark.published


def test_published_backbones_train_one_step_at_published_input_size():
    paper_configs = [run.paper for name in studies() for run in compose("reproduce", [f"study={name}"]).runs.values()]
    networks = {(config.backbone.name, config.preprocess.size): config.backbone for config in paper_configs}
    assert len(networks) == 14
    for (name, size), backbone in networks.items():
        network = create_network(backbone.model_copy(update={"pretrained": False}), size, 1).train()
        weights_before = [
            block[0].clone() for block in (network.group_backbone_parameters()[0], list(network.head.parameters()))
        ]
        pixels = torch.randint(256, (2, size, size, 3), dtype=torch.uint8)
        torch.nn.BCEWithLogitsLoss()(network(pixels), torch.tensor([[0.0], [1.0]])).backward()
        torch.optim.Adam(network.parameters(), 1e-3).step()
        weights_after = [network.group_backbone_parameters()[0][0], network.head.weight]
        assert all(
            new.isfinite().all() and not torch.equal(new, old)
            for new, old in zip(weights_after, weights_before, strict=True)
        ), name
