"""JADE: a LoRA adapter, with the decision head on `lm_head`, over a pinned base model."""

from functools import partial
from typing import Any

from sayso.calibration.scale import Scale
from sayso.checkpoint import Weights, adapter, manifest
from sayso.checkpoint.backbone import read_backbone
from sayso.checkpoint.source import Source, is_commit, resolve
from sayso.core.decision import MAX_OPTIONS, Kind
from sayso.formats import release
from sayso.formats.planner import Checkpoint
from sayso.formats.prompts import code_readout
from sayso.formats.prompts.chat import ChatTokenizer, ChatWriter
from sayso.formats.prompts.code_readout import CONFIG
from sayso.settings import ModelSettings

ADAPTER = "vllm-adapter"
CONTEXT_LIMIT = 8192
UNTRAINED_TYPES: tuple[Kind, ...] = ("score",)


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    used = [CONFIG, f"{ADAPTER}/{adapter.CONFIG}", f"{ADAPTER}/{adapter.WEIGHTS}"]
    release_id = manifest.verify(source, must_list=used)
    config = source.read_json(CONFIG)
    release.require(source, CONFIG, config, code_readout.NEUTRAL)
    temperature = release.temperature(source, CONFIG, "temperature", config.get("temperature"))
    backbone = read_backbone(_base(source, config, settings))
    lora = adapter.read_adapter(source, ADAPTER, backbone, with_head=True)
    tokenizer = ChatTokenizer(backbone.source, code_readout.SYSTEM, exact=True)
    labels = code_readout.read_labels(source, config, tokenizer)
    return Checkpoint(
        format="jade",
        source=source,
        release_id=release_id,
        release_date=source.date(CONFIG),
        weights=Weights(backbone, lora, labels, release.context_limit(backbone, settings, CONTEXT_LIMIT)),
        writer=ChatWriter(tokenizer, partial(code_readout.word, config["codes"], labels), Scale(temperature)),
        temperature=temperature,
        max_options=MAX_OPTIONS,
        untrained_types=UNTRAINED_TYPES,
        refused_types=() if settings.allow_untrained_types else UNTRAINED_TYPES,
    )


def _base(source: Source, config: dict[str, Any], settings: ModelSettings) -> Source:
    if not isinstance(config.get("base_model"), str) or not config["base_model"]:
        raise source.refuse(CONFIG, "base_model should name the adapter's base model")
    if not is_commit(config.get("revision")):
        raise source.refuse(CONFIG, "revision should be the base model's 40-character commit")
    if named := release.named_base(settings):
        return named
    # Only a release that is itself a folder may name one, beside it or by its whole path.
    folder = source.folder / config["base_model"]
    if source.revision is None and folder.is_dir():
        return resolve(str(folder))
    return resolve(config["base_model"], config["revision"])
