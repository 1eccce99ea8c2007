"""Run one member of a bundle with torch."""

from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from numpy.typing import NDArray

from fundus.core.errors import UserError
from fundus.imaging.formats.decode import Pixels
from fundus.inference.bundle import Member
from fundus.models.devices import choose_device
from fundus.models.network import Network


class TorchEngine:
    """Runs in float32, so that scores do not depend on the hardware."""

    def __init__(self, member: Member, directory: Path, device: str) -> None:
        if not timm.is_model(member.architecture.name):
            raise UserError(f"The installed timm has no architecture {member.architecture.name}. Upgrade timm.")
        self.device, self.input_shape = choose_device(device), member.preprocess.shape
        self.network = Network(member.architecture, member.preprocess.size, len(member.classes))
        self.network.load_state_dict(safetensors.torch.load(member.read_weights(directory)))
        self.network.to(self.device).eval()

    @torch.inference_mode()
    def __call__(self, pixels: Pixels) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return logits and embeddings."""
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            embeddings = self.network.compute_embeddings(torch.from_numpy(pixels).to(self.device))
        return self.network.compute_logits(embeddings).cpu().numpy(), embeddings.float().cpu().numpy()
