"""Compute a bundle's heatmap for one class from all members that output that class."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fundus.explain.gradcam import compute_grad_cam
from fundus.explain.lime import compute_lime
from fundus.imaging.formats.decode import Pixels
from fundus.imaging.preprocess import CropTransform
from fundus.inference.bundle import Member
from fundus.inference.predictor import Predictor
from fundus.inference.torch_engine import TorchEngine

Heatmap = NDArray[np.float32]


@dataclass(frozen=True)
class Explainer:
    predictor: Predictor
    class_name: str

    @property
    def members(self) -> list[tuple[Member, TorchEngine]]:
        pairs = zip(self.predictor.bundle.members, self.predictor.engines, strict=True)
        return [(member, engine) for member, engine in pairs if self.class_name in member.classes]

    def compute_member_heatmap(
        self, index: int, pixels: Pixels, method: Literal["gradcam", "lime"], sample_count: int = 0
    ) -> Heatmap:
        """Return the heatmap of `members[index]` for its preprocessed input `pixels`."""
        member, engine = self.members[index]
        class_indicator = np.array([name == self.class_name for name in member.classes], np.float32)
        class_weights = self.predictor.bundle.task.compute_attribution_weights(class_indicator)
        if method == "lime":
            bundle_index = self.predictor.engines.index(engine)
            return compute_lime(
                lambda images: self.predictor.compute_member_logits(bundle_index, images, sample_count) @ class_weights,
                pixels,
                sample_count,
            )
        return compute_grad_cam(engine.network, pixels, class_weights) * pixels.any(axis=2)

    def compute_ensemble_heatmap(
        self,
        views: list[tuple[Pixels, CropTransform]],
        shape: tuple[int, ...],
        method: Literal["gradcam", "lime"],
        sample_count: int,
    ) -> Heatmap:
        """Average the members' heatmaps in original image coordinates, at `shape`. `views` has one input per member."""
        heatmaps = [
            placement.map_to_frame(
                normalize_heatmap(self.compute_member_heatmap(index, pixels, method, sample_count)), shape
            )
            for index, (pixels, placement) in enumerate(views)
        ]
        return normalize_heatmap(np.mean(heatmaps, axis=0))


def normalize_heatmap(heatmap: Heatmap) -> Heatmap:
    """Scale `heatmap` to a maximum of 1, unless it is all zero."""
    return heatmap / heatmap.max() if heatmap.any() else heatmap
