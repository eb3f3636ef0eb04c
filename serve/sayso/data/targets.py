"""A target answers rows. It is any System One server, or a model in this process."""

import asyncio
import dataclasses
import json
import math
import random
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol

import aiohttp
import httpx

from sayso.client import transport as client
from sayso.client.bundling import Bundler
from sayso.client.pacing import Pace
from sayso.core import documents
from sayso.core.decision import Question, Request, Verdict
from sayso.core.questions import validate
from sayso.data import identity
from sayso.errors import NO_LEARNED_FIT, EngineError, RequestError, SaysoError
from sayso.operation.settings import ModelSettings
from sayso.runtime.decider import Decider, read_features
from sayso.server.body.image_urls import ImageCollector
from sayso.server.dialects.systemone import StateRequest, SystemOneRequest, write_response

# How long a server may answer nothing before the command stops. It can then be resumed.
PATIENCE_SECONDS = 60.0
TRIES = 3
# Other servers round their probabilities, to as few as two places.
_ROUNDING = 0.005
_FIELDS = {"answers": dict, "features": list}
_PROBE: dict[str, Any] = {
    "state": "The lamp is on.",
    "questions": {"probe": {"type": "noul", "instructions": "Is it on?"}},
}


class RowError(SaysoError):
    """One row failed, and the command goes on with the others."""


class Identity(identity.Identity):
    def key(self, *, with_fits: bool = True, with_weights: bool = True) -> object:
        """Returns a value that is equal for two targets whose answers, or features, may be mixed in one file.

        What the first release wrote has no hash of the weights.
        """
        names = ["model_id", "prompt_sha256", "rotations", *(["calibration_sha256"] if with_fits else []), "engine"]
        names += ["weights_sha256"] if with_weights else []
        served = [self.provenance.get(name) for name in names] if self.provenance else self.model
        return served, self.server, self.engine_sha256


class Target(Protocol):
    pace: Pace

    async def identify(self) -> Identity: ...

    async def respond(self, request: dict[str, Any]) -> Any:
        """Returns a System One response. `RowError` fails this row, and any other error stops the command."""

    async def features(self, request: dict[str, Any]) -> Sequence[float]:
        """Returns the features of a request's state. Its errors are those of `respond`."""


class LocalModel:
    def __init__(self, decider: Decider, settings: ModelSettings, concurrency: int | None = None) -> None:
        self._decider, self._settings = decider, settings
        self._name = settings.name
        self.pace = Pace(concurrency)

    async def identify(self) -> Identity:
        provenance = json.loads(json.dumps(dataclasses.asdict(self._decider.provenance)))
        revision = provenance["tokenizer_revision"]
        # A setting that is None is left out, so a run that was begun before it existed can still be resumed.
        arithmetic = {"dtype", "engine_args", "engine_url", "merge_adapter"}
        engine = documents.digest(self._settings.model_dump(include=arithmetic, exclude_none=True))
        return Identity(
            model=self._name, provenance=provenance, tokenizer_revision=revision, server=None, engine_sha256=engine
        )

    async def respond(self, request: dict[str, Any]) -> Any:
        async with self._row():
            images = await read_images(request, self._settings)
            async with self.pace.turn():
                decision = await self._decider.adecide(request["state"], request["questions"], images=images)
        return json.loads(write_response(dataclasses.replace(decision, model=self._name)))

    async def features(self, request: dict[str, Any]) -> Sequence[float]:
        async with self._row():
            checked = await validate(StateRequest, request).with_images(ImageCollector(self._settings), {})
            async with self.pace.turn():
                return await read_features(self._decider, checked)

    @asynccontextmanager
    async def _row(self) -> AsyncIterator[None]:
        """Turns an error for which the row is to blame into a `RowError`."""
        try:
            yield
        except (RequestError, EngineError) as error:
            # If this probe fails too, the row is not to blame.
            if isinstance(error, EngineError) and self._decider.provenance.max_options:
                await self._decider.adecide(secrets.token_hex(8), _PROBE["questions"])
            elif isinstance(error, EngineError):
                await read_features(self._decider, Request(secrets.token_hex(8), ()))
            raise RowError(str(error)) from None
        self.pace.answered(None)


