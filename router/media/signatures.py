"""Says what a file is that no decoder accepts, so that the error can name it."""

import re

_SIGNATURES = (
    (rb"\Z", "empty"),
    (rb"\xff\xd8\xff", "a JPEG image"),
    (rb"\x89PNG", "a PNG image"),
    (rb"GIF8", "a GIF image"),
    (rb"RIFF....WEBP", "a WebP image"),
    (rb"II[*+]\0|MM\0[*+]", "a TIFF image"),
    (rb"BM....\0\0\0\0", "a BMP image"),
    (rb"....ftyp(avi[fs]|m[is]f1.{4,20}avif)", "an AVIF image"),
    (rb"....ftyp(he[iv][cxms]|m[is]f1)", "a HEIC image"),
    (rb"\xff\x0a|....JXL ", "a JPEG XL image"),
    (rb"....jP  ", "a JPEG 2000 image"),
    (rb"....ftyp", "an MP4 or QuickTime file"),
    (rb"\x1a\x45\xdf\xa3", "a WebM or Matroska file"),
    (rb"RIFF....AVI ", "an AVI file"),
    (rb"%PDF", "a PDF document"),
    (rb"#EXTM3U|ffconcat", "a playlist"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)", "an HTML page"),
    (rb"(\xef\xbb\xbf)?\s*(<.*)?<svg", "an SVG drawing"),
    (rb"data:|/9j/|iVBOR", "base64 text, so it was encoded twice"),
)


def describe_file(data: bytes) -> str:
    """Returns words that follow "the file is"."""
    for pattern, description in _SIGNATURES:
        if re.match(pattern, data[:1024], re.DOTALL):
            return description
    return "in an unknown format"
