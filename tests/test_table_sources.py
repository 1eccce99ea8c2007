import datetime
import zipfile

import pandas as pd
import pytest
import xlwt
from openpyxl import Workbook

from fundus.cli.compose import compose
from fundus.cohort.tabular import table_reader as table_reader
from fundus.core.errors import UserError
from fundus.imaging.phantom.camera import draw
from tests.helpers import build_source, create_empty_files, encode_dicom, get_table_overrides

CELLS = [
    ["Clinic export", None, None, None, None],
    [None] * 5,
    ["Image", " Patient", "DR", "date", "iop"],
    ["a.jpg", "007", True, datetime.datetime(2020, 2, 1), 14.5],
    [None] * 5,
    ["b.jpg", 6, 0, None, 21],
    ["c.jpg", 123456789012, None, None, None],
]


def get_rows(cohort, *names):
    return cohort.table.sort_values("image")[["image", *names]].to_numpy().tolist()


def read_cohort(path, *overrides):
    return compose("train", [*get_table_overrides(path), *overrides]).datamodule.read()


@pytest.mark.parametrize("suffix", ["xlsx", "ods", "xls"])
def test_workbook_cells_are_read_as_displayed(tmp_path, suffix):
    path = tmp_path / f"sheet.{suffix}"
    if suffix == "xls":
        workbook = xlwt.Workbook()
        workbook.add_sheet("notes").write(0, 0, "graded in March")
        worksheet = workbook.add_sheet("eyes")
        for row, cells in enumerate(CELLS):
            for column, cell in enumerate(cells):
                worksheet.write(
                    row, column, cell, xlwt.easyxf(num_format_str="DD/MM/YYYY" if column == 3 else "General")
                )
        workbook.save(path)
    else:
        with pd.ExcelWriter(path) as workbook:
            pd.DataFrame(["graded in March"]).to_excel(workbook, sheet_name="notes")
            pd.DataFrame(CELLS).to_excel(workbook, sheet_name="eyes", header=False, index=False)
    assert get_rows(read_cohort(path, "datamodule.findings=[dr]"), "patient", "label", "date", "iop", "_row") == [
        ["a.jpg", "007", "dr", "2020-02-01", "14.5", 4],
        ["b.jpg", "6", "normal", "", "21", 6],
        ["c.jpg", "123456789012", "?dr", "", "", 7],
    ]


def test_selected_worksheet_fills_merged_cells(tmp_path):
    workbook, path = Workbook(), tmp_path / "sheet.xlsx"
    for worksheet in (workbook.active, workbook.create_sheet("2020")):
        for row in [["patient", "image", "label"], [12, "a", "dr"], [None, f"b{worksheet.title}", "normal"]]:
            worksheet.append(row)
        worksheet.merge_cells("A2:A3")
    workbook.save(path)
    with pytest.raises(UserError, match=r"'Sheet', '2020'.*datamodule\.tab"):
        read_cohort(path)
    assert get_rows(read_cohort(path, "datamodule.tab=2020"), "patient") == [["a", "12"], ["b2020", "12"]]


def test_tables_over_the_size_limits_are_rejected(tmp_path, monkeypatch):
    workbook = Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "image", 1
    workbook.save(tmp_path / "oversized.xlsx")
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        read_cohort(tmp_path / "oversized.xlsx")
    with pytest.raises(UserError, match="more rows than"):
        build_source(tmp_path, "image,label\n" + "a,b\n" * 5_001_000).read()
    with zipfile.ZipFile(tmp_path / "compressed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet", bytes(200_000))
    monkeypatch.setattr(table_reader, "MAX_BYTES", 100_000)
    with pytest.raises(UserError, match="unpacks to more"):
        read_cohort(tmp_path / "compressed.xlsx")


def test_file_lookup_ignores_case_separator_and_extension(tmp_path):
    files = ["Scans/1.2.840.1.dcm", "Scans/1.2.840.2", "Scans/A.JPG", "Scans/b.png", "Scans/é.jpg"]
    create_empty_files(tmp_path, *files, "Scans/b.xml")
    names = ["scans/1.2.840.1", "Scans/1.2.840.2", "SCANS\\a.jpg", "scans/B", "Scans/e\u0301.jpg"]
    for prefix in ("", "D:\\export\\"):
        text = "image,label\n" + "".join(f"{prefix}{name},dr\n" for name in names)
        assert sorted(build_source(tmp_path, text).read().table["image"]) == files


