"""Images as a request or a Python program gives them. The HTTP API never opens a path."""

import asyncio
import io
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from PIL import Image as Pillow

from sayso.core import images
from sayso.core.decision import Image
from sayso.errors import UnsupportedRequestError, one_line

ImageSource = bytes | str | os.PathLike[str] | Pillow.Image


class InlineImages:
    """Gathers the images that a request carries, and then reads them all off the event loop. It opens no path."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sources: list[tuple[str, str | None, str | Callable[[], bytes]]] = []

    def add(self, name: str, placeholder: str | None, source: str | Callable[[], bytes]) -> None:
        """`source` is a URL, or a function that returns the file's bytes."""
        self._sources.append((name, placeholder, source))

    async def read(self) -> tuple[Image, ...]:
        images.check_count(len(self._sources), self._limit)
        files = (
            (name, placeholder, images.from_data_url(source, name) if isinstance(source, str) else source())
            for name, placeholder, source in self._sources
        )
        return await asyncio.to_thread(lambda: images.identify(list(files))) if self._sources else ()


def read_sources(sources: Sequence[ImageSource] | Mapping[str, ImageSource], limit: int) -> tuple[Image, ...]:
    named: list[tuple[str, str | None, ImageSource]]
    if isinstance(sources, Mapping):
        if not all(isinstance(placeholder, str) and placeholder for placeholder in sources):
            raise UnsupportedRequestError("An image's placeholder should be a string that is not empty.")
        named = [(repr(placeholder), placeholder, source) for placeholder, source in sources.items()]
    elif isinstance(sources, list | tuple):
        named = [(f"images[{index}]", None, source) for index, source in enumerate(sources)]
    else:
        raise UnsupportedRequestError("images should be a list of images, or a map from placeholders to images.")
    images.check_count(len(named), limit)
    return images.identify([(name, placeholder, file_bytes(source, name)) for name, placeholder, source in named])


def file_bytes(source: ImageSource, name: str) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, Pillow.Image):
        try:
            source.load()
            images.upright_rgb(source).save(file := io.BytesIO(), "PNG", compress_level=0)
        except Exception as error:
            raise UnsupportedRequestError(f"Pillow cannot read the image {name}: {one_line(error)}") from None
        return file.getvalue()
    if not isinstance(source, str | os.PathLike):
        raise UnsupportedRequestError(f"The image {name} should be a file's bytes, its path or a Pillow image.")
    if isinstance(source, str) and source.startswith("data:"):
        return images.from_data_url(source, name)
    try:
        return Path(source).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it is no path")
        raise UnsupportedRequestError(f"The image {name} cannot be read: {reason}.") from None
