import io
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pydicom
import pytest
import safetensors.torch
from PIL import Image

from fundus.cli.compose import compose
from fundus.cli.main import main
from fundus.cohort.task import TASK_CLASSES
from fundus.imaging.formats.decode import Photograph
from fundus.inference.predictor import Predictor
from fundus.launchers.worker import Worker
from fundus.stats.predictions import Predictions

SMOKE = ["experiment=smoke", "trainer=cpu"]
QUICK = [*SMOKE, "figures=false", "gallery=0"]
SCRIPT = Path(sys.executable).with_name("fundus")


def run_cli(*arguments):
    """Run a command in this process, which saves importing torch again."""
    main([str(argument) for argument in arguments])


def run_reproduce(*arguments):
    """At the scale `smoke`, with the jobs in this process too."""
    with mock.patch.object(Worker, "run", lambda _, work, log: work()):
        run_cli("reproduce", "scale=smoke", "trainer=cpu", "launcher.parallel=1", *arguments)


def capture_cli_error(*arguments):
    with pytest.raises(SystemExit) as stop:
        run_cli(*arguments)
    assert str(stop.value).startswith("Error: ")
    return str(stop.value)


def start_cli(*arguments, **options):
    """Run the installed script."""
    command = [SCRIPT, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_for_success(process):
    output = process.communicate(timeout=500)[0]
    assert process.returncode == 0, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get_table_overrides(sheet):
    return ["datamodule=table", f"datamodule.path={sheet}"]


def build_source(tmp_path, text, *overrides):
    (tmp_path / "sheet.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return compose("train", [*get_table_overrides(tmp_path / "sheet.csv"), *overrides]).datamodule


def write_edited_table(sheet, tmp_path, change):
    """Overrides for a changed copy of the sheet."""
    change(read_text_table(sheet)).to_csv(tmp_path / "edited.csv", index=False)
    return [*get_table_overrides(tmp_path / "edited.csv"), f"datamodule.images={sheet.parent}"]


def read_text_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def record_directory_state(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def load_backbone_weights(file):
    return {
        key.removeprefix("backbone."): value
        for key, value in safetensors.torch.load_file(file).items()
        if key.startswith("backbone.")
    }


def encode_image(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


def create_empty_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def encode_dicom(pixels, colours="RGB", bits=8, syntax=None, frame=None, **tags):
    """An ophthalmic photograph. `frame` is the pixels already encoded in `syntax`."""
    data = pydicom.Dataset()
    data.update({"SOPClassUID": pydicom.uid.OphthalmicPhotography8BitImageStorage, "SOPInstanceUID": "1.2.3"} | tags)
    data.file_meta = pydicom.FileMetaDataset()
    data.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    if pixels is not None:
        data.set_pixel_data(pixels, colours, bits)
    if frame:
        data.PixelData, data.file_meta.TransferSyntaxUID = pydicom.encaps.encapsulate([frame]), syntax
        data["PixelData"].is_undefined_length = True
    elif syntax:
        data.compress(syntax)
    buffer = io.BytesIO()
    data.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def build_predictions(p, y, patients=None, kind="multilabel", ordered=False, **columns):
    """Test predictions for classes c1, c2, ..., with thresholds of 0.5."""
    p, y = (np.array(values, float).reshape(len(values), -1) for values in (p, y))
    images = [f"{row}.jpg" for row in range(len(p))]
    ids = {"image": images, "patient": images if patients is None else list(map(str, patients)), "split": "test"}
    task = TASK_CLASSES[kind](classes=[f"c{column + 1}" for column in range(p.shape[1])], ordered=ordered)
    return Predictions.from_probabilities(pd.DataFrame(ids | columns), task, p, y, {})


def compute_logits(bundle, files):
    """From torch, before calibration."""
    predictor = Predictor(bundle, "cpu")
    views = [{view: view(Photograph(file.read_bytes())) for view in predictor.preprocessings} for file in files]
    return np.stack([outputs.logits for outputs in predictor.predict_batch(views)])
