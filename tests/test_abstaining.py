import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fundus import load
from fundus.core.errors import UserError
from fundus.imaging import quality
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.illumination import measure_illumination
from fundus.imaging.phantom.camera import draw
from fundus.imaging.relighting import relight
from fundus.inference.predictor import ModelOutputs, Predictor
from fundus.inference.scope import Scope
from fundus.stats.settings import Threshold
from tests import synthetic_images
from tests.degraded import add_haze, add_reflection, cast_shadow, scale_exposure, shade_center, tile_images
from tests.helpers import QUICK, encode_image, get_table_overrides, read_text_table, run_cli

RNG = np.random.default_rng(0)
HAZY_IMAGES = [
    synthetic_images.simulate_haze(synthetic_images.simulate_haze(draw(seed=seed).image, RNG), RNG) for seed in range(3)
]


def assess_array(pixels):
    return quality.assess_quality(quality.QUALITY_PREPROCESS(Photograph.from_array(pixels)))


def load_with_threshold(bundle, value):
    model = load(bundle)
    thresholds = {"abnormal": Threshold(value=value, method="")}
    model.bundle = model.predictor.bundle = model.bundle.model_copy(update={"thresholds": thresholds})
    return model


def test_withholding_replaces_only_the_normal_decision(run):
    images = [
        draw(seed=1).image,
        HAZY_IMAGES[0],
        synthetic_images.draw_oct_scan(RNG),
        synthetic_images.draw_external_eye(RNG),
    ]
    passing = list(load_with_threshold(run / "bundle", 1.1).predict_many(images))
    referring = list(load_with_threshold(run / "bundle", 0).predict_many(images))
    assert [result.status for result in passing] == ["ok", "poor_quality", "out_of_scope", "out_of_scope"]
    assert [result.decision for result in passing] == ["normal", "withheld", "withheld", "withheld"]
    assert {result.decision for result in referring} == {"abnormal"}
    assert all(0 < result.probabilities["abnormal"] < 1 for result in passing)
    normal, *withheld = (result.priority for result in passing)
    assert normal < min(withheld) <= max(withheld) < min(result.priority for result in referring)


def test_multiclass_model_withholds_its_normal_class(sheet, tmp_path):
    run_cli("train", *QUICK, *get_table_overrides(sheet), "model=multiclass", f"out={tmp_path}")
    model = load(tmp_path / "bundle")
    for predicted_class, decision in [("normal", "withheld"), ("dr", "dr")]:
        model.predictor.compute_probabilities = lambda _, name=predicted_class: (
            np.equal([model.bundle.task.classes], name) * 1.0
        )
        assert model.predict(HAZY_IMAGES[0]).decision == decision


def test_scope_accepts_only_the_training_modality():
    images_by_modality = {
        "ordinary": [draw(["dr"] if seed % 2 else [], seed=seed).image for seed in range(8)],
        "ultra_wide": [draw(seed=seed, view="ultra_wide").image for seed in range(8)],
        "grayscale": [draw(seed=seed).image[..., 1] for seed in range(8)],
    }
    qualities = {kind: [assess_array(image) for image in images] for kind, images in images_by_modality.items()}
    for training_modality in images_by_modality:
        scope = Scope.from_qualities(qualities[training_modality][:6])
        statuses = {kind: scope.check_image(qualities[kind][7])[0] for kind in images_by_modality}
        assert statuses == dict.fromkeys(images_by_modality, "out_of_scope") | {training_modality: "ok"}
    other_camera_images = [
        draw(["patchy_3"], seed=9, camera="b").image,
        synthetic_images.simulate_camera_shift(draw(["other"]).image, RNG),
    ]
    assert [
        Scope.from_qualities(qualities["ordinary"]).check_image(assess_array(image))[0] for image in other_camera_images
    ] == [
        "ok",
        "ok",
    ]


