import cv2
import numpy as np
import pytest
import torch
from captum.attr import LayerGradCam

from fundus.explain.gradcam import compute_grad_cam
from fundus.explain.layers import compute_feature_maps, extract_spatial_maps
from fundus.explain.lime import compute_lime
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.phantom.camera import draw
from fundus.imaging.preprocess import Preprocess
from fundus.models.pretrained import create_network
from fundus.models.spec import BackboneConfig
from tests.helpers import capture_cli_error, encode_image, get_table_overrides, read_text_table, run_cli

SCAR_PHANTOM = draw(["other"], side=128, seed=2)


def create_test_network(name):
    torch.manual_seed(0)
    return create_network(BackboneConfig(name=name, pretrained=False), 128, 2).eval()


def test_grad_cam_matches_captum_for_a_convolutional_network():
    model, pixels = create_test_network("test_resnet"), torch.tensor(SCAR_PHANTOM.image[None])
    captum_grad_cam = LayerGradCam(lambda x: model.compute_logits(model.backbone(x)), model.backbone.layer4)
    attribution = captum_grad_cam.attribute(model.normalize_pixels(pixels), 1)[0, 0].detach().numpy()
    maps, class_weight_rows = [attribution, -attribution], np.array([[0, 1], [0, -1]])
    expected = [
        np.maximum(cv2.resize(attribution, (128, 128), interpolation=cv2.INTER_CUBIC), 0) for attribution in maps
    ]
    assert np.any(expected)
    assert np.allclose(
        [compute_grad_cam(model, SCAR_PHANTOM.image, class_weights) for class_weights in class_weight_rows],
        expected,
        atol=1e-7,
    )


@pytest.mark.parametrize("name", ["test_convnext", "test_vit", "test_vit4", "swin_tiny_patch4_window7_224"])
def test_frozen_backbone_of_each_family_yields_heatmaps_and_feature_maps(name):
    model = create_test_network(name).requires_grad_(False)
    heatmap = sum(compute_grad_cam(model, SCAR_PHANTOM.image, np.array([sign, 0])) for sign in (1, -1))
    assert heatmap.shape == (128, 128)
    assert heatmap.std() > 0
    assert all(
        maps.shape[0] == 8 and maps.shape[1] == maps.shape[2]
        for maps in compute_feature_maps(model, SCAR_PHANTOM.image).values()
    )


def test_spatial_maps_exclude_register_tokens():
    backbone = create_test_network("test_vit4").backbone
    tokens = torch.arange(-backbone.num_prefix_tokens, 4.0)[None, :, None]
    assert extract_spatial_maps(backbone, tokens).tolist() == [[[0, 1], [2, 3]]]


def test_lime_peaks_on_the_region_that_determines_the_score():
    def count_scar_pixels(images):
        return np.array([(np.abs(pixels[..., 0].astype(int) - 35) < 15).sum() for pixels in images])

    heatmap = compute_lime(count_scar_pixels, SCAR_PHANTOM.image, 200)
    assert SCAR_PHANTOM.lesions["other"][heatmap == heatmap.max()].mean() > 0.5


@pytest.mark.parametrize("settings", [{}, {"crop": False, "pad": False}])
def test_heatmap_maps_back_to_original_image_coordinates(settings):
    frame = np.pad(draw(side=600, camera="b").image, ((10, 90), (300, 50), (0, 0)))
    cv2.circle(frame, (500, 150), 12, (0, 0, 255), -1)
    pixels, placement = Preprocess(size=128, **settings).apply_with_transform(Photograph(encode_image(frame, "JPEG")))
    heatmap = placement.map_to_frame((pixels[..., 2] > 170) * (pixels[..., 0] < 100).astype(np.float32), frame.shape)
    assert np.argwhere(heatmap > 0.5).mean(axis=0) == pytest.approx((150, 500), abs=4)


def test_explain_writes_distinct_figures_for_images_with_equal_names(run, tmp_path):
    for name, content in {
        "a/OD.png": encode_image(SCAR_PHANTOM.image),
        "b/OD.png": encode_image(draw().image),
        "b/x.jpg": b"",
    }.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    command = ["explain", f"bundle={run / 'bundle'}", f"images={tmp_path / 'in'}", f"out={tmp_path / 'out'}"]
    assert "it has abnormal" in capture_cli_error(*command, "classes=[dr]")
    run_cli(*command)
    rows = read_text_table(tmp_path / "out/explanations.csv")
    assert rows["status"].tolist() == ["ok"] * 4 + ["unreadable"]
    assert len({(tmp_path / "out" / file).read_bytes() for file in rows["file"][:4]}) == 4


def test_explain_plots_tsne_colored_by_each_column(run, sheet, tmp_path):
    run_cli(
        "explain", f"bundle={run / 'bundle'}", *get_table_overrides(sheet), "color_by=[label,camera]", f"out={tmp_path}"
    )
    assert sorted(read_text_table(tmp_path / "tsne.csv")["image"]) == sorted(read_text_table(sheet)["image"])
    assert {file.name for file in tmp_path.glob("figures/*.pdf")} == {"tsne_label.pdf", "tsne_camera.pdf"}
