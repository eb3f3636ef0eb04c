"""Flags generated from the settings model, so that the two cannot drift apart."""

import json
from collections.abc import Callable, Collection
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from sayso.errors import SettingsError
from sayso.operation.settings import REPEATED, ModelSettings

DEFAULT_URL = "http://127.0.0.1:8000"

Command = Callable[..., None]
ConfigFile = Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings.", metavar="FILE")]
ModelName = Annotated[str | None, typer.Argument(help="A hub name, a folder or an s3:// URL.", metavar="MODEL")]
Url = Annotated[
    str | None, typer.Option(help="A running server. A key is read from TYPESAFE_API_KEY.", show_default=DEFAULT_URL)
]
Model = Annotated[str | None, typer.Option(help="Load this model here instead.")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for one answer.", min=0.001, max=86_400)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_options(**options: Any) -> Callable[[Command], Command]:
    """Replaces a command's `**flags` with those of these annotated options that it does not declare itself."""

    def decorate(command: Command) -> Command:
        parameters = {name: p for name, p in signature(command).parameters.items() if p.kind is not p.VAR_KEYWORD}
        for name, option in options.items():
            # None means "not given", so that an environment variable or the config file can supply the value.
            parameters.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option))
        command.__signature__ = Signature(list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: p.annotation for name, p in parameters.items()}
        return command

    return decorate


def with_flags(schema: type[ModelSettings], only: Collection[str] | None = None) -> Callable[[Command], Command]:
    return with_options(**{name: _option(schema.model_fields[name]) for name in only or schema.model_fields})


def _option(field: FieldInfo) -> Any:
    kind: Any = field.annotation
    if isinstance(kind, UnionType):
        kinds = set(get_args(kind)) - {NoneType}
        kind = kinds.pop() if len(kinds) == 1 else str
    metavar = None
    if get_origin(kind) is Literal:
        kind, metavar = str, "|".join(get_args(kind))
    elif _is_json(field):
        kind, metavar = str, "JSON"
    default = json.dumps(field.default).strip('"') if field.default not in (None, {}, [], PydanticUndefined) else False
    return Annotated[kind | None, typer.Option(help=field.description, metavar=metavar, show_default=default)]


def _is_json(field: FieldInfo) -> bool:
    return get_origin(field.annotation) in (dict, list) and REPEATED not in field.metadata


def given(schema: type[ModelSettings], **flags: Any) -> dict[str, Any]:
    """Returns the flags that were on the command line, with JSON values decoded."""
    values = {name: value for name, value in flags.items() if value is not None and value != []}
    for name in values:
        if _is_json(schema.model_fields[name]):
            try:
                values[name] = json.loads(values[name])
            except ValueError as error:
                raise SettingsError(f"--{name.replace('_', '-')} is not valid JSON: {error}.") from None
    return values


def local_model(url: str | None, model: str | None, flags: dict[str, Any]) -> ModelSettings | None:
    """Returns the settings of the model to load, or None if the command asks a server."""
    values = given(ModelSettings, model=model, **flags)
    if url and model:
        raise SettingsError("Give --url or --model, not both.")
    if values and not model:
        raise SettingsError(f"--{next(iter(values)).replace('_', '-')} needs --model; a server has its own settings.")
    return ModelSettings.gather(values) if model else None
