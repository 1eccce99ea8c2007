import gc
import os

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "COLUMNS": "200"}

import pytest
import timm
from hypothesis import settings

from fundus.cli.compose import compose
from tests.helpers import SMOKE, get_table_overrides, run_cli

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would traverse all of torch


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    for name in ("FUNDUS_CACHE", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(scope="session")
def sheet(tmp_path_factory, private_folders):
    """140 phantoms and their label sheet."""
    folder = tmp_path_factory.mktemp("phantoms")
    compose("train", ["datamodule.patients=70", "datamodule.side=96", f"datamodule.save_to={folder}"]).datamodule.read()
    return folder / "phantoms.csv"


@pytest.fixture(scope="session")
def run(sheet, tmp_path_factory):
    """A finished binary run on `sheet`."""
    out = tmp_path_factory.mktemp("runs") / "binary"
    run_cli("train", *SMOKE, *get_table_overrides(sheet), f"out={out}")
    return out


@pytest.fixture
def published(tmp_path):
    """A backbone's weights in a local folder, laid out as on the hub."""
    model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(model, tmp_path / "weights", safe_serialization=True)
    return f"local-dir:{tmp_path / 'weights'}", model.state_dict()