def test_ambiguous_file_name_error_lists_both_matches(tmp_path):
    create_empty_files(tmp_path, "a.jpg", "a.png")
    with pytest.raises(UserError, match=r"a\.jpg and .*a\.png"):
        build_source(tmp_path, "image,label\nA,dr\n").read()


@pytest.mark.parametrize(
    ("header", "overrides"),
    [
        ("left_image,right_image,left_label,right_label", []),
        ("Image (OS),Image (OD),Label L,Label R", []),
        ("Left eye,Right eye,left_eye_dx,right_eye_dx", ["datamodule.columns.label=dx"]),
        ("links,rechts,dl,dr", ["datamodule.sides={image: [links, rechts], label: [dl, dr]}"]),
    ],
)
def test_per_eye_columns_expand_to_one_row_per_eye(tmp_path, header, overrides):
    cohort = build_source(tmp_path, f"patient,{header},age\n1,a,b,dr,normal,50\n2,,c,,amd,60\n", *overrides).read()
    assert get_rows(cohort, "patient", "eye", "label", "age") == [
        ["a", "1", "left", "dr", "50"],
        ["b", "1", "right", "normal", "50"],
        ["c", "2", "right", "amd", "60"],
    ]
    assert list(cohort.excluded["reason"]) == ["no file name"]


def test_patient_level_label_requires_patient_labels(tmp_path):
    text = "patient,left_image,right_image,dr\n1,a,b,1\n"
    with pytest.raises(UserError, match="label of its fellow eye"):
        build_source(tmp_path, text, "datamodule.findings=[dr]").read()
    cohort = build_source(tmp_path, text, "datamodule.findings=[dr]", "datamodule.patient_labels=true").read()
    assert list(cohort.table["label"]) == ["dr", "dr"]


def test_table_without_file_names_joins_on_path_pattern(tmp_path):
    create_empty_files(tmp_path, "P1/20200113_OD.jpg", "P1/20200113_OS.jpg", "P1/20210201_OD.jpg", "P3/20200113_OD.jpg")
    text = "patient;date;eye;label\np1;13/01/2020;R;dr\np1;13/01/2020;L;normal\np1;01/02/2021;R;amd\np2;;L;dr\n"
    cohort = build_source(tmp_path, text, "datamodule.path_pattern={patient}/{date}_{eye}").read()
    assert get_rows(cohort, "label") == [
        ["P1/20200113_OD.jpg", "dr"],
        ["P1/20200113_OS.jpg", "normal"],
        ["P1/20210201_OD.jpg", "amd"],
        ["no file for p2, left, ", "dr"],
    ]
    assert list(cohort.excluded["image"]) == ["P3/20200113_OD.jpg"]
    with pytest.raises(UserError, match="date_order"):
        build_source(tmp_path, text.replace("13/01", "12/01"), "datamodule.path_pattern={patient}/{date}_{eye}").read()
    with pytest.raises(UserError, match="which eye"):
        build_source(tmp_path, "patient,label\np1,dr\n", "datamodule.path_pattern={patient}/{date}_{eye}").read()


def test_undated_label_is_rejected_for_several_visits(tmp_path):
    create_empty_files(tmp_path, "1/20200113_OD.jpg", "1/20230113_OD.jpg")
    with pytest.raises(UserError, match="2 dates"):
        build_source(tmp_path, "patient,eye,label\n1,OD,dr\n", "datamodule.path_pattern={patient}/{date}_{eye}").read()


def test_dicom_tags_provide_patient_and_eye(tmp_path):
    pixels = draw(side=64).image
    (tmp_path / "dr").mkdir()
    for name, patient, laterality in [("IM1", "007", "L"), ("IM2", "007", "R"), ("IM3", "6", "L")]:
        (tmp_path / "dr" / name).write_bytes(encode_dicom(pixels, PatientID=patient, ImageLaterality=laterality))
    expected = [["dr/IM1", "007", "left"], ["dr/IM2", "007", "right"], ["dr/IM3", "6", "left"]]
    directory_cohort = compose("train", ["datamodule=folders", f"datamodule.path={tmp_path}"]).datamodule.read()
    assert get_rows(directory_cohort, "patient", "eye") == expected
    joined_cohort = build_source(tmp_path, "patient,left_label,right_label\n007,dr,normal\n6,amd,\n").read()
    assert get_rows(joined_cohort, "patient", "eye", "label") == [
        [*row, label] for row, label in zip(expected, ["dr", "normal", "amd"], strict=True)
    ]
    table_cohort = build_source(tmp_path, "image,eye,label\ndr/IM1,OS,dr\ndr/IM2,OS,dr\n").read()
    assert get_rows(table_cohort, "patient") == [["dr/IM1", "007"]]
    assert "disagree on the eye" in table_cohort.excluded["reason"].item()


