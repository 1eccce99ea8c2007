"""Render a synthetic retina with a simulated camera."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fundus.imaging.formats.decode import Pixels
from fundus.imaging.phantom.canvas import Canvas
from fundus.imaging.phantom.lesions import LESION_PAINTERS

Camera = Literal["a", "b"]
View = Literal["ordinary", "ultra_wide"]

# (color gain, vignetting, image height / width). Camera b clips the top and bottom of the field.
_CAMERAS = {"a": ((1.0, 1.0, 1.0), 0.25, 1.0), "b": ((0.8, 1.05, 1.35), 0.45, 0.82)}
# (view radius in standard field radii, field height / width, color gain)
_VIEWS = {"ordinary": (1.06, 1.0, (1.0, 1.0, 1.0)), "ultra_wide": (2.2, 0.76, (0.75, 1.25, 0.2))}


@dataclass(frozen=True)
class Phantom:
    image: Pixels
    field: NDArray[np.bool_]
    lesions: dict[str, NDArray[np.bool_]]


def draw(
    findings: Collection[str] = (),
    *,
    seed: int | Sequence[int] = 0,
    eye: str = "right",
    camera: Camera = "a",
    view: View = "ordinary",
    side: int = 256,
    strength: float = 1.0,
) -> Phantom:
    """Render a phantom that is `side` pixels wide. The underlying retina depends on `seed`, not on `findings`."""
    (gain, vignette, frame_aspect), (view_radius, field_aspect, tint) = _CAMERAS[camera], _VIEWS[view]
    rng = np.random.default_rng(seed)
    noise = 2 * rng.standard_normal((side, side, 1), np.float32)
    canvas = Canvas(rng, side, view_radius, temporal_sign=1 if eye == "left" else -1)
    soft_masks = {
        name: draw_lesion(canvas, strength) for name, draw_lesion in LESION_PAINTERS.items() if name in findings
    }

    axis = np.linspace(-1.06, 1.06, side, dtype=np.float32)
    radius = np.hypot(axis, axis[:, None] / field_aspect)
    field_mask = radius <= 1
    illumination = (1 - vignette * radius**2)[..., None] * np.multiply(gain, tint, dtype=np.float32)
    image = ((canvas.image * illumination + noise) * field_mask[..., None]).clip(0, 255).astype(np.uint8)
    margin = round(side * (1 - frame_aspect) / 2)
    rows = slice(margin, side - margin)
    lesion_masks = {name: ((mask > 0.25) & field_mask)[rows] for name, mask in soft_masks.items()}
    return Phantom(image[rows], field_mask[rows], lesion_masks)
