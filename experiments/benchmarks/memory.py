"""Peak anonymous memory of a whole `fundus train`, including its workers. Linux only."""

import contextlib
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from experiments.benchmarks.support.common import FUNDUS_SCRIPT, BenchmarkContext, Rows, run_in_process
from fundus.imaging.cache import PixelCache


class ResourceUsage(NamedTuple):
    megabytes: float
    seconds: float


def measure_anonymous_bytes(process: psutil.Process) -> int:
    byte_count = 0
    with contextlib.suppress(psutil.Error, OSError):
        for member in [process, *process.children(recursive=True)]:
            rollup = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            byte_count += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return byte_count


def measure_usage(arguments: list[str], in_process: bool = False) -> ResourceUsage:
    """Run `fundus` with `arguments`. With `in_process`, memory is that of this process after the command."""
    start, peak_bytes = time.perf_counter(), 0
    if in_process:
        run_in_process(FUNDUS_SCRIPT, *arguments)
        return ResourceUsage(measure_anonymous_bytes(psutil.Process()) / 1e6, time.perf_counter() - start)
    process = psutil.Popen([FUNDUS_SCRIPT, *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_bytes = max(peak_bytes, measure_anonymous_bytes(process))
        time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, [FUNDUS_SCRIPT, *arguments])
    return ResourceUsage(peak_bytes / 1e6, time.perf_counter() - start)


def measure_training(context: BenchmarkContext, image_count: int) -> ResourceUsage:
    PixelCache().delete_contents()
    model = ["experiment=smoke", "trainer=cpu", "trainer.max_epochs=1", "preprocess.size=64", *context.model_overrides]
    data = [
        *context.create_phantoms(image_count),
        "datamodule.batch_size=64",
        f"datamodule.num_workers={context.scale_count(2, 0)}",
    ]
    return measure_usage(["train", *model, *data, f"out={context.work_directory}/memory-{image_count}"], context.tiny)


def run_cases(context: BenchmarkContext) -> Rows:
    usages = [
        measure_training(context, context.scale_count(count, 60)) for count in context.select_cases([5_000, 50_000])
    ]
    small, large = usages[0], usages[-1]
    yield "One epoch at 64 pixels, two workers", "50,000 images", "5,000 images", "Ratio"
    yield (
        "Peak memory, MB",
        f"{large.megabytes:.0f}",
        f"{small.megabytes:.0f}",
        f"{large.megabytes / small.megabytes:.2f}",
    )
    yield "Seconds", f"{large.seconds:.0f}", f"{small.seconds:.0f}", f"{large.seconds / small.seconds:.1f}"
