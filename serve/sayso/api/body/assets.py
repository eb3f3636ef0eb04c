"""The three ways in which a System One request carries images."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from sayso.api.body.image_urls import ImageCollector
from sayso.core import images
from sayso.errors import UnsupportedRequestError


class Asset(BaseModel):
    type: Literal["image"] | None = None
    format: str | None = Field(None, description="Not needed: the format is read from the bytes.")
    data_base64: str | None = Field(None, description="The image file.")
    part: str | None = Field(None, description="In a multipart request, the name of the part that is the image file.")


def show(
    collector: ImageCollector, assets: Mapping[str, Asset], urls: Sequence[str], parts: Mapping[str, bytearray]
) -> None:
    if unclaimed := parts.keys() - {asset.part for asset in assets.values()}:
        raise UnsupportedRequestError(f"No entry of assets names the part {min(unclaimed)[:80]!r}.")
    for index, url in enumerate(urls):
        collector.add(f"images[{index}]", None, url)
    for placeholder, asset in assets.items():
        collector.add(name := repr(placeholder[:80]), placeholder, partial(_data, asset, parts, name))


def _data(asset: Asset, parts: Mapping[str, bytearray], name: str) -> bytes:
    if asset.part is not None:
        if asset.data_base64:
            raise UnsupportedRequestError(f"The image {name} has both data_base64 and a part. Give one of them.")
        if asset.part not in parts:
            raise UnsupportedRequestError(f"The image {name} names a part that the request does not have.")
        return bytes(parts[asset.part])
    if asset.data_base64 is None:
        raise UnsupportedRequestError(f"The image {name} needs data_base64, or a part in a multipart request.")
    return images.from_base64(asset.data_base64, name)
