"""Ambiguous patient ids stop the command, and each fix that the message names works."""

import uuid
from itertools import product

import numpy as np
import pandas as pd
import pytest

from fundus.cli.compose import compose
from fundus.cohort.tabular.id_validation import validate_joined_ids
from fundus.core.errors import UserError
from tests.helpers import build_source, create_empty_files, get_table_overrides

NUMBERED_IDS = [str(number // 2 + 1) for number in range(20)]


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    """Return a function that reads a table's text. Hydra composes the settings only once."""
    directory = tmp_path_factory.mktemp("ids")
    datamodule = build_source(directory, "")

    def read_cohort(text, **settings):
        datamodule.path.write_text(text, "utf-8")
        return datamodule.model_copy(update=settings).read()

    return read_cohort


def format_ids(patient_ids):
    return "image\tpatient\tlabel\n" + "".join(f"{n}.jpg\t{value}\tdr\n" for n, value in enumerate(patient_ids))


def format_names(names):
    return "image,label\n" + "".join(f"{name}.jpg,dr\n" for name in names)


def get_patients(cohort):
    return list(cohort.table.sort_index()["patient"])


@pytest.mark.parametrize("pair", [("000123", "123"), ("P07", "p7"), ("1,234", "1234"), ("'0123", "123.0")])
def test_two_spellings_of_an_id_stop_until_resolved(read_text, pair):
    with pytest.raises(UserError, match=r"(?s)row 3.*leading zeros.*id_format=ignore_zeros"):
        read_text(format_ids(pair))
    merged = get_patients(read_text(format_ids(pair), id_format="ignore_zeros"))
    assert merged[0].lower() == merged[1].removesuffix(".0")
    assert get_patients(read_text(format_ids(pair), id_format="verbatim")) == list(pair)


@pytest.mark.parametrize(
    ("damaged_ids", "cause"),
    [
        (["4.40301E+17"], "exponent"),
        (["4,4E+11"], "exponent"),
        (["440301198802035000", "440301197511247000"], "trailing zeros"),
        (["440301000000", "440307000000"], "trailing zeros"),
        (["03-Feb"], "dates"),
    ],
)
def test_ids_converted_by_a_spreadsheet_stop(read_text, damaged_ids, cause):
    with pytest.raises(UserError, match=f"row 22: .*{cause}"):
        read_text(format_ids(NUMBERED_IDS + damaged_ids))


def test_workbook_number_beyond_float_precision_stops(tmp_path):
    rows = {"image": ["a.jpg"], "patient": [440301198802035123.0], "label": ["dr"]}
    pd.DataFrame(rows).to_excel(tmp_path / "labels.xlsx", index=False)
    with pytest.raises(UserError, match="exponent"):
        compose("train", get_table_overrides(tmp_path / "labels.xlsx")).datamodule.read()


@pytest.mark.parametrize("value", ["", "N/A", "n.a.", "Unknown", "#REF!", "?", "-1", "unbekannt", "不详", "0", "99999"])
def test_missing_ids_stop_until_resolved(read_text, value):
    text = format_ids(NUMBERED_IDS + [value] * 5)
    with pytest.raises(UserError, match=r"(?s)row 22: 5 of 25 rows.*missing_ids=exclude.*missing_ids=separate"):
        read_text(text)
    expected_images = [f"{number}.jpg" for number in range(20, 25)]
    assert sorted(read_text(text, missing_ids="exclude").excluded["image"]) == expected_images
    assert get_patients(read_text(text, missing_ids="separate")) == NUMBERED_IDS + expected_images


@pytest.mark.parametrize(
    ("id_format", "value"),
    [
        ("{:08x}", "unbekannt"),
        ("{:08x}", "未知"),
        ("P{}", "P0000"),
        ("123-45-{}", "000-00-0000"),
        ("{}", "1111111111"),
        ("{}", "1234567890"),
        ("{}", "TEMP1"),
    ],
)
def test_unusual_id_on_many_rows_is_a_placeholder(read_text, id_format, value):
    numbers = np.random.default_rng(0).integers(10**9, 2**32, 30).repeat(2)
    with pytest.raises(UserError, match=f"8 placeholder '{value}'"):
        read_text(format_ids([*map(id_format.format, numbers), *[value] * 8]))


@pytest.mark.parametrize(
    ("column", "valid_values", "mixed_values"),
    [("sex", ["F"] * 10 + ["M"] * 2, ["F", "M"] * 6), ("age", [*range(50, 61), 999], range(25, 85, 5))],
)
def test_id_with_the_demographics_of_several_people_is_a_placeholder(read_text, column, valid_values, mixed_values):
    def format_table(values):
        rows = pd.DataFrame({"patient": NUMBERED_IDS + ["47"] * 12, column: [valid_values[0]] * 20 + list(values)})
        return rows.assign(label="dr").to_csv(index_label="image")

    assert get_patients(read_text(format_table(valid_values))).count("47") == 12
    with pytest.raises(UserError, match="12 placeholder '47'"):
        read_text(format_table(mixed_values))


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        (["P-12", "p12"], "separators"),
        (["P 012", "P_12"], "separators"),
        (["123-45-0001", "123450001"], "separators"),
        (["12_L", "12_R"], "the eye"),
        (["OD12", "OS12"], "the eye"),
        (["12", "12 (left)"], "the eye"),
    ],
)
def test_two_ids_of_one_patient_stop(read_text, pair, cause):
    with pytest.raises(UserError, match=f"row 3: .*differ only in {cause}"):
        read_text(format_ids(pair))
    assert get_patients(read_text(format_ids(pair), id_format="verbatim")) == pair


