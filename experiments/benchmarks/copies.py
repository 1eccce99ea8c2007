"""The recall of `fundus check` for transformed copies of images and for second views of an eye."""

import cv2
import numpy as np
import pandas as pd

from experiments.benchmarks.support.common import BenchmarkContext, Rows
from fundus.cli.compose import compose
from fundus.workflows.check import check

_COPY_COUNT = 500
_TRANSFORMS = ["resized", "JPEG quality 60", "mirrored", "color shifted"]


def encode_transformed(image: np.ndarray, transform: str, rng: np.random.Generator) -> bytes:
    if transform == "resized":
        scale = rng.choice([0.5, 0.75, 1.5, 2])
        image = cv2.resize(
            image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        )
    if transform == "mirrored":
        image = image[:, ::-1]
    if transform == "color shifted":
        image = 255 * (image / 255) ** rng.uniform(0.8, 1.25) * rng.uniform(0.8, 1.2, 3) + rng.uniform(-15, 15, 3)
    quality = 60 if transform == "JPEG quality 60" else 95
    return cv2.imencode(".jpg", image.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def run_cases(context: BenchmarkContext) -> Rows:
    """Every image is given its own patient id."""
    overrides = context.create_phantoms(12) if context.tiny else context.cohort_overrides
    table = compose("check", [*overrides, "out=unused"]).datamodule.read_unlabeled().table
    rng = np.random.default_rng(7)
    eye_by_path = dict(zip(table["_path"], table["patient"] + " " + table.get("eye", table["image"]), strict=True))
    copies = pd.DataFrame({"original": rng.choice(table["_path"], min(_COPY_COUNT, len(table)), replace=False)})
    copies["transform"] = np.resize(_TRANSFORMS, len(copies))
    copies["copy"] = [str(context.work_directory / f"copy-{index}.jpg") for index in copies.index]
    for original, transform, copy in copies.to_numpy():
        with open(copy, "wb") as file:
            file.write(encode_transformed(cv2.imread(original), transform, rng))

    def find_reported_pairs(name: str, images: list[str]) -> set[frozenset[str]]:
        rows = pd.DataFrame({"image": images, "patient": range(len(images)), "label": "normal"})
        rows.to_csv(context.work_directory / f"{name}.csv")
        overrides = [
            "datamodule=table",
            f"datamodule.path={context.work_directory / name}.csv",
            f"out={context.work_directory / name}",
        ]
        duplicates = pd.read_csv(check(compose("check", overrides)) / "duplicates.csv")
        return set(map(frozenset, duplicates[["image_a", "image_b"]].to_numpy()))

    reported_pairs = find_reported_pairs("copies", [*eye_by_path, *copies["copy"]])
    copies["is_detected"] = [frozenset(pair) in reported_pairs for pair in copies[["original", "copy"]].to_numpy()]
    yield "Pairs", "Detected", "Total"
    for transform, rows in [*copies.groupby("transform", sort=False), ("All copies", copies)]:
        yield transform, rows["is_detected"].sum(), len(rows)
    paths_by_eye = pd.Series(list(eye_by_path)).groupby(list(eye_by_path.values())).agg(list)
    view_pairs = {frozenset(paths) for paths in paths_by_eye if len(paths) == 2}
    if view_pairs:
        reported_pairs = find_reported_pairs("views", list(eye_by_path))
        yield "Two views of one eye", len(view_pairs & reported_pairs), len(view_pairs)
        yield "Other reported pairs", len(reported_pairs - view_pairs), ""
