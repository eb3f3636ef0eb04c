"""JADE: a LoRA adapter, with the decision head on `lm_head`, over a pinned base model."""

from sayso.runtime.checkpoint import Weights, adapter, manifest
from sayso.runtime.checkpoint.backbone import read_backbone
from sayso.runtime.checkpoint.source import is_commit
from sayso.runtime.formats.prompts.chat import ChatTokenizer
from sayso.runtime.formats.prompts.code_readout import CONFIG, NEUTRAL, SYSTEM, CodeReadout
from sayso.runtime.formats.release import Config

ADAPTER = "vllm-adapter"
CONTEXT_LIMIT = 8192


class Jade(CodeReadout):
    format = "jade"
    untrained_types = ("score",)

    def read(self) -> None:
        manifest.require_listed(self.source, [CONFIG, f"{ADAPTER}/{adapter.CONFIG}", f"{ADAPTER}/{adapter.WEIGHTS}"])
        config = Config(self.source, CONFIG)
        config.require(NEUTRAL)
        self.temperature = config.temperature("temperature")
        if not isinstance(name := config.get("base_model"), str) or not name:
            raise config.refuse("base_model should name the adapter's base model")
        if not is_commit(config.get("revision")):
            raise config.refuse("revision should be the base model's 40-character commit")
        backbone = read_backbone(self.open_base(config, "base_model"))
        lora = adapter.read_adapter(self.source, ADAPTER, backbone, with_head=True)
        self.tokenizer = ChatTokenizer(backbone.source, SYSTEM, exact=True)
        self.read_codes(config)
        self.weights = Weights(backbone, lora, self.labels, self.context_limit(backbone, CONTEXT_LIMIT))
        if not self.settings.allow_untrained_types:
            self.supported_types = ("noul", "choice")
