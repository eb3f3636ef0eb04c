"""Bonsai: JEV's prompt and head over a ternary base, described by one `decision.json`."""

from collections.abc import Sequence

from sayso.checkpoint import Weights, adapter, manifest
from sayso.checkpoint.backbone import CONFIG as MODEL_CONFIG
from sayso.checkpoint.backbone import read_backbone
from sayso.checkpoint.head import read_head
from sayso.checkpoint.source import Source
from sayso.formats import release
from sayso.formats.planner import Checkpoint
from sayso.formats.prompts import bare
from sayso.settings import ModelSettings

CONFIG = "decision.json"
ADAPTER = "peft"
HEAD = "head.safetensors"
_FIELDS = {"head_bias", "per_kind_temperature", "verbalizer_ids", "ranges"}


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    release_id = manifest.verify_if_present(source)
    config = source.read_json(CONFIG)
    if config and not config.keys() & _FIELDS:
        raise source.refuse(CONFIG, "has neither head_bias nor per_kind_temperature, so it is not Bonsai's")
    known: dict[str, Sequence[object]] = {"ranges": (None, bare.RANGES)}
    release.require(source, CONFIG, config, known)
    bias = bare.read_bias(source, CONFIG, "head_bias", config.get("head_bias", [0.0] * len(bare.WORDS)))
    temperatures = release.temperatures(source, CONFIG, "per_kind_temperature", config.get("per_kind_temperature", {}))

    base = release.named_base(settings) or source
    if not (base.folder / MODEL_CONFIG).is_file():
        raise base.refuse(
            MODEL_CONFIG,
            "the file is missing, since Bonsai's own base is a ternary GGUF. Run that on the llama-server engine, and "
            "set base_model to a folder with Qwen3.8-27B's config and tokenizer; or to those weights in safetensors",
        )
    backbone = read_backbone(base)
    tokenizer = bare.open_tokenizer(base)
    labels = bare.read_slots(source, CONFIG, config.get("verbalizer_ids"), tokenizer)
    lora = head = None
    # A release that is only a whole model and this file has its training merged in.
    has_parts = any(any(source.folder.glob(name)) for name in (ADAPTER, HEAD, "*.gguf"))
    if base != source or has_parts or config.keys() & {"lora_r", "head"}:
        # A server has an adapter of its own, with the head in it.
        lora = adapter.ELSEWHERE if settings.is_remote else adapter.read_adapter(source, ADAPTER, backbone)
        if config.get("head", True) and not settings.is_remote:
            head = read_head(source, HEAD, labels, backbone, with_bias=True)
    processor = release.open_processor(backbone, settings, bare.check_images)
    return Checkpoint(
        format="bonsai",
        source=source,
        release_id=release_id,
        release_date=source.date(CONFIG),
        weights=Weights(backbone, lora, labels, release.context_limit(backbone, settings), head, processor),
        writer=bare.BareWriter(tokenizer, bare.WORDS, labels, bias, temperatures, processor),
        temperature=temperatures,
        max_options=bare.TRAINED_OPTIONS,
        calibrated="per_kind_temperature" in config,
    )
