"""Collect rows from every rank."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Columns = tuple[Tensor, ...]


def gather_columns(batches: Sequence[Columns]) -> Columns:
    """Concatenate each column over this rank's batches and then over the ranks, on the CPU."""
    shards: list[Any] = [tuple(torch.cat(column).cpu() for column in zip(*batches, strict=True))]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        own_shard, shards = shards[0], [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(shards, own_shard)
    return tuple(torch.cat(column) for column in zip(*shards, strict=True))


def gather_unique_rows(batches: Sequence[Columns]) -> Columns:
    """The first column holds image indices. Return the others with one row per image, ordered by index."""
    indices, *columns = gather_columns(batches)
    first_rows = np.unique(indices.numpy(), return_index=True)[1]
    return tuple(column[first_rows] for column in columns)
