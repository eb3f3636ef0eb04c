"""Bonsai: JEV's prompt and head over a ternary base, described by one `decision.json`."""

from sayso.core.decision import KINDS
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights, adapter
from sayso.runtime.checkpoint.backbone import CONFIG as MODEL_CONFIG
from sayso.runtime.checkpoint.backbone import read_backbone
from sayso.runtime.checkpoint.head import read_head
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats import release, table
from sayso.runtime.formats.planner import Checkpoint
from sayso.runtime.formats.prompts import bare

CONFIG = "decision.json"
ADAPTER = "peft"
HEAD = "head.safetensors"


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    config = release.Config(source, CONFIG)
    if config.values and not config.values.keys() & table.BONSAI_FIELDS:
        raise config.refuse(
            "has no field such as head_bias or labels, so it is not Bonsai's and not transformers' either"
        )
    config.require({"ranges": (None, bare.RANGES)})
    bias = bare.read_bias(config, "head_bias", default=[0.0] * len(bare.WORDS))
    calibrated = "per_kind_temperature" in config.values
    temperatures = config.temperatures("per_kind_temperature") if calibrated else dict.fromkeys(map(str, KINDS), 1.0)

    base = release.named_base(settings) or source
    if not (base.folder / MODEL_CONFIG).is_file():
        raise base.refuse(
            MODEL_CONFIG,
            "the file is missing, since Bonsai's own base is a ternary GGUF. Run that on the llama-server engine, and "
            "set base_model to a folder with Qwen3.8-27B's config and tokenizer; or to those weights in safetensors",
        )
    backbone = read_backbone(base)
    tokenizer = bare.open_tokenizer(base)
    labels = bare.read_slots(config, config.get("verbalizer_ids"), tokenizer)
    lora = head = None
    # A release that is only a whole model and this file has its training merged in.
    has_parts = any(any(source.folder.glob(name)) for name in (ADAPTER, HEAD, "*.gguf"))
    if base != source or has_parts or config.values.keys() & {"lora_r", "head"}:
        # A remote server loads its own adapter, which includes the head.
        lora = adapter.ELSEWHERE if settings.is_remote else adapter.read_adapter(source, ADAPTER, backbone)
        if config.get("head", True) and not settings.is_remote:
            head = read_head(source, HEAD, labels, backbone, with_bias=True)
    processor = release.open_processor(backbone, settings, release.require_inline_marker)
    return Checkpoint(
        format="bonsai",
        source=source,
        release_date=source.date(CONFIG),
        weights=Weights(backbone, lora, labels, release.context_limit(backbone, settings), head, processor),
        writer=bare.BareWriter(tokenizer, bare.WORDS, labels, bias, temperatures, processor),
        temperature=temperatures,
        max_options=bare.TRAINED_OPTIONS,
        calibrated=calibrated,
    )