def test_rules_convert_grades_to_findings(tmp_path):
    text = "image;Grade;DME\na;0;no\nb;2,0;no\nc;1;YES\nd;;no\ne;;yes\nf;U;\n"
    rules = "datamodule.rules={referable: grade >= 2 or dme == yes}"
    cohort = build_source(tmp_path, text, rules, "datamodule.ungradable=grade == u").read()
    assert list(cohort.table["label"]) == ["normal", "referable", "referable", "?referable", "referable", "ungradable"]
    with pytest.raises(UserError, match="row 7: column 'grade' holds 'U'"):
        build_source(tmp_path, text, rules).read()
    with pytest.raises(UserError, match="is no rule"):
        build_source(tmp_path, text, "datamodule.rules.referable=grade => 2")


def test_model_rules_apply_only_without_a_label_column(tmp_path):
    training_source = build_source(
        tmp_path, "image,grade\na,5\n", "datamodule.rules={dr: grade > 1}", "datamodule.ungradable=grade = 5"
    )
    rules = training_source.read().rules
    for text, labels in [("grade\na,5\nb,2", ["ungradable", "dr"]), ("grade,label\na,5,dr\nb,2,amd", ["dr", "amd"])]:
        assert list(build_source(tmp_path, f"image,{text}").apply_model_rules(rules).read().table["label"]) == labels


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("image,left_label,right_label\n1_r.jpg,dr,\n", "tab=null", "row 2.*eye is not left or right"),
        ("image,label\na,dr\n", "path_pattern={patient}*_{eye}", "is ambiguous"),
    ],
)
def test_unknown_eye_and_ambiguous_pattern_are_rejected(tmp_path, text, override, message):
    with pytest.raises(UserError, match=message):
        build_source(tmp_path, text, f"datamodule.{override}").read()


def test_eye_tokens_in_titles_and_substrings_are_ignored(tmp_path):
    text = ",,OD,OS\nimage,label,a,b\n1/x_OD_lowres.jpg,dr\n1/x_OS_redfree.jpg,dr\n"
    cohort = build_source(tmp_path, text, "datamodule.path_pattern={patient}/*{eye}*").read()
    assert list(cohort.table["eye"]) == ["right", "left"]


def test_directory_source_combines_splits_path_pattern_and_dicom(tmp_path):
    create_empty_files(tmp_path, "train/dr/1_left.jpg", "test/dr/IM1")
    (tmp_path / "test/dr/IM1").write_bytes(encode_dicom(draw(side=64).image, PatientID="2"))
    overrides = ["datamodule=folders", f"datamodule.path={tmp_path}", "datamodule.path_pattern={label}/*"]
    rows = get_rows(compose("train", overrides).datamodule.read(), "patient", "split")
    assert rows == [["test/dr/IM1", "2", "test"], ["train/dr/1_left.jpg", "1", "train"]]


def test_joined_cohorts_mark_ungraded_findings_unknown(tmp_path):
    (tmp_path / "a.csv").write_text("image,patient,label\nx,1,normal\ny,2,amd\n")
    (tmp_path / "b, 2.csv").write_text("file,patient,dr\nx,1,1\nz,3,0\n")
    overrides = ["datamodule=joined", f"datamodule.cohorts.a={tmp_path / 'a.csv'}"]
    overrides += [f"datamodule.cohorts.b={tmp_path / 'b, 2.csv'}", "datamodule.cohorts.b.columns.image=file"]
    overrides += ["datamodule.cohorts.b.findings=[dr]"]
    assert get_rows(compose("train", overrides).datamodule.read(), "patient", "label", "site") == [
        ["a/x", "1", "normal", "a"],
        ["a/y", "2", "amd|?dr", "a"],
        ["b/x", "1", "dr|?amd", "b"],
        ["b/z", "3", "normal|?amd", "b"],
    ]
    separate_cohort = compose("train", [*overrides, "datamodule.own_ids=[b]"]).datamodule.read()
    assert sorted(separate_cohort.table["patient"]) == ["1", "2", "b/1", "b/3"]