def test_site_letters_are_not_eyes(read_text):
    text = "image,patient,eye,label\na,L1,OD,dr\nb,L1,OS,dr\nc,R1,OD,dr\nd,R1,OS,dr\n"
    assert get_patients(read_text(text)) == ["L1", "L1", "R1", "R1"]


def test_valid_ids_are_kept(read_text):
    rng = np.random.default_rng(0)
    for patient_ids in [
        [str(number) for number in range(1000)],
        [f"{number // 2:05}" for number in range(200)],
        [rng.bytes(3).hex() + "e1" for _ in range(500)],
        [str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(200)],
        [str(number) for number in rng.integers(10**15, 10**16, 500)],
        ["Nash", "Nash", "Noble", "OCT-12", "OCT-13"],
        ["1-12", "11-2", "12K", "12L", "12R"],
        [f"P{number // 2:04}" for number in range(2500)],
        [*NUMBERED_IDS, "Smith", "Smith", *["77"] * 30],
    ]:
        assert get_patients(read_text(format_ids(patient_ids))) == patient_ids


def test_footer_is_excluded_rather_than_taken_for_a_missing_id(tmp_path):
    create_empty_files(tmp_path, "a.jpg")
    cohort = build_source(tmp_path, "image,patient,dr\na.jpg,1,1\nTotal,,1\n", "datamodule.findings=[dr]").read()
    assert list(cohort.excluded["image"]) == ["Total"]


@pytest.mark.parametrize("path_pattern", [None, "{patient}_{eye}"])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["5_20230101_101500_OD", "5_20230101_101630_OS"], "pair no two"),
        (["5_0001_OD", "5_0002_OS"], "pair no two"),
        (["5_2023-01-01_OD", "5_2023-01-01_OS", "5_2024-02-03_OD"], "include a date"),
        (["5_visit1_OD", "5_visit1_OS", "5_visit2_OD"], "include a date, a visit"),
    ],
)
def test_inferred_ids_that_identify_an_acquisition_stop(read_text, names, cause, path_pattern):
    with pytest.raises(UserError, match=cause):
        read_text(format_names(names), path_pattern=path_pattern)
    assert set(get_patients(read_text(format_names(names), path_pattern="{patient}_*"))) == {"5"}


