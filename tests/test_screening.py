"""Export, streaming predictions, and the Python interface."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image
from scipy.special import expit

from fundus import load
from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.preprocess import Preprocess
from fundus.imaging.steps import Clahe
from fundus.inference.bundle import Bundle
from fundus.inference.predictor import Predictor
from fundus.inference.screener import Screener
from fundus.runs.migration import compute_metadata_fingerprint
from tests.helpers import (
    QUICK,
    capture_cli_error,
    get_table_overrides,
    read_text_table,
    record_directory_state,
    run_cli,
)


@pytest.fixture(scope="module")
def ensemble(sheet, tmp_path_factory):
    """Train and export an ensemble of two architectures, one with `mirrored`."""
    directory = tmp_path_factory.mktemp("ensemble")
    second_member = "+recipe.members.second={backbone:{name:test_vit},mirrored:true,preprocess:{size:48}}"
    run_cli("train", *QUICK, *get_table_overrides(sheet), "model=multilabel", second_member, f"out={directory / 'run'}")
    run_cli("export", f"bundle={directory / 'run/bundle'}", f"out={directory / 'exported'}")
    return directory


def test_exported_bundle_reproduces_run_predictions_without_torch(ensemble, sheet, tmp_path):
    arguments = ["predict", f"bundle={ensemble / 'exported'}", f"images={sheet.parent}", f"out={tmp_path}"]
    script = f"import sys; from fundus.cli.main import main; main({arguments})\n"
    script += "assert not {'torch', 'pandas'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)
    trained, screened = (
        pd.read_csv(path / "predictions.csv", index_col="image") for path in (ensemble / "run", tmp_path)
    )
    assert np.allclose(screened.loc[trained.index].filter(regex="^p_"), trained.filter(regex="^p_"), atol=1e-4)
    assert (screened["status"][trained.index] == trained["status"]).all()
    assert not any(b"/" + b"fundus/" in file.read_bytes() for file in (ensemble / "exported").iterdir())


def test_onnx_manifest_suffices_to_reproduce_probabilities(ensemble, sheet):
    directory, row = ensemble / "exported", pd.read_csv(ensemble / "run/predictions.csv").iloc[0]
    bundle, graphs = (
        json.loads((directory / "bundle.json").read_text()),
        json.loads((directory / "onnx.json").read_text()),
    )
    logits = []
    for member, graph in zip(bundle["members"], graphs["graphs"], strict=True):
        pixels = Preprocess(**member["preprocess"])(Photograph(sheet.with_name(row["image"]).read_bytes()))
        batch = np.stack([pixels, pixels[:, ::-1]] if member.get("mirrored") else [pixels])
        logits.append(
            onnxruntime.InferenceSession(directory / graph["file"]).run(["logits"], {"pixels": batch})[0].mean(0)
        )
    for name, logit in zip(bundle["task"]["classes"], np.mean(logits, axis=0), strict=True):
        calibration = bundle["calibration"][name]
        assert expit(calibration["slope"] * logit + calibration["intercept"]) == pytest.approx(
            row[f"p_{name}"], abs=1e-4
        )


def test_predict_skips_torch_import_when_onnx_graphs_are_cached(run, sheet):
    image = sheet.with_name(pd.read_csv(sheet)["image"][0])
    expected = load(run / "bundle").predict(image).probabilities["abnormal"]
    script = f"import sys, fundus; result = fundus.load({str(run / 'bundle')!r}).predict({str(image)!r})\n"
    script += f"assert 'torch' not in sys.modules and abs(result.probabilities['abnormal'] - {expected}) < 1e-6"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_predict_many_uses_gpu_even_when_onnx_graphs_are_cached(run, sheet):
    image = sheet.with_name(pd.read_csv(sheet)["image"][0])
    load(run / "bundle").predict(image)
    model = load(run / "bundle")
    with mock.patch.object(Predictor, "_uses_gpu", True):
        next(model.predict_many([image]))
    assert "engines" in vars(model.predictor)


def test_member_logits_match_in_torch_and_onnx(ensemble):
    images = np.random.default_rng(0).integers(0, 256, (70, 48, 48, 3), np.uint8)
    torch_predictor, onnx_predictor = Predictor(ensemble / "run/bundle"), Predictor(ensemble / "exported")
    expected = torch_predictor.engines[1](images)[0]
    for predictor in (torch_predictor, onnx_predictor):
        assert np.allclose(predictor.compute_member_logits(1, iter(images), 70), expected, atol=1e-4)
    assert "engines" not in vars(onnx_predictor)


def test_onnx_mismatch_stops_export_and_predict_falls_back_to_torch(run, sheet, tmp_path, monkeypatch):
    monkeypatch.setenv("FUNDUS_CACHE", str(tmp_path / "cache"))
    original_method = onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "run",
        lambda *arguments: [output + 0.01 for output in original_method(*arguments)],
    )
    assert "different logits" in capture_cli_error("export", f"bundle={run / 'bundle'}", f"out={tmp_path / 'exported'}")
    assert not (tmp_path / "exported").exists()
    row = pd.read_csv(run / "predictions.csv").iloc[0]
    result = load(run / "bundle").predict(sheet.with_name(row["image"]))
    assert result.probabilities["abnormal"] == pytest.approx(row["p_abnormal"], abs=1e-5)


def test_export_never_overwrites_and_damaged_export_is_rejected(ensemble, run, sheet, tmp_path):
    before = record_directory_state(ensemble)
    run_cli("export", f"bundle={ensemble / 'run/bundle'}", f"out={ensemble / 'exported'}")
    for output_directory in (ensemble / "exported", ensemble / "run/bundle"):
        assert "holds a bundle" in capture_cli_error("export", f"bundle={run / 'bundle'}", f"out={output_directory}")
    assert record_directory_state(ensemble) == before
    damaged_copy = shutil.copytree(ensemble / "exported", tmp_path / "copy")
    shutil.copy(damaged_copy / "member-0.onnx", damaged_copy / "member-1.onnx")
    assert "member-1.onnx is damaged" in capture_cli_error(
        "predict", f"bundle={damaged_copy}", f"images={sheet.parent}", f"out={tmp_path}"
    )


@pytest.mark.parametrize("truncated_bytes", [0, 3, 40])
def test_interrupted_screening_resumes_only_with_the_same_bundle(run, ensemble, sheet, tmp_path, truncated_bytes):
    images = tmp_path / "images"
    images.mkdir()
    for file, name in zip(sheet.parent.glob("*.png"), ["=1+1", "a\nb", "c\rd", 'e",', *"fghijklm"], strict=False):
        shutil.copy(file, images / f"{name}.png")
    command = ["predict", f"bundle={run / 'bundle'}", f"images={images}"]
    predictions_path = tmp_path / "stopped/predictions.csv"
    run_cli(*command, f"out={tmp_path / 'uninterrupted'}")
    original_method, requested_counts = Screener.screen_images, []

    def stream_until_interrupt(self, inputs, count):
        requested_counts.append(count)
        for index, result in enumerate(original_method(self, inputs, count)):
            if len(requested_counts) == 1 and index == 8:
                assert len(read_text_table(predictions_path)) == 8  # rows are flushed during the run
                raise KeyboardInterrupt
            yield result

    with mock.patch.object(Screener, "screen_images", stream_until_interrupt):
        with pytest.raises(SystemExit):
            run_cli(*command, f"out={predictions_path.parent}")
        predictions_path.write_bytes(predictions_path.read_bytes()[: -truncated_bytes or None])
        assert "or the bundle" in capture_cli_error(
            *command, f"bundle={ensemble / 'exported'}", f"out={predictions_path.parent}"
        )
        run_cli(*command, f"out={predictions_path.parent}")
    assert requested_counts == [12, 5]
    assert predictions_path.read_bytes() == (tmp_path / "uninterrupted/predictions.csv").read_bytes()
    assert read_text_table(predictions_path)["image"].tolist()[:4] == ["'=1+1.png", "a\nb.png", "c\rd.png", 'e",.png']


def test_screening_fingerprint_matches_the_released_format(run, sheet):
    bundle, names = Bundle.load(run / "bundle"), [sheet.name, "missing é", read_text_table(sheet)["image"][0]]
    stats = {name: sheet.with_name(name).stat() for name in names[::2]}
    file_metadata = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()} | {"missing é": None}
    assert compute_metadata_fingerprint(bundle.identity, sheet.parent, names) == compute_fingerprint(
        [bundle.identity, file_metadata]
    )


def test_path_array_and_bytes_inputs_reproduce_run_prediction(run, sheet):
    model, row = load(run / "bundle"), pd.read_csv(run / "predictions.csv").iloc[0]
    path = sheet.with_name(row["image"])
    results = list(model.predict_many([str(path), np.asarray(Image.open(path)), path.read_bytes()]))
    assert [result.probabilities["abnormal"] for result in results] == pytest.approx([row["p_abnormal"]] * 3, abs=1e-5)
    assert [model.predict(invalid_input).status for invalid_input in ("no such file", np.zeros((3, 9, 9)))] == [
        "unreadable"
    ] * 2
    with pytest.raises(UserError, match="NumPy array"):
        model.predict([path])


def test_preprocessings_with_a_common_prefix_compute_it_once(sheet):
    content = next(sheet.parent.glob("*.png")).read_bytes()
    steps = [["clahe"], ["clahe", {"name": "circular_mask", "scale": 0.5}], ["clahe", "equalize"], []]
    views = [Preprocess(size=64, steps=step_list) for step_list in steps]
    expected, photograph = [view(Photograph(content)) for view in views], Photograph(content)
    with mock.patch.object(Clahe, "__call__", autospec=True, side_effect=Clahe.__call__) as clahe:
        assert np.array_equal([view(photograph) for view in views], expected)
    assert clahe.call_count == 1
