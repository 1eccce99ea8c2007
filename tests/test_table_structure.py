"""Stray quotes, and headers that are missing or span several rows."""

import pytest
from openpyxl import Workbook

from fundus.cohort.tabular.table_reader import HeaderSpec, read_table_file
from fundus.core.errors import UserError


def read_file(path):
    return read_table_file(path, HeaderSpec(["image", "id"], "Name the column."))


def read_text(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text)
    return read_file(tmp_path / "labels.csv")


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
@pytest.mark.parametrize(
    "rows",
    [
        'b|dr|1|"\nc|dr|1|\nd|dr|1|"',
        'b|dr|1|"\nc|dr|1|"',
        'b|"|1|\nc|"|1|',
        'b|"\nc|"',
        'b|dr|1|"hazy\nc|dr|1|2 mm"',
        'b|"|"|x',
        'b|dr|1|"\nc|dr|1|',
    ],
)
def test_stray_quotes_stop_at_their_line(tmp_path, rows, separator):
    with pytest.raises(UserError, match=r"line 3: .*quote"):
        read_text(tmp_path, f"image|label|age|note\na|dr|1|\n{rows}\n".replace("|", separator))


@pytest.mark.parametrize("note", ["hazy\nretake", "hazy, dark, small pupil\nretake, later", '\n2" off', ","])
def test_quoted_text_is_read(tmp_path, note):
    escaped_note = note.replace('"', '""')
    rows = read_text(tmp_path, f'image,"DR\ngrade",note\na,1,"{escaped_note}"\nb,2,5" off\n')
    assert rows.to_numpy().tolist() == [["a", "1", note.strip()], ["b", "2", '5" off']]


def test_blank_header_cells_take_the_names_above(tmp_path):
    rows = read_text(tmp_path, "Clinic\n\n,Age,Lens,\n,Age,sphere,cylinder\nID,,,\n#1,50,1,2\n")
    assert rows.to_dict("index") == {6: {"id": "#1", "age": "50", "sphere": "1", "cylinder": "2"}}


@pytest.mark.parametrize("header", ["id,Right,,Left,\n,grade,iop,grade,iop", ",Right,,Left,\nid,grade,iop,grade,iop"])
def test_grouped_header_stops(tmp_path, header):
    with pytest.raises(UserError, match="header spans rows 1 to 2"):
        read_text(tmp_path, f"{header}\n1,0,15,2,16\n")


def test_grouped_header_with_merged_cells_stops(tmp_path):
    workbook = Workbook()
    for row in [["image", "Diagnosis", None], [None, "dr", "amd"], ["a.jpg", 1, 0]]:
        workbook.active.append(row)
    workbook.active.merge_cells("A1:A2")
    workbook.active.merge_cells("B1:C1")
    workbook.save(tmp_path / "labels.xlsx")
    with pytest.raises(UserError, match="header spans rows 1 to 2"):
        read_file(tmp_path / "labels.xlsx")


@pytest.mark.parametrize(
    ("rows", "header"), [("a-1.jpg 0\nb-2.jpg  3\n", "image label"), ("10_left,0\n10_right,3\n", "image,label")]
)
def test_missing_header_stops_until_one_is_added(tmp_path, rows, header):
    with pytest.raises(UserError, match="no header row"):
        read_text(tmp_path, rows)
    assert list(read_text(tmp_path, f"{header}\n{rows}")["label"]) == ["0", "3"]


def test_repeated_header_is_skipped(tmp_path):
    assert list(read_text(tmp_path, "image,label\na,dr\nimage,label\nb,dr\n")["image"]) == ["a", "b"]
