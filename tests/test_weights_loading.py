import os

import pytest
import torch

from fundus.cli.compose import compose
from fundus.config.commands import TrainConfig
from fundus.core.errors import UserError
from fundus.models.pretrained import create_network
from fundus.models.spec import BackboneConfig
from fundus.runs.migration import migrate_settings


class DirectoryCreator:
    """Creates a directory when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("use_zip", [True, False])
def test_pickle_in_backbone_weights_executes_no_code(tmp_path, use_zip):
    marker, weights = tmp_path / "executed", tmp_path / "weights.pth"
    torch.save({"model": {}, "args": DirectoryCreator(marker)}, weights, _use_new_zipfile_serialization=use_zip)
    with pytest.raises(UserError, match="Cannot load"):
        create_network(BackboneConfig(name="test_vit", weights=str(weights)), 64, 1)
    assert not marker.exists()
    torch.load(weights, weights_only=False)
    assert marker.exists()


def test_retfound_green_is_shown_as_non_commercial_and_its_stored_runs_still_match():
    experiment = compose("train", ["backbone=retfound_green", "datamodule=phantom"]).dump_experiment_settings()
    assert "Non-Commercial" in experiment["backbone"]["licence"]
    stored_backbone = experiment["backbone"] | {
        "licence": "its authors' terms, at github.com/justinengelmann/RETFound_Green"
    }
    assert (
        migrate_settings(experiment | {"backbone": stored_backbone}, TrainConfig)["backbone"] == experiment["backbone"]
    )
