"""Recognize unsupported file formats by their first bytes, to reject them by name."""

import re

CAMERA_RAW = "a camera RAW file; export it as JPEG or TIFF with the camera's software"

_REJECTION_REASONS = {
    # Canon CR2, CR3 and CRW; Olympus; Panasonic; Fujifilm; Sigma; Minolta. TIFF tags identify other RAW files.
    rb"II\*\0....CR\x02|....ftypcrx |II....HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|\0MRM": CAMERA_RAW,
    rb"....ftypavi[fs]": "an AVIF file; export it as JPEG or PNG",
    rb"....ftyp(?:he[iv][cxms]|m[is]f1)": "a HEIC file; export it as JPEG or PNG",
    rb"....ftyp|RIFF....AVI ": "a video; export one frame as JPEG or PNG",
    rb"RIFF....WEBP": "a WebP file; export it as JPEG or PNG",
    rb"GIF8[79]a": "a GIF file; export the original as JPEG or PNG",
    rb"%PDF-": "a PDF document; export the photograph itself as JPEG or PNG",
    rb"PK(?:\x03\x04|\x05\x06|\x07\x08)": "a zip archive; extract it, and give the extracted images",
    rb"7z\xbc\xaf|Rar!|\x1f\x8b\x08": "a 7z, RAR or gzip archive; extract it, and give the extracted images",
}


def get_rejection_reason(prefix: bytes) -> str | None:
    """Return the format's name and the remedy if `prefix` starts a file of a known unsupported format."""
    return next((reason for pattern, reason in _REJECTION_REASONS.items() if re.match(pattern, prefix, re.S)), None)
