"""Run the benchmarks, and print a Markdown table. Use an idle machine."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

from experiments.benchmarks.support.common import BenchmarkContext, suppress_stdout

BENCHMARK_NAMES = [
    "batches",
    "filling",
    "throughput",
    "memory",
    "startup",
    "resampling",
    "intervals",
    "heatmaps",
    "audit",
    "copies",
    "commands",
    "screening",
    "pages",
]

GPU_BENCHMARK_NAMES = ["gpu_commands"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(BENCHMARK_NAMES)} (default: all), or {GPU_BENCHMARK_NAMES[0]}"
    )
    parser.add_argument("--photographs", type=Path, help="a directory of camera originals (default: large phantoms)")
    parser.add_argument("--sheet", type=Path, help="the cohort's label table (default: phantoms)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["FUNDUS_CACHE"] = f"{work_directory}/cache"
        context = BenchmarkContext(Path(work_directory), options.photographs, options.sheet)
        for name in options.names or BENCHMARK_NAMES:
            print(f"\n{name}\n\n{run_benchmark(name, context)}", flush=True)


def run_benchmark(name: str, context: BenchmarkContext) -> str:
    with suppress_stdout():
        header, *rows = import_module(f"experiments.benchmarks.{name}").run_cases(context)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    main()
