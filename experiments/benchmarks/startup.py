"""The latency of `--help` and of a config error, against `import lightning`."""

import subprocess
import sys
from functools import partial

from experiments.benchmarks.support.common import FUNDUS_SCRIPT, BenchmarkContext, Rows, measure_median_seconds


def run_cases(context: BenchmarkContext) -> Rows:
    commands = context.select_cases(["train trainer.max_epoch=1", "train --help", "--help"])
    baseline = "pass" if context.tiny else "import lightning"
    command_lines = [
        [sys.executable, "-c", baseline],
        *([FUNDUS_SCRIPT, *command.split()] for command in commands),
    ]
    import_seconds, *durations = measure_median_seconds(
        *(partial(subprocess.run, command_line, capture_output=True) for command_line in command_lines),
        round_count=context.scale_count(3, 1),
        warm_up=not context.tiny,
    )
    yield "Seconds", "fundus", "`import lightning`", "Fraction"
    for command, seconds in zip(commands, durations, strict=True):
        yield f"`fundus {command}`", f"{seconds:.2f}", f"{import_seconds:.2f}", f"{seconds / import_seconds:.2f}"