@pytest.mark.parametrize(
    "name_format",
    [
        "{patient}_{index:04}_{eye}",
        "{index:04}-{patient}-{eye}",
        "{patient}_240312_09{index:02}_{eye}",
        "{patient}_24031{visit}_{eye}",
        "{patient}_{visit}_{eye}",
    ],
)
def test_inferred_ids_with_a_counter_stop_although_some_images_pair(read_text, name_format):
    images = product(range(1, 13), (1, 2), ("OD", "OS"))
    names = [
        name_format.format(patient=patient, visit=visit, eye=eye, index=max(index, 1))
        for index, (patient, visit, eye) in enumerate(images)
    ]
    with pytest.raises(UserError, match="would be two patients"):
        read_text(format_names(names))


@pytest.mark.parametrize(
    "id_format", ["{number}", "site{site}_{number}", "{site}_1001{number:02}", "2024031{site}_{number}x"]
)
@pytest.mark.parametrize("paired_count", [2, 60])
def test_valid_inferred_ids_are_kept(read_text, id_format, paired_count):
    patient_ids = [id_format.format(site=number % 3, number=number) for number in range(60)]
    names = [f"{value}_OD" for value in patient_ids] + [f"{value}_OS" for value in patient_ids[:paired_count]]
    assert get_patients(read_text(format_names(names))) == patient_ids + patient_ids[:paired_count]


@pytest.mark.parametrize("numbered_count", [0, 10])
def test_constant_prefix_as_an_id_names_the_pattern(read_text, numbered_count):
    names = [f"{f'S{number // 2}' if number < numbered_count else 'IMG'}_OD_{number + 1}" for number in range(40)]
    with pytest.raises(UserError, match=r"datamodule\.patient_pattern reads .*'IMG'") as error:
        read_text(format_names(names))
    assert "columns.patient" not in str(error.value)
    names = [f"IMG_{eye}_{number}" for number in (1, 2) for eye in ("OD", "OS")]
    assert get_patients(read_text(format_names(names), path_pattern="*_{eye}_{patient}")) == ["1", "1", "2", "2"]


def test_inferred_ids_are_validated_in_class_directories(tmp_path):
    create_empty_files(tmp_path, "dr/1_left.jpg", "dr/._1_left.jpg", "normal/2_right.jpg")
    overrides = ["datamodule=folders", f"datamodule.path={tmp_path}"]
    with pytest.raises(UserError, match=r"(?s)pair no two of 2 images.*id_format=verbatim"):
        compose("train", overrides).datamodule.read()
    assert get_patients(compose("train", [*overrides, "datamodule.id_format=verbatim"]).datamodule.read()) == ["1", "2"]


def test_ignore_zeros_joins_table_ids_to_file_names(tmp_path):
    create_empty_files(tmp_path, "007_OD.jpg")
    overrides = ["datamodule.path_pattern={patient}_{eye}", "datamodule.id_format=ignore_zeros"]
    cohort = build_source(tmp_path, "patient,eye,label\n7,OD,dr\n", *overrides).read()
    assert list(cohort.table["image"]) == ["007_OD.jpg"]


def test_joined_cohorts_must_spell_an_id_alike():
    validate_joined_ids(pd.DataFrame({"patient": ["007", "7", "7"], "_cohort": ["north", "north", "south"]}))
    validate_joined_ids(pd.DataFrame({"patient": ["site/21", "site2/1"], "_cohort": ["site", "site2"]}))
    with pytest.raises(UserError, match=r"own_ids=\[south\]"):
        validate_joined_ids(pd.DataFrame({"patient": ["007", "7"], "_cohort": ["north", "south"]}))
    with pytest.raises(UserError, match="differ only in separators"):
        validate_joined_ids(pd.DataFrame({"patient": ["P-7", "P7"], "_cohort": ["north", "south"]}))
