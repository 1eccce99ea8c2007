"""Schedules: the factor on the optimizer's learning rate at `epoch`, which runs from 0 to `epochs` in fractions."""

import math


def constant(epoch: float, epochs: int) -> float:
    return 1.0


def one_cycle(epoch: float, epochs: int, warmup: float = 0.15) -> float:
    """Linear warmup over the share `warmup` of the stage, then cosine decay to 0."""
    progress = epoch / epochs
    if progress < warmup:
        return 0.04 + 0.96 * progress / warmup
    return (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2


def step_decay(epoch: float, epochs: int, every: float, factor: float) -> float:
    return factor ** (epoch // every)
