import pytest

from fundus.cli.compose import compose
from fundus.cohort.sources.source import exclude_duplicate_rows
from fundus.core.errors import UserError
from fundus.core.tables import write_csv
from tests.helpers import build_source, read_text_table

CLEAN_TABLE = "image,patient,label\na.jpg,007,normal\nb.jpg,6,dr|erm\nc.jpg,8,None\nd.jpg,9,\n"
EXPECTED_ROWS = [["a.jpg", "007", "normal"], ["b.jpg", "6", "dr|erm"], ["c.jpg", "8", "none"], ["d.jpg", "9", ""]]


def get_rows(cohort):
    return cohort.table[["image", "patient", "label"]].sort_values("image").to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_TABLE,
        CLEAN_TABLE.replace(",", ";"),
        CLEAN_TABLE.replace(",", "\t"),
        "\ufeff" + CLEAN_TABLE.replace("\n", "\r\n"),
        "Eye clinic, export of March\n\n" + CLEAN_TABLE,
        CLEAN_TABLE.replace("\n", "\n,,\n\n"),
        CLEAN_TABLE.replace("\n", ",,\n"),
        CLEAN_TABLE.replace("image,patient,label", " Image , PATIENT,Label").replace("dr|erm", " ERM | Dr "),
    ],
)
def test_table_format_does_not_change_the_rows(tmp_path, text):
    assert get_rows(build_source(tmp_path, text).read()) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.jpg,dr\n", "datamodule.columns.image"),
        ("image,patient,dr\na.jpg,1,1\n", "datamodule.findings"),
        ("image,label\n", "no rows"),
        ("", "no column named"),
        ("image,label\na.jpg,dr\nb.jpg,dr,amd\n", "row 3"),
        ('image,label\na.jpg,"dr\nb.jpg,amd\n', "quote"),
        ("image,label,Label\na.jpg,dr,amd\n", "more than one column"),
        ("image,Patient ID,label\na.jpg,1,dr\n", "datamodule.columns.patient=patient id"),
        ("image,label\né.jpg,dr\n".encode("cp1252"), "datamodule.encoding"),
    ],
)
def test_malformed_table_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        build_source(tmp_path, text).read()


def test_columns_and_findings_are_renamed(tmp_path):
    text = "File name,MRN,dx,age\na.jpg,1,No DR,50\nb.jpg,2,mild|AMD,60\nc.jpg,3,010,70\n"
    renames = ["datamodule.columns.image=File name", "datamodule.columns.patient=MRN", "datamodule.columns.label=dx"]
    cohort = build_source(tmp_path, text, *renames, "datamodule.label_map={No DR: normal, mild:normal, 010: no}").read()
    assert get_rows(cohort) == [["a.jpg", "1", "normal"], ["b.jpg", "2", "amd"], ["c.jpg", "3", "no"]]
    assert list(cohort.table["age"]) == ["50", "60", "70"]


def test_label_map_is_read_from_a_file(tmp_path):
    (tmp_path / "map.yaml").write_text("0: normal\nno: normal\n1: dr\n")
    text = "image,label\na,0\nb,No\nc,1\n"
    cohort = build_source(tmp_path, text, f"datamodule.label_map={tmp_path / 'map.yaml'}").read()
    assert list(cohort.table["label"]) == ["normal", "normal", "dr"]


def test_blank_finding_cell_is_unknown(tmp_path):
    text = "image,DR,amd,unused\na,1,0,1\nb,0,0,1\nc,0,,1\nd,yes,,0\n"
    cohort = build_source(tmp_path, text, "datamodule.findings=[DR,amd]").read()
    assert list(cohort.table["label"]) == ["dr", "normal", "?amd", "dr|?amd"]
    with pytest.raises(UserError, match="row 3: column 'dr' holds '2'"):
        build_source(tmp_path, "image,dr\na,1\nb,2\n", "datamodule.findings=[dr]").read()


def test_repeated_and_contradictory_rows_are_recorded(tmp_path):
    text = "image,patient,label\na,1,dr\n./a,1,dr\nb,2,dr\nb,2,amd\nc,3,normal|dr\n,4,dr\n"
    cohort = exclude_duplicate_rows(build_source(tmp_path, text).read())
    assert len(cohort.table) == 1
    assert sorted(cohort.excluded["reason"].str.split().str[0]) == ["labelled", "listed", "listed", "no", "repeats"]


def test_patient_ids_are_inferred_from_file_names(tmp_path):
    cohort = build_source(tmp_path, "image,label\nx/12_left.jpg,dr\ny/12_OD_2.jpg,dr\nscan_red.jpg,dr\n").read()
    assert list(cohort.table["patient"]) == ["12", "12", "scan_red.jpg"]


def test_directory_names_provide_labels_splits_and_patients(tmp_path):
    for name in ["Train/DR/1_left.jpg", "Train/normal/1_right.jpg", "test/dr/p2/a.jpg", "test/dr/Thumbs.db"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    cohort = compose("train", ["datamodule=folders", f"datamodule.path={tmp_path}"]).datamodule.read()
    rows = cohort.table[["patient", "label", "split"]].to_numpy().tolist()
    assert rows == [["1", "dr", "Train"], ["1", "normal", "Train"], ["p2", "dr", "test"]]
    assert cohort.excluded[["image", "reason"]].to_numpy().tolist() == [["test/dr/Thumbs.db", "not a photograph"]]


def test_formulas_are_saved_as_text_and_read_back_unchanged(tmp_path):
    table = build_source(tmp_path, "image,patient,label,sphere\n=1+1.jpg,@me,dr,-2.5\n").read().table
    write_csv(tmp_path / "saved.csv", table[["image", "patient", "label", "sphere"]])
    assert read_text_table(tmp_path / "saved.csv").iloc[0].tolist() == ["'=1+1.jpg", "'@me", "dr", "-2.5"]
    assert get_rows(build_source(tmp_path, (tmp_path / "saved.csv").read_text()).read()) == [["=1+1.jpg", "@me", "dr"]]
