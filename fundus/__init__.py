"""Train, score and use classifiers of retinal photographs."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fundus.inference.screener import Screener

__version__ = "0.3.0"

# These libraries read their switches on import, and each would otherwise contact its makers.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's huge pages on Linux, which speed up a CPU's steps


def load(bundle: str | os.PathLike[str], device: str = "auto") -> "Screener":
    """A trained or exported model, whose `predict` takes a path or an array."""
    from fundus.inference.screener import Screener

    return Screener(os.fspath(bundle), device)
