"""Image files: checked by their headers where a request arrives, and decoded where it is answered."""

import base64
import hashlib
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as Pillow

from sayso.core.decision import Image
from sayso.errors import UnsupportedRequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 50_000_000
MAX_REQUEST_PIXELS = 200_000_000
NO_IMAGES = "This model reads text only; it cannot take images."
# By EXIF orientation.
_TURNS = {
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}


def check_count(count: int, limit: int) -> None:
    if count > limit:
        too_many = f"The request has {count} images, and the limit is {limit}."
        raise UnsupportedRequestError(too_many if limit else NO_IMAGES)


def from_base64(text: str, name: str) -> bytes:
    try:
        packed = "".join(text.split())
        return base64.b64decode(packed + "=" * (-len(packed) % 4), validate=True)
    except ValueError:
        raise UnsupportedRequestError(f"The image {name} is not valid base64.") from None


def from_data_url(url: str, name: str) -> bytes:
    header, _, payload = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise UnsupportedRequestError(f"The image {name} should be a data URL, like data:image/png;base64,iVBOR...")
    return from_base64(payload, name)


def identify(files: Sequence[tuple[str, str | None, bytes]]) -> tuple[Image, ...]:
    """Checks the files by their headers alone. Each file is given as its name, its placeholder and its bytes."""
    images = []
    for name, placeholder, data in files:
        with _opened(data, name) as picture:
            pixels = picture.width * picture.height
        if pixels > MAX_PIXELS:
            raise _too_many_pixels(name)
        images.append(Image(name, placeholder, data, hashlib.blake2b(data, digest_size=16).digest(), pixels))
    if (total := sum(image.pixels for image in images)) > MAX_REQUEST_PIXELS:
        raise UnsupportedRequestError(
            f"The images have {total:,} pixels in all, and the limit is {MAX_REQUEST_PIXELS:,}. Scale them down."
        )
    return tuple(images)


def decode(image: Image) -> Pillow.Image:
    """Returns the first frame as a viewer would show it: upright, in RGB, and on white where it is transparent."""
    with _opened(image.data, image.name) as opened:
        opened.load()
        return upright_rgb(opened)


def upright_rgb(picture: Pillow.Image) -> Pillow.Image:
    # Pillow's `exif_transpose` also rewrites the EXIF data, and fails on any flaw in it.
    try:
        if (turn := _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            picture = picture.transpose(turn)
    except Exception as error:
        logging.getLogger("sayso").info("An image is not turned, since its EXIF is broken (%s).", type(error).__name__)
    if picture.mode.startswith("I;16"):
        picture = _eight_bits(picture)
    if picture.has_transparency_data:
        picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    rgb = picture.convert("RGB")
    # With its EXIF data, an image processor would turn it a second time.
    rgb.info = {}
    return rgb


def _eight_bits(grey: Pillow.Image) -> Pillow.Image:
    """Scales 16 bits down to 8. Pillow's `convert` would clip them to white."""
    transparent = grey.info.get("transparency")
    shown = grey.convert("I").point([255 if value == transparent else value >> 8 for value in range(2**16)], "L")
    shown.info = {}
    return shown


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Pillow.Image]:
    try:
        with Pillow.open(io.BytesIO(data), formats=FORMATS) as picture:
            yield picture
    except (Pillow.DecompressionBombError, Pillow.DecompressionBombWarning):
        raise _too_many_pixels(name) from None
    except UnidentifiedImageError:
        raise UnsupportedRequestError(f"The image {name} is corrupt, or is not a PNG, JPEG, WebP or GIF.") from None
    except Exception:
        # Pillow's decoders fail with errors of many classes.
        raise UnsupportedRequestError(f"The image {name} is corrupt or cut short.") from None


def _too_many_pixels(name: str) -> UnsupportedRequestError:
    return UnsupportedRequestError(f"The image {name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.")
