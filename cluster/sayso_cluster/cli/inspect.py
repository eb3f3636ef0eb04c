"""`sayso inspect`."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from sayso.settings import Settings
from sayso_cluster.cli.flags import ConfigFile, ModelName, given, with_flags
from sayso_cluster.cli.terminal import printable


@with_flags(Settings, only=("revision", "base_model", "engine", "context_limit", "allow_untrained_types"))
def inspect(
    model: ModelName = None,
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **flags: Any,
) -> None:
    """Verify a checkpoint and print its provenance, without loading its weights."""
    settings = Settings.gather(given(Settings, model=model, **flags), config)
    from sayso.formats import open_checkpoint
    from sayso.hardware import choose_engine

    checkpoint = open_checkpoint(settings)
    if checkpoint.weights.backbone.source.revision is None:
        # A folder's weights are here already, so their presence can be checked for free.
        checkpoint.weights.fetch()
    provenance = dataclasses.asdict(checkpoint.provenance(choose_engine(settings)))
    if as_json:
        typer.echo(json.dumps(provenance, indent=2))
        return
    width = max(map(len, provenance))
    for name, value in provenance.items():
        typer.echo(f"{name:{width}}  {printable(_show(value))}")


def _show(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        value = ", ".join(value)
    return str(value or "-")
