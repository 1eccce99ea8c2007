"""Select the torch device."""

import ctypes
import platform

import torch

from fundus.core.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_device(accelerator: str) -> torch.device:
    """Resolve `accelerator`: `auto` prefers a GPU, `gpu` requires one, and `cpu` never initializes one."""
    if accelerator != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if accelerator != "cpu" and torch.backends.mps.is_available():
        return torch.device("mps")
    if accelerator == "gpu":
        raise UserError(
            "A GPU was requested, but torch finds no CUDA or MPS device. Check the driver, or select the CPU with "
            "trainer=cpu (training) or device=cpu (inference)."
        )
    _disable_malloc_trimming()
    return torch.device("cpu")


def _disable_malloc_trimming() -> None:
    """Stop glibc from returning large blocks to the kernel, which page-faults every activation in each CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
