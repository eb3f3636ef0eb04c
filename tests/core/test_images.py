"""Image files of every kind become the picture that a viewer would show."""

import io
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageFile, ImageOps, ImageStat

from sayso import UnsupportedRequestError
from sayso.core import images
from sayso.core.image_sources import read_sources
from tests.pictures import data_url, file, shape

PICTURE = shape("triangle", "red", (96, 64))
GREY = PICTURE.convert("L")


def decoded(source):
    [image] = read_sources([source], 1)
    return images.decode(image)


def difference(picture, other):
    assert (picture.mode, picture.size) == ("RGB", other.size)
    return max(ImageStat.Stat(ImageChops.difference(picture, other.convert("RGB"))).mean)


def clear():
    """The picture on nothing, with black under the transparent pixels."""
    picture = Image.new("RGBA", PICTURE.size)
    picture.paste(PICTURE, mask=GREY.point(lambda value: 255 * (value < 255)))
    return picture


def turned(orientation, format_):
    undo = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}
    exif = Image.Exif()
    exif[0x0112] = orientation
    return file(PICTURE.transpose(undo[orientation]), format_, exif=exif)


FILES = {
    **{format_: (file(PICTURE, format_), PICTURE) for format_ in ("PNG", "JPEG", "WEBP", "GIF")},
    "greyscale": (file(GREY, "JPEG"), GREY),
    "16-bit greyscale": (file(GREY.convert("I").point(lambda value: value * 257).convert("I;16")), GREY),
    "CMYK": (file(PICTURE.convert("CMYK"), "JPEG"), PICTURE),
    **{f"transparent {format_}": (file(clear(), format_), PICTURE) for format_ in ("PNG", "WEBP", "GIF")},
    "animated": (file(PICTURE, "GIF", save_all=True, append_images=[shape(size=(96, 64))]), PICTURE),
    **{
        f"{format_} turned {o}": (turned(o, format_), PICTURE) for o in (3, 6, 8) for format_ in ("JPEG", "PNG", "WEBP")
    },
}


def test_every_orientation_is_undone_as_pillow_undoes_it():
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        data = file(PICTURE.crop((40, 0, 96, 40)), exif=exif)
        assert difference(decoded(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) == 0


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP"])
def test_flawed_exif_data_does_not_spoil_a_picture(format_):
    # The orientation 6, and a resolution that is text.
    tags = struct.pack("<HHHIHHHHI4sI", 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72", 0)
    sideways = file(PICTURE.transpose(Image.Transpose.ROTATE_90), format_, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert difference(decoded(sideways), PICTURE) < 5
    assert difference(decoded(file(PICTURE, format_, exif=b"Exif\0\0junk")), PICTURE) < 5


@pytest.mark.parametrize(("clear_value", "shown"), [(0, 3), (1000, 255)])
def test_only_the_transparent_one_of_16_bits_greys_is_white(clear_value, shown):
    assert decoded(file(Image.new("I;16", (4, 4), 1000), transparency=clear_value)).getpixel((0, 0)) == (shown,) * 3


@pytest.mark.parametrize(
    "given",
    [[Image.new("RGB", (0, 0))], [Image.open(io.BytesIO(file(PICTURE)[:150]))], ["a\0b"], [7], {1: PICTURE}, PICTURE],
)
def test_a_programs_mistake_is_our_error(given):
    with pytest.raises(UnsupportedRequestError):
        read_sources(given, 1)


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_it_is_shown(name):
    data, shown = FILES[name]
    assert difference(decoded(data), shown) < 5


def test_a_program_may_give_a_path_a_data_url_or_a_pillow_image(tmp_path):
    (path := tmp_path / "picture.png").write_bytes(file(PICTURE))
    assert all(difference(decoded(s), PICTURE) == 0 for s in (path, str(path), data_url(PICTURE), PICTURE, clear()))


def png_claiming(width, height):
    data, header = file(PICTURE), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("sizes", [[(7100, 7100)], [(10_000, 10_000)], [(2**30, 2**30)], [(7000, 7000)] * 5])
def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch, sizes):
    files = [png_claiming(*size) for size in sizes]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(UnsupportedRequestError, match=r"limit.*Scale"):
        read_sources(files, 16)


@pytest.mark.parametrize("data", [b"", b"<svg/>", file(PICTURE, "BMP"), *(FILES[f][0][:150] for f in ("PNG", "WEBP"))])
def test_what_is_no_whole_image_is_refused(data):
    with pytest.raises(UnsupportedRequestError, match=r"images\[0\] is corrupt"):
        decoded(data)


@given(st.sampled_from(list(FILES)), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_a_picture_or_a_refusal(name, at, junk):
    data = FILES[name][0]
    try:
        assert decoded(data[:at] + junk + data[at + len(junk) :]).mode == "RGB"
    except UnsupportedRequestError as error:
        assert "images[0]" in str(error)