def test_evaluate_scores_withheld_images_and_reports_with_and_without_them(run, tmp_path):
    clear_images = [draw(["dr"] if seed % 2 else [], seed=100 + seed).image for seed in range(12)]
    labels = ["normal", "dr"] * 6 + ["cataract", "cataract", "ungradable"]
    for index, image in enumerate(clear_images + HAZY_IMAGES):
        (tmp_path / f"{index}.png").write_bytes(encode_image(image))
    rows = pd.DataFrame({"image": [f"{index}.png" for index in range(15)], "patient": range(15), "label": labels})
    rows.assign(status="discharged").to_csv(tmp_path / "sheet.csv")
    output_directory = tmp_path / "out"
    run_cli(
        "evaluate",
        f"bundle={run / 'bundle'}",
        *get_table_overrides(tmp_path / "sheet.csv"),
        *QUICK[2:],
        "subgroups=status",
        f"out={output_directory}",
    )
    scored, metrics = (
        pd.read_csv(output_directory / "predictions.csv"),
        json.loads((output_directory / "metrics.json").read_text())["test"],
    )
    withheld_counts = {
        name: (counts["count"], counts["of"]) for name, counts in metrics["withheld"]["findings"].items()
    }
    assert withheld_counts == {"cataract": (2, 2), "dr": (0, 6), "normal": (0, 6), "ungradable": (1, 1)}
    for summary, predictions in [(metrics, scored), (metrics["withheld"]["without"], scored.query("status == 'ok'"))]:
        assert summary["overall"]["auroc"]["value"] == pytest.approx(
            roc_auc_score(predictions["y_abnormal"], predictions["p_abnormal"])
        )
    assert list(metrics["subgroups"]["status"]) == ["discharged"]
    assert read_text_table(output_directory / "tables/test_without_withheld.csv")["Images"].tolist() == ["14", "12"]


EYE_IMAGES = [draw(["dr"], seed=seed).image for seed in range(4)]
CLIPPED_IMAGES = [draw(seed=seed, camera="b").image for seed in range(2)]
DEGRADED_IMAGES = {
    "dark": (scale_exposure(EYE_IMAGES[0], 0.35), "underexposed"),
    "dark with a reflection": (add_reflection(scale_exposure(EYE_IMAGES[0], 0.2)), "underexposed"),
    "shaded macula": (shade_center(EYE_IMAGES[0], 0.27, 0.25), "center of the field is in shadow"),
    "hard shadow": (cast_shadow(EYE_IMAGES[0], 100, 0.4, 0.3), "shadow"),
    "hazy": (add_haze(EYE_IMAGES[0], 0.5, 100), "hazy"),
    "bright": (scale_exposure(EYE_IMAGES[0], 3), "overexposed"),
    "side by side": (tile_images(EYE_IMAGES[:2], 2), "more than one eye"),
    "stacked and touching": (tile_images(CLIPPED_IMAGES, 1), "more than one eye"),
    "one eye dim": (tile_images([EYE_IMAGES[0], scale_exposure(EYE_IMAGES[1], 0.4)], 2), "more than one eye"),
    "montage": (tile_images(EYE_IMAGES, 2), "more than one eye"),
    "montage of three": (tile_images(EYE_IMAGES[:3], 2), "more than one eye"),
    **{f"black from {angle}": (cast_shadow(EYE_IMAGES[0], angle, 0.3, 0), "shadow") for angle in (0, 90, 225)},
    **{f"soft from {angle}": (cast_shadow(EYE_IMAGES[0], angle, 0.5, 0.2, 0.3), "shadow") for angle in (45, 180, 270)},
}


@pytest.mark.parametrize("kind", DEGRADED_IMAGES)
def test_degraded_image_is_withheld_with_its_cause(kind):
    image, expected_cause = DEGRADED_IMAGES[kind]
    status, reason = Scope().check_image(assess_array(image))
    assert status != "ok"
    assert expected_cause in reason


def test_clipped_or_mildly_uneven_field_is_ok():
    images = [
        *EYE_IMAGES,
        *CLIPPED_IMAGES,
        scale_exposure(EYE_IMAGES[0], 0.7),
        cast_shadow(EYE_IMAGES[0], 0, 0.3, 0.7, 0.5),
    ]
    assert {Scope().check_image(assess_array(image)) for image in images} == {("ok", "")}


