import numpy as np
import pytest

from fundus.cli.compose import compose
from fundus.cohort.labels.label import Label
from fundus.cohort.targets import TargetEncoder
from tests.helpers import build_source

NAN = float("nan")
TASKS = {name: compose("train", [f"model={name}"]).model.task for name in ("binary", "ovr", "five_category", "pm")}


def read_cohort(tmp_path, labels, *overrides):
    return build_source(
        tmp_path, "image,label\n" + "".join(f"{index},{label}\n" for index, label in enumerate(labels)), *overrides
    ).read()


@pytest.mark.parametrize(
    ("model", "label", "expected"),
    [
        ("binary", "normal", [0]),
        ("binary", "other|?dr", [1]),
        ("binary", "?dr", "label unknown"),
        ("binary", "", "label unknown"),
        ("binary", "ungradable|dr", "ungradable"),
        ("ovr", "dr|rvo|?amd", [NAN, 1, 0, 0, 1]),
        ("ovr", "cataract", [0, 0, 0, 0, 0]),
        ("ovr", "abnormal", "label unknown"),
        ("five_category", "patchy_2", [0, 0, 1, 0, 0]),
        ("five_category", "dr|rvo", "more than one"),
        ("five_category", "dr|cataract", "outside"),
        ("pm", "diffuse_3", [0, 0, 1, 0, 0]),
        ("pm", "dr|amd", [0, 0, 0, 0, 1]),
        ("pm", "myopia", "not precise"),
    ],
)
def test_label_is_encoded_as_target_or_exclusion_reason(model, label, expected):
    actual = TASKS[model].encode_label(Label.parse(label))
    assert expected in actual if isinstance(expected, str) else np.array_equal(actual, expected, equal_nan=True)


def test_class_without_positives_in_finding_columns_is_masked(tmp_path):
    cohort = build_source(tmp_path, "image,dr,amd\na,1,0\nb,0,0\n", "datamodule.findings=[dr,amd]").read()
    expected = [[NAN, 1, NAN, NAN, NAN], [NAN, 0, NAN, NAN, NAN]]
    assert np.array_equal(
        TargetEncoder.from_cohort(cohort, TASKS["ovr"]).build_matrix(cohort.table), expected, equal_nan=True
    )


def test_unrecognized_finding_masks_classes_without_positives(tmp_path):
    cohort = read_cohort(tmp_path, ["normal", "diabetic retinopathy", "amd"])
    dr = TargetEncoder.from_cohort(cohort, TASKS["ovr"]).build_matrix(cohort.table)[:, 1]
    assert np.array_equal(dr, [0, NAN, 0], equal_nan=True)
