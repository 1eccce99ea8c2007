import re
import shutil

import pytest

from experiments.benchmarks.__main__ import BENCHMARK_NAMES, GPU_BENCHMARK_NAMES, run_benchmark
from experiments.benchmarks.support.common import BenchmarkContext
from fundus.launchers.worker import Worker


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUNDUS_CACHE", str(tmp_path_factory.mktemp("cache")))  # some benchmarks clear it
        patch.setattr(Worker, "run", lambda _, work, log: work())  # run the jobs of a sweep in-process
        yield BenchmarkContext(tmp_path_factory.mktemp("bench"), None, tiny=True)


@pytest.mark.parametrize("name", [*BENCHMARK_NAMES, *GPU_BENCHMARK_NAMES])
def test_benchmark_measures_a_number_in_every_row(context, name):
    if name == "pages" and not shutil.which("chromium"):
        pytest.skip("needs chromium")
    _, _, *rows = run_benchmark(name, context).splitlines()
    assert rows
    assert all(re.search(r"\d", "".join(row.split("|")[2:])) for row in rows)
