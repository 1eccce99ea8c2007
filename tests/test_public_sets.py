"""Read each public dataset from the directory layout of its download, with empty files as images."""

import pandas as pd
import pytest

from fundus.cli.commands import choices
from fundus.cli.compose import compose
from fundus.core.errors import UserError
from tests.helpers import create_empty_files

ODIR_HEADER = (
    "ID,Patient Age,Patient Sex,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords,N,D,G\n"
)
RFMID_HEADER = "ID,Disease_Risk,DR,ARMD,MH,MYA,BRVO,TSLN,ERM,ODC,CRVO\n"
IDRID_HEADER = "Image name,Retinopathy grade,Risk of macular edema ,,\n"
DEEPDRID_HEADER = (
    "patient_id,image_id,image_path,Overall quality,left_eye_DR_Level,right_eye_DR_Level,patient_DR_Level\n"
)
DEEPDRID_UWF_HEADER = "patient_id,image_id,image_path,DR_level,position\n"

GENERIC_SOURCES = {"table", "folders", "phantom", "joined", "custom"}

# By dataset: its tables, and each image's expected patient (None if unknown), label and split.
DATASETS = {
    "odir": (
        {
            "ODIR-5K_Training_Annotations(Updated)_V2.xlsx": ODIR_HEADER
            + "4,53,Male,4_left.jpg,4_right.jpg,lens dust\uff0cnormal fundus,"
            + "laser spot\uff0cmild nonproliferative retinopathy,0,1,0\n"
            + "5,50,Male,5_left.jpg,5_right.jpg,low image quality,suspected glaucoma,0,0,1\n"
        },
        {
            "ODIR-5K_Training_Dataset/4_left.jpg": ("4", "normal", ""),
            "ODIR-5K_Training_Dataset/4_right.jpg": ("4", "dr|other", ""),
            "ODIR-5K_Training_Dataset/5_left.jpg": ("5", "ungradable", ""),
            "ODIR-5K_Training_Dataset/5_right.jpg": ("5", "?glaucoma", ""),
        },
    ),
    "rfmid": (
        {
            "Training_Set/Training_Set/RFMiD_Training_Labels.csv": RFMID_HEADER + "1,1,0,1,0,0,0,0,0,0,1\n",
            "Evaluation_Set/Evaluation_Set/RFMiD_Validation_Labels.csv": RFMID_HEADER + "1,1,0,0,1,0,0,0,0,0,0\n",
            "Test_Set/Test_Set/RFMiD_Testing_Labels.csv": RFMID_HEADER + "1,0,0,0,0,0,0,0,0,0,0\n",
        },
        {
            "Training_Set/Training_Set/Training/1.png": (None, "amd|rvo", "train"),
            "Evaluation_Set/Evaluation_Set/Validation/1.png": (None, "other", "val"),
            "Test_Set/Test_Set/Test/1.png": (None, "normal", "test"),
        },
    ),
    "jsiec": (
        {"1000images/1000images/0.0.Normal/a..JPG": ""},
        {
            "1000images/0.0.Normal/a..JPG": (None, "normal", ""),
            "1000images/1.1.DR3/b.jpg": (None, "dr", ""),
            "1000images/11.Severe hypertensive retinopathy/c.jpg": (None, "other", ""),
            "1000images/29.0.Blur fundus without PDR/d.jpg": (None, "ungradable", ""),
        },
    ),
    "hrf": (
        {"manual1/01_h.tif": "", "mask/01_h_mask.tif": ""},
        {
            "images/01_dr.JPG": (None, "dr", ""),
            "images/01_g.jpg": (None, "glaucoma", ""),
            "images/01_h.jpg": (None, "normal", ""),
        },
    ),
    "aptos": (
        {"train.csv": "id_code,diagnosis\n0e12,0\n00cb,2\n", "test_images/0e12.png": ""},
        {"train_images/0e12.png": (None, "normal", ""), "train_images/00cb.png": (None, "dr", "")},
    ),
    "eyepacs": (
        {"trainLabels.csv": "image,level\n10_left,0\n", "retinopathy_solution.csv": "image,level,Usage\n1_right,4,x\n"},
        {"train/10_left.jpeg": ("10", "normal", "train"), "test/1_right.jpeg": ("1", "dr", "test")},
    ),
    "idrid": (
        {
            "B. Disease Grading/2. Groundtruths/a. IDRiD_Disease Grading_Training Labels.csv": IDRID_HEADER
            + "IDRiD_001,3,2,,",
            "B. Disease Grading/2. Groundtruths/b. IDRiD_Disease Grading_Testing Labels.csv": IDRID_HEADER
            + "IDRiD_001,0,0,,",
            "A. Segmentation/1. Original Images/a. Training Set/IDRiD_001.jpg": "",
        },
        {
            "B. Disease Grading/1. Original Images/a. Training Set/IDRiD_001.jpg": (None, "dr", "train"),
            "B. Disease Grading/1. Original Images/b. Testing Set/IDRiD_001.jpg": (None, "normal", "test"),
        },
    ),
    "messidor2": (
        {
            "messidor_data.csv": "image_id,adjudicated_dr_grade,adjudicated_dme,adjudicated_gradable\n"
            "IM000001.jpg,1,0,1\nIM000002.jpg,,,0\n",
            "messidor-2.csv": "left;right\nIM000002.JPG;IM000001.JPG\n",
        },
        {"IMAGES/IM000001.JPG": ("2", "dr", ""), "IMAGES/IM000002.JPG": ("2", "ungradable", "")},
    ),
    "deepdrid": (
        {
            "regular_fundus_images/regular-fundus-training/regular-fundus-training.csv": DEEPDRID_HEADER
            + "1,1_l1,\\regular-fundus-training\\1\\1_l1.jpg,0,0,,3\n1,1_r2,x,0,,3,3\n",
            "regular_fundus_images/Online-Challenge1&2-Evaluation/Challenge1_labels.xlsx": "image_id,DR_Levels\n9_l1,2",
        },
        {
            "regular_fundus_images/regular-fundus-training/Images/1/1_l1.jpg": ("1", "normal", "train"),
            "regular_fundus_images/regular-fundus-training/Images/1/1_r2.jpg": ("1", "dr", "train"),
            "regular_fundus_images/Online-Challenge1&2-Evaluation/Images/9/9_l1.jpg": ("9", "dr", "test"),
        },
    ),
    "deepdrid_uwf": (
        {
            "ultra-widefield-training/ultra-widefield-training.csv": DEEPDRID_UWF_HEADER + "1,1_r1,x,5,right_eye\n",
            "ultra-widefield-validation/ultra-widefield-validation.csv": DEEPDRID_UWF_HEADER
            + "34,34_l2,x,4,left_eye\n",
        },
        {
            "ultra-widefield-training/Images/1/1_r1.jpg": ("1", "ungradable", "train"),
            "ultra-widefield-validation/Images/34/34_l2.jpg": ("34", "dr", "val"),
        },
    ),
    "palm": (
        {
            "PALM/Training/Classification Labels.xlsx": "imgName,Label\nP0001.jpg,1\n",
            "PALM/Testing/Classification Labels.xlsx": "imgName,Label\nT0001.jpg,0\n",
        },
        {
            "PALM/Training/Images/P0001.jpg": (None, "myopia", "train"),
            "PALM/Testing/Images/T0001.jpg": (None, "normal", "test"),
        },
    ),
}


