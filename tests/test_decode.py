import io
import struct
import zipfile
import zlib

import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps
from pydicom import uid
from pydicom.pixels import convert_color_space

from fundus.imaging.formats.decode import Photograph
from fundus.imaging.formats.files import ContentKind, UnreadableImageError
from fundus.imaging.formats.reading import parse_header
from fundus.imaging.phantom.camera import draw
from tests.helpers import encode_dicom, encode_image

EYE = draw(["dr"], camera="b").image
JPEG = encode_image(EYE, "JPEG", quality=95)


def encode_lossless_jpeg(pixels):
    """Process 14 with the first predictor, and a five-bit code for every size of difference."""
    samples = pixels.astype(int)
    predicted = np.roll(samples, 1, axis=1)
    predicted[:, 0], predicted[0, 0] = np.roll(samples[:, 0], 1, axis=0), 128
    bits = ""
    for difference in (samples - predicted).ravel().tolist():
        bit_count = abs(difference).bit_length()
        bits += f"{bit_count:05b}"
        if bit_count:
            bits += f"{difference if difference > 0 else difference + 2**bit_count - 1:0{bit_count}b}"
    bits += "1" * (-len(bits) % 8)
    segments = {
        0xC3: struct.pack(">BHHB", 8, *pixels.shape) + b"R\x11\0G\x11\0B\x11\0",
        0xC4: bytes([0, 0, 0, 0, 0, 17, *[0] * 11, *range(17)]),
        0xDA: b"\3R\0G\0B\0\1\0\0",
    }
    header = b"".join(struct.pack(">BBH", 255, marker, len(body) + 2) + body for marker, body in segments.items())
    return b"\xff\xd8" + header + int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0") + b"\xff\xd9"


def encode_rotated(image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(np.rot90(EYE), image_format, exif=exif)


def encode_tiff(*pages, **options):
    """Each page is an array, or an array and its own options."""
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, byteorder=options.pop("byteorder", None)) as writer:
        for page in pages:
            samples, page_options = page if isinstance(page, tuple) else (page, {})
            writer.write(samples, **{"photometric": "rgb", "metadata": None} | options | page_options)
    return buffer.getvalue()


def encode_frames(image_format, first, second):
    return encode_image(first, image_format, save_all=True, append_images=[Image.fromarray(second)])


def remove_file_header(data, implicit_vr):
    buffer = io.BytesIO()
    pydicom.Dataset(dict(pydicom.dcmread(io.BytesIO(data)).items())).save_as(buffer, implicit_vr=implicit_vr)
    return buffer.getvalue()


def remove_first_segment(data):
    return data[:2] + data[4 + int.from_bytes(data[4:6]) :]


def scale_to_depth(pixels, bit_depth):
    return np.rint(pixels / 255 * (2**bit_depth - 1)).astype(np.uint16)


def decode_image(data):
    return Photograph(data).decode_pixels()


def compute_mean_error(data, expected=EYE):
    return np.abs(decode_image(data).astype(int) - expected).mean()


