"""The library's client of a running server. It has a `Decider`'s methods, types and errors."""

import asyncio
import atexit
import base64
import json
import math
import os
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from pydantic import TypeAdapter

from sayso.client.background import BackgroundLoop
from sayso.client.base import BaseDecider, Images
from sayso.core import documents
from sayso.core.answers import Answer, Decision
from sayso.core.decision import Provenance, Request, Usage
from sayso.core.image_sources import read_sources
from sayso.errors import (
    EngineError,
    InvalidRequestError,
    OverloadedError,
    Problem,
    RateLimitError,
    RequestError,
    SaysoError,
    SettingsError,
    TooLongError,
    UnavailableError,
    UnsupportedRequestError,
)
from sayso.operation.settings import MAX_IMAGES

if TYPE_CHECKING:
    import aiohttp

_AT_ONCE = 32
# With these, a request is sent for about half a minute before a busy or absent server becomes an error.
_TRIES, _FIRST_PAUSE, _LONGEST_PAUSE = 9, 0.25, 8.0
_ANSWERS = TypeAdapter(dict[str, Answer])
_PROVENANCE = TypeAdapter(Provenance)


class Client(BaseDecider):
    """Asks the Sayso server at `url`.

    `model` picks one of a catalog's models or routes. `key` defaults to the variable TYPESAFE_API_KEY.
    `deadline_seconds` limits each request, with its retries, and None sets no limit.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        model: str | None = None,
        key: str | None = None,
        deadline_seconds: float | None = 600,
    ) -> None:
        from sayso.client import transport as client

        if deadline_seconds is not None and not deadline_seconds > 0:
            raise SettingsError("deadline_seconds should be above 0.")
        self._url, self._model, self._deadline = client.endpoint(url), model, deadline_seconds
        self._connect = partial(client.session, self._url, None, key or os.environ.get(client.KEY_VARIABLE))
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}
        self._background = BackgroundLoop(self, survives_fork=True)
        self._background.first(self._session)
        atexit.register(self.close)

    async def _session(self) -> "aiohttp.ClientSession":
        """A forked process has a loop of its own, and must not use its parent's connections."""
        if (loop := asyncio.get_running_loop()) not in self._sessions:
            self._sessions[loop] = self._connect()
        return self._sessions[loop]

    @property
    def provenance(self) -> Provenance:
        """It is asked anew each time, because a server's model or fits may change."""
        card = self._background.run(self._card)
        if not card.get("x_provenance"):
            if "x_route" in card and not card["x_route"].get("model"):
                raise UnsupportedRequestError(f"{card['name']}: {card['description']} Only a model has a provenance.")
            raise UnavailableError(f"{card['name']}: {card['description']}")
        return _PROVENANCE.validate_python(card["x_provenance"])

    async def _card(self) -> Any:
        reply, _ = await self._send("GET", f"models?{urlencode({'model': self._model or ''})}", None)
        return reply["models"][0]

    async def _is_split(self) -> bool:
        try:
            return "split" in (await self._card()).get("x_route", {})
        except SaysoError:
            # The caller has a refusal to report, which says more than this error.
            return False

    async def _decide(self, request: Request, images: Images) -> Decision:
        body: dict[str, Any] = {"model": self._model, "state": request.state}
        body["questions"] = {question.name: question.written() for question in request.questions}
        for image in await asyncio.to_thread(read_sources, images, MAX_IMAGES) if images else ():
            data = base64.b64encode(image.data).decode()
            if image.placeholder:
                body.setdefault("assets", {})[image.placeholder] = {"data_base64": data}
            else:
                body.setdefault("images", []).append(f"data:application/octet-stream;base64,{data}")
        reply, headers = await self._send("POST", "systemone", documents.line(body))
        try:
            counts = (int(headers[f"x-sayso-{name}-tokens"]) for name in ("computed", "cached"))
            usage = Usage(reply["usage"]["input_tokens"], reply["usage"]["output_tokens"], *counts)
            answers = _ANSWERS.validate_python({name: reply["answers"][name] for name in body["questions"]})
            estimated = reply.get("x_estimated_options", {})
            return Decision(reply["model"], answers, usage, estimated, headers["x-typesafe-request-id"])
        except (LookupError, TypeError, ValueError):
            raise SaysoError("The server's reply is not one of Sayso's.") from None

    async def _decide_many(self, requests: list[Request | SaysoError]) -> list[Decision | SaysoError]:
        """The first state goes alone. If the questions, the key or the server are at fault, the rest are not sent."""
        outcomes: dict[int, Decision | SaysoError] = {}
        refusal: RequestError | None = None
        waiting = ((at, request) for at, request in enumerate(requests) if isinstance(request, Request))
        for at, request in waiting:
            try:
                outcomes[at] = await self._decide(request, ())
            except (TooLongError, EngineError) as error:
                outcomes[at] = error
            except (InvalidRequestError, UnsupportedRequestError) as error:
                # A split's other models may take the questions that this state's model has refused.
                if not await self._is_split():
                    raise
                outcomes[at] = refusal = error
            break

        async def work() -> None:
            for at, request in waiting:
                try:
                    outcomes[at] = await self._decide(request, ())
                except SaysoError as error:
                    outcomes[at] = error

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        if refusal and all(isinstance(outcome, RequestError) for outcome in outcomes.values()):
            raise refusal
        return [each if isinstance(each, SaysoError) else outcomes[at] for at, each in enumerate(requests)]

    async def _send(self, method: str, route: str, body: bytes | None) -> tuple[Any, Any]:
        """Returns a reply's JSON and its headers. Decisions have no side effects, so sending one again is safe."""
        import tenacity

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((OverloadedError, UnavailableError, RateLimitError)),
            wait=tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE) + tenacity.wait_random(0, _FIRST_PAUSE),
            stop=tenacity.stop_after_attempt(_TRIES) | tenacity.stop_before_delay(self._deadline or math.inf),
            reraise=True,
        )
        async with self._within_deadline():
            return await retrying(self._send_once, method, route, body)

    async def _send_once(self, method: str, route: str, body: bytes | None) -> tuple[Any, Any]:
        import aiohttp

        from sayso.client import transport as client

        try:
            url = str(self._url.join(route))
            async with (await self._session()).request(method, url, data=body, allow_redirects=False) as reply:
                text = await reply.text(errors="replace")
        except aiohttp.ClientError as error:
            # A connection that broke may be a gateway's restart. One that was refused is most often a wrong URL.
            kind = SaysoError if isinstance(error, aiohttp.ClientConnectorError) else UnavailableError
            raise kind(client.unreachable(self._url, error)) from None
        try:
            if reply.status == 200:
                return json.loads(text), reply.headers
            error_of_server = _error(json.loads(text)["detail"])
        except (LookupError, TypeError, ValueError):
            # A proxy has answered, and not Sayso.
            kind = UnavailableError if reply.status in (*client.BUSY, 502, 504) else SaysoError
            raise kind(client.refusal(reply.status, text)) from None
        raise error_of_server

    async def _release(self) -> None:
        await (await self._session()).close()


def _error(detail: Any) -> SaysoError:
    """Returns the error that the server had raised."""
    from sayso.server.errors import STATUSES

    if isinstance(detail, list):
        return InvalidRequestError(
            [Problem(loc=each["loc"][1:], msg=each["msg"], type=each["type"]) for each in detail]
        )
    kinds = {error_type: kind for kind, (_, error_type) in STATUSES.items()}
    return kinds.get(detail["error_type"], SaysoError)(detail["message"])
