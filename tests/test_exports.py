"""Only color photographs are taken from an export, and every other file is recorded."""

import numpy as np
import pydicom
import pytest

from fundus.app.ignored_files import select_photographs
from fundus.cli.compose import compose
from fundus.cohort.sources.target_config import TargetDomainConfig
from fundus.core.tables import unescape_formula
from fundus.core.walk import SYSTEM_FILE_REASON, iter_relative_paths
from fundus.imaging.formats.files import UnreadableImageError
from fundus.imaging.formats.system_files import read_listed_file
from tests.helpers import build_source, create_empty_files, encode_dicom, read_text_table

PHOTOGRAPHS = ["dr/a.jpg", "normal/recycled_b.jpg"]
SYSTEM_FILES = [
    "#recycle/dr/c.jpg",
    "$RECYCLE.BIN/S-1-5/$R1.jpg",
    "@Recycle/c.jpg",
    "__MACOSX/dr/a.jpg",
    "dr/.@__thumb/s100a.jpg",
    "dr/._a.jpg",
    "dr/@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg",
    "dr/Thumbnails/a.jpg",
    "dr/a.jpg@SynoEAStream",
]


def read_directories(path):
    return compose("train", ["datamodule=folders", f"datamodule.path={path}"]).datamodule.read()


def get_reasons(cohort):
    return dict(zip(cohort.excluded["image"], cohort.excluded["reason"], strict=True))


def write_dicom(path, image_type, **tags):
    path.parent.mkdir(exist_ok=True)
    pixels = np.zeros((8, 8, 3), np.uint8) if image_type else None
    tags |= {"PatientID": "P1", "ImageLaterality": "L", "ImageType": ["ORIGINAL", "PRIMARY", "", image_type]}
    path.write_bytes(encode_dicom(pixels, **tags))


def test_system_files_are_excluded_with_a_reason(tmp_path):
    create_empty_files(tmp_path, *PHOTOGRAPHS, *SYSTEM_FILES, "#snapshot/monday/dr/a.jpg")
    cohort = read_directories(tmp_path)
    assert sorted(cohort.table["image"]) == PHOTOGRAPHS
    assert get_reasons(cohort) == dict.fromkeys([*SYSTEM_FILES, "#snapshot/"], SYSTEM_FILE_REASON)


def test_system_files_in_a_table_are_excluded_below_the_shared_directory(tmp_path):
    create_empty_files(tmp_path / ".data", *PHOTOGRAPHS, *SYSTEM_FILES)
    text = "image,label\n" + "".join(f".data/{name},dr\n" for name in PHOTOGRAPHS + SYSTEM_FILES)
    assert sorted(build_source(tmp_path, text).read().table["image"]) == [f".data/{name}" for name in PHOTOGRAPHS]


def test_system_files_are_not_screened_served_or_adapted_to(tmp_path):
    root = tmp_path / ".export"
    create_empty_files(root, *PHOTOGRAPHS, *SYSTEM_FILES)
    assert select_photographs(list(iter_relative_paths(root)), tmp_path) == PHOTOGRAPHS
    assert sorted(read_text_table(tmp_path / "ignored.csv")["file"].map(unescape_formula)) == SYSTEM_FILES
    target = TargetDomainConfig(path=root).read(None)
    assert list(target["image"][target["reason"] == ""]) == PHOTOGRAPHS
    assert read_listed_file(root, PHOTOGRAPHS[0]) == b""
    with pytest.raises(UnreadableImageError, match="thumbnail"):
        read_listed_file(root, "dr/._a.jpg")


@pytest.mark.parametrize(
    "text", [None, "patient,eye,label\nP1,OS,dr\n", "image,label\ndr/color,dr\ndr/green,dr\ndr/report,dr\n"]
)
def test_red_free_images_and_reports_are_excluded_with_a_reason(tmp_path, text):
    write_dicom(tmp_path / "dr/color", "COLOR", ContentDate="20200102")
    write_dicom(tmp_path / "dr/green", "REDFREE", StudyDate="20210101")
    write_dicom(tmp_path / "dr/report", "", SOPClassUID=pydicom.uid.EncapsulatedPDFStorage, StudyDate="20220101")
    cohort = build_source(tmp_path, text).read() if text else read_directories(tmp_path)
    assert cohort.table[["image", "date"]].to_numpy().tolist() == [["dr/color", "2020-01-02"]]
    assert get_reasons(cohort) == {
        "dr/green": "not a color photograph: DICOM ImageType REDFREE",
        "dr/report": "not a photograph: DICOM Encapsulated PDF Storage",
    }


def test_cohort_without_color_photographs_keeps_its_red_free_images(tmp_path):
    write_dicom(tmp_path / "dr/green", "REDFREE")
    cohort = read_directories(tmp_path)
    assert list(cohort.table["image"]) == ["dr/green"]
    assert "REDFREE" in cohort.notes[0]


@pytest.mark.parametrize("content", ['{"format": 1, "command": "export"}', "[1]", "not JSON"])
def test_unrelated_run_json_does_not_exclude_its_directory(tmp_path, content):
    create_empty_files(tmp_path, "pictures/a.jpg")
    (tmp_path / "run.json").write_text(content)
    assert list(iter_relative_paths(tmp_path)) == ["pictures/a.jpg", "run.json"]
    (tmp_path / "run.json").write_text('{"format": 1, "command": "", "id": "", "experiment": {}, "finished": true}')
    assert list(iter_relative_paths(tmp_path)) == []
