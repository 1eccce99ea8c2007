from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fundus.cli.compose import compose
from fundus.core.errors import UserError
from fundus.training.hardware.acceleration import accelerate_forward
from fundus.training.hardware.hardware import Hardware
from tests.helpers import QUICK, capture_cli_error, get_table_overrides


def test_failed_automatic_compilation_falls_back_and_leaves_batch_norm_unchanged(monkeypatch, capsys):
    def compile_without_toolchain(forward):
        def fail(batch):
            forward(batch)
            raise RuntimeError("Failed to find C compiler.")

        return fail

    monkeypatch.setattr(torch, "compile", compile_without_toolchain)
    network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    settings = SimpleNamespace(compile="auto")
    hardware = SimpleNamespace(should_compile=lambda _: True, uses_cuda_graphs=False, settings=settings)
    forward = accelerate_forward(network, network.forward, torch.ones(4, 3), hardware, 10**6)
    assert "without torch.compile: RuntimeError: Failed to find C compiler" in capsys.readouterr().out
    assert not network[1].running_mean.any()
    assert forward(torch.ones(4, 3)).shape == (4, 3)


@pytest.mark.parametrize(("devices", "expected"), [(1, True), (2, False)])
def test_automatic_compilation_avoids_sync_batch_norm(devices, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    hardware = Hardware("cuda", devices, "bf16-mixed", 0, 8, compose("train", []).trainer)
    assert hardware.should_compile(10**6) is expected


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """A driver that lists a card, which torch cannot open."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla T4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)


def test_unusable_gpu_stops_automatic_training(unusable_gpu, sheet, tmp_path):
    message = capture_cli_error(
        "train", *QUICK, *get_table_overrides(sheet), "trainer.accelerator=auto", f"out={tmp_path / 'run'}"
    )
    assert "Tesla T4" in message
    assert "trainer=cpu" in message


def test_unusable_gpu_is_ignored_when_hidden_or_not_requested(unusable_gpu, monkeypatch):
    assert Hardware.from_settings(compose("train", ["trainer=cpu"]).trainer, 16, 0).accelerator == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Hardware.from_settings(compose("train", []).trainer, 16, 0).accelerator == "cpu"


def test_gpu_older_than_the_builds_kernels_is_rejected(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (7, 0))
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_90", "sm_120"])
    with pytest.raises(UserError, match=r"compute capability 7\.0"):
        Hardware.from_settings(compose("train", []).trainer, 16, 0)
