"""JEV: a base model, a LoRA adapter whose `lm_head` part is the decision head, a bias and a temperature by kind."""

from sayso.runtime.checkpoint import Weights, adapter
from sayso.runtime.checkpoint.backbone import read_backbone
from sayso.runtime.formats.prompts import bare
from sayso.runtime.formats.release import Allowed, Config

ADAPTER = "adapter_vllm"
HEAD = f"{ADAPTER}/decision_head.json"
_ALLOWED: Allowed = {
    "slots.ranges": (bare.RANGES,),
    "slots.verbalizers": (None, list(bare.WORDS)),
    "slots.template_version": (None, "bare-v1"),
}


class Jev(bare.Bare):
    format = "jev"

    def read(self) -> None:
        source, head = self.source, Config(self.source, HEAD)
        head.require(_ALLOWED)
        self.read_bias(head, "bias")
        self.temperature = Config(source, "calibration.json").temperatures("per_kind")

        # The checkpoint must say that it is merged, because a base that lost its adapter would answer plausibly too.
        has_adapter = any((source.folder / ADAPTER / name).exists() for name in (adapter.CONFIG, adapter.WEIGHTS))
        is_merged = not has_adapter and source.optional_json("judge_config.json").get("weights_mode") == "merged"
        backbone = read_backbone(source if is_merged else self.named_base() or source)
        lora = None if is_merged else adapter.read_adapter(source, ADAPTER, backbone, with_head=True)
        self.read_slots(backbone.source, head, head.get("verbalizer_ids") or ())
        further = {label: code for label, code in self.tokenizer.codes().items() if label not in self.labels}
        self.words, self.labels = (*self.words, *further.values()), (*self.labels, *further)
        self.max_options += len(further)
        limit = self.context_limit(backbone)
        self.weights = Weights(backbone, lora, self.labels, limit, processor=self.open_processor(backbone))
