"""`fundus train`, one module for each step. Importing this package does not import torch."""

from fundus.workflows.train.command import train

__all__ = ["train"]
