"""Finds the route that a request names, and asks that route's models."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from sayso.core.decision import Outcome, Provenance, Request
from sayso.core.saved import SavedQuestion
from sayso.errors import (
    ForbiddenError,
    OverloadedError,
    SaysoError,
    UnavailableError,
    UnsupportedRequestError,
)
from sayso.operation import metrics
from sayso.operation.reloading import Reloader
from sayso.operation.settings import Settings
from sayso.server.backend import Health, Served
from sayso.server.catalog import cascade, routes, split
from sayso.server.catalog.routes import Route
from sayso.server.catalog.shadows import Shadows
from sayso.server.keys import Key

Status = Literal["ok", "idle", "unavailable"]
_LONGEST_NAME = 1000


class Catalog:
    """A server without the setting `models` has a catalog of one. `record` is for what belongs to no model."""

    def __init__(self, models: Mapping[str, Served], settings: Settings, record: metrics.Recorder) -> None:
        self.models, self._settings, self._record = models, settings, record
        self.default = settings.default_model or next(iter(models))
        self._plain = {name: Route(model=name) for name in models}
        # It is replaced whole, and a request keeps the route that it found.
        self.routes = self._plain
        self.reloader = Reloader("routes", self._use_routes, record)
        self.shadows = Shadows(settings.deadline)
        self._last_heard: dict[str, Provenance] = {}
        self._in_flight, self._is_stopping = 0, False

    async def _use_routes(self, source: Path | Mapping[str, Any]) -> None:
        self.routes = self._plain | await asyncio.to_thread(routes.parse, source, self.models, self.default)

    def recorder(self, model: str | None) -> metrics.Recorder:
        return self.models[model].record if model and model in self.models else self._record

    def names_for(self, key: Key | None) -> list[str]:
        """Returns the models and routes that a key may ask, with the default first."""
        return [name for name in dict.fromkeys([self.default, *self.routes]) if not key or key.may_ask(name)]

    def find(self, asked: str | None, key: Key | None) -> tuple[str, Route]:
        name = asked if asked in self.routes else self.default
        if asked and asked != name and not self._is_alias(asked):
            known = ", ".join([*self.names_for(key), *self._settings.aliases])
            raise UnsupportedRequestError(f"Unknown model {asked[:200]!r}. This server answers to: {known}.")
        if key and not key.may_ask(name):
            raise ForbiddenError(
                f"This key may not ask {name}. It may ask: {', '.join(self.names_for(key)) or 'none'}."
            )
        return name, self.routes[name]

    def _is_alias(self, asked: str) -> bool:
        # Gateways put their own name or the maker's in front, as in openrouter/~typesafe/jev-latest.
        aliases, names = self._settings.aliases, (asked, asked.rpartition("/")[2])
        matches = (fnmatchcase(name, alias) for alias in aliases for name in names)
        return asked == self._settings.model or (len(asked) <= _LONGEST_NAME and any(matches))

    async def decide(self, name: str, route: Route, requests: Sequence[Request], seconds: float) -> list[Outcome]:
        """Does for a route what `Backend.decide` does for a model."""
        with self._admitted():
            if route.cascade:
                return await cascade.decide(name, [self.models[model] for model in route.cascade], requests, seconds)
            if route.split:
                return await split.decide(name, route, self.models, requests, seconds)
            return await self.models[route.models[0]].backend.decide(requests, seconds)

    async def health(self) -> Health:
        """Is ok as soon as one model is, so that a model that has failed takes no traffic from the others."""
        self._refuse_if_stopping()
        tasks = [asyncio.create_task(model.backend.health()) for model in self.models.values()]
        idle, errors = None, list[SaysoError]()
        try:
            for finished in asyncio.as_completed(tasks):
                try:
                    health = await finished
                except SaysoError as error:
                    errors.append(error)
                    continue
                if health.status == "ok":
                    return health
                idle = health
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if not idle:
            raise errors[0]
        return idle

    async def describe(self, model: str) -> tuple[Status, Provenance | None]:
        """Starts no replica. The provenance is the last that was heard, if the model cannot be asked now."""
        backend = self.models[model].backend
        status: Status
        with self._admitted():
            try:
                if (status := (await backend.health()).status) == "ok":
                    self._last_heard[model] = await backend.provenance()
            except (OverloadedError, UnavailableError):
                status = "unavailable"
        return status, self._last_heard.get(model)

    async def provenance(self, model: str) -> Provenance:
        """Unlike `describe`, this may start a replica, if the model has yet to be heard from."""
        with self._admitted():
            return await self.models[model].backend.provenance()

    async def questions(self, model: str) -> list[SavedQuestion]:
        with self._admitted():
            return await self.models[model].backend.questions()

    def _refuse_if_stopping(self) -> None:
        if self._is_stopping:
            raise UnavailableError("The server is stopping.")

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        self._refuse_if_stopping()
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def drain(self) -> None:
        """Refuses new requests, and returns once those in flight are answered, by however many models."""
        self._is_stopping = True
        while self._in_flight:
            await asyncio.sleep(0.05)
        self.close()

    def close(self) -> None:
        self.reloader.close()
        self.shadows.close()
