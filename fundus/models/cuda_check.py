"""Detect an NVIDIA GPU that the installed torch cannot use."""

import os
import re
import shutil
import subprocess

import torch

from fundus.core.errors import UserError


def require_usable_gpu() -> None:
    """Raise if this process was given an NVIDIA GPU that torch cannot use. Pass if it has no such GPU."""
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        built_capabilities = [
            int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
        ]
        if not built_capabilities or 10 * major + minor >= min(built_capabilities):
            return
        cause = f"it has no kernels for compute capability {major}.{minor}. An older CUDA build has them"
    elif gpu_name := _find_nvidia_gpu():
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        cause = f"it {build}, and cannot open {gpu_name}. The build's CUDA version must not exceed nvidia-smi's"
    else:
        return
    raise UserError(
        f"torch {torch.__version__} cannot use this machine's NVIDIA GPU: {cause}.\n"
        "Install torch and torchvision for a matching CUDA version with the command at pytorch.org/get-started, "
        "adding --force-reinstall, or update the driver. To train on the CPU, give trainer=cpu."
    )


def _find_nvidia_gpu() -> str | None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    is_unallocated = "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ
    if is_hidden or is_unallocated or not (program := shutil.which("nvidia-smi")):
        return None
    result = subprocess.run([program, "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return result.stdout.partition("\n")[0].strip() if result.returncode == 0 else None
