"""JEV: a base model, a LoRA adapter whose `lm_head` part is the decision head, a bias and a temperature by kind."""

from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights, adapter
from sayso.runtime.checkpoint.backbone import read_backbone
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats import release
from sayso.runtime.formats.planner import Checkpoint
from sayso.runtime.formats.prompts import bare

ADAPTER = "adapter_vllm"
HEAD = f"{ADAPTER}/decision_head.json"
CALIBRATION = "calibration.json"
_JUDGE = "judge_config.json"
_ALLOWED: release.Allowed = {
    "slots.ranges": (bare.RANGES,),
    "slots.verbalizers": (None, list(bare.WORDS)),
    "slots.template_version": (None, "bare-v1"),
}


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    head = release.Config(source, HEAD)
    head.require(_ALLOWED)
    bias = bare.read_bias(head, "bias")
    temperatures = release.Config(source, CALIBRATION).temperatures("per_kind")

    is_merged = _is_merged(source)
    if is_merged:
        release.refuse_base(source, settings)
    backbone = read_backbone(release.named_base(settings) or source)
    lora = None if is_merged else adapter.read_adapter(source, ADAPTER, backbone, with_head=True)
    tokenizer = bare.open_tokenizer(backbone.source)
    trained = bare.read_slots(head, head.get("verbalizer_ids") or (), tokenizer)
    further = {label: code for label, code in tokenizer.codes().items() if label not in trained}
    labels = (*trained, *further)
    processor = release.open_processor(backbone, settings, release.require_inline_marker)
    return Checkpoint(
        format="jev",
        source=source,
        release_date=source.date(HEAD),
        weights=Weights(backbone, lora, labels, release.context_limit(backbone, settings), processor=processor),
        writer=bare.BareWriter(tokenizer, (*bare.WORDS, *further.values()), labels, bias, temperatures, processor),
        temperature=temperatures,
        max_options=bare.TRAINED_OPTIONS + len(further),
    )


def _is_merged(source: Source) -> bool:
    """The checkpoint must say that it is merged, because a base that lost its adapter would answer plausibly too."""
    has_adapter = any((source.folder / ADAPTER / name).exists() for name in (adapter.CONFIG, adapter.WEIGHTS))
    says_so = (source.folder / _JUDGE).is_file() and source.read_json(_JUDGE).get("weights_mode") == "merged"
    return says_so and not has_adapter
