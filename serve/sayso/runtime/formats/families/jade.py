"""JADE: a LoRA adapter, with the decision head on `lm_head`, over a pinned base model."""

from functools import partial

from sayso.core.decision import MAX_OPTIONS, Kind
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint import Weights, adapter, manifest
from sayso.runtime.checkpoint.backbone import read_backbone
from sayso.runtime.checkpoint.source import Source, is_commit
from sayso.runtime.formats import release
from sayso.runtime.formats.planner import Checkpoint
from sayso.runtime.formats.prompts import code_readout
from sayso.runtime.formats.prompts.chat import ChatTokenizer, ChatWriter
from sayso.runtime.formats.prompts.code_readout import CONFIG

ADAPTER = "vllm-adapter"
CONTEXT_LIMIT = 8192
UNTRAINED_TYPES: tuple[Kind, ...] = ("score",)


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    manifest.require_listed(source, [CONFIG, f"{ADAPTER}/{adapter.CONFIG}", f"{ADAPTER}/{adapter.WEIGHTS}"])
    config = release.Config(source, CONFIG)
    config.require(code_readout.NEUTRAL)
    temperature = config.temperature("temperature")
    backbone = read_backbone(_base(source, config, settings))
    lora = adapter.read_adapter(source, ADAPTER, backbone, with_head=True)
    tokenizer = ChatTokenizer(backbone.source, code_readout.SYSTEM, exact=True)
    labels = code_readout.read_labels(config, tokenizer)
    return Checkpoint(
        format="jade",
        source=source,
        release_date=source.date(CONFIG),
        weights=Weights(backbone, lora, labels, release.context_limit(backbone, settings, CONTEXT_LIMIT)),
        writer=ChatWriter(tokenizer, partial(code_readout.word, config.values["codes"], labels), Scale(temperature)),
        temperature=temperature,
        max_options=MAX_OPTIONS,
        untrained_types=UNTRAINED_TYPES,
        refused_types=() if settings.allow_untrained_types else UNTRAINED_TYPES,
    )


def _base(source: Source, config: release.Config, settings: ModelSettings) -> Source:
    if not isinstance(name := config.get("base_model"), str) or not name:
        raise config.refuse("base_model should name the adapter's base model")
    if not is_commit(config.get("revision")):
        raise config.refuse("revision should be the base model's 40-character commit")
    return release.open_base(source, config, "base_model", "revision", settings)
