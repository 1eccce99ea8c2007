"""Seeded augmentation. This is the only module that imports albumentations."""

import random
import warnings
from typing import Any

import albumentations
import numpy as np

from fundus.core.errors import UserError
from fundus.imaging.formats.decode import Pixels
from fundus.training.specs.recipe import AugmentSettings


class Augmenter:
    def __init__(self, augment: AugmentSettings) -> None:
        enabled = {name: arguments for name, arguments in augment.transforms.items() if arguments is not None}
        self._transforms = [_build_transform(name, arguments) for name, arguments in enabled.items()]

    def __call__(self, image: Pixels, seed: int) -> Pixels:
        """The result depends on `image` and `seed` alone, in any dataloader worker."""
        generators = np.random.default_rng(seed), random.Random(seed)
        for transform in self._transforms:
            transform.set_random_state(*generators)
            image = transform(image=image)["image"]
        return image


def _build_transform(name: str, arguments: dict[str, Any]) -> Any:
    if not hasattr(albumentations, name):
        raise UserError(f"augment.transforms.{name}: albumentations has no such transform.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*not valid for transform")  # by itself it only warns
            transform = getattr(albumentations, name)(**arguments)
    except (UserWarning, ValueError, TypeError) as error:
        raise UserError(f"augment.transforms.{name}: {error}") from None
    if isinstance(transform, albumentations.Normalize | albumentations.ToFloat):
        raise UserError(f"augment.transforms.{name}: remove it. The network scales and normalizes its own input.")
    return transform
