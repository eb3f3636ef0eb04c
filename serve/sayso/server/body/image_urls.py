"""A request's images: files, data URLs, and URLs on the hosts that the operator has listed."""

import asyncio
import secrets
from collections.abc import Sequence
from functools import partial

from yarl import URL

from sayso.core import images
from sayso.core.decision import Image
from sayso.core.image_sources import InlineImages
from sayso.errors import UnsupportedRequestError
from sayso.operation.settings import ModelSettings

FETCH_SECONDS = 5
MAX_FETCHED = 32 * 2**20


class ImageCollector(InlineImages):
    """It also fetches the images that are URLs on one of `hosts`."""

    def __init__(self, settings: ModelSettings, hosts: Sequence[str] = ()) -> None:
        super().__init__(settings.max_images)
        self._hosts, self._fetched = hosts, 0

    def place(self, url: str) -> str:
        """Adds an image that stands among text, and returns the placeholder to write there."""
        self.add(f"number {len(self._sources) + 1}", placeholder := f"<{secrets.token_hex(16)}>", url)
        return placeholder

    async def read(self) -> tuple[Image, ...]:
        if not self._sources:
            return ()
        images.check_count(len(self._sources), self._limit)
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                for at, (name, placeholder, source) in enumerate(self._sources):
                    if isinstance(source, str) and source[:8].lower().startswith(("http://", "https://")):
                        file = await self._fetch(self._allowed(source, name), name)
                        self._sources[at] = name, placeholder, partial(bytes, file)
        except TimeoutError:
            raise UnsupportedRequestError(f"The images were not fetched within {FETCH_SECONDS} s.") from None
        return await super().read()

    def _allowed(self, text: str, name: str) -> URL:
        try:
            url = URL(text)
            # A host without a port stands for the scheme's own.
            listed = f"{url.host}:{url.port}" in self._hosts or (url.is_default_port() and url.host in self._hosts)
        except ValueError:
            listed = False
        if not listed:
            raise UnsupportedRequestError(
                f"The image {name} is a URL on a host that is not among this server's image_hosts. Send a data URL."
            )
        return url

    async def _fetch(self, url: URL, name: str) -> bytearray:
        import aiohttp

        file = bytearray()
        try:
            # A redirect could lead to a host that is not listed.
            async with aiohttp.request("GET", url, allow_redirects=False) as response:
                if response.status != 200:
                    raise UnsupportedRequestError(f"The host of the image {name} answered {response.status}.")
                async for part in response.content.iter_any():
                    file += part
                    self._fetched += len(part)
                    if self._fetched > MAX_FETCHED:
                        raise UnsupportedRequestError(f"The images are over {MAX_FETCHED // 2**20} MiB in all.")
        except (aiohttp.ClientError, ValueError) as error:
            raise UnsupportedRequestError(f"The image {name} cannot be fetched ({type(error).__name__}).") from None
        return file
