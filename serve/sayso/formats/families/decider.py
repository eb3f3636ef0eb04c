"""Mapika's decider: full weights and `decider_config.json`."""

import math
from collections.abc import Callable

from sayso.checkpoint import Weights
from sayso.checkpoint.backbone import read_backbone
from sayso.checkpoint.source import Source
from sayso.core.decision import MAX_OPTIONS, Kind
from sayso.formats import release
from sayso.formats.planner import Checkpoint
from sayso.formats.prompts.decider_prompt import CUT, LETTERS, DeciderWriter
from sayso.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.settings import ModelSettings

CONFIG = "decider_config.json"
_ALLOWED: release.Allowed = {
    "schema_first": (None, False),
    "layout": (None, "plain"),
    "chat_template": (None, False),
    "isolated_levels": (None, False, True),
    "neutralize_none": (None, False, True),
}
_BY_TYPE, _BY_OPTIONS = "temperature_by_type", "temperature_by_options"


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    release.refuse_base(source, settings)
    config = release.Config(source, CONFIG)
    config.require(_ALLOWED)
    described, temperature = _temperature(config)
    trained_limit = config.count("max_state_tokens")
    trained_options = config.count("max_options") or MAX_OPTIONS

    backbone = read_backbone(source)
    tokenizer = PromptTokenizer(load_tokenizer(source), CUT)
    codes = tokenizer.codes()
    if len(codes) < MAX_OPTIONS or list(codes.values())[: len(LETTERS)] != list(LETTERS):
        raise source.refuse("tokenizer.json", f"should have {MAX_OPTIONS} single tokens among A...Z, AA...ZZ")
    return Checkpoint(
        format="decider",
        source=source,
        release_date=source.date(CONFIG),
        weights=Weights(backbone, None, tuple(codes), release.context_limit(backbone, settings, trained_limit)),
        writer=DeciderWriter(
            tokenizer=tokenizer,
            labels=tuple(codes),
            temperature=temperature,
            isolated_levels=bool(config.get("isolated_levels")),
            neutralize_none=bool(config.get("neutralize_none", True)),
        ),
        temperature=described,
        max_options=min(trained_options, MAX_OPTIONS),
    )


def _temperature(config: release.Config) -> tuple[float | dict[str, float], Callable[[Kind, int], float]]:
    """Returns the temperature twice: for the provenance, and as a function of a prompt's type and option count."""
    plain = config.temperature("temperature", 1.0)
    if (curve := config.get(_BY_OPTIONS)) is None:
        if not config.get(_BY_TYPE):
            return plain, lambda *_: plain
        by_type = config.temperatures(_BY_TYPE, plain)
        return by_type, lambda kind, _: by_type[kind]
    if config.get(_BY_TYPE):
        raise config.refuse(f"{_BY_OPTIONS} cannot go with {_BY_TYPE}")
    has_terms = isinstance(curve, dict) and curve.keys() - {"min"} == {"a", "b"}
    if not has_terms or not all(map(release.is_number, curve.values())):
        raise config.refuse(f"{_BY_OPTIONS} should have the finite numbers a and b, and may have min")
    least = config.temperature(f"{_BY_OPTIONS}.min", 0.05)
    return curve | {"min": least}, lambda _, options: max(least, curve["a"] + curve["b"] * math.log(max(options, 2)))