def test_two_laser_scan_is_ok_only_for_a_model_trained_on_that_modality():
    scan = EYE_IMAGES[0] * np.array([1, 1, 0], np.uint8)
    standard_scope = Scope(ranges={"green": (-3.0, 0.8), "plain_detail": (-0.8, -0.2)})
    stored_scope = Scope(ranges={"green": (-1.0, 3.2)})  # format 1 has no `two_laser`
    assert "ultra-wide-field" in standard_scope.check_image(assess_array(scan))[1]
    assert (
        stored_scope.check_image(assess_array(scan))[0]
        == Scope.from_qualities([assess_array(scan)]).check_image(assess_array(scan))[0]
        == "ok"
    )


@pytest.mark.parametrize(("gain", "black_level"), [(0.95, 12), (219 / 255, 16), (0.85, 30)])
def test_two_laser_scan_with_raised_black_level_is_out_of_scope(gain, black_level):
    scan = np.rint(EYE_IMAGES[0] * [1, 1, 0] * gain + black_level).astype(np.uint8)
    assert "ultra-wide-field" in Scope().check_image(assess_array(scan))[1]


def test_photograph_with_weak_blue_channel_is_not_a_two_laser_scan():
    photograph = np.rint(EYE_IMAGES[0][..., [0, 1, 1]] * [1, 1, 0.06]).astype(np.uint8)
    assert "ultra-wide-field" not in Scope().check_image(assess_array(photograph))[1]


MILDLY_DEGRADED_IMAGES = {
    "dim with a reflection": add_reflection(scale_exposure(EYE_IMAGES[0], 0.4)),
    "shaded macula": shade_center(EYE_IMAGES[0], 0.27, 0.45),
    "hard shadow": cast_shadow(EYE_IMAGES[0], 100, 0.4, 0.45),
    "hazy": add_haze(EYE_IMAGES[0], 0.7, 65),
    "overexposed": scale_exposure(EYE_IMAGES[0], 1.6),
}


@pytest.mark.parametrize("kind", MILDLY_DEGRADED_IMAGES)
def test_relighting_moves_a_mildly_degraded_image_toward_the_original(kind):
    original, degraded = (
        quality.QUALITY_PREPROCESS(Photograph.from_array(image))
        for image in (EYE_IMAGES[0], MILDLY_DEGRADED_IMAGES[kind])
    )
    illumination = measure_illumination(degraded)
    assert Scope().needs_relighting(illumination)
    assert not Scope().needs_relighting(measure_illumination(original))
    errors_before, errors_after = (
        np.abs(pixels - original.astype(float)) for pixels in (degraded, relight(degraded, illumination))
    )
    is_most_degraded = errors_before >= np.quantile(errors_before, 0.95)
    assert errors_after[is_most_degraded].mean() < 0.7 * errors_before[is_most_degraded].mean()


def test_second_pass_refers_a_borderline_image_only_if_severely_degraded(run, monkeypatch):
    """The network is replaced by one whose logit is just below the threshold."""
    model = load_with_threshold(run / "bundle", 0.5)
    monkeypatch.setattr(model.predictor, "predict_batch", lambda *_: [ModelOutputs(np.array([-0.3]), np.zeros(1))])
    monkeypatch.setattr(model.predictor, "compute_probabilities", expit)
    results = [model.predict(shade_center(EYE_IMAGES[0], 0.27, transmission)) for transmission in (1, 0.6, 0.45)]
    assert {result.status for result in results} == {"ok"}
    assert [result.decision for result in results] == ["normal", "normal", "abnormal"]


def test_scope_fitted_to_dim_images_accepts_them_and_rejects_darker_ones():
    scope = Scope.from_qualities([assess_array(scale_exposure(image, 0.38)) for image in EYE_IMAGES[:3]])
    assert scope.check_image(assess_array(scale_exposure(EYE_IMAGES[3], 0.38)))[0] == "ok"
    assert scope.check_image(assess_array(scale_exposure(EYE_IMAGES[3], 0.25))) == (
        "poor_quality",
        "it is underexposed",
    )


