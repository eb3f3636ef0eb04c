"""The flags that say where a command sends its rows."""

import functools
import inspect
from typing import Any

from sayso.operation.settings import ModelSettings
from sayso_cli.flags import Command, Model, Timeout, Url, local_model, with_flags
from sayso_cli.rows import Concurrency, TargetOptions, UrlModel


def _target(
    *,
    url: Url = None,
    model: Model = None,
    url_model: UrlModel = "jev-latest",
    concurrency: Concurrency = None,
    timeout: Timeout = 600,
    **flags: Any,
) -> TargetOptions:
    return TargetOptions(url, local_model(url, model, flags), url_model, timeout, concurrency)


def with_target(command: Command) -> Command:
    """Replaces a command's last parameter, `target`, with these flags and those of a model's settings."""
    *own, _ = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        arguments = {parameter.name: values.pop(parameter.name) for parameter in own}
        command(**arguments, target=_target(**values))

    shared = inspect.signature(_target).parameters.values()
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return with_flags(ModelSettings)(run)
