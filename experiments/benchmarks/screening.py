"""Whole `fundus predict` processes: against a plain script, from a cold start, and on 100 times as many files."""

import os
import uuid
from pathlib import Path

import cv2

from experiments.benchmarks.memory import measure_usage
from experiments.benchmarks.support.common import FUNDUS_SCRIPT, BenchmarkContext, Rows, measure_median_seconds
from fundus.cli.compose import compose
from fundus.inference.bundle import Bundle
from fundus.workflows.export import export

_BASELINE_SCRIPT = Path(__file__).parent / "support/plain_screening.py"
_BASELINE_ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "THP_MEM_ALLOC_ENABLE"}


def export_bundle(bundle: Path) -> Path:
    return export(compose("export", [f"bundle={bundle}", f"out={bundle.with_name('exported')}"]))


def build_predict_arguments(context: BenchmarkContext, bundle: Path, images: Path) -> list[str]:
    return ["predict", f"bundle={bundle}", f"images={images}", f"out={context.work_directory / uuid.uuid4().hex}"]


def time_against_baseline(context: BenchmarkContext, bundle: Path, image_count: int) -> list[float]:
    member, images = Bundle.load(bundle).members[0], context.link_copies(context.originals, image_count)
    baseline_arguments = [
        member.architecture.name,
        member.preprocess.size,
        images,
        context.work_directory / "baseline.csv",
    ]
    return measure_median_seconds(
        lambda: context.run_script(FUNDUS_SCRIPT, *build_predict_arguments(context, bundle, images)),
        lambda: context.run_script(_BASELINE_SCRIPT, *baseline_arguments, environment=_BASELINE_ENVIRONMENT),
        round_count=context.scale_count(3, 1) if image_count == 1 else 1,
        warm_up=False,
    )


def run_cases(context: BenchmarkContext) -> Rows:
    yield "Case", "fundus", "Baseline", "Ratio"
    models = [("ResNet-50 at 512", ["backbone=resnet50", "preprocess.size=512"]), ("the default model", [])]
    for index, (model, overrides) in enumerate(context.select_cases(models)):
        bundle = context.train_bundle(f"screening-{index}", *overrides)
        exported_bundle = export_bundle(bundle)
        cases = [(f"500 photographs, {model}", bundle, 500), (f"One photograph, {model}, exported", exported_bundle, 1)]
        for title, case_bundle, image_count in context.select_cases(cases):
            seconds, baseline_seconds = time_against_baseline(context, case_bundle, image_count)
            yield title, f"{seconds:.1f} s", f"{baseline_seconds:.1f} s", f"{baseline_seconds / seconds:.1f}"
    smoke_bundle = exported_bundle if context.tiny else export_bundle(context.train_bundle("smoke", "experiment=smoke"))
    yield from measure_memory(context, smoke_bundle)


def measure_memory(context: BenchmarkContext, bundle: Path) -> Rows:
    files = [
        context.save_jpeg(f"small-{path.stem}", cv2.resize(cv2.imread(str(path)), (64, 64)))
        for path in context.originals[:40]
    ]
    for file in files[4:]:  # 90% of the files are truncated, to save time
        file.write_bytes(file.read_bytes()[:700])
    directories = [
        context.link_copies(files, context.scale_count(count)) for count in context.select_cases([1_000, 100_000])
    ]
    megabytes = [measure_usage(build_predict_arguments(context, bundle, images)).megabytes for images in directories]
    small, large = megabytes[0], megabytes[-1]
    yield "Memory for 100,000 files against 1,000", f"{large:.0f} MB", f"{small:.0f} MB", f"{large / small:.2f}"
