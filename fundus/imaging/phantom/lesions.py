"""Schematic lesions. Each function draws one finding at a `strength` in [0, 1] and returns its mask."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fundus.imaging.phantom.canvas import Canvas, Plane

_HEMORRHAGE_COLOR = (80, 8, 8)


def _draw_dr(canvas: Canvas, strength: float) -> Plane:
    center = canvas.fovea_center + canvas.rng.uniform(-0.35, 0.35, 2)
    hemorrhages = canvas.blend_color(
        canvas.draw_circles(canvas.sample_points(center, 0.2, 14), 0.04), _HEMORRHAGE_COLOR, strength
    )
    exudates = canvas.blend_color(
        canvas.draw_circles(canvas.sample_points(center, 0.15, 8), 0.035), (255, 235, 90), strength
    )
    return np.maximum(hemorrhages, exudates)


def _draw_amd(canvas: Canvas, strength: float) -> Plane:
    return canvas.blend_color(
        canvas.draw_circles(canvas.sample_points(canvas.fovea_center, 0.08, 16), 0.045, blur_sigma=0.015),
        (240, 200, 80),
        strength,
    )


def _draw_erm(canvas: Canvas, strength: float) -> Plane:
    angles = canvas.rng.uniform(0, 2 * np.pi, 18)
    folds = [canvas.fovea_center + np.outer([0.06, 0.34], [np.cos(angle), np.sin(angle)]) for angle in angles]
    return canvas.blend_color(canvas.draw_polylines(folds, 0.025), (215, 215, 205), strength)


def _draw_glaucoma(canvas: Canvas, strength: float) -> Plane:
    return canvas.blend_color(
        canvas.draw_circles([canvas.disc_center], canvas.disc_radius * (0.5 + 0.45 * strength)), (255, 250, 235)
    )


def _draw_rvo(canvas: Canvas, strength: float) -> Plane:
    angles = canvas.rng.choice([-1, 1]) * canvas.rng.uniform(0.35, 1.15, 30)
    flame_hemorrhages = [
        canvas.disc_center + np.outer([start, start + 0.2], [canvas.temporal_sign * np.cos(angle), np.sin(angle)])
        for angle, start in zip(angles, canvas.rng.uniform(0.2, 0.7, 30), strict=True)
    ]
    return canvas.blend_color(canvas.draw_polylines(flame_hemorrhages, 0.05), _HEMORRHAGE_COLOR, strength)


def _draw_cataract(canvas: Canvas, strength: float) -> Plane:
    return canvas.blend_color(
        np.ones((canvas.image_size, canvas.image_size), np.float32), (175, 140, 105), 0.85 * strength
    )


def _draw_tessellation(canvas: Canvas, strength: float) -> Plane:
    stripes = np.clip(4 * (canvas.sample_noise(round(30 * canvas.view_radius)) - 0.5), 0, 1)
    return canvas.blend_color(
        stripes * canvas.draw_circles([canvas.fovea_center], 0.75, blur_sigma=0.03), (95, 40, 30), 0.8 * strength
    )


def _draw_diffuse_atrophy(canvas: Canvas, strength: float, stage: int) -> Plane:
    center = canvas.disc_center + (canvas.fovea_center - canvas.disc_center) * stage / 5
    area = canvas.draw_circles([center], 0.14 + 0.11 * stage + canvas.rng.normal(0, 0.02), blur_sigma=0.04)
    return canvas.blend_color(area, (235, 195, 125), 0.3 + 0.5 * strength)


def _draw_patchy_atrophy(canvas: Canvas, strength: float, stage: int) -> Plane:
    patches = canvas.draw_circles(canvas.sample_points(canvas.fovea_center, 0.2, 2 * stage - 1), 0.08 + 0.02 * stage)
    return canvas.blend_color(patches, (245, 235, 215), 0.4 + 0.6 * strength)


def _draw_pigmented_scar(canvas: Canvas, strength: float) -> Plane:
    return canvas.blend_color(
        canvas.draw_circles([canvas.rng.uniform(-0.45, 0.45, 2)], 0.16, blur_sigma=0.02), (35, 40, 35), strength
    )


def _draw_shadow(canvas: Canvas, strength: float) -> Plane:
    """The shadow covers most of the field."""
    return canvas.blend_color(
        canvas.draw_circles([canvas.fovea_center], 0.85 * canvas.view_radius, blur_sigma=0.1), (45, 25, 18), 0.97
    )


LESION_PAINTERS: dict[str, Callable[[Canvas, float], Plane]] = {
    "tessellated": _draw_tessellation,
    **{f"diffuse_{stage}": partial(_draw_diffuse_atrophy, stage=stage) for stage in range(1, 5)},
    **{f"patchy_{stage}": partial(_draw_patchy_atrophy, stage=stage) for stage in range(1, 5)},
    "amd": _draw_amd,
    "dr": _draw_dr,
    "erm": _draw_erm,
    "glaucoma": _draw_glaucoma,
    "rvo": _draw_rvo,
    "other": _draw_pigmented_scar,
    "cataract": _draw_cataract,
    "ungradable": _draw_shadow,
}
