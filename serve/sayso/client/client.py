"""The client of a running server. It has a `Decider`'s methods, types and errors."""

import asyncio
import atexit
import base64
import logging
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast
from urllib.parse import urlencode

from pydantic import TypeAdapter

from sayso import errors
from sayso.client import retries
from sayso.client.background import BackgroundLoop
from sayso.client.base import BaseDecider, Found, Images, RowResult, probe
from sayso.client.pacing import Pace
from sayso.client.replies import read_reply
from sayso.client.transport import BUSY, MALFORMED, TIMED_OUT, Reply, Transport
from sayso.core import documents
from sayso.core.answers import Decision
from sayso.core.decision import Provenance, Request
from sayso.core.image_sources import read_sources
from sayso.core.requests import Asset, StateRequest, SystemOneRequest
from sayso.core.saved import SavedQuestion
from sayso.errors import SaysoError

_NO_SUCH_ROUTE = (404, 405, 501, MALFORMED)
_REFUSALS = (errors.InvalidRequestError, errors.UnsupportedRequestError)
_PROVENANCE = TypeAdapter(Provenance)
_SAVED_QUESTIONS = TypeAdapter(list[SavedQuestion])


class Client(BaseDecider):
    """Asks the server at `url`, which is Sayso or any other System One server.

    `model` picks one of a catalog's models or routes. `key` defaults to the variable TYPESAFE_API_KEY.
    `deadline_seconds` limits each request with its retries, and None sets no limit. In `decide_each` and `features`,
    it limits each try.

        with Client("http://127.0.0.1:8000") as client:
            decision = client.decide("It arrived broken.", {"refund": Noul(instructions="Is a refund due?")})
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        model: str | None = None,
        key: str | None = None,
        deadline_seconds: float | None = 600,
    ) -> None:
        if deadline_seconds is not None and not deadline_seconds > 0:
            raise errors.SettingsError("deadline_seconds should be above 0.")
        self._transport, self._deadline = Transport(url, key, deadline_seconds), deadline_seconds
        self._model = {"model": model} if model else {}
        self._background = BackgroundLoop(self, asyncio.new_event_loop, survives_fork=True)
        atexit.register(self.close)

    @property
    def url(self) -> str:
        """The server's System One route, without any password."""
        return self._transport.url

    @property
    def provenance(self) -> Provenance:
        """It is asked anew each time, because a server's model or fits may change."""
        if (card := self.card()).get("x_provenance"):
            return _PROVENANCE.validate_python(card["x_provenance"])
        if "x_provenance" not in card:
            raise errors.UnsupportedRequestError("Only a Sayso server gives a provenance, and this is another.")
        if "x_route" in card and not card["x_route"].get("model"):
            raise errors.UnsupportedRequestError(
                f"{card['name']}: {card['description']} Only a model has a provenance."
            )
        raise errors.UnavailableError(f"{card['name']}: {card['description']}")

    def card(self) -> dict[str, Any]:
        """Returns the entry of `GET /v1/models` for this model or route. It is empty if the server has no such list."""
        cards = self._listed("models")
        # Only Sayso lists nothing but what was asked for.
        with suppress(LookupError, TypeError, AttributeError):
            return dict(next((card for card in cards if card.get("name") == self._model.get("model")), cards[0]))
        return {}

    def questions(self) -> list[SavedQuestion]:
        """Lists the saved questions of this model or route. It asks anew each time, because they may change."""
        return _SAVED_QUESTIONS.validate_python(self._listed("questions"))

    def feedback(self, decision: Decision | str, labels: Mapping[str, bool | int | str | Collection[str]]) -> None:
        """Records the right answers in the server's decision log.

        `decision` is one that this server made, or its `request_id`. `labels` gives, by question, true or false, an
        option's name, a level's text or number, or the names of a set's options.

            client.feedback(decision, {"refund": True, "team": "billing"})
        """
        if not (request_id := decision.request_id if isinstance(decision, Decision) else decision):
            raise errors.UnsupportedRequestError("This decision has no request_id, so no Sayso server has logged it.")
        try:
            plain = {name: _plain(label) for name, label in dict(labels).items()}
            body = documents.line({"request_id": request_id, "labels": plain})
        except (TypeError, ValueError):
            message = "Input should map each question's name to a bool, an int, a string or a list of strings"
            raise errors.InvalidRequestError([errors.Problem(loc=["labels"], msg=message, type="dict_type")]) from None
        reply = self._background.run(partial(self._send, "feedback", body, "recorded", Pace(1), self._deadline))[0]
        if reply.status != 200:
            raise reply.error()

    def _listed(self, route: str) -> Any:
        """A server that lacks the route lists nothing."""
        path = f"{route}?{urlencode({'model': ''} | self._model)}"
        reply, _ = self._background.run(partial(self._send, path, None, route, Pace(1), self._deadline))
        if reply.status not in (200, *_NO_SUCH_ROUTE):
            raise reply.error()
        return reply.body.get(route, [])

    def _body(self, query: StateRequest, **instead: Any) -> bytes:
        """A batch gives its `states`, `instead` of the query's state."""
        fields = self._model | query.model_dump(exclude={"state", "questions"}, exclude_none=True)
        fields |= instead or {"state": query.state}
        questions = {"questions": {each.name: each.sent() for each in query.asked}} if query.asked else {}
        return documents.line(fields | questions)

    async def _decide(self, query: SystemOneRequest, images: Images) -> Decision:
        # Only the server knows how many images its model takes.
        for image in await asyncio.to_thread(read_sources, images, sys.maxsize) if images else ():
            data = base64.b64encode(image.data).decode()
            if image.placeholder:
                query.assets = {**(query.assets or {}), image.placeholder: Asset(data_base64=data)}
            else:
                query.images = [*(query.images or ()), f"data:application/octet-stream;base64,{data}"]
        if isinstance(result := await self._ask(query, Pace(1), self._deadline), SaysoError):
            raise result
        return cast(Decision, result)

    async def _decide_many(self, requests: list[Request]) -> list[Decision | SaysoError]:
        """The first state goes alone. If the questions, the key or the server are at fault, the rest are not sent."""
        empty, pace = SystemOneRequest.model_construct(state="", questions=requests[0].questions), Pace(None)
        queries: list[StateRequest] = [empty.model_copy(update={"state": each.state}) for each in requests]
        began, first = time.monotonic(), await self._ask(queries[0], pace, self._deadline)
        if isinstance(first, _REFUSALS) and str(await self._ask(empty, pace, self._deadline)) == str(first):
            raise first

        async def alone(query: StateRequest, pace: Pace) -> RowResult:
            try:
                return await self._ask(query, pace, self._deadline)
            except errors.DeadlineError as error:
                # A missed deadline is one state's error, for as long as the server answers others.
                if time.monotonic() - (pace.answered_at or began) > retries.PATIENCE_SECONDS:
                    raise
                return error

        found: Found = {}
        try:
            rest = await self._answer(queries[1:], pace, found, alone)
        except SaysoError as error:
            # The answers that came before the server went away are kept.
            rest = [found.get(id(query), error) for query in queries[1:]]
        return cast(list[Decision | SaysoError], [first, *rest])

    async def _alone(self, query: StateRequest, pace: Pace) -> RowResult:
        found = await self._ask(query, pace, None)
        # If any other request is refused in the same words, as for an unknown model, no row is to blame.
        if isinstance(found, errors.RequestError) and not (pace.answered_at or errors.NO_LEARNED_FIT in str(found)):
            other = await self._ask(probe(has_questions=bool(query.asked)), pace, None)
            if str(other) == str(found):
                raise found
        return found

    async def _ask(self, query: StateRequest, pace: Pace, seconds: float | None) -> RowResult:
        """Returns the error if this row is to blame, and raises any other."""
        route, expected = ("systemone", "answers") if query.asked else ("features", "features")
        reply, is_to_blame = await self._send(route, self._body(query), expected, pace, seconds)
        if reply.status == 200:
            return read_reply(reply, query.asked)
        if reply.status == 404 and not query.asked:
            raise SaysoError("The server gives no features. Start it with --features-route and a key.")
        if is_to_blame:
            return reply.error()
        raise reply.error()

    async def _send(
        self, route: str, body: bytes | None, expected: str, pace: Pace, seconds: float | None
    ) -> tuple[Reply, bool]:
        send, answers_probe = partial(self._transport.send, route, body, expected), partial(self._answers_probe, pace)
        try:
            async with pace.turn() as slow_down, asyncio.timeout(seconds):
                reply, is_to_blame = await retries.send_patiently(send, pace, answers_probe, slow_down)
        except TimeoutError:
            raise errors.DeadlineError.after(seconds) from None
        if reply.status == 200:
            pace.answered(reply.headers.get("x-sayso-replica"))
        return reply, is_to_blame

    async def _answers_probe(self, pace: Pace) -> bool:
        reply = await self._transport.send("systemone", self._body(probe(has_questions=True)), "answers")
        # A model that answers only through learned fits shows that it is there by refusing the probe.
        if is_answered := reply.status == 200 or errors.NO_LEARNED_FIT in reply.reason:
            pace.answered(reply.headers.get("x-sayso-replica"))
        return is_answered

    async def _together(self, queries: list[StateRequest], pace: Pace) -> Found:
        # Features have no batch route.
        if not (questions := queries[0].asked):
            return {}
        async with pace.turn(len(queries)) as slow_down:
            if not pace.sends_batches:
                return {}
            body = self._body(queries[0], states=[query.state for query in queries])
            reply = await self._transport.send("systemone/batch", body, "results")
            entries = reply.body.get("results")
            if reply.status in (*BUSY, TIMED_OUT) or any(map(_is_busy, entries if isinstance(entries, list) else ())):
                slow_down()
                await asyncio.sleep(min(reply.retry_after, retries.PATIENCE_SECONDS))
        found: Found = {}
        if reply.status == 200 and isinstance(entries, list) and len(entries) == len(queries):
            for at, query in enumerate(queries):
                if isinstance(decision := read_reply(reply, questions, at), Decision):
                    found[id(query)] = decision
                    pace.answered(reply.headers.get("x-sayso-replica"))
        elif reply.status in (200, TIMED_OUT, *_NO_SUCH_ROUTE) and pace.sends_batches:
            # After a timeout, the same rows may well be answered in time when each has all of it.
            pace.sends_batches, why = False, reply.reason or "The server's batch route is not Sayso's."
            logging.getLogger("sayso").info("Each row is sent alone from now on. %s", why)
        return found

    async def _release(self) -> None:
        await self._transport.close()


def _is_busy(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("error"), dict) and entry["error"].get("status") in BUSY


def _plain(label: Any) -> Any:
    """A data frame's cells are NumPy's scalars and arrays."""
    if isinstance(label, set | frozenset):
        return sorted(label)
    return label.tolist() if hasattr(label, "tolist") else label