async def read_images(request: Any, settings: ModelSettings) -> dict[str, bytes]:
    """Validates a System One request, and returns its images as `Decider` takes them."""
    checked = await validate(SystemOneRequest, request).with_images(ImageCollector(settings), {})
    return {image.placeholder or secrets.token_hex(16): image.data for image in checked.images}


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: httpx.URL, model: str, concurrency: int | None) -> None:
        self._session, self._url, self._model = session, url, model
        self._answered_at: float | None = None
        # The model answers only through learned fits, and so refuses the probe.
        self._needs_fits = False
        self.bundler = Bundler(session, f"{url}/batch")
        self.pace = Pace(concurrency)

    async def _card(self) -> dict[str, Any]:
        """Returns what the server says of the model. One that was asked by an alias is listed first."""
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError):
            async with self._session.get(str(self._url.join("models")), allow_redirects=False) as reply:
                cards = json.loads(await reply.read())["models"]
                return dict(next((card for card in cards if card.get("name") == self._model), cards[0]))
        return {}

    async def identify(self) -> Identity:
        """The probe comes first, because it waits for a server that is still waking."""
        try:
            name = (await self.respond(_PROBE)).get("model")
        except RowError as error:
            if NO_LEARNED_FIT not in str(error):
                raise SaysoError(str(error)) from None
            self._needs_fits, name = True, None
        card = await self._card()
        provenance = found if isinstance(found := card.get("x_provenance"), dict) else None
        if route := card.get("x_route"):
            # A split's probe names only one of its models.
            name = route.get("model") or f"{card['name']} {json.dumps(route)}"
        return Identity(
            model=str(name or card.get("name") or self._model),
            provenance=provenance,
            tokenizer_revision=(provenance or {}).get("tokenizer_revision"),
            server=str(self._url.copy_with(userinfo=b"")),
        )

    async def respond(self, request: dict[str, Any]) -> Any:
        request = {"model": self._model, **request}
        async with self.pace.turn() as slow_down:
            bundled = await self.bundler.ask(request, slow_down)
        if bundled:
            self._answered_at = time.monotonic()
            self.pace.answered(*bundled[1])
            return bundled[0]
        return await self._post(self._url, request, "answers")

    async def features(self, request: dict[str, Any]) -> Sequence[float]:
        response = await self._post(self._url.join("features"), {"model": self._model, **request}, "features")
        return list(response["features"])

    async def _post(self, url: httpx.URL, request: dict[str, Any], field: str) -> Any:
        """Returns a response that has this field. It tries again until it knows who is to blame for a failure."""
        body, faults, pause = documents.line(request), 0, 0.25
        first_failed_at: float | None = None
        is_confirmed = False
        while True:
            status, reason, reply, wait = await self._send(url, body, field)
            now = time.monotonic()
            if status == 200:
                return reply
            if status in client.REQUEST_AT_FAULT:
                raise RowError(reason)
            if status == 404 and field == "features":
                raise SaysoError("The server gives no features. Start it with --features-route and a key.")
            if status >= 500 and status not in client.BUSY:
                faults += 1
            first_failed_at = first_failed_at or now
            silent_seconds = now - max(first_failed_at, self._answered_at or 0)
            is_gone = silent_seconds > PATIENCE_SECONDS or not (status or self._answered_at)
            # A row is blamed only if the server answers a probe and then fails the row again.
            is_suspect = is_confirmed or faults >= TRIES or status == 403 or (is_gone and status >= 500)
            if is_suspect and status and await self._answers_probe():
                if is_confirmed:
                    raise RowError(reason)
                # The outage may have ended just now.
                is_confirmed = True
                continue
            if is_gone or (300 <= status < 500 and status not in (*client.BUSY, 408)):
                raise SaysoError(reason)
            await asyncio.sleep(min(wait or pause, PATIENCE_SECONDS) * random.uniform(1, 1.5))
            pause = min(2 * pause, 5)

    async def _answers_probe(self) -> bool:
        body = documents.line({"model": self._model, **_PROBE, "state": secrets.token_hex(8)})
        status, *_ = await self._send(self._url, body, "answers")
        return status == 200 or (status == 400 and self._needs_fits)

    async def _send(self, url: httpx.URL, body: bytes, field: str) -> tuple[int, str, Any, float]:
        """Returns the status (0 if no reply came), the reason for a failure, the response, and Retry-After."""
        async with self.pace.turn() as slow_down:
            try:
                async with self._session.post(str(url), data=body, allow_redirects=False) as reply:
                    content = await reply.read()
            except TimeoutError:
                slow_down()
                return 504, "The server did not answer in time. Raise --timeout.", None, 0
            except aiohttp.ClientError as error:
                return 0, client.unreachable(self._url, error), None, 0
            if reply.status in client.BUSY:
                slow_down()
        if reply.status != 200:
            wait = reply.headers.get("retry-after", "")
            reason = client.refusal(reply.status, content.decode(errors="replace"))
            return reply.status, reason, None, int(wait) if wait.isdecimal() else 0
        self._answered_at = time.monotonic()
        self.pace.answered(reply.headers.get("x-sayso-replica"))
        with suppress(ValueError, RecursionError):
            if isinstance(response := json.loads(content), dict) and isinstance(response.get(field), _FIELDS[field]):
                return 200, "", response, 0
        return 502, "The server's reply is not a System One response.", None, 0


@asynccontextmanager
async def connect(
    url: str, model: str, key: str | None, timeout: float, concurrency: int | None
) -> AsyncIterator[Server]:
    endpoint = client.endpoint(url)
    async with client.session(endpoint, timeout, key) as session:
        server = Server(session, endpoint, model, concurrency)
        try:
            yield server
        finally:
            await server.bundler.close()


def probabilities(response: Any, questions: Sequence[Question]) -> list[dict[str, float]]:
    """Returns each question's probabilities, in the order of its options. An incomplete answer fails its row."""
    found = []
    for question in questions:
        try:
            answer = response["answers"][question.name]
            given = answer["probabilities"] if question.kind != "noul" else {"true": answer["noul"]}
            if not all(type(p) in (int, float) and 0 <= p <= 1 for p in given.values()):
                raise ValueError
        except (LookupError, TypeError, AttributeError, ValueError):
            raise RowError(f"The response has no probabilities for question {question.name!r}.") from None
        given = {"false": 1 - given["true"], **given} if question.kind == "noul" else given
        if given.keys() != question.options.keys() or not is_distribution(list(given.values())):
            raise RowError(f"The probabilities for question {question.name!r} are not those of its options.")
        found.append({option: float(given[option]) for option in question.options})
    return found


def verdicts(response: Any, questions: Sequence[Question]) -> list[Verdict]:
    """Returns each question's `x_fit` and `x_act`, from a response that `probabilities` has accepted."""
    pairs = ((answer.get("x_fit"), answer.get("x_act")) for answer in (response["answers"][q.name] for q in questions))
    return [
        Verdict(fit if isinstance(fit, str) else None, act if isinstance(act, bool) else None) for fit, act in pairs
    ]


def is_distribution(p: Sequence[float]) -> bool:
    return all(0 <= value <= 1 for value in p) and abs(math.fsum(p) - 1) <= min(_ROUNDING * len(p), 0.5) + 1e-9