def test_predict_many_accepts_a_single_image_of_any_type(run, tmp_path):
    model, path = load(run / "bundle"), tmp_path / "eye.png"
    path.write_bytes(encode_image(EYE_IMAGES[0]))
    expected = model.predict(path)
    assert expected.status == "ok"
    for image in (str(path), path, path.read_bytes(), bytearray(path.read_bytes()), path.read_bytes, EYE_IMAGES[0]):
        assert list(model.predict_many(image)) == [expected]
    assert len(list(model.predict_many(EYE_IMAGES[0][..., 1]))) == 1
    for images in (np.stack(EYE_IMAGES[:2]), np.array([str(path)] * 2)):
        assert [result.status for result in model.predict_many(images)] == ["ok", "ok"]
    with pytest.raises(UserError, match="is a directory"):
        model.predict_many(tmp_path)


@pytest.mark.parametrize("image", [scale_exposure(EYE_IMAGES[0], 0.55), cast_shadow(EYE_IMAGES[0], 0, 0.5, 0.4, 0.3)])
def test_second_pass_restores_a_referral_lost_to_poor_illumination(image, run, monkeypatch):
    """The network is replaced by one whose logit is the mean brightness."""
    model = load_with_threshold(run / "bundle", 0.5)
    [preprocess] = model.predictor.preprocessings
    brightness = preprocess(Photograph.from_array(EYE_IMAGES[0])).mean()

    def score_brightness(batch, engines=()):
        return [ModelOutputs(np.array([views[preprocess].mean() - 0.85 * brightness]), np.zeros(1)) for views in batch]

    monkeypatch.setattr(model.predictor, "predict_batch", score_brightness)
    monkeypatch.setattr(model.predictor, "compute_probabilities", expit)
    result = model.predict(image)
    assert (result.status, result.decision, result.priority >= 2) == ("ok", "abnormal", True)
    assert result.probabilities["abnormal"] < 0.5
    assert "corrected" in result.reason
    brightness *= 3
    assert model.predict(image).decision == "normal"


def test_evaluate_counts_the_same_second_pass_referrals_as_predict(run, tmp_path, monkeypatch):
    """The network is replaced by one whose logit is the mean brightness."""
    bundle_directory = shutil.copytree(run / "bundle", tmp_path / "model")
    bundle = load_with_threshold(bundle_directory, 0.5).bundle.model_copy(update={"calibration": {}})
    bundle.save(bundle_directory)
    preprocess = bundle.members[0].preprocess
    brightness = preprocess(Photograph.from_array(EYE_IMAGES[0])).mean()

    def score_brightness(self, batch, engines=()):
        return [ModelOutputs(np.array([views[preprocess].mean() - 0.85 * brightness]), np.zeros(1)) for views in batch]

    monkeypatch.setattr(Predictor, "predict_batch", score_brightness)
    images = {"dim.png": scale_exposure(EYE_IMAGES[0], 0.55), "underexposed.png": scale_exposure(EYE_IMAGES[1], 0.2)}
    for name, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / name)
    label_table, output_directory = tmp_path / "labels.csv", tmp_path / "evaluation"
    pd.DataFrame({"image": list(images), "patient": ["a", "b"], "label": "dr"}).to_csv(label_table, index=False)
    options = [f"bundle={bundle_directory}", f"datamodule.path={label_table}", f"out={output_directory}"]
    run_cli("evaluate", "datamodule=table", *options, "new_cohort=true", "gallery=0", "figures=false", "resamples=100")

    screenings = load(bundle_directory).predict_many([tmp_path / name for name in images])
    assert [screening.decision for screening in screenings] == ["abnormal", "withheld"]
    rows = pd.read_csv(output_directory / "predictions.csv", keep_default_na=False)
    assert list(rows["relit_decision"]) == ["abnormal", ""]
    assert (rows["p_abnormal"] < 0.5).all()
    [metrics] = json.loads((output_directory / "metrics.json").read_text()).values()
    assert metrics["classes"]["abnormal"]["sensitivity"]["value"] == 0.5
