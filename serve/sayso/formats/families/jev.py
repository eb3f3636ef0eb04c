"""JEV: a base model, a LoRA adapter whose `lm_head` part is the decision head, a bias and a temperature by kind."""

from collections.abc import Sequence

from sayso.checkpoint import Weights, adapter, manifest
from sayso.checkpoint.backbone import read_backbone
from sayso.checkpoint.source import Source
from sayso.formats import release
from sayso.formats.planner import Checkpoint
from sayso.formats.prompts import bare
from sayso.settings import ModelSettings

ADAPTER = "adapter_vllm"
HEAD = f"{ADAPTER}/decision_head.json"
CALIBRATION = "calibration.json"
_JUDGE = "judge_config.json"


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    release_id = manifest.verify_if_present(source)
    head = source.read_json(HEAD)
    slots = head["slots"] if isinstance(head.get("slots"), dict) else {}
    known: dict[str, Sequence[object]] = {
        "slots.ranges": (bare.RANGES,),
        "slots.verbalizers": (None, list(bare.WORDS)),
        "slots.template_version": (None, "bare-v1"),
    }
    release.require(source, HEAD, {f"slots.{key}": value for key, value in slots.items()}, known)
    bias = bare.read_bias(source, HEAD, "bias", head.get("bias"))
    temperatures = release.temperatures(source, CALIBRATION, "per_kind", source.read_json(CALIBRATION).get("per_kind"))

    is_merged = _is_merged(source)
    if is_merged:
        release.refuse_base(source, settings)
    backbone = read_backbone(release.named_base(settings) or source)
    lora = None if is_merged else adapter.read_adapter(source, ADAPTER, backbone, with_head=True)
    tokenizer = bare.open_tokenizer(backbone.source)
    trained = bare.read_slots(source, HEAD, head.get("verbalizer_ids") or (), tokenizer)
    further = {label: code for label, code in tokenizer.codes().items() if label not in trained}
    labels = (*trained, *further)
    processor = release.open_processor(backbone, settings, bare.check_images)
    return Checkpoint(
        format="jev",
        source=source,
        release_id=release_id,
        release_date=source.date(HEAD),
        weights=Weights(backbone, lora, labels, release.context_limit(backbone, settings), processor=processor),
        writer=bare.BareWriter(tokenizer, (*bare.WORDS, *further.values()), labels, bias, temperatures, processor),
        temperature=temperatures,
        max_options=bare.TRAINED_OPTIONS + len(further),
    )


def _is_merged(source: Source) -> bool:
    """Only a release that says so: a base model whose adapter was lost would answer plausibly too."""
    has_adapter = any((source.folder / ADAPTER / name).exists() for name in (adapter.CONFIG, adapter.WEIGHTS))
    says_so = (source.folder / _JUDGE).is_file() and source.read_json(_JUDGE).get("weights_mode") == "merged"
    return says_so and not has_adapter
