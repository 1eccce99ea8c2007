"""Speed up a training step's forward and backward passes with `torch.compile` and CUDA graphs.

Each automatic choice is first tried on a blank batch, and is dropped if it fails, so it cannot fail a run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fundus.core.console import print_message
from fundus.training.hardware.hardware import Hardware

Forward = Callable[[Tensor], Tensor]

# A CUDA graph keeps its activations allocated, so validation needs memory beside them.
_MAX_GRAPH_MEMORY_FRACTION = 1 / 3


class _ForwardModule(nn.Module):
    """Exposes the parameters that `function` uses to `make_graphed_callables`."""

    def __init__(self, owner: nn.Module, function: Forward) -> None:
        super().__init__()
        self.weights, self.function = nn.ParameterList(owner.parameters()), function

    def forward(self, pixels: Tensor) -> Tensor:
        return self.function(pixels)


def accelerate_forward(
    owner: nn.Module, forward: Forward, blank_batch: Tensor, hardware: Hardware, step_count: int
) -> Forward:
    """Return an equivalent of `forward` for batches shaped like `blank_batch`.

    `owner` holds the parameters and is in its training mode. Call this under the training step's autocast.
    """
    with _restore_buffers(owner):
        if hardware.should_compile(step_count):
            torch.compiler.reset()  # after eight networks in one process, dynamo would silently stop compiling
            compiled = torch.compile(forward)
            if hardware.settings.compile is True or _try_step("torch.compile", owner, compiled, blank_batch):
                forward = compiled
        if hardware.uses_cuda_graphs and _is_capturable(owner, forward, blank_batch):
            module = _ForwardModule(owner, forward)
            torch.cuda.make_graphed_callables(module, (blank_batch,), num_warmup_iters=1, allow_unused_input=True)
            forward = module.forward
    return forward


def _is_capturable(owner: nn.Module, forward: Forward, blank_batch: Tensor) -> bool:
    """A graph cannot hold a step that synchronizes with the host, and a failed capture cannot be undone."""
    _run_step(owner, forward, blank_batch)  # lazy initialization and cuDNN's search may synchronize
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        asynchronous = _try_step("CUDA graphs", owner, forward, blank_batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    total_memory = torch.cuda.get_device_properties(blank_batch.device).total_memory
    return asynchronous and torch.cuda.max_memory_allocated() < _MAX_GRAPH_MEMORY_FRACTION * total_memory


def _try_step(technique: str, owner: nn.Module, forward: Forward, batch: Tensor) -> bool:
    try:
        _run_step(owner, forward, batch)
    except Exception as error:  # the compiler and its toolchain raise many types
        print_message(
            f"Training without {technique}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        )
        return False
    return True


def _run_step(owner: nn.Module, forward: Forward, batch: Tensor) -> None:
    trainable = [parameter for parameter in owner.parameters() if parameter.requires_grad]
    torch.autograd.grad(forward(batch).sum(), trainable, allow_unused=True)


@contextmanager
def _restore_buffers(module: nn.Module) -> Iterator[None]:
    """Undo what trial steps do to BatchNorm's running statistics."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    yield
    for buffer, value in saved:
        buffer.data.copy_(value)
