"""The flags that say where a command sends its rows."""

import functools
from inspect import Signature, signature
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
    """Replaces a command's parameter `target` with these flags and those of a model's settings."""
    own = [parameter for parameter in signature(command).parameters.values() if parameter.name != "target"]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        arguments = {parameter.name: values.pop(parameter.name) for parameter in own}
        command(**arguments, target=_target(**values))

    run.__signature__ = Signature([*own, *signature(_target).parameters.values()])  # type: ignore[attr-defined]
    return with_flags(ModelSettings)(run)
