"""Pictures as people have them give what their upright RGB form gives, or an error that names the cause."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from pdserve.router.media.limits import MAX_FILE_BYTES
from pdserve.router.media.medium import MediaError
from tests.support.media_files import as_array, image_file, picture, video_file

RGB = picture(64, 96)
GREY = RGB[..., 2]


@pytest.fixture
def see(processor):
    def see(data):
        _, [(_, pixels)] = processor.process([processor.placeholders["image"]], [("image", data)])
        return as_array(pixels)[0]

    return see


def as_rgb(grey):
    return np.repeat(grey[..., None], 3, axis=-1)


def mean_error(got, expected):
    assert got.shape == expected.shape
    return np.abs(got.astype(int) - expected).mean()


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def png_file(width, height, rows=b"", *, bits=8, colour_type=2):
    def chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


# By format, the options that lose the least, and the mean error that they leave.
FORMATS = {
    "PNG": ({}, 0),
    "TIFF": ({"compression": "tiff_lzw"}, 0),
    "WEBP": ({"lossless": True}, 0),
    "JPEG": ({"quality": 100, "subsampling": 0}, 1),
    "AVIF": ({"quality": 100, "subsampling": "4:4:4", "speed": 10}, 1),
}
# By orientation tag, how a camera stores the upright picture.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.transpose(1, 0, 2),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(RGB, -1),
}


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_orientation_comes_out_upright(see, file_format):
    options, max_error = FORMATS[file_format]
    for orientation, stored in STORED.items():
        data = image_file(stored, file_format, exif=exif_with(orientation), **options)
        assert mean_error(see(data), RGB) <= max_error, orientation


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f", exif_with(0), exif_with(9)])
@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_broken_metadata_is_ignored(see, file_format, exif):
    assert (see(image_file(RGB, file_format, exif=exif)) == see(image_file(RGB, file_format))).all()


def test_a_phones_jpeg_with_a_second_picture_a_profile_and_a_trailer_gives_its_first_picture(see):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    depth_map = Image.fromarray(GREY)
    options = {"save_all": True, "append_images": [depth_map], "exif": exif_with(6), **FORMATS["JPEG"][0]}
    assert mean_error(see(image_file(STORED[6], "MPO", icc_profile=profile, **options) + b"motion photo"), RGB) <= 1
    assert (see(image_file(RGB, icc_profile=b"no profile")) == RGB).all()


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "TIFF"])
def test_transparency_is_laid_over_white(see, file_format):
    alpha = np.tile(np.linspace(0, 255, 96).astype(np.uint8), (64, 1))[..., None]
    expected = RGB * (alpha / 255) + (255 - alpha)
    data = image_file(np.concatenate([RGB, alpha], axis=-1), file_format, **FORMATS[file_format][0])
    assert np.abs(see(data) - expected).max() <= 1


def test_every_value_and_alpha_blends_as_in_transformers(see):
    values, alphas = np.mgrid[:256, :256].astype(np.uint8)
    image = Image.fromarray(np.stack([values, values, values, alphas], axis=-1))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert (see(image_file(image)) == np.array(expected)).all()


@pytest.mark.parametrize("file_format", ["PNG", "GIF"])
def test_a_palettes_transparent_colour_is_white(see, file_format):
    image = Image.fromarray(RGB).quantize(16)
    expected = np.array(image.convert("RGB"))
    assert (see(image_file(image, file_format)) == expected).all()
    expected[np.array(image) == 3] = 255
    assert (see(image_file(image, file_format, transparency=3)) == expected).all()


def test_other_modes_give_their_rgb_form(see):
    cmyk = Image.fromarray(RGB).convert("CMYK")
    assert (see(image_file(cmyk, "TIFF")) == RGB).all()
    assert mean_error(see(image_file(cmyk, "JPEG", **FORMATS["JPEG"][0])), RGB) <= 1
    assert (see(image_file(RGB, "BMP")) == RGB).all()
    assert (see(image_file(GREY)) == as_rgb(GREY)).all()
    assert (see(image_file(GREY > 100)) == as_rgb(GREY > 100) * 255).all()
    assert (see(image_file(np.stack([GREY, np.zeros_like(GREY)], axis=-1))) == 255).all()


def test_16_bits_are_scaled_and_not_clipped(see):
    deep = GREY.astype(np.uint16) * 257
    for data in (image_file(deep), image_file(deep, "TIFF"), image_file(deep.astype(">u2"), "TIFF")):
        assert (see(data) == as_rgb(GREY)).all()
    expected = as_rgb(np.where(deep == deep[0, 0], 255, GREY))
    assert (see(image_file(deep, transparency=int(deep[0, 0]))) == expected).all()
    rows = b"".join(b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in RGB)
    assert (see(png_file(96, 64, rows, bits=16)) == RGB).all()


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(see, file_format):
    data = image_file(GREY, file_format, save_all=True, append_images=[Image.fromarray(255 - GREY)], lossless=True)
    assert (see(data) == as_rgb(GREY)).all()


def test_one_pixel_fills_a_token(see):
    got = see(image_file(RGB[:1, :1]))
    assert got.shape == (32, 32, 3)
    assert (got == RGB[0, 0]).all()


@pytest.mark.parametrize("file_format", [*FORMATS, "GIF", "BMP"])
def test_a_truncated_file_is_refused(see, file_format):
    data = image_file(RGB, file_format)
    for length in (30, len(data) // 2):
        with pytest.raises(MediaError, match=f"(?i){file_format} image that is damaged"):
            see(data[:length])


REFUSED = {
    "is empty": b"",
    "HEIC image; an image must be one of JPEG": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100),
    "SVG drawing": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "HTML page": b"\n<!DOCTYPE html><title>Not found</title>",
    "PDF document": b"%PDF-1.7\n",
    "encoded twice": b"iVBORw0KGgo=",
    "MP4 or QuickTime file": video_file([RGB]),
    "unknown format; an image": image_file(RGB, "EPS"),
    "unknown format; an image must": image_file(RGB, "PPM"),
    "floating-point": image_file(GREY.astype(np.float32), "TIFF"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_another_kind_of_file_is_named(see, message):
    with pytest.raises(MediaError, match=message):
        see(REFUSED[message])


def test_limits_are_checked_before_any_pixel_is_decoded(see, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(MediaError, match="9000 x 9000 pixels, over the limit"):
        see(png_file(9000, 9000))
    with pytest.raises(MediaError, match="more pixels than the limit"):
        see(png_file(100_000, 100_000))
    with pytest.raises(MediaError, match="a side of 50000000 pixels"):
        see(png_file(50_000_000, 1))
    with pytest.raises(MediaError, match="over 200 times as long"):
        see(png_file(20_000, 50))
    with pytest.raises(MediaError, match="bytes, over the limit"):
        see(bytes(MAX_FILE_BYTES["image"] + 1))
