"""The client of a running server. It has a `Decider`'s methods, types and errors."""

import asyncio
import atexit
import base64
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from urllib.parse import urlencode

from pydantic import TypeAdapter

from sayso import errors
from sayso.client import retries
from sayso.client.background import BackgroundLoop
from sayso.client.base import BaseDecider, Images, RowResult, probe
from sayso.client.pacing import MAX_BATCH, Pace, all_or_none
from sayso.client.replies import read_batch_entry, read_reply
from sayso.client.transport import BUSY, MALFORMED, TIMED_OUT, Reply, Transport
from sayso.core import documents
from sayso.core.answers import Decision
from sayso.core.decision import Provenance, Question, Request, as_text
from sayso.core.image_sources import read_sources
from sayso.core.requests import StateRequest
from sayso.core.saved import SavedQuestion
from sayso.errors import SaysoError

_MAX_BATCH_ANSWERS = 1024
_MAX_BATCH_BYTES = 2**20
_NO_SUCH_ROUTE = (404, 405, 501, MALFORMED)
_REFUSALS = (errors.InvalidRequestError, errors.UnsupportedRequestError)
_PROVENANCE = TypeAdapter(Provenance)
_SAVED_QUESTIONS = TypeAdapter(list[SavedQuestion])


@dataclass(frozen=True, slots=True, eq=False)
class _Row:
    # The request, less its questions.
    fields: dict[str, Any]
    # A row without questions asks for features.
    questions: tuple[Question, ...]


