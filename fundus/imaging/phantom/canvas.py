"""A synthetic normal retina and its drawing primitives. Lengths are in radii of the standard field of view."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

Plane = NDArray[np.float32]
Point = NDArray[np.float64]
Color = tuple[float, float, float]


@dataclass
class Canvas:
    rng: np.random.Generator
    image_size: int  # in pixels
    view_radius: float  # half the image size, in field radii
    temporal_sign: int  # the x direction from disc to fovea: -1 in a right eye, +1 in a left eye

    def __post_init__(self) -> None:
        self.fovea_center = self.rng.normal(0, 0.04, 2) + np.array([0.08 * self.temporal_sign, 0])
        self.disc_center = self.fovea_center + self.rng.normal(0, 0.02, 2) - (0.62 * self.temporal_sign, 0.05)
        self.disc_radius = self.rng.uniform(0.12, 0.15)
        base_color = np.array([185, 90, 45]) * self.rng.uniform(0.85, 1.12) * self.rng.uniform(0.94, 1.06, 3)
        self.image: Plane = (base_color * (0.94 + 0.12 * self.sample_noise(6))[..., None]).astype(np.float32)
        self.blend_color(self.draw_circles([self.fovea_center], 0.14, blur_sigma=0.07), (110, 45, 25), 0.55)
        self.blend_color(self.draw_circles([self.disc_center], self.disc_radius), (240, 170, 100))
        self.blend_color(
            self.draw_circles([self.disc_center], self.disc_radius * self.rng.uniform(0.2, 0.45)), (255, 230, 185)
        )
        self.blend_color(self.draw_polylines(self._generate_vessel_paths(), 0.016), (120, 25, 20), 0.75)

    def sample_noise(self, cell_count: int) -> Plane:
        """Return smooth noise in about [0, 1], interpolated from a grid of `cell_count` cells per axis."""
        coarse = self.rng.random((cell_count, cell_count), np.float32)
        return cv2.resize(coarse, (self.image_size, self.image_size), interpolation=cv2.INTER_CUBIC)

    def sample_points(self, center: Point, sigma: float, count: int) -> list[Point]:
        return list(center + self.rng.normal(0, sigma, (count, 2)))

    def draw_circles(self, centers: list[Point], radius: float, blur_sigma: float = 0.008) -> Plane:
        mask = np.zeros((self.image_size, self.image_size), np.float32)
        for center in centers:
            cv2.circle(mask, self._to_pixel_coordinates(center).tolist(), self._to_pixel_length(radius), 1, -1)
        return self._blur_mask(mask, blur_sigma)

    def draw_polylines(self, paths: list[Point], width: float) -> Plane:
        mask = np.zeros((self.image_size, self.image_size), np.float32)
        cv2.polylines(
            mask, [self._to_pixel_coordinates(path) for path in paths], False, 1, self._to_pixel_length(width * 0.7)
        )
        return self._blur_mask(mask, 0.005)

    def blend_color(self, mask: Plane, color: Color, opacity: float = 1.0) -> Plane:
        """Alpha-blend `color` into the image with the weights `opacity * mask`, and return `mask`."""
        self.image += (opacity * mask)[..., None] * (np.array(color, np.float32) - self.image)
        return mask

    def _generate_vessel_paths(self) -> list[Point]:
        paths = []
        for vertical_sign in (-1, 1):
            for initial_angle, curvature in [(1.35, -0.085), (1.6, -0.06), (2.0, 0.01), (2.6, 0.0)]:
                angles = initial_angle + np.cumsum(self.rng.normal(curvature, 0.09, 26))
                steps = np.c_[self.temporal_sign * np.cos(angles), vertical_sign * np.sin(angles)]
                main_path = self.disc_center + 0.06 * np.sqrt(self.view_radius) * (np.cumsum(steps, axis=0) - steps[0])
                paths.append(main_path)
                for branch_index in (6, 13):
                    branch_steps = self.rng.normal(steps[branch_index] + self.rng.normal(0, 0.6, 2), 0.3, (7, 2))
                    paths.append(main_path[branch_index] + 0.04 * (np.cumsum(branch_steps, axis=0) - branch_steps[0]))
        return paths

    def _to_pixel_coordinates(self, points: Point) -> NDArray[np.int32]:
        return np.rint((points / self.view_radius + 1) * self.image_size / 2).astype(np.int32)

    def _to_pixel_length(self, length: float) -> int:
        return max(1, round(length / self.view_radius * self.image_size / 2))

    def _blur_mask(self, mask: Plane, sigma: float) -> Plane:
        return cv2.GaussianBlur(mask, (0, 0), sigma / self.view_radius * self.image_size / 2)
