"""What every dialect does between reading its request and writing its response."""

import asyncio
import dataclasses
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel

from sayso.api.backend import Backend
from sayso.api.body.image_urls import ImageCollector
from sayso.api.errors import STATUSES
from sayso.api.observe import exchange
from sayso.core import decision
from sayso.core.answers import Answer, answer
from sayso.errors import OverloadedError, UnsupportedRequestError
from sayso.settings import Settings

_LONGEST_NAME = 1000
# The headers of an answer that a page of another origin may read.
EXPOSED_HEADERS = (
    "x-sayso-replica",
    "x-sayso-computed-tokens",
    "x-sayso-cached-tokens",
    "x-sayso-estimated-labels",
    "x-typesafe-request-id",
    "retry-after",
)


@dataclass(frozen=True, slots=True)
class Answered:
    """A request's answers, before a dialect gives them its own shape."""

    model: str
    result: decision.Result
    # In the order of the questions.
    answers: list[Answer]

    def response(self, text: str) -> Response:
        result = self.result
        headers = {
            "x-sayso-replica": result.replica,
            "x-sayso-computed-tokens": str(result.usage.computed_tokens),
            "x-sayso-cached-tokens": str(result.usage.cached_tokens),
        }
        if result.estimated_labels:
            headers["x-sayso-estimated-labels"] = str(result.estimated_labels)
        return Response(text, headers=headers, media_type="application/json")


@dataclass(frozen=True, slots=True)
class Answering:
    """The steps that the dialects share."""

    backend: Backend
    settings: Settings
    name: str

    def image_collector(self) -> ImageCollector:
        return ImageCollector(self.settings, self.settings.image_hosts)

    def check_model(self, asked: str | None) -> None:
        if not asked or asked in (self.name, self.settings.model):
            return
        # Gateways put their own name or the maker's in front, as in openrouter/~typesafe/jev-latest.
        aliases, names = self.settings.aliases, (asked, asked.rpartition("/")[2])
        if len(asked) > _LONGEST_NAME or not any(fnmatchcase(name, alias) for alias in aliases for name in names):
            known = ", ".join([self.name, *aliases])
            raise UnsupportedRequestError(f"Unknown model {asked[:200]!r}. This server answers to: {known}.")

    async def decide(self, http: Request, request: decision.Request) -> Answered:
        this = exchange(http.scope)
        if (waited := time.monotonic() - this.since) > self.settings.deadline / 2:
            raise OverloadedError("Reading the request took over half of its deadline. Try again shortly.")
        if key := this.key:
            request = dataclasses.replace(request, tenant=key.tenant, low_priority=key.low_priority)
        try:
            async with asyncio.timeout(self.settings.deadline - waited):
                this.result = result = await self.backend.decide(request)
        except TimeoutError:
            raise OverloadedError(
                f"The request was not answered within this server's deadline_seconds, {self.settings.deadline:g}. "
                "Try again, or ask less at once."
            ) from None
        if not request.warm_only:
            this.answers = [answer(q, p) for q, p in zip(request.questions, result.probabilities, strict=True)]
        return Answered(result.model or self.name, result, this.answers)


def documented(request: type[BaseModel], response: type[BaseModel], error: type[BaseModel]) -> dict[str, Any]:
    """Returns a route's OpenAPI arguments. FastAPI cannot infer them, because each route reads its own body."""
    schema = {"$ref": f"#/components/schemas/{request.__name__}"}
    return {
        "response_model": response,
        "responses": {status: {"model": error} for status, _ in STATUSES.values()},
        "openapi_extra": {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}},
    }
