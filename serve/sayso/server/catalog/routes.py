"""A route is a name that requests may use. It stands for a model, a split, a model with a shadow, or a cascade."""

import hashlib
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from sayso.core import documents
from sayso.core.decision import Request, bare_state
from sayso.errors import DataError, SettingsError
from sayso.operation import config_file
from sayso.operation.settings import NAME_PATTERN, NAME_RULE

MAX_ROUTES = 256


class Route(documents.Record):
    """It has one of model, split and cascade."""

    model: str | None = documents.optional()
    shadow: str | None = documents.optional()
    split: dict[str, Annotated[float, Field(ge=0, le=1e9, strict=True)]] | None = documents.optional()
    cascade: list[str] | None = documents.optional()

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if [self.model, self.split, self.cascade].count(None) != 2:
            raise PydanticCustomError("route", "should have exactly one of model, split and cascade")
        if self.shadow is not None and self.model is None:
            raise PydanticCustomError("route", "a shadow goes only with model")
        if self.split is not None and not any(self.split.values()):
            raise PydanticCustomError("route", "a split needs a weight above 0")
        if self.cascade is not None and len(self.cascade) < 2:
            raise PydanticCustomError("route", "a cascade needs at least two models")
        if len(set(self.models)) < len(self.models):
            raise PydanticCustomError("route", "names one model twice")
        return self

    @property
    def models(self) -> list[str]:
        return [name for name in (self.model, self.shadow, *(self.split or self.cascade or ())) if name is not None]

    @property
    def answering(self) -> list[str]:
        """The models whose answers a client may get. The one that most requests go to comes first."""
        if weights := self.split:
            return sorted(weights, key=weights.__getitem__, reverse=True)
        return [self.model] if self.model else self.models

    def first_model(self, request: Request) -> str:
        return self.model or self.order(request)[0]

    def order(self, request: Request) -> list[str]:
        """Returns the models in the order in which they are asked.

        A split uses weighted rendezvous hashing of the state. So it is the same in every gateway, and raising one
        model's weight moves states only to that model.
        """
        if not (weights := self.split):
            return self.answering
        text, images = bare_state(request)
        state = hashlib.blake2b(b"".join([*images, text])).digest()

        def score(model: str) -> float:
            draw = int.from_bytes(hashlib.blake2b(state + model.encode(), digest_size=6).digest())
            return weights[model] / -math.log((draw + 0.5) / 2**48)

        return sorted(weights, key=score, reverse=True)


def read_file(path: Path) -> dict[str, Any]:
    if not isinstance(values := config_file.read(path, "routes file"), dict):
        raise SettingsError(f"The routes file {path} should be a map from names to routes, or {{}} for none.")
    return values


def parse(source: Path | Mapping[str, Any], models: Collection[str], default: str | None) -> dict[str, Route]:
    """`source` is a file or its content. `default` is the name that a model or a route must have."""
    values = read_file(source) if isinstance(source, Path) else source
    if len(values) > MAX_ROUTES:
        raise SettingsError(f"There are {len(values)} routes, and the limit is {MAX_ROUTES}.")
    routes = {name: _parse_one(name, value, models) for name, value in values.items()}
    if default and default not in models and default not in routes:
        raise SettingsError(f"Setting default_model is {default}, and no model or route has that name.")
    return routes


def _parse_one(name: object, value: Any, models: Collection[str]) -> Route:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise SettingsError(f"Route {name!r:.80}: {NAME_RULE}.")
    if name in models:
        raise SettingsError(f"Route {name} has a model's name. Give it another.")
    try:
        route = Route.of({"model": value} if isinstance(value, str) else value, f"Route {name}")
    except DataError as error:
        raise SettingsError(str(error).replace(": value: ", ": ")) from None
    if unknown := [model for model in route.models if model not in models]:
        raise SettingsError(f"Route {name} names {unknown[0]!r:.80}, and the models are {', '.join(models)}.")
    return route
