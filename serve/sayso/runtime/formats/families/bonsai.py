"""Bonsai: JEV's prompt and head over a ternary base, described by one `decision.json`."""

from sayso.runtime.checkpoint import Weights, adapter
from sayso.runtime.checkpoint.backbone import CONFIG as MODEL_CONFIG
from sayso.runtime.checkpoint.backbone import read_backbone
from sayso.runtime.formats import table
from sayso.runtime.formats.prompts import bare
from sayso.runtime.formats.release import Config, read_head

CONFIG = "decision.json"
ADAPTER = "peft"
HEAD = "head.safetensors"


class Bonsai(bare.Bare):
    format = "bonsai"

    def read(self) -> None:
        source, is_remote, config = self.source, self.settings.is_remote, Config(self.source, CONFIG)
        if config.values and not config.values.keys() & table.BONSAI_FIELDS:
            raise config.refuse(
                "has no field such as head_bias or labels, so it is not Bonsai's and not transformers' either"
            )
        config.require({"ranges": (None, bare.RANGES)})
        self.read_bias(config, "head_bias", default=[0.0] * len(bare.WORDS))
        self.calibrated = "per_kind_temperature" in config.values
        self.temperature = config.temperatures("per_kind_temperature", is_optional=not self.calibrated)

        base = self.named_base() or source
        if not (base.folder / MODEL_CONFIG).is_file():
            raise base.refuse(
                MODEL_CONFIG,
                "the file is missing, since Bonsai's own base is a ternary GGUF. Run that on the llama-server engine, "
                "and set base_model to a folder with Qwen3.8-27B's config and tokenizer; or to those weights in "
                "safetensors",
            )
        backbone = read_backbone(base)
        self.read_slots(base, config, config.get("verbalizer_ids"))
        lora = head = None
        # A release that is only a whole model and this file has its training merged in.
        has_parts = any(any(source.folder.glob(name)) for name in (ADAPTER, HEAD, "*.gguf"))
        if base != source or has_parts or config.values.keys() & {"lora_r", "head"}:
            # A remote server loads its own adapter, which includes the head.
            lora = adapter.ELSEWHERE if is_remote else adapter.read_adapter(source, ADAPTER, backbone)
            if config.get("head", True) and not is_remote:
                head = read_head(source, HEAD, (len(self.labels), backbone.hidden_size), with_bias=True)
        limit = self.context_limit(backbone)
        self.weights = Weights(backbone, lora, self.labels, limit, head, self.open_processor(backbone))
