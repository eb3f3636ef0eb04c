"""A System One request, as a client sends it and a suite stores it."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from sayso.core.decision import Question, Request
from sayso.core.image_sources import InlineImages
from sayso.core.images import from_base64
from sayso.core.misspelling import refuse_lookalikes
from sayso.core.questions import ParsedQuestions, StateOnly, Text
from sayso.errors import UnsupportedRequestError

_EXAMPLE: dict[str, Any] = {
    "state": "Order 4417 arrived broken. Please send my money back.",
    "questions": {
        "refund": {"type": "noul", "instructions": "Does the customer want a refund?"},
        "team": {"type": "choice", "criteria": {"billing": "Charges and refunds", "shipping": None}},
        "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "high"]},
    },
}


class Asset(BaseModel):
    type: Literal["image"] | None = None
    format: str | None = Field(None, description="Not needed: the format is read from the bytes.")
    data_base64: str | None = Field(None, description="The image file.")
    part: str | None = Field(None, description="In a multipart request, the name of the part that is the image file.")

    def read(self, parts: Mapping[str, bytearray], name: str) -> bytes:
        if self.part is None:
            if self.data_base64 is None:
                raise UnsupportedRequestError(f"The image {name} needs data_base64, or a part in a multipart request.")
            return from_base64(self.data_base64, name)
        if self.data_base64:
            raise UnsupportedRequestError(f"The image {name} has both data_base64 and a part. Give one of them.")
        if self.part not in parts:
            raise UnsupportedRequestError(f"The image {name} names a part that the request does not have.")
        return bytes(parts[self.part])


class StateRequest(StateOnly):
    """A state with its images. Unknown fields are ignored."""

    model: Text | None = Field(None, description="A model, a route or an alias. It may be left out.")
    prompt_cache_key: Text | None = Field(None, description="Requests with one key go to one replica.")
    assets: dict[Annotated[Text, Field(min_length=1)], Asset] | None = Field(
        None, description="Images, each under the placeholder that stands for it in the state or in a question."
    )
    images: Annotated[list[str], Field(fail_fast=True)] | None = Field(
        None, description="Images that open the state, as data URLs."
    )

    _lookalikes = refuse_lookalikes(images=("image_url", "image_urls"), assets=(), videos=(), audio=(), instructions=())

    @property
    def asked(self) -> tuple[Question, ...]:
        """A request without questions asks for features."""
        return ()

    def to_request(self) -> Request:
        return Request(self.state, self.asked, self.prompt_cache_key, operation="answer" if self.asked else "features")

    async def with_images(self, collector: InlineImages, parts: Mapping[str, bytearray]) -> Request:
        request = self.to_request()
        if not (parts or self.assets or self.images):
            return request
        assets = self.assets or {}
        if unclaimed := parts.keys() - {asset.part for asset in assets.values()}:
            raise UnsupportedRequestError(f"No entry of assets names the part {min(unclaimed)[:80]!r}.")
        for index, url in enumerate(self.images or ()):
            collector.add(f"images[{index}]", None, url)
        for placeholder, asset in assets.items():
            name = repr(placeholder[:80])
            collector.add(name, placeholder, partial(asset.read, parts, name))
        return request.changed(images=await collector.read())


class SystemOneRequest(StateRequest):
    """Unknown fields are ignored."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    questions: ParsedQuestions

    @property
    def asked(self) -> tuple[Question, ...]:
        return self.questions
