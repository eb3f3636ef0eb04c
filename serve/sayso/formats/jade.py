"""JADE: a LoRA adapter, with the decision head on `lm_head`, over a pinned base model."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from sayso.checkpoint import Weights, adapter, manifest
from sayso.checkpoint.backbone import read_backbone
from sayso.checkpoint.source import Source, is_commit, resolve
from sayso.decision import MAX_OPTIONS, Kind
from sayso.errors import SettingsError
from sayso.formats import code_readout
from sayso.formats.checkpoint import Checkpoint, context_limit
from sayso.formats.tokenizer import ChatTokenizer
from sayso.settings import ModelSettings

CONFIG = "decision_config.json"
ADAPTER = "vllm-adapter"
CONTEXT_LIMIT = 8192
UNTRAINED_TYPES: tuple[Kind, ...] = ("score",)
# Keys by which related checkpoints change the prompt or the readout, and the values that change nothing.
_NEUTRAL: dict[str, object] = {
    "format_version": 1,
    "attention_mode": "causal",
    "pooling": "last",
    "prompt": None,
    "prompt_layout": None,
    "temperature_by_questions": None,
}


def matches(source: Source) -> bool:
    return (source.folder / ADAPTER).is_dir()


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    used = [CONFIG, f"{ADAPTER}/{adapter.CONFIG}", f"{ADAPTER}/{adapter.WEIGHTS}"]
    release_id = manifest.verify(source, must_list=used)
    config = _read_config(source)
    backbone = read_backbone(_base(source, config, settings))
    lora = adapter.read_adapter(source, ADAPTER, backbone)
    if adapter.HEAD not in lora.layers:
        raise source.refuse(used[-1], f"has no weights for {adapter.HEAD}, where JADE keeps its decision head")
    tokenizer = ChatTokenizer(backbone.source, code_readout.SYSTEM, exact=True)
    labels = tuple(config["token_ids"])
    for code, declared, actual in zip(config["codes"], labels, tokenizer.labels(config["codes"]), strict=True):
        if actual != declared:
            found = "no single token" if actual is None else f"token {actual}"
            raise source.refuse(
                CONFIG,
                f"token_ids has {declared} for the code {code!r}, which is {found} in the base's tokenizer",
            )
    return Checkpoint(
        format="jade",
        source=source,
        release_id=release_id,
        release_date=source.date(CONFIG),
        weights=Weights(backbone, lora, labels, context_limit(backbone, settings, CONTEXT_LIMIT)),
        tokenizer=tokenizer,
        word=partial(code_readout.word, config["codes"], labels),
        temperature=float(config["temperature"]),
        calibrated=True,
        max_options=MAX_OPTIONS,
        untrained_types=UNTRAINED_TYPES,
        refused_types=() if settings.allow_untrained_types else UNTRAINED_TYPES,
    )


def _read_config(source: Source) -> dict[str, Any]:
    config = source.read_json(CONFIG)
    for field, neutral in _NEUTRAL.items():
        if config.get(field, neutral) != neutral:
            raise source.refuse(CONFIG, f"{field} is {config[field]!r}, which JADE's format does not have")
    if not isinstance(config.get("base_model"), str) or not config["base_model"]:
        raise source.refuse(CONFIG, "base_model should name the adapter's base model")
    if not is_commit(config.get("revision")):
        raise source.refuse(CONFIG, "revision should be the base model's 40-character commit")
    if type(config.get("temperature")) not in (int, float) or not 0 < config["temperature"] < math.inf:
        raise source.refuse(CONFIG, "temperature should be a positive, finite number")
    for field, kind, noun in (("codes", str, "strings"), ("token_ids", int, "integers")):
        values = config.get(field)
        well_typed = isinstance(values, list) and all(type(value) is kind for value in values)
        if not well_typed or not len(config[field]) == len(set(config[field])) == MAX_OPTIONS:
            raise source.refuse(CONFIG, f"{field} should be {MAX_OPTIONS} distinct {noun}")
    return config


def _base(source: Source, config: dict[str, Any], settings: ModelSettings) -> Source:
    if settings.base_model:
        if not Path(settings.base_model).expanduser().is_dir():
            raise SettingsError(f"Setting base_model should be a folder, and {settings.base_model} is not one.")
        return resolve(settings.base_model)
    # Only a release that is itself a folder may name one, beside it or by its whole path.
    folder = source.folder / config["base_model"]
    if source.revision is None and folder.is_dir():
        return resolve(str(folder))
    return resolve(config["base_model"], config["revision"])
