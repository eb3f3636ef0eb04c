"""`sayso inspect`."""

import dataclasses
from typing import Any

from sayso.core.decision import MAX_OPTIONS, Provenance
from sayso.errors import SettingsError
from sayso.operation.settings import Settings, is_bucket
from sayso_cli.flags import AsJson, ConfigFile, ModelName, given, with_flags
from sayso_cli.terminal import echo, print_json

HOSTED_TOKENS = 32_000
# These have as many options as they were trained with, so that is no shortfall.
_FIXED_OPTIONS = ("classifier", "cross-encoder")
_FLAGS = (
    "revision",
    "base_model",
    "engine",
    "engine_url",
    "dtype",
    "context_limit",
    "allow_untrained_types",
    "max_images",
    "calibration",
    "rotations",
)


@with_flags(Settings, only=_FLAGS)
def inspect(
    model: ModelName = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Verify a checkpoint and print its format, limits and size, without loading its weights."""
    settings = Settings.gather(given(Settings, model=model, **flags), config)
    if settings.models:
        raise SettingsError("This command takes one model, and the settings list a catalog. Name the model alone.")
    from sayso.runtime.engines.placement import choose_engine, weights_bytes
    from sayso.runtime.formats import open_checkpoint
    from sayso.runtime.formats.prompts.bare import Bare

    checkpoint = open_checkpoint(settings)
    backbone = checkpoint.weights.backbone
    if backbone.source.revision is None and not settings.is_remote:
        # A folder's weights are here already, so their presence can be checked for free.
        checkpoint.weights.fetch()
    elif is_bucket(backbone.source.name) and not settings.is_remote:
        backbone.check_files()
    provenance = checkpoint.provenance(choose_engine(settings, checkpoint.weights))
    dtypes = [settings.dtype] if settings.dtype != "auto" else ["bfloat16", "float32"]
    needs = {dtype: weights_bytes(checkpoint.weights, settings, dtype) for dtype in dtypes}
    rows = dataclasses.asdict(provenance) | {"below_hosted_jev": _shortfalls(provenance), "weights_bytes": needs}
    if as_json:
        print_json(rows)
        return
    del rows["weights_bytes"]
    rows["fits"] = [fit["name"] for fit in provenance.fits]
    sizes = [f"{_size(need)} in {dtype}" for dtype, need in needs.items()]
    rows["weights_memory"] = f"at least {_size(min(needs.values()))}, quantized" if backbone.quantized else sizes
    if isinstance(checkpoint.family, Bare):
        rows["shares_prefixes"] = "yes, among questions of one kind"
    width = max(map(len, rows))
    for name, value in rows.items():
        echo(f"{name:{width}}  {_show(value)}")


def _shortfalls(provenance: Provenance) -> list[str]:
    limits = [
        (provenance.context_limit_tokens, HOSTED_TOKENS, "tokens"),
        (0 if provenance.format in _FIXED_OPTIONS else provenance.max_options, MAX_OPTIONS, "options"),
    ]
    return [f"{ours:,} of {hosted:,} {unit}" for ours, hosted, unit in limits if 0 < ours < hosted]


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _show(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        value = [f"{name} {number:g}" for name, number in value.items()]
    if isinstance(value, tuple | list):
        value = ", ".join(value)
    return "-" if value in (None, "") else str(value)