def create_dataset(name, directory, *overrides):
    tables, images = DATASETS[name]
    create_empty_files(directory, *tables, *images)
    for file, text in tables.items():
        if file.endswith(".xlsx"):
            rows = [line.split(",") for line in text.splitlines()]
            pd.DataFrame(rows).to_excel(directory / file, header=False, index=False)
        else:
            (directory / file).write_text(text)
    return compose("train", [f"datamodule={name}", f"datamodule.path={directory}", *overrides]).datamodule


@pytest.mark.parametrize("name", sorted(set(choices("datamodule")) - GENERIC_SOURCES))
def test_dataset_is_read_from_its_download_layout(tmp_path, name):
    actual = {
        row["image"]: (None if row["patient"] == row["image"] else row["patient"], row["label"], row.get("split", ""))
        for row in create_dataset(name, tmp_path).read().table.to_dict("records")
    }
    assert actual == DATASETS[name][1]


def test_graded_datasets_accept_the_same_rule(tmp_path):
    for name, labels in [("messidor2", {"normal", "ungradable"}), ("deepdrid_uwf", {"referable", "ungradable"})]:
        configured = create_dataset(name, tmp_path / name, "datamodule.rules={referable: grade >= 2}")
        inherited = create_dataset(name, tmp_path / name).apply_model_rules({"referable": "grade >= 2"})
        assert set(configured.read().table["label"]) == set(inherited.read().table["label"]) == labels


def test_missing_pairs_table_is_rejected_unless_disabled(tmp_path):
    dataset = create_dataset("messidor2", tmp_path)
    (tmp_path / "messidor-2.csv").unlink()
    with pytest.raises(UserError, match=r"contains no messidor-2\.csv.*datamodule\.pairs=null"):
        dataset.read()
    assert len(dataset.model_copy(update={"pairs": None}).read().table) == 2


def test_deepdrid_file_name_may_omit_the_patient(tmp_path):
    dataset = create_dataset("deepdrid_uwf", tmp_path)
    directory = tmp_path / "ultra-widefield-validation/Images/34"
    (directory / "34_l2.jpg").rename(directory / "l2.jpg")
    row = dataset.read().table.iloc[-1]
    assert (row["_path"], row["patient"], row["eye"], row["label"]) == (str(directory / "l2.jpg"), "34", "left", "dr")


def test_messidor_table_may_use_redistributed_column_names(tmp_path):
    dataset = create_dataset("messidor2", tmp_path)
    header = "id_code,diagnosis,adjudicated_dme,adjudicated_gradable\n"
    (tmp_path / "messidor_data.csv").write_text(header + "IM000001.jpg,1,0,1\nIM000002.jpg,,,0\n")
    assert list(dataset.read().table["label"]) == ["dr", "ungradable"]


@pytest.mark.parametrize(
    ("name", "part", "expected_image"),
    [("palm", "PALM/Testing", "Images/T0001.jpg"), ("rfmid", "Test_Set", "Test_Set/Test/1.png")],
)
def test_path_may_be_one_part_of_a_dataset(tmp_path, name, part, expected_image):
    table = create_dataset(name, tmp_path, f"datamodule.path={tmp_path / part}").read().table
    assert table[["image", "label"]].to_numpy().tolist() == [[expected_image, "normal"]]