def _body(fields: dict[str, Any], questions: Sequence[Question]) -> bytes:
    return documents.line(fields | {"questions": {q.name: q.sent() for q in questions}} if questions else fields)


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
        self._background = BackgroundLoop(self, survives_fork=True)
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
        return self._background.run(self._card)

    def questions(self) -> list[SavedQuestion]:
        """Lists the saved questions of this model or route. It asks anew each time, because they may change."""
        return _SAVED_QUESTIONS.validate_python(self._background.run(partial(self._listed, "questions")))

    def feedback(self, decision: Decision | str, labels: Mapping[str, bool | int | str]) -> None:
        """Records the right answers in the server's decision log.

        `decision` is one that this server made, or its `request_id`. `labels` gives, by question, true or false, an
        option's name, or a level's text or number.

            client.feedback(decision, {"refund": True, "team": "billing"})
        """
        if not (request_id := decision.request_id if isinstance(decision, Decision) else decision):
            raise errors.UnsupportedRequestError("This decision has no request_id, so no Sayso server has logged it.")
        try:
            # A data frame's cells are NumPy's scalars.
            plain = {name: label.item() if hasattr(label, "item") else label for name, label in dict(labels).items()}
            body = documents.line({"request_id": request_id, "labels": plain})
        except (TypeError, ValueError):
            message = "Input should map each question's name to a bool, an int or a string"
            raise errors.InvalidRequestError([errors.Problem(loc=["labels"], msg=message, type="dict_type")]) from None
        reply = self._background.run(partial(self._send, "feedback", body, "recorded", Pace(1)))[0]
        if reply.status != 200:
            raise reply.error()

    async def _listed(self, route: str) -> Any:
        """A server that lacks the route lists nothing."""
        reply, _ = await self._send(f"{route}?{urlencode({'model': ''} | self._model)}", None, route, Pace(1))
        if reply.status not in (200, *_NO_SUCH_ROUTE):
            raise reply.error()
        return reply.body.get(route, [])

    async def _card(self) -> dict[str, Any]:
        cards = await self._listed("models")
        # Only Sayso lists nothing but what was asked for.
        with suppress(LookupError, TypeError, AttributeError):
            return dict(next((card for card in cards if card.get("name") == self._model.get("model")), cards[0]))
        return {}

    def _row(self, request: Request) -> _Row:
        return _Row(self._model | {"state": request.state}, request.questions)

    def _row_of_query(self, query: StateRequest) -> _Row:
        fields = query.model_dump(exclude={"questions"}, exclude_none=True, warnings=False)
        return _Row(self._model | fields, query.to_request().questions)

    async def _decide(self, request: Request, images: Images) -> Decision:
        row = self._row(request)
        # Only the server knows how many images its model takes.
        for image in await asyncio.to_thread(read_sources, images, sys.maxsize) if images else ():
            data = base64.b64encode(image.data).decode()
            if image.placeholder:
                row.fields.setdefault("assets", {})[image.placeholder] = {"data_base64": data}
            else:
                row.fields.setdefault("images", []).append(f"data:application/octet-stream;base64,{data}")
        if isinstance(result := await self._alone(row, Pace(1)), SaysoError):
            raise result
        return cast(Decision, result)

    async def _decide_many(self, requests: list[Request]) -> list[Decision | SaysoError]:
        """The first state goes alone. If the questions, the key or the server are at fault, the rest are not sent."""
        rows, pace, began = list(map(self._row, requests)), Pace(None), time.monotonic()
        results = {rows[0]: (first := await self._alone(rows[0], pace))}
        empty = _Row(rows[0].fields | {"state": ""}, rows[0].questions)
        if isinstance(first, _REFUSALS) and str(await self._alone(empty, pace)) == str(first):
            raise first

        async def ask(some: list[_Row]) -> None:
            results.update(await self._together(some, pace))
            await all_or_none(ask_alone(row) for row in some if row not in results)

        async def ask_alone(row: _Row) -> None:
            try:
                results[row] = await self._alone(row, pace)
            except errors.DeadlineError as error:
                # A missed deadline is one state's error, for as long as the server answers others.
                if time.monotonic() - (pace.answered_at or began) > retries.PATIENCE_SECONDS:
                    raise
                results[row] = error

        try:
            await all_or_none(ask(rows[at : at + MAX_BATCH]) for at in range(1, len(rows), MAX_BATCH))
        except SaysoError as error:
            # The answers that came before the server went away are kept.
            results = dict.fromkeys(rows, error) | results
        return [cast(Decision | SaysoError, results[row]) for row in rows]

    async def _answer(self, query: StateRequest, pace: Pace) -> RowResult:
        return await self._alone(self._row_of_query(query), pace)

    async def _answer_some(self, queries: list[StateRequest], pace: Pace) -> list[RowResult]:
        rows = list(map(self._row_of_query, queries))
        results: dict[_Row, RowResult] = {**await self._together(rows, pace)}

        async def ask_alone(row: _Row) -> None:
            results[row] = found = await self._alone(row, pace, has_deadline=False)
            # If any other request is refused in the same words, as for an unknown model, no row is to blame.
            if isinstance(found, errors.RequestError) and not (pace.answered_at or errors.NO_LEARNED_FIT in str(found)):
                other = self._row_of_query(probe(has_questions=bool(row.questions)))
                if str(await self._alone(other, pace, has_deadline=False)) == str(found):
                    raise found

        await all_or_none(ask_alone(row) for row in rows if row not in results)
        return [results[row] for row in rows]

    async def _alone(self, row: _Row, pace: Pace, *, has_deadline: bool = True) -> RowResult:
        """Returns the error if this row is to blame, and raises any other."""
        route, expected = ("systemone", "answers") if row.questions else ("features", "features")
        body = _body(row.fields, row.questions)
        reply, is_to_blame = await self._send(route, body, expected, pace, has_deadline=has_deadline)
        if reply.status == 200:
            return read_reply(reply, row.questions)
        if reply.status == 404 and not row.questions:
            raise SaysoError("The server gives no features. Start it with --features-route and a key.")
        if is_to_blame:
            return reply.error()
        raise reply.error()

    async def _send(
        self, route: str, body: bytes | None, expected: str, pace: Pace, *, has_deadline: bool = True
    ) -> tuple[Reply, bool]:
        send = partial(self._transport.send, route, body, expected)
        async with pace.turn() as slow_down, self._within_deadline() if has_deadline else nullcontext():
            reply, is_to_blame = await retries.send_patiently(send, pace, partial(self._answers_probe, pace), slow_down)
        if reply.status == 200:
            pace.answered(reply.headers.get("x-sayso-replica"))
        return reply, is_to_blame

    async def _answers_probe(self, pace: Pace) -> bool:
        row = self._row_of_query(probe(has_questions=True))
        reply = await self._transport.send("systemone", _body(row.fields, row.questions), "answers")
        # A model that answers only through learned fits shows that it is there by refusing the probe.
        if is_answered := reply.status == 200 or errors.NO_LEARNED_FIT in reply.reason:
            pace.answered(reply.headers.get("x-sayso-replica"))
        return is_answered

    async def _together(self, rows: Sequence[_Row], pace: Pace) -> dict[_Row, Decision]:
        """Asks through the batch route. It never retries or blames: a row that gets no answer here is sent alone."""
        found = await all_or_none(self._batch(batch, pace) for batch in _batches(rows) if len(batch) > 1)
        return {row: decision for batch in found for row, decision in batch.items()}

    async def _batch(self, rows: list[_Row], pace: Pace) -> dict[_Row, Decision]:
        fields = rows[0].fields | {"states": [row.fields["state"] for row in rows]}
        del fields["state"]
        async with pace.turn(len(rows)) as slow_down:
            if not pace.sends_batches:
                return {}
            reply = await self._transport.send("systemone/batch", _body(fields, rows[0].questions), "results")
            entries = reply.body.get("results")
            if reply.status in (*BUSY, TIMED_OUT) or any(map(_is_busy, entries if isinstance(entries, list) else ())):
                slow_down()
                await asyncio.sleep(min(reply.retry_after, retries.PATIENCE_SECONDS))
        if reply.status == 200 and isinstance(entries, list) and len(entries) == len(rows):
            found = {row: each for at, row in enumerate(rows) if (each := read_batch_entry(reply, at, row.questions))}
            for _ in found:
                pace.answered(reply.headers.get("x-sayso-replica"))
            return found
        if reply.status in (200, TIMED_OUT, *_NO_SUCH_ROUTE) and pace.sends_batches:
            # After a timeout, the same rows may well be answered in time when each has all of it.
            pace.sends_batches, why = False, reply.reason or "The server's batch route is not Sayso's."
            logging.getLogger("sayso").info("Each row is sent alone from now on. %s", why)
        return {}

    async def _release(self) -> None:
        await self._transport.close()


def _batches(rows: Sequence[_Row]) -> Iterator[list[_Row]]:
    """Groups the rows that have the same questions and nothing else but a state."""
    groups: dict[Hashable, list[_Row]] = defaultdict(list)
    for row in rows:
        if row.questions and row.fields.keys() <= {"model", "state"}:
            groups[row.fields.get("model"), *((q.name, q.saved, q.sha256) for q in row.questions)].append(row)
    for group in groups.values():
        batch, size = list[_Row](), 0
        for row in group:
            batch.append(row)
            size += len(as_text(row.fields["state"]).encode())
            if size > _MAX_BATCH_BYTES or len(batch) * len(row.questions) >= _MAX_BATCH_ANSWERS:
                yield batch
                batch, size = [], 0
        yield batch


def _is_busy(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("error"), dict) and entry["error"].get("status") in BUSY