OTHER_EYE, PREVIEW = draw([], camera="a").image, cv2.resize(EYE, (64, 64), interpolation=cv2.INTER_AREA)
EYE_UINT16, GRAY, FIELD_MASK = EYE.astype(np.uint16), EYE[..., 1].copy(), EYE.any(axis=2, keepdims=True)
CONTAINERS = {
    **{
        image_format: lambda image_format=image_format: encode_image(EYE, image_format)
        for image_format in ("PNG", "TIFF", "BMP")
    },
    "rotated PNG": lambda: encode_rotated("PNG"),
    "rotated TIFF": lambda: encode_rotated("TIFF"),
    "alpha": lambda: encode_image(np.dstack([np.where(FIELD_MASK, EYE, 200), 255 * FIELD_MASK]).astype(np.uint8)),
    "shifted to 16 bits": lambda: cv2.imencode(".png", EYE_UINT16[..., ::-1] << 8)[1].tobytes(),
    "DICOM": lambda: encode_dicom(EYE),
    "DICOM of 12 bits": lambda: encode_dicom(EYE_UINT16 << 4, bits=12),
    "DICOM, run-length": lambda: encode_dicom(EYE, syntax=uid.RLELossless),
    "DICOM, JPEG 2000": lambda: encode_dicom(EYE, syntax=uid.JPEG2000Lossless),
    "DICOM, JPEG 2000 as YBR": lambda: encode_dicom(
        EYE, syntax=uid.JPEG2000Lossless, frame=encode_image(EYE, "JPEG2000", no_jp2=True, mct=1)
    ).replace(b"\x04\x00RGB ", b"\x08\x00YBR_RCT "),
    "DICOM, lossless JPEG": lambda: encode_dicom(EYE, syntax=uid.JPEGLosslessSV1, frame=encode_lossless_jpeg(EYE)),
    "DICOM, JPEG-LS": lambda: encode_dicom(EYE, syntax=uid.JPEGLSLossless, frame=imagecodecs.jpegls_encode(EYE)),
    "DICOM of 15 bits": lambda: encode_dicom(scale_to_depth(EYE, 15), bits=15),
    "DICOM of 12 bits, tagged 16": lambda: encode_dicom(scale_to_depth(EYE, 12), bits=16),
    "DICOM without a preamble": lambda: encode_dicom(EYE)[128:],
    "DICOM without a prefix": lambda: encode_dicom(EYE, syntax=uid.RLELossless)[132:],
    "DICOM data set, implicit VR": lambda: remove_file_header(encode_dicom(EYE), implicit_vr=True),
    "DICOM data set, explicit VR": lambda: remove_file_header(encode_dicom(EYE), implicit_vr=False),
    "planar TIFF": lambda: encode_tiff(np.moveaxis(EYE, 2, 0), planarconfig="separate"),
    "planar 16-bit TIFF": lambda: encode_tiff(
        np.moveaxis(EYE_UINT16 * 257, 2, 0), planarconfig="separate", byteorder=">"
    ),
    "tiled TIFF": lambda: encode_tiff(EYE, tile=(64, 64), compression="lzw"),
    "TIFF with alpha": lambda: encode_image(
        np.dstack([np.where(FIELD_MASK, EYE, 200), 255 * FIELD_MASK]).astype(np.uint8), "TIFF"
    ),
    "TIFF with MaxSampleValue": lambda: encode_tiff(scale_to_depth(EYE, 13), extratags=[(281, "H", 3, [8191] * 3)]),
    "TIFF after its preview": lambda: encode_tiff((PREVIEW, {"subfiletype": 1}), EYE),
    "TIFF with a full-size preview": lambda: encode_tiff(EYE, (EYE, {"subfiletype": 1})),
    "TIFF with an unflagged preview": lambda: encode_tiff(EYE, PREVIEW),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_lossless_containers_decode_to_identical_pixels(container):
    assert np.array_equal(Photograph(CONTAINERS[container]()).decode_pixels(), EYE)


def test_grayscale_containers_decode_to_identical_pixels():
    inverted = encode_dicom(4095 - (GRAY.astype(np.uint16) << 4), "MONOCHROME1", 12)
    tiffs = [encode_tiff(~samples, photometric="miniswhite") for samples in (GRAY, scale_to_depth(GRAY, 16))]
    for data in (
        encode_image(GRAY),
        encode_image(np.dstack([GRAY, GRAY * 0 + 255])),
        encode_dicom(GRAY, "MONOCHROME2"),
        inverted,
        *tiffs,
    ):
        assert np.array_equal(Photograph(data).decode_pixels(), np.dstack([GRAY] * 3))


def test_dicom_color_space_is_converted_once():
    wrapped = encode_dicom(EYE, "YBR_FULL", syntax=uid.JPEGBaseline8Bit, frame=JPEG)
    assert np.array_equal(Photograph(wrapped).decode_pixels(), Photograph(JPEG).decode_pixels())
    rgb_jpeg = encode_dicom(
        EYE, syntax=uid.JPEGBaseline8Bit, frame=encode_image(EYE, "JPEG", quality=95, keep_rgb=True)
    )
    mislabeled = encode_dicom(EYE, syntax=uid.JPEGBaseline8Bit, frame=JPEG)
    for data in (encode_dicom(convert_color_space(EYE, "RGB", "YBR_FULL"), "YBR_FULL"), rgb_jpeg, mislabeled):
        assert np.abs(Photograph(data).decode_pixels().astype(int) - EYE).mean() < 2.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_exif_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(EYE, "JPEG", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert np.abs(Photograph(data).decode_pixels().astype(int) - expected).mean() < 0.5


@pytest.mark.parametrize("bit_depth", [12, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_files_are_scaled_by_their_effective_bit_depth(bit_depth, suffix):
    samples = np.rint(EYE[..., ::-1] / 255 * (2**bit_depth - 1)).astype(np.uint16)
    assert np.array_equal(Photograph(cv2.imencode(suffix, samples)[1].tobytes()).decode_pixels(), EYE)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"image,label", "not a JPEG"),
        (JPEG[:30], "cut"),
        (JPEG[: len(JPEG) // 2], "cut"),
        (JPEG[: len(JPEG) // 2] + b"\xff\xd9", "cut"),
        (JPEG[: len(JPEG) // 2] + bytes(len(JPEG) // 2), "cut"),
        (encode_image(EYE)[:9000], "cut"),
        (encode_image(EYE, "TIFF")[:9000], "cut"),
        (b"II and other text", "cut"),
        (encode_dicom(None), "no pixels"),
        (encode_dicom(np.stack([EYE, EYE])), "several frames"),
        (encode_dicom(EYE)[:9000], "cut"),
        (encode_dicom(EYE, syntax=uid.JPEGBaseline8Bit, frame=JPEG[: len(JPEG) // 2]), "cut"),
        (encode_dicom(EYE, syntax=uid.JPEGLosslessSV1, frame=encode_lossless_jpeg(EYE[:8])[:-900]), "cut"),
    ],
    ids=range(14),
)
def test_corrupt_files_are_rejected_with_a_reason(data, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        Photograph(data).decode_pixels()


def test_jpeg_with_extraneous_bytes_decodes_unchanged():
    padded = JPEG[:-2] + b"\x01" * 40 + JPEG[-2:]
    assert np.array_equal(Photograph(padded).decode_pixels(), Photograph(JPEG).decode_pixels())


def test_oversized_image_is_rejected_by_its_header():
    data = encode_image(EYE)
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    with pytest.raises(UnreadableImageError, match="megapixels"):
        Photograph(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
@pytest.mark.parametrize("annotation", ["square", "antialiased text", "hot pixel"])
def test_annotation_does_not_change_the_bit_depth(bit_depth, annotation):
    mask = np.zeros(EYE.shape, np.uint8)
    if annotation == "antialiased text":
        cv2.putText(mask, "OD", (2, 14), 0, 0.5, (255, 255, 255), 1, cv2.LINE_AA)
    else:
        mask[:20, :20] = 255 if annotation == "square" else np.pad([[[100]]], ((0, 19), (0, 19), (0, 0)))
    samples = np.maximum(scale_to_depth(EYE, bit_depth), scale_to_depth(mask, 16))
    assert np.array_equal(decode_image(encode_tiff(samples))[20:], EYE[20:])


@pytest.mark.parametrize("bit_depth", [12, 14, 16])
def test_dim_dicom_image_is_not_brightened(bit_depth):
    assert np.array_equal(decode_image(encode_dicom(scale_to_depth(EYE // 5, bit_depth) | 1, bits=bit_depth)), EYE // 5)


@pytest.mark.parametrize("mode", ["P", "CMYK", "YCbCr"])
def test_tiff_color_models_are_converted_and_rotated_once(mode):
    buffer, image = io.BytesIO(), Image.fromarray(np.rot90(EYE)).convert(mode)
    image.save(buffer, "TIFF", tiffinfo={0x0112: 6}, compression="tiff_lzw")
    assert compute_mean_error(buffer.getvalue(), np.rot90(np.asarray(image.convert("RGB")), -1)) < 1


@pytest.mark.parametrize(
    "options", [{"subsampling": 2}, {"subsampling": 0}, {"keep_rgb": True}], ids=["4:2:0", "4:4:4", "RGB"]
)
def test_jpeg_without_a_color_marker_in_dicom_tagged_rgb_keeps_its_colors(options):
    frame = remove_first_segment(encode_image(EYE, "JPEG", quality=95, **options))
    frame = frame.replace(b"R\x11\0G\x11\0B", b"\1\x11\0\2\x11\0\3").replace(b"\3R\0G\0B", b"\3\1\0\2\0\3")
    assert compute_mean_error(encode_dicom(EYE, syntax=uid.JPEGBaseline8Bit, frame=frame)) < 2.5


def convert_to_adobe_rgb(pixels):
    """By the matrices and transfer functions of the two standards."""
    encoded = pixels / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    matrix = np.array([[0.71513, 0.28487, 0], [0, 1, 0], [0, 0.04116, 0.95884]])
    return np.rint(255 * (linear @ matrix.T) ** (256 / 563)).astype(np.uint8)


@pytest.mark.parametrize("container", ["PNG", "TIFF", "JPEG", "DICOM", "EXIF"])
def test_adobe_rgb_is_converted_to_srgb(container):
    pixels, profile = convert_to_adobe_rgb(EYE), bytes(imagecodecs.cms_profile("adobergb"))
    if container == "DICOM":
        data = encode_dicom(pixels, ICCProfile=profile)
    elif container == "EXIF":
        exif = Image.Exif()
        exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
        data = encode_image(pixels, "JPEG", exif=exif, quality=100, subsampling=0)
    else:
        options = {"quality": 100, "subsampling": 0} if container == "JPEG" else {}
        data = encode_image(pixels, container, icc_profile=profile, **options)
    assert compute_mean_error(data) < 1 < compute_mean_error(encode_image(pixels)) / 4


def test_srgb_profile_changes_no_pixel():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.array_equal(decode_image(encode_image(EYE, icc_profile=profile)), EYE)


def encode_cmyk():
    buffer = io.BytesIO()
    Image.fromarray(EYE).convert("CMYK").save(buffer, "JPEG", quality=95, subsampling=2)
    return buffer.getvalue()


JPEG_VARIANTS = {
    "baseline": JPEG,
    "optimized": encode_image(EYE, "JPEG", optimize=True),
    "progressive": encode_image(EYE, "JPEG", progressive=True),
    "restart markers": encode_image(EYE, "JPEG", restart_marker_rows=1),
    "zero scan parameters": JPEG.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0"),
    "CMYK": encode_cmyk(),
}
VIDEO = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(5000) + b"\xff\xda"
JPEG_TAILS = {
    "none": b"",
    "end marker": b"\xff\xd9",
    "zeros": bytes(20_000),
    "zeros and end marker": bytes(20_000) + b"\xff\xd9",
    "vendor trailer": b"\0\0\1\n\x0e\0\0\0Image_UTC_Data1600000000000SEFHSEFT",
    "end marker and video": b"\xff\xd9" + VIDEO,
    "video": VIDEO,
}


@pytest.mark.parametrize("tail", JPEG_TAILS)
@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_jpeg_is_read_if_and_only_if_its_scans_are_complete(variant, tail):
    data = JPEG_VARIANTS[variant]
    assert compute_mean_error(data[:-2] + JPEG_TAILS[tail], Image.open(io.BytesIO(data)).convert("RGB")) < 0.5
    assert Photograph(data[:-2] + JPEG_TAILS[tail]).decode_pixels(4).shape == EYE[::4, ::4].shape
    with pytest.raises(UnreadableImageError, match="cut"):
        decode_image(data[: len(data) * 2 // 3] + JPEG_TAILS[tail])


def test_progressive_jpeg_that_lost_its_last_scan_is_rejected():
    data = JPEG_VARIANTS["progressive"]
    with pytest.raises(UnreadableImageError, match="cut"):
        decode_image(data[: data.rfind(b"\xff\xda")])


def test_jpeg_with_an_mpo_preview_is_one_image():
    assert np.array_equal(decode_image(encode_frames("MPO", EYE, PREVIEW)), decode_image(encode_image(EYE, "JPEG")))


def create_zip():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("eye.jpg", JPEG)
    return buffer.getvalue()


THUMBNAIL_PAGE, SENSOR_PAGE = (PREVIEW, {"subfiletype": 1, "subifds": 1}), (EYE_UINT16[..., 1], {"photometric": "cfa"})
REJECTED_FILES = {
    "two-page TIFF": (lambda: encode_tiff(OTHER_EYE, EYE), "2 photographs"),
    "TIFF with a smaller photograph": (lambda: encode_tiff(OTHER_EYE, PREVIEW), "2 photographs"),
    "TIFF with a photograph flagged as a preview": (
        lambda: encode_tiff(OTHER_EYE, (cv2.resize(EYE, OTHER_EYE.shape[:2]), {"subfiletype": 1})),
        "2 photographs",
    ),
    "MPO with a smaller photograph": (lambda: encode_frames("MPO", OTHER_EYE, PREVIEW), "2 photographs"),
    "animated PNG": (lambda: encode_frames("PNG", OTHER_EYE, EYE), "2 photographs"),
    "stereo MPO": (lambda: encode_frames("MPO", OTHER_EYE, EYE), "2 photographs"),
    "DNG": (lambda: encode_tiff(PREVIEW, extratags=[(50706, "B", 4, (1, 4, 0, 0))]), "RAW"),
    "NEF": (lambda: encode_tiff(THUMBNAIL_PAGE, SENSOR_PAGE), "RAW"),
    "CR2": (lambda: b"II*\0\x10\0\0\0CR\2\0" + bytes(200), "RAW"),
    "RAF": (lambda: b"FUJIFILMCCD-RAW 0201" + JPEG, "RAW"),
    "HEIC": (lambda: b"\0\0\0\x18ftypheic" + bytes(200), "HEIC.*export"),
    "zip": (create_zip, "zip.*extract"),
    "invalid ICC profile": (lambda: encode_image(EYE, icc_profile=bytes(200)), "ICC"),
}


@pytest.mark.parametrize("name", REJECTED_FILES)
def test_unsupported_files_are_rejected_with_the_cause(name):
    create_file, reason = REJECTED_FILES[name]
    with pytest.raises(UnreadableImageError, match=reason):
        decode_image(create_file())


@pytest.mark.parametrize("tag", ["StudyDate", "AcquisitionDateTime", "AcquisitionDate", "ContentDate", "SeriesDate"])
def test_any_dicom_date_tag_gives_the_date(tag):
    assert parse_header(io.BytesIO(encode_dicom(EYE, **{tag: "20240301"}))).metadata["date"] == "2024-03-01"


@pytest.mark.parametrize(
    ("pixels", "tags", "expected"),
    [
        (EYE, {"ImageType": ["ORIGINAL", "PRIMARY", "", "COLOR"]}, ContentKind.PHOTOGRAPH),
        (EYE, {"ImageType": ["ORIGINAL", "PRIMARY", "", "REDFREE"]}, ContentKind.FILTERED_PHOTOGRAPH),
        (EYE, {"SOPClassUID": uid.OphthalmicTomographyImageStorage}, ContentKind.OTHER_IMAGE),
        (None, {"SOPClassUID": uid.EncapsulatedPDFStorage}, ContentKind.NON_IMAGE),
        (None, {}, ContentKind.PHOTOGRAPH),
    ],
)
def test_dicom_content_is_classified_by_its_tags(pixels, tags, expected):
    assert parse_header(io.BytesIO(encode_dicom(pixels, **tags))).content_kind == expected
